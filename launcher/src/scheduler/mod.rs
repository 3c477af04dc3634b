//! Continuous batching: decides which sequences run in each step, with how many tokens and in which KV cache blocks.
//!
//! The scheduler is a synchronous state machine with no I/O and no clock. It owns every sequence's state, so whatever
//! the shards hold can be thrown away and computed again. [`Scheduler::plan`] is the place to start reading.
//!
//! | File | Does |
//! |---|---|
//! | `shares.rs` | Chunked prefill, and admission |
//! | `blocks.rs`, `pool.rs` | The block tables of paged attention |
//! | `prefix.rs`, `snapshots.rs` | Prefix caching |
//! | `disk.rs` | The prefix cache on disk |
//! | `lookahead.rs` | What speculative decoding and multi-step decoding have in common |
//! | `speculation.rs`, `depth.rs`, `ngram.rs` | Speculative decoding |
//! | `overlap.rs` | When two steps may be in flight |
//! | `two_way.rs` | Tokens that must share a step |

mod blocks;
mod depth;
mod disk;
mod lookahead;
mod masks;
mod ngram;
mod overlap;
mod pool;
mod prefix;
mod queue;
mod rotary;
mod sequence;
mod shares;
mod snapshots;
mod speculation;
mod step;
#[cfg(test)]
mod tests;
mod two_way;

use blocks::Pools;
pub use depth::Expectation;
use depth::Tuner;
use disk::Disk;
pub use disk::{StoredBlock, Transfer};
pub use lookahead::Lookahead;
pub use pool::{Kind, PoolSpec};
pub use prefix::Salt;
use queue::Queue;
pub use rotary::RotaryLimit;
use sequence::{Running, Sequence};
use shares::{Dealer, Shares};
pub use speculation::Speculation;
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ops::Range,
};
pub use step::*;
pub use two_way::TwoWayRuns;

#[derive(Clone, Debug)]
pub struct Limits {
    /// The maximum number of sequences, waiting and running together.
    pub requests: usize,
    /// The maximum number of running sequences.
    pub sequences: usize,
    /// The maximum number of different LoRA adapters among them.
    pub adapters: usize,
    /// The token budget of one step.
    pub step_tokens: usize,
    pub pools: Vec<PoolSpec>,
    /// A step costs a read of the offloaded weights however few its tokens, so steps should be few and full.
    pub offloaded: bool,
    /// Whether a step may be queued behind a chunk of a prompt. A GPU would otherwise idle while its host
    /// prepares the step. On a CPU it would gain next to nothing, and a new request would wait for both.
    pub queues_behind_chunks: bool,
    /// The rows of logits in one step: one for each sequence, and one for each draft token.
    pub outputs: usize,
    /// The maximum number of forward passes in one step. 1 turns multi-step decoding off.
    pub max_decode_steps: usize,
    pub speculation: Option<Speculation>,
    pub prefix_caching: bool,
    pub keeps_prefixes_on_disk: bool,
    pub rotary: Option<RotaryLimit>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub waiting: usize,
    pub running: usize,
    pub blocks: usize,
    pub blocks_in_use: usize,
    pub chunks: u64,
    pub preemptions: u64,
    pub late_masks: u64,
}

pub struct Scheduler {
    limits: Limits,
    pools: Pools,
    disk: Disk,
    free_slots: Vec<u32>,
    /// The slots that have been freed since the last step was planned.
    freed_slots: Vec<u32>,
    waiting: Queue,
    /// The running sequences, oldest first.
    running: BTreeMap<SequenceId, Running>,
    /// The sequences that have ended, but that a step in flight still names.
    retired: Vec<Running>,
    /// Present until the masks that follow the latest step are settled: the sequences that still lack theirs.
    awaited_masks: Option<HashSet<SequenceId>>,
    tuner: Option<Tuner>,
    planned_steps: u64,
    recorded_steps: u64,
    chunks: u64,
    preemptions: u64,
    late_masks: u64,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self {
            pools: Pools::new(&limits.pools, limits.step_tokens),
            disk: Disk::default(),
            free_slots: (0..limits.sequences as u32).rev().collect(),
            freed_slots: Vec::new(),
            tuner: limits.speculation.and_then(|each| Some(Tuner::new(each.tuning?, each.max_tokens))),
            limits,
            waiting: Queue::default(),
            running: BTreeMap::new(),
            retired: Vec::new(),
            awaited_masks: None,
            planned_steps: 0,
            recorded_steps: 0,
            chunks: 0,
            preemptions: 0,
            late_masks: 0,
        }
    }

    /// `settings_size` is what its sampling settings add to an admission, counted in tokens.
    pub fn submit(&mut self, id: SequenceId, request: Request, settings_size: usize) -> Result<(), Refusal> {
        let computed = request.prompt.len() + request.max_new_tokens.saturating_sub(1);
        let fits =
            self.pools.could_ever_hold(computed) && request.two_way.longest() <= self.limits.step_tokens;
        if request.prompt.is_empty() || !fits {
            return Err(Refusal::Impossible);
        }
        if self.waiting.len() + self.running.len() >= self.limits.requests {
            return Err(Refusal::Overloaded);
        }
        let block_tokens = self.pools.shareable_block_tokens().filter(|_| self.limits.prefix_caching);
        let Limits { speculation, rotary, .. } = self.limits;
        let sequence = Sequence::new(id, request, settings_size, block_tokens, speculation, rotary);
        self.enqueue(sequence);
        Ok(())
    }

    /// Drops a sequence. No later step names it, and no later event is for it.
    pub fn cancel(&mut self, id: SequenceId) {
        self.waiting.remove(id);
        self.retire(id);
    }

    /// The next step, unless there is nothing to do until one in flight has been recorded.
    pub fn plan(&mut self) -> Option<Step> {
        self.choose_depths();
        if !self.may_plan() {
            return None;
        }
        while !self.continue_running() {
            // A step in flight may free blocks, and its tokens must be known before anyone is preempted.
            if self.in_flight() > 0 || self.disk.holds_blocks() {
                return None;
            }
            self.preempt_youngest();
        }
        let shares = self.admit_and_share_tokens();
        if shares.is_empty() {
            return None;
        }
        Some(self.build_step(shares))
    }

    /// Records the oldest step in flight, with one outcome for each of its entries.
    pub fn record(&mut self, step: Step, outcomes: Vec<Outcome>) -> Vec<(SequenceId, Event)> {
        assert_eq!((step.number, step.entries.len()), (self.recorded_steps + 1, outcomes.len()));
        self.recorded_steps = step.number;
        let mut events = Vec::new();
        for (entry, outcome) in step.entries.iter().zip(outcomes) {
            let id = entry.sequence;
            // The sequence may have ended since the step was planned.
            let Some(running) = self.running.get_mut(&id) else { continue };
            let new = match outcome {
                Ok(produced) => running.record(entry, produced),
                Err(cause) => vec![Event::Failed(cause)],
            };
            let published_before = running.published;
            running.publish(entry, &mut self.pools);
            if self.limits.keeps_prefixes_on_disk {
                self.disk.note_computed(running, entry, published_before, &self.pools);
            }
            self.waiting.wake_followers(id, running.published, &self.pools);
            if new.last().is_some_and(Event::is_last) {
                self.retire(id);
            } else if running.has_outgrown_its_rotary() {
                self.recompute(id);
            }
            events.extend(new.into_iter().map(|event| (id, event)));
        }
        self.release_retired();
        events
    }

    /// The shards have died with these steps in flight. Everything becomes uncomputed; a sequence that
    /// has now crashed them twice by itself fails. No transfer may be open.
    pub fn restart(&mut self, lost: Vec<Step>) -> Vec<(SequenceId, Event)> {
        let mut lost_positions: HashMap<SequenceId, Range<usize>> = HashMap::new();
        for entry in lost.iter().flat_map(|step| &step.entries) {
            lost_positions.entry(entry.sequence).or_insert(entry.positions.clone()).end = entry.positions.end;
        }
        let ran_alone = lost_positions.len() == 1;

        self.recorded_steps = self.planned_steps;
        self.release_retired();
        let interrupted = std::mem::take(&mut self.running).into_values();
        let interrupted: Vec<_> = interrupted.map(|running| self.release(running)).collect();
        self.pools = Pools::new(&self.limits.pools, self.limits.step_tokens);
        self.planned_steps = 0;
        self.recorded_steps = 0;
        self.awaited_masks = None;
        self.freed_slots.clear();

        let mut events = Vec::new();
        for mut sequence in interrupted {
            let positions = lost_positions.remove(&sequence.id);
            let is_the_cause = positions.is_some_and(|positions| sequence.blame(positions, ran_alone));
            if is_the_cause {
                let cause = "a shard crashed twice on this request while it ran alone";
                events.push((sequence.id, Event::Failed(cause.into())));
            } else {
                self.enqueue(sequence);
            }
        }
        events
    }

    pub fn counts(&self) -> Counts {
        Counts {
            waiting: self.waiting.len(),
            running: self.running.len(),
            blocks: self.pools.total(),
            blocks_in_use: self.pools.in_use(),
            chunks: self.chunks,
            preemptions: self.preemptions,
            late_masks: self.late_masks,
        }
    }

    /// The first stage of a plan: gives each running sequence the blocks for the largest share that it could get.
    /// Returns whether there were enough.
    fn continue_running(&mut self) -> bool {
        let suspect = self.running_suspect();
        for (&id, running) in &mut self.running {
            let may_run = suspect.is_none_or(|suspect| suspect == id);
            let end = running.next_positions(self.limits.step_tokens).end;
            if may_run && !self.pools.grow(&mut running.holding, end) {
                return false;
            }
        }
        true
    }

    /// The second stage: frees the blocks of the youngest sequence, which is computed again when its turn comes.
    fn preempt_youngest(&mut self) {
        let (_, youngest) = self.running.pop_last().expect("only a running sequence can lack blocks");
        let sequence = self.release(youngest);
        self.waiting.push(sequence, &self.pools);
        self.preemptions += 1;
    }

    /// The third stage: divides the step's token budget, and admits the waiting sequences that get a share.
    fn admit_and_share_tokens(&mut self) -> Shares {
        let suspect = self.running_suspect();
        Dealer::new(self).deal(suspect)
    }

    /// Makes an entry of each share, with whatever lookahead still fits.
    fn build_step(&mut self, shares: Shares) -> Step {
        self.planned_steps += 1;
        let mut lookaheads = lookahead::Planner::new(self, &shares);
        let mut entries = Vec::new();
        for (id, share) in shares {
            let running = self.running.get_mut(&id).expect("only a running sequence has a share");
            let positions = running.next_positions(share);
            let lookahead = lookaheads.reserve(running, &positions, &mut self.pools);
            let entry = running.plan(positions, lookahead, self.planned_steps, &mut self.pools);
            if entry.mask_follows {
                self.awaited_masks.get_or_insert_default().insert(id);
            }
            if entry.part == Part::Chunk {
                self.chunks += 1;
            }
            entries.push(entry);
        }
        Step { number: self.planned_steps, entries, freed_slots: std::mem::take(&mut self.freed_slots) }
    }

    /// The running sequence that must run alone, because the shards have crashed on it.
    fn running_suspect(&self) -> Option<SequenceId> {
        self.running.iter().find(|(_, running)| running.sequence.is_quarantined()).map(|(&id, _)| id)
    }

    /// The sequence starts over with other rotary frequencies. No step in flight names it, since it could
    /// not be planned past its limit.
    fn recompute(&mut self, id: SequenceId) {
        let outgrown = self.running.remove(&id).expect("it is running");
        let mut sequence = self.release(outgrown);
        sequence.salt_for_rotary();
        self.waiting.push(sequence, &self.pools);
    }

    fn retire(&mut self, id: SequenceId) {
        let Some(running) = self.running.remove(&id) else { return };
        if let Some(awaited) = &mut self.awaited_masks {
            awaited.remove(&id);
        }
        if running.last_step <= self.recorded_steps {
            self.release(running);
        } else {
            self.waiting.wake_followers(id, usize::MAX, &self.pools);
            self.retired.push(running);
        }
    }

    fn release_retired(&mut self) {
        let recorded = self.recorded_steps;
        let unnamed: Vec<_> = self.retired.extract_if(.., |running| running.last_step <= recorded).collect();
        for running in unnamed {
            self.release(running);
        }
    }

    fn release(&mut self, running: Running) -> Sequence {
        if self.limits.keeps_prefixes_on_disk {
            self.disk.note_end(&running, &self.pools);
        }
        self.pools.release(running.holding);
        self.free_slots.push(running.slot);
        self.freed_slots.push(running.slot);
        self.waiting.wake_followers(running.sequence.id, usize::MAX, &self.pools);
        running.sequence
    }

    fn in_flight(&self) -> u64 {
        self.planned_steps - self.recorded_steps
    }
}
