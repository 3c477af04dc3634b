//! The prefix cache on disk (`--kv-cache-dir`). The shards do the I/O, beside their steps.
//!
//! A new sequence is set aside until the shards have said which of its blocks they have. When its turn comes, those
//! are loaded into the pools and published. It is then admitted as any other, and finds them cached.
//! Whatever is published is also saved, for as long as it is still in its pool.

use super::{
    Scheduler,
    blocks::Pools,
    pool::{BlockId, Kind},
    prefix::Key,
    sequence::{Running, Sequence},
    step::{Entry, SequenceId},
};
use std::collections::VecDeque;

const MAX_OPEN_SEARCHES: usize = 4;
/// No sequence can have these blocks while they are being saved.
const MAX_BLOCKS_IN_A_SAVE: usize = 32;

#[derive(Clone, Copy, Debug)]
pub struct StoredBlock {
    pub pool: usize,
    pub id: BlockId,
    pub key: Key,
    /// How many blocks come before it in its sequence.
    pub index: usize,
}

/// A call to the shards. [`Scheduler::transferred`] must get each one back, also if the shards die.
#[derive(Debug)]
pub enum Transfer {
    Find(SequenceId, Vec<Key>),
    Load(Vec<StoredBlock>),
    Save(Vec<StoredBlock>),
}

/// What the disk had of a sequence's blocks.
#[derive(Default)]
pub struct OnDisk {
    /// By pool and by block. It is emptied once they have been loaded.
    has: Vec<Vec<bool>>,
    /// As `Pools::seen`.
    pub seen: usize,
}

struct Loading {
    sequence: SequenceId,
    /// Present until the driver takes it.
    unsent: Option<Vec<StoredBlock>>,
    /// The blocks that it needs and that are in the pools already.
    pinned: Vec<(usize, BlockId)>,
}

#[derive(Default)]
pub struct Disk {
    unsearched: VecDeque<SequenceId>,
    open_searches: usize,
    /// There is one at a time, so that sequences with a common prefix load it once.
    loading: Option<Loading>,
    /// Each is a pool, a place in a sequence, and a key.
    unsaved: VecDeque<(usize, usize, Key)>,
    is_saving: bool,
}

impl Disk {
    /// Whether blocks that no sequence holds are about to become available.
    pub fn holds_blocks(&self) -> bool {
        self.loading.is_some() || self.is_saving
    }

    /// If the disk would spare the sequence work, gives the sequence whose loading it is to wait for. That is
    /// its own, unless another's is under way.
    pub fn begin_loading(
        &mut self,
        sequence: &mut Sequence,
        pools: &mut Pools,
        reserved: &[usize],
    ) -> Option<SequenceId> {
        let (on_disk, keys) = (&sequence.on_disk.as_ref()?.has, sequence.skippable());
        let has = |pool: usize, at: usize| {
            on_disk.get(pool).is_some_and(|has| has[at]) || pools[pool].has(&keys[at])
        };
        let skipped = pools.skippable(keys.len(), has);
        if skipped <= pools.cached(keys).len() {
            return None;
        }
        if let Some(loading) = &self.loading {
            return Some(loading.sequence);
        }
        let needed: Vec<_> = pools.specs().map(|spec| spec.needed_to_skip(skipped)).collect();
        let not_in_use = |(pool, places): (usize, &std::ops::Range<usize>)| {
            keys[places.clone()]
                .iter()
                .filter(|key| !(pools[pool].has(key) && pools[pool].is_in_use(key)))
                .count()
        };
        if !pools.can_supply(&Vec::from_iter(needed.iter().enumerate().map(not_in_use)), reserved) {
            return None;
        }
        let (mut blocks, mut pinned) = (Vec::new(), Vec::new());
        for (pool, places) in needed.into_iter().enumerate() {
            let (present, absent): (Vec<_>, Vec<_>) = places.partition(|&at| pools[pool].has(&keys[at]));
            pinned.extend(present.into_iter().map(|at| (pool, pools[pool].share(&keys[at]))));
            let take = |index| StoredBlock { pool, id: pools[pool].take(), key: keys[index], index };
            blocks.extend(absent.into_iter().map(take));
        }
        sequence.on_disk.as_mut()?.has.clear();
        self.loading = Some(Loading { sequence: sequence.id, unsent: Some(blocks), pinned });
        Some(sequence.id)
    }

    /// Queues what an entry has added to the prefix cache. The sequence had published so many blocks before.
    pub fn note_computed(
        &mut self,
        running: &Running,
        entry: &Entry,
        published_before: usize,
        pools: &Pools,
    ) {
        let keys = running.published_keys();
        for (pool, spec) in pools.specs().enumerate() {
            let places = match spec.kind {
                // An answer's snapshots replace each other, and only its last is saved.
                Kind::Recurrent if entry.save.is_some() && entry.positions.end < running.admitted_len => {
                    keys.len().saturating_sub(1)..keys.len()
                }
                Kind::Recurrent => 0..0,
                _ => published_before..keys.len(),
            };
            self.unsaved.extend(places.map(|index| (pool, index, keys[index])));
        }
        self.forget_the_evicted(pools);
    }

    pub fn note_end(&mut self, running: &Running, pools: &Pools) {
        let states = pools.specs().position(|spec| spec.kind == Kind::Recurrent);
        self.unsaved
            .extend(states.zip(running.last_snapshot()).map(|(pool, key)| (pool, running.published, key)));
    }

    /// This bounds the queue, however slow the disk is.
    fn forget_the_evicted(&mut self, pools: &Pools) {
        if self.unsaved.len() > 2 * pools.total() {
            self.unsaved.retain(|(pool, _, key)| pools[*pool].has(key));
            self.unsaved.truncate(pools.total());
        }
    }

    fn begin_saving(&mut self, pools: &mut Pools) -> Option<Transfer> {
        let mut blocks = Vec::new();
        while !self.is_saving
            && blocks.len() < MAX_BLOCKS_IN_A_SAVE
            && let Some((pool, index, key)) = self.unsaved.pop_front()
        {
            if pools[pool].has(&key) {
                blocks.push(StoredBlock { pool, id: pools[pool].share(&key), key, index });
            }
        }
        self.is_saving |= !blocks.is_empty();
        (!blocks.is_empty()).then_some(Transfer::Save(blocks))
    }
}

impl Scheduler {
    /// Queues a sequence that the pools may know nothing of.
    pub(super) fn enqueue(&mut self, sequence: Sequence) {
        let (id, could_skip) = (sequence.id, !sequence.skippable().is_empty());
        self.waiting.push(sequence, &self.pools);
        if self.limits.keeps_prefixes_on_disk && could_skip {
            // As its own follower it is out of the queue's order, until its search wakes it.
            self.waiting.follow(id, id, usize::MAX);
            self.disk.unsearched.push_back(id);
        }
    }

    /// Call it after every plan, until it gives nothing.
    pub fn next_transfer(&mut self) -> Option<Transfer> {
        let disk = &mut self.disk;
        if let Some(blocks) = disk.loading.as_mut().and_then(|loading| loading.unsent.take()) {
            return Some(Transfer::Load(blocks));
        }
        while disk.open_searches < MAX_OPEN_SEARCHES
            && let Some(id) = disk.unsearched.pop_front()
        {
            if let Some(sequence) = self.waiting.sequence_mut(id) {
                disk.open_searches += 1;
                return Some(Transfer::Find(id, sequence.skippable().into()));
            }
        }
        disk.begin_saving(&mut self.pools)
    }

    /// `done` is as `BlockVerdicts` in `shard.proto`. What it lacks has failed.
    pub fn transferred(&mut self, transfer: Transfer, done: &[bool]) {
        let is_done = |index: usize| done.get(index) == Some(&true);
        match transfer {
            Transfer::Find(id, keys) => {
                self.disk.open_searches -= 1;
                let of_pool =
                    |pool: usize| (0..keys.len()).map(|at| is_done(pool * keys.len() + at)).collect();
                let has: Vec<Vec<bool>> = (0..self.limits.pools.len()).map(of_pool).collect();
                // The disk may have dropped what the pools still have.
                for (pool, has) in has.iter().enumerate() {
                    let lacking =
                        keys.iter().enumerate().filter(|&(at, key)| !has[at] && self.pools[pool].has(key));
                    self.disk.unsaved.extend(lacking.map(|(at, &key)| (pool, at, key)));
                }
                self.disk.forget_the_evicted(&self.pools);
                if let Some(sequence) = self.waiting.sequence_mut(id) {
                    let seen = self.pools.held_in_full(keys.len(), |pool, at| has[pool][at]);
                    sequence.on_disk = Some(OnDisk { has, seen });
                }
                self.waiting.wake_followers(id, usize::MAX, &self.pools);
            }
            Transfer::Load(blocks) => {
                let Loading { sequence, pinned, .. } = self.disk.loading.take().expect("it was loading");
                // From the end, so that a prefix outlasts what follows it.
                for (place, block) in blocks.iter().enumerate().rev() {
                    if is_done(place) {
                        self.pools[block.pool].publish(block.id, block.key);
                    }
                    self.pools[block.pool].give_back(block.id);
                }
                pinned.into_iter().rev().for_each(|(pool, id)| self.pools[pool].give_back(id));
                self.waiting.wake_followers(sequence, usize::MAX, &self.pools);
            }
            Transfer::Save(blocks) => {
                self.disk.is_saving = false;
                blocks.into_iter().for_each(|block| self.pools[block.pool].give_back_unused(block.id));
            }
        }
    }

    pub fn keeps_prefixes_on_disk(&self) -> bool {
        self.limits.keeps_prefixes_on_disk
    }
}
