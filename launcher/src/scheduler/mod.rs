//! Decides who runs in each step, with how many tokens and in which blocks.
//!
//! A synchronous state machine with no I/O and no clock. It owns every sequence's state, so whatever the
//! shards hold can be thrown away and computed again.

mod blocks;
mod masks;
mod ngram;
mod pool;
mod prefix;
mod queue;
mod rotary;
mod sequence;
mod shares;
mod snapshots;
mod step;
#[cfg(test)]
mod tests;

use blocks::Pools;
pub use pool::{Kind, PoolSpec};
pub use prefix::Salt;
use queue::Queue;
pub use rotary::RotaryLimit;
use sequence::{Running, Sequence};
use shares::Dealer;
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ops::Range,
};
pub use step::*;

/// With a second step waiting on the shards, they never idle through a round trip.
const MAX_IN_FLIGHT: u64 = 2;
/// More sequences make each round longer, so a step has fewer.
const MAX_TOKENS_OF_ROUNDS: usize = 32;

#[derive(Clone, Debug)]
pub struct Limits {
    /// Waiting and running together.
    pub requests: usize,
    pub sequences: usize,
    pub step_tokens: usize,
    pub pools: Vec<PoolSpec>,
    /// A step costs a read of the offloaded weights however few its tokens, so steps should be few and full.
    pub offloaded: bool,
    /// Whether a step may be queued behind a chunk of a prompt. A GPU would otherwise idle while its host
    /// prepares the step. On a CPU it would gain next to nothing, and a new request would wait for both.
    pub queues_behind_chunks: bool,
    /// The most tokens that one step samples and guesses together.
    pub outputs: usize,
    /// The most tokens that a decode step samples for a sequence, one after another.
    pub rounds: usize,
    pub shortcuts: Shortcuts,
    pub rotary: Option<RotaryLimit>,
}

/// Ways to save work that change no answer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shortcuts {
    pub prefix_caching: bool,
    /// The most for one sequence in one step.
    pub guesses: usize,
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
    free_slots: Vec<u32>,
    /// The slots that have been freed since the last step was planned.
    freed_slots: Vec<u32>,
    waiting: Queue,
    /// Oldest first.
    running: BTreeMap<SequenceId, Running>,
    /// Ended, but named by a step in flight.
    retired: Vec<Running>,
    /// Present until the masks that follow the latest step are settled: the sequences that still lack theirs.
    awaited_masks: Option<HashSet<SequenceId>>,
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
            free_slots: (0..limits.sequences as u32).rev().collect(),
            freed_slots: Vec::new(),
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
        if request.prompt.is_empty() || !self.pools.could_ever_hold(computed) {
            return Err(Refusal::Impossible);
        }
        if self.waiting.len() + self.running.len() >= self.limits.requests {
            return Err(Refusal::Overloaded);
        }
        let Shortcuts { prefix_caching, guesses } = self.limits.shortcuts;
        let block_tokens = self.pools.shareable_block_tokens().filter(|_| prefix_caching);
        // A recurrent state cannot take a wrong guess back.
        let guesses = guesses > 0 && !self.pools.has_states();
        let sequence = Sequence::new(id, request, settings_size, block_tokens, guesses, self.limits.rotary);
        self.waiting.push(sequence, &self.pools);
        Ok(())
    }

    /// No later step names the sequence, and no later event is for it.
    pub fn cancel(&mut self, id: SequenceId) {
        self.waiting.remove(id);
        self.retire(id);
    }

    /// The next step, unless there is nothing to do until one in flight has been recorded.
    pub fn plan(&mut self) -> Option<Step> {
        if self.in_flight() > 0 && !self.may_overlap() {
            return None;
        }
        while !self.grow_running() {
            // A step in flight may free blocks, and its tokens must be known before anyone is set back.
            if self.in_flight() > 0 {
                return None;
            }
            self.preempt_youngest();
        }
        let suspect = self.running_suspect();
        let shares = Dealer::new(self).deal(suspect);
        if shares.is_empty() {
            return None;
        }

        self.planned_steps += 1;
        let planned: usize = shares.values().sum();
        let mut spare = (self.limits.step_tokens - planned).min(self.limits.outputs - shares.len());
        let (mut entries, rounds) = (Vec::new(), self.rounds());
        for (id, share) in shares {
            let running = self.running.get_mut(&id).expect("only a running sequence has a share");
            let positions = running.next_positions(share);
            let max_lookahead = running.max_computed - positions.end;
            let mut guesses = running.guess(spare.min(self.limits.shortcuts.guesses).min(max_lookahead));
            let mut further = (rounds - 1).min(running.tokens_left().saturating_sub(1)).min(max_lookahead);
            if !self.pools.grow(&mut running.holding, positions.end + guesses.len() + further) {
                (guesses, further) = (Vec::new(), 0);
            }
            spare -= guesses.len();
            entries.push(running.plan(positions, guesses, further, self.planned_steps, &mut self.pools));
        }
        for entry in entries.iter().filter(|entry| entry.mask_follows) {
            self.awaited_masks.get_or_insert_default().insert(entry.sequence);
        }
        self.chunks += entries.iter().filter(|entry| entry.part == Part::Chunk).count() as u64;
        Some(Step { number: self.planned_steps, entries, freed_slots: std::mem::take(&mut self.freed_slots) })
    }

    /// Takes the oldest step in flight, with one outcome for each of its entries.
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
            running.publish(entry, &mut self.pools);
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
    /// has now crashed them twice by itself fails.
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
        (self.planned_steps, self.recorded_steps) = (0, 0);
        self.awaited_masks = None;
        self.freed_slots.clear();

        let mut events = Vec::new();
        for mut sequence in interrupted {
            if lost_positions
                .remove(&sequence.id)
                .is_some_and(|positions| sequence.blame(positions, ran_alone))
            {
                let cause = "a shard crashed twice on this request while it ran alone";
                events.push((sequence.id, Event::Failed(cause.into())));
            } else {
                self.waiting.push(sequence, &self.pools);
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

    /// Whether a step may be planned while another is in flight.
    fn may_overlap(&self) -> bool {
        // A step that is planned early misses whoever arrives meanwhile.
        let max_in_flight = if self.limits.offloaded { 1 } else { MAX_IN_FLIGHT };
        self.in_flight() < max_in_flight
            // Until its masks are settled, nobody knows which tokens the step in flight will sample.
            && self.awaited_masks.is_none()
            && self.rounds() == 1
            && !self.running.values().any(|running| running.awaits_its_step(&self.limits, &self.pools))
            // A crash is only a suspect's own if no other step is in flight.
            && !self.waiting.oldest().is_some_and(|oldest| oldest.sequence.is_quarantined())
    }

    fn running_suspect(&self) -> Option<SequenceId> {
        self.running.iter().find(|(_, running)| running.sequence.is_quarantined()).map(|(&id, _)| id)
    }

    /// Above 1 only while all just decode, and nobody waits for the step's end.
    fn rounds(&self) -> usize {
        let plain = self.running.values().all(Running::only_decodes) && !self.pools.has_states();
        if !plain || self.running.is_empty() || !self.waiting.is_empty() {
            return 1;
        }
        (MAX_TOKENS_OF_ROUNDS.min(self.limits.step_tokens) / self.running.len()).clamp(1, self.limits.rounds)
    }

    /// Gives each sequence that may run the blocks for the largest share that it could get.
    fn grow_running(&mut self) -> bool {
        let suspect = self.running_suspect();
        let mut may_run =
            self.running.iter_mut().filter(|(id, _)| suspect.is_none_or(|suspect| suspect == **id));
        may_run.all(|(_, running)| {
            let end = running.next_positions(self.limits.step_tokens).end;
            self.pools.grow(&mut running.holding, end)
        })
    }

    fn preempt_youngest(&mut self) {
        let (_, youngest) = self.running.pop_last().expect("only a running sequence can lack blocks");
        let sequence = self.release(youngest);
        self.waiting.push(sequence, &self.pools);
        self.preemptions += 1;
    }

    /// The sequence starts over with other rotary frequencies. No step in flight names it, since it could
    /// not be planned any further.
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
