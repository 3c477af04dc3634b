//! Chunked prefill: shares out one step's token budget, and admits the waiting sequences that get some.
//!
//! Each decoding sequence gets its token. A quarter of the rest goes to the oldest prompts, so every prompt
//! ends in bounded time. What is left goes to the prompts with the fewest tokens to compute, so a short one
//! never waits for a long one to end.

use super::{
    Limits, Scheduler,
    blocks::Pools,
    disk::Disk,
    prefix::Salt,
    queue::{Queue, Shortage},
    sequence::{Running, Sequence},
    step::SequenceId,
};
use std::collections::{BTreeMap, HashSet};

/// The oldest prompts get one in so many of the tokens that decoding leaves.
const OLDEST_SHARE: usize = 4;
/// A step looks past at most so many waiting sequences that it cannot admit.
const MAX_PASSED_OVER: usize = 64;
/// A prompt that does not fit is looked up in the prefix cache again only now and then. On average, a step
/// looks up no more of its blocks than this.
const BLOCKS_LOOKED_UP_PER_STEP: usize = 64;
/// An admission carries all of a sequence's tokens and settings to each shard, however few it computes. Once
/// a step carries this many tokens' worth, a few megabytes, large admissions wait for the next.
pub const MAX_ADMISSION_SIZE: usize = 1 << 18;

/// The number of tokens that each sequence of a step may compute.
pub type Shares = BTreeMap<SequenceId, usize>;

enum Attempt {
    Admitted,
    /// It now follows a leader, waits for the disk, or has a later turn.
    Moved,
    Refused,
}

pub struct Dealer<'a> {
    limits: &'a Limits,
    pools: &'a mut Pools,
    disk: &'a mut Disk,
    free_slots: &'a mut Vec<u32>,
    waiting: &'a mut Queue,
    running: &'a mut BTreeMap<SequenceId, Running>,
    /// The running sequences that are in the middle of their prompts.
    prompts: Vec<SequenceId>,
    /// For each pool, the free blocks that the running sequences are about to need.
    reserved: Vec<usize>,
    /// The adapters of all the sequences that hold a slot.
    adapters: HashSet<Salt>,
    admission_size: usize,
    tokens_left: usize,
    shares: Shares,
}

impl<'a> Dealer<'a> {
    pub fn new(scheduler: &'a mut Scheduler) -> Self {
        let Scheduler { limits, pools, disk, free_slots, waiting, running, retired, .. } = scheduler;
        let mut reserved = vec![0; limits.pools.len()];
        running.values().for_each(|each| pools.reserve(&each.holding, each.admitted_len, &mut reserved));
        let prompts = running.values().filter(|each| each.prompt_left() > 0).map(|each| each.sequence.id);
        Self {
            prompts: prompts.collect(),
            adapters: running.values().chain(&*retired).filter_map(|each| each.sequence.adapter).collect(),
            tokens_left: limits.step_tokens,
            limits,
            pools,
            disk,
            free_slots,
            waiting,
            running,
            reserved,
            admission_size: 0,
            shares: Shares::new(),
        }
    }

    /// A quarantined sequence gets the step to itself.
    pub fn deal(mut self, suspect: Option<SequenceId>) -> Shares {
        if let Some(suspect) = suspect.or_else(|| self.admit_suspect()) {
            self.give(suspect, usize::MAX);
            return self.shares;
        }
        // A two-way run can take a whole step, and would never fit beside enough decoding sequences.
        if let Some(&oldest) = self.prompts.first() {
            self.give_in_turn(oldest, 0);
        }
        let decoding = self.running.values().filter(|each| each.prompt_left() == 0);
        for id in decoding.map(|each| each.sequence.id).collect::<Vec<_>>() {
            self.give(id, 1);
        }
        let oldest_is_stuck = self.serve_oldest();
        let max_admitted_len = if oldest_is_stuck { self.max_overtaking_len() } else { usize::MAX };
        self.serve_shortest(max_admitted_len);
        self.shares
    }

    fn admit_suspect(&mut self) -> Option<SequenceId> {
        loop {
            let id = self.waiting.oldest().filter(|oldest| oldest.sequence.is_quarantined())?.sequence.id;
            match self.admit(id) {
                Attempt::Admitted => return Some(id),
                Attempt::Moved => {}
                Attempt::Refused => return None,
            }
        }
    }

    /// Serves prompts in the order of their arrival. Returns whether the turn came to a waiting sequence
    /// that could not be admitted.
    fn serve_oldest(&mut self) -> bool {
        let for_the_shortest = self.tokens_left - self.tokens_left.div_ceil(OLDEST_SHARE);
        let mut prompts = self.prompts.clone().into_iter().peekable();
        let mut is_stuck = false;
        while self.tokens_left > for_the_shortest {
            let oldest = self.waiting.oldest().filter(|_| !is_stuck).map(|oldest| &oldest.sequence);
            if let Some(id) = prompts.next_if(|&id| oldest.is_none_or(|oldest| id < oldest.id)) {
                self.give_in_turn(id, self.tokens_left - for_the_shortest);
                continue;
            }
            let Some(oldest) = oldest else { break };
            let id = oldest.id;
            match self.admit_unless_suspect(id) {
                Attempt::Admitted => {
                    self.give_in_turn(id, self.tokens_left - for_the_shortest);
                    if !self.shares.contains_key(&id) {
                        break;
                    }
                }
                Attempt::Moved => {}
                Attempt::Refused => is_stuck = true,
            }
        }
        is_stuck
    }

    /// Short prompts may overtake a sequence that lacks blocks for as long as it would lack them without the
    /// overtakers. After that nobody may, or it could wait forever.
    fn max_overtaking_len(&mut self) -> usize {
        let id = self.waiting.oldest().expect("a sequence is stuck").sequence.id;
        let youngest = self.running.keys().next_back().map_or(id, |&youngest| youngest.max(id));
        let last_ahead = *self.waiting.ready_mut(id).last_ahead.get_or_insert(youngest);
        let ahead = self.running.range(..=last_ahead).map(|(_, each)| (&each.holding, each.admitted_len));
        let oldest = self.waiting.ready(id);
        match &oldest.shortage {
            Some(shortage) if !self.pools.would_fit_beside(ahead, &shortage.needs) => self.limits.step_tokens,
            // It only waits for the next step, in which it comes first.
            None if self.is_too_large(&oldest.sequence) => self.limits.step_tokens,
            _ => 0,
        }
    }

    /// Serves running and waiting prompts by how few tokens they have left to compute.
    fn serve_shortest(&mut self, max_admitted_len: usize) {
        let given = |id| self.shares.get(id).copied().unwrap_or(0);
        let mut prompts: Vec<_> =
            self.prompts.iter().map(|id| (self.running[id].prompt_left() - given(id), *id)).collect();
        prompts.sort_unstable();
        let mut prompts = prompts.into_iter().peekable();
        let mut last_tried = None;
        let mut passed_over = 0;
        while self.tokens_left > 0 {
            // Long prompts leave the last slot free, for a short one or for the oldest.
            let max_len = match self.free_slots.len() {
                _ if passed_over == MAX_PASSED_OVER => 0,
                0 => 0,
                1 => max_admitted_len.min(self.limits.step_tokens),
                _ => max_admitted_len,
            };
            let candidate = self.waiting.next_turn(last_tried).filter(|&(uncached, _)| uncached <= max_len);
            if let Some((_, id)) = prompts.next_if(|&turn| candidate.is_none_or(|other| turn < other)) {
                self.give(id, usize::MAX);
                continue;
            }
            let Some((_, id)) = candidate else { break };
            last_tried = candidate;
            match self.admit_unless_suspect(id) {
                Attempt::Admitted => {
                    self.give(id, usize::MAX);
                    // Its two-way run does not fit any more, and those of later turns are longer.
                    if !self.shares.contains_key(&id) {
                        passed_over = MAX_PASSED_OVER;
                    }
                }
                Attempt::Moved => {}
                Attempt::Refused => passed_over += 1,
            }
        }
    }

    /// Like [`Self::give`], but a sequence that is at a two-way run gets all of that, if the step has the room.
    fn give_in_turn(&mut self, id: SequenceId, max_tokens: usize) {
        let run = if self.shares.contains_key(&id) { 0 } else { self.running[&id].next_run_length() };
        self.give(id, max_tokens.max(run));
    }

    /// Raises a running sequence's share by at most `max_tokens`.
    fn give(&mut self, id: SequenceId, max_tokens: usize) {
        let running = &self.running[&id];
        let before = self.shares.get(&id).copied().unwrap_or(0);
        let share = running.next_positions(before + max_tokens.min(self.tokens_left)).len();
        if share > before || running.can_sample_kept_logits() {
            self.tokens_left -= share - before;
            self.shares.insert(id, share);
        }
    }

    /// A quarantined sequence shares no step with others.
    fn admit_unless_suspect(&mut self, id: SequenceId) -> Attempt {
        if self.waiting.ready(id).sequence.is_quarantined() { Attempt::Refused } else { self.admit(id) }
    }

    /// A sequence gets blocks for all its known tokens at once, and only if the running ones keep what they
    /// are about to need: else it would be computed only to be preempted.
    fn admit(&mut self, id: SequenceId) -> Attempt {
        let adapter = self.waiting.ready(id).sequence.adapter;
        let needs_adapter_slot = adapter.is_some_and(|adapter| !self.adapters.contains(&adapter));
        if self.free_slots.is_empty() || (needs_adapter_slot && self.adapters.len() >= self.limits.adapters) {
            return Attempt::Refused;
        }
        let waiting = self.waiting.ready_mut(id);
        if let Some(shortage) = &mut waiting.shortage
            && shortage.trusted_for > 0
            && !self.pools.can_supply(&shortage.needs, &self.reserved)
        {
            shortage.trusted_for -= 1;
            return Attempt::Refused;
        }
        if self.is_too_large(&self.waiting.ready(id).sequence) {
            return Attempt::Refused;
        }

        let waiting = self.waiting.ready(id);
        let keys = waiting.sequence.skippable();
        let cached = waiting.sequence.cached(self.pools);
        let uncached = waiting.sequence.tokens_after(cached.len());
        let is_short = uncached <= self.limits.step_tokens;
        if let Some((leader, common_blocks)) = self.leader_of(&waiting.sequence, cached.len(), is_short) {
            self.waiting.follow(id, leader, common_blocks);
            self.running.entry(leader).and_modify(|leader| leader.skips_snapshots = false);
            return Attempt::Moved;
        }
        if uncached > waiting.uncached {
            let sequence = self.waiting.remove(id).expect("it is in the queue");
            self.waiting.push(sequence, self.pools);
            return Attempt::Moved;
        }
        let needs = self.pools.needs(cached, waiting.sequence.tokens.len());
        if !self.pools.can_supply(&needs, &self.reserved) {
            let trusted_for = keys.len() / BLOCKS_LOOKED_UP_PER_STEP;
            self.waiting.ready_mut(id).shortage = Some(Shortage { needs, trusted_for });
            return Attempt::Refused;
        }
        let sequence = &mut self.waiting.ready_mut(id).sequence;
        if let Some(loader) = self.disk.begin_loading(sequence, self.pools, &self.reserved) {
            self.waiting.follow(id, loader, usize::MAX);
            return Attempt::Moved;
        }

        let sequence = self.waiting.remove(id).expect("it is in the queue");
        self.adapters.extend(adapter);
        self.admission_size += sequence.admission_size();
        let slot = self.free_slots.pop().expect("a slot is free");
        let mut running = Running::new(sequence, slot, self.pools);
        running.skips_snapshots = is_short && self.prompts.iter().any(|id| self.is_long(&self.running[id]));
        self.pools.reserve(&running.holding, running.admitted_len, &mut self.reserved);
        self.running.insert(id, running);
        self.prompts.push(id);
        Attempt::Admitted
    }

    /// A running sequence that is about to compute this one's next blocks, and how many blocks the two have
    /// in common. A short prompt does not wait for a long one: it is quicker to compute the blocks twice.
    fn leader_of(&self, sequence: &Sequence, cached: usize, is_short: bool) -> Option<(SequenceId, usize)> {
        let others = self.running.values().filter(|other| !(is_short && self.is_long(other)));
        let mut leaders = others.filter(|other| other.will_publish(sequence.skippable(), cached));
        leaders.next().map(|leader| (leader.sequence.id, leader.common_blocks(sequence.skippable())))
    }

    fn is_long(&self, running: &Running) -> bool {
        running.prompt_left() > self.limits.step_tokens
    }

    fn is_too_large(&self, sequence: &Sequence) -> bool {
        self.admission_size >= MAX_ADMISSION_SIZE && sequence.admission_size() > self.limits.step_tokens
    }
}
