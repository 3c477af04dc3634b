//! Decides who runs in each step, with how many tokens and in which blocks.
//!
//! A synchronous state machine with no I/O and no clock. It owns every sequence's state, so whatever the
//! shards hold can be thrown away and computed again.

mod blocks;
mod guess;
mod pool;
mod prefix;
mod rotary;
mod sequence;
mod snapshots;
mod step;
#[cfg(test)]
mod tests;

use blocks::Pools;
pub use pool::{Kind, PoolSpec};
pub use prefix::Salt;
pub use rotary::RotaryLimit;
use sequence::{Running, Sequence};
use std::collections::VecDeque;
pub use step::*;

/// With a second step waiting on the shards, they never idle through a round trip.
const MOST_IN_FLIGHT: u64 = 2;
/// More sequences make each round longer, so a step has fewer.
const MOST_TOKENS_OF_ROUNDS: usize = 32;

#[derive(Clone, Debug)]
pub struct Limits {
    /// Waiting and running together.
    pub requests: usize,
    pub sequences: usize,
    pub step_tokens: usize,
    pub pools: Vec<PoolSpec>,
    /// A step costs a read of the offloaded weights however few its tokens, so steps should be few and full.
    pub offloaded: bool,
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
}

pub struct Scheduler {
    limits: Limits,
    pools: Pools,
    free_slots: Vec<u32>,
    waiting: VecDeque<Sequence>,
    /// Oldest first.
    running: Vec<Running>,
    /// Ended, but named by a step in flight.
    retired: Vec<Running>,
    planned_steps: u64,
    recorded_steps: u64,
    chunks: u64,
    preemptions: u64,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self {
            pools: Pools::new(&limits.pools, limits.step_tokens),
            free_slots: (0..limits.sequences as u32).rev().collect(),
            limits,
            waiting: VecDeque::new(),
            running: Vec::new(),
            retired: Vec::new(),
            planned_steps: 0,
            recorded_steps: 0,
            chunks: 0,
            preemptions: 0,
        }
    }

    pub fn submit(&mut self, id: SequenceId, request: Request) -> Result<(), Refusal> {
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
        self.waiting.push_back(Sequence::new(id, request, block_tokens, guesses, self.limits.rotary));
        Ok(())
    }

    /// No later step names the sequence, and no later event is for it.
    pub fn cancel(&mut self, id: SequenceId) {
        self.waiting.retain(|sequence| sequence.id != id);
        if let Some(index) = self.index_of(id) {
            self.retire(index);
        }
    }

    /// Gives a sequence under a grammar the mask for its next token.
    pub fn allow(&mut self, id: SequenceId, mask: Mask) {
        let running = self.running.iter_mut().map(|running| &mut running.sequence);
        if let Some(sequence) = running.chain(&mut self.waiting).find(|sequence| sequence.id == id) {
            sequence.mask = Some(mask);
        }
    }

    /// The next step, unless there is nothing to do until one in flight has been recorded.
    pub fn plan(&mut self) -> Option<Step> {
        // A step that is planned early misses whoever arrives meanwhile.
        if self.in_flight() == if self.limits.offloaded { 1 } else { MOST_IN_FLIGHT } {
            return None;
        }
        // A guess starts from the latest token, and nobody knows where its step ends.
        if self.in_flight() > 0 && self.running.iter().any(Running::has_guess) {
            return None;
        }
        if self.in_flight() > 0 && (self.rounds() > 1 || self.running.iter().any(|running| running.runs_on)) {
            return None;
        }
        if self.running.iter().any(|running| running.awaits_its_window(&self.pools)) {
            return None;
        }
        // These cannot be in two steps at once, so a second step would only split them into two batches.
        let all_guided = self.running.iter().all(|running| running.sequence.is_guided);
        if self.in_flight() > 0 && all_guided && self.admissible().is_none() {
            return None;
        }
        while !self.grow_running() {
            // A step in flight may free blocks, and its tokens must be known before anyone is set back.
            if self.in_flight() > 0 {
                return None;
            }
            self.preempt_youngest();
        }
        // A crash is only a suspect's own if no other step is in flight.
        if self.in_flight() > 0 && self.admissible().is_some_and(|at| self.waiting[at].is_quarantined()) {
            return None;
        }
        self.admit();

        let number = self.planned_steps + 1;
        let shares = self.shares();
        let planned: usize = shares.iter().map(|(_, positions)| positions.len()).sum();
        let mut spare = (self.limits.step_tokens - planned).min(self.limits.outputs - shares.len());
        let (mut entries, rounds) = (Vec::new(), self.rounds());
        for (index, positions) in shares {
            let running = &mut self.running[index];
            let max_lookahead = running.max_computed - positions.end;
            let mut guesses = running.guess(spare.min(self.limits.shortcuts.guesses).min(max_lookahead));
            let mut further = (rounds - 1).min(running.tokens_left().saturating_sub(1)).min(max_lookahead);
            if !self.pools.grow(&mut running.holding, positions.end + guesses.len() + further) {
                (guesses, further) = (Vec::new(), 0);
            }
            spare -= guesses.len();
            entries.push(running.plan(positions, guesses, further, number, &mut self.pools));
        }
        if entries.is_empty() {
            return None;
        }
        self.planned_steps = number;
        self.chunks += entries.iter().filter(|entry| entry.part == Part::Chunk).count() as u64;
        Some(Step { number, entries })
    }

    /// Takes the oldest step in flight, with one outcome for each of its entries.
    pub fn record(&mut self, step: Step, outcomes: Vec<Outcome>) -> Vec<(SequenceId, Event)> {
        assert_eq!((step.number, step.entries.len()), (self.recorded_steps + 1, outcomes.len()));
        self.recorded_steps = step.number;
        let mut events = Vec::new();
        for (entry, outcome) in step.entries.iter().zip(outcomes) {
            // The sequence may have ended since the step was planned.
            let Some(index) = self.index_of(entry.sequence) else { continue };
            let new = match outcome {
                Ok(produced) => self.running[index].record(entry, produced),
                Err(cause) => vec![Event::Failed(cause)],
            };
            self.running[index].publish(entry, &mut self.pools);
            if new.last().is_some_and(Event::is_last) {
                self.retire(index);
            } else if self.running[index].has_outgrown_its_rotary() {
                self.recompute(index);
            }
            events.extend(new.into_iter().map(|event| (entry.sequence, event)));
        }
        self.release_retired();
        events
    }

    /// The shards have died with these steps in flight. Everything becomes uncomputed; a sequence that
    /// has now crashed them twice by itself fails.
    pub fn restart(&mut self, lost: Vec<Step>) -> Vec<(SequenceId, Event)> {
        self.recorded_steps = self.planned_steps;
        self.release_retired();
        (self.planned_steps, self.recorded_steps) = (0, 0);
        let mut events = Vec::new();
        while let Some(running) = self.running.pop() {
            let mut sequence = self.release(running);
            let entries = || lost.iter().flat_map(|step| &step.entries);
            let own: Vec<_> = entries().filter(|entry| entry.sequence == sequence.id).collect();
            if let Some((first, last)) = own.first().zip(own.last())
                && sequence.blame(first.positions.start..last.positions.end, own.len() == entries().count())
            {
                let cause = "a shard crashed twice on this request while it ran alone";
                events.push((sequence.id, Event::Failed(cause.into())));
            } else {
                self.waiting.push_front(sequence);
            }
        }
        self.pools = Pools::new(&self.limits.pools, self.limits.step_tokens);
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
        }
    }

    /// Deals the step's tokens to the running sequences, oldest first. The youngest are the ones in
    /// the middle of a prompt, so decoding comes first. A quarantined sequence gets the step to itself.
    fn shares(&self) -> Vec<(usize, std::ops::Range<usize>)> {
        let alone = self.running.iter().position(|running| running.sequence.is_quarantined());
        let mut budget = self.limits.step_tokens;
        let mut shares = Vec::new();
        for index in alone.map_or(0..self.running.len(), |index| index..index + 1) {
            let positions = self.running[index].next_positions(budget);
            if !positions.is_empty() {
                budget -= positions.len();
                shares.push((index, positions));
            }
        }
        shares
    }

    /// Above 1 only while all just decode, and nobody waits for the step's end.
    fn rounds(&self) -> usize {
        let plain = self.running.iter().all(Running::only_decodes) && !self.pools.has_states();
        if !plain || self.running.is_empty() || !self.waiting.is_empty() {
            return 1;
        }
        (MOST_TOKENS_OF_ROUNDS.min(self.limits.step_tokens) / self.running.len()).clamp(1, self.limits.rounds)
    }

    fn grow_running(&mut self) -> bool {
        let mut shares = self.shares().into_iter();
        shares.all(|(index, positions)| self.pools.grow(&mut self.running[index].holding, positions.end))
    }

    fn preempt_youngest(&mut self) {
        let youngest = self.running.pop().expect("only a running sequence can lack blocks");
        let sequence = self.release(youngest);
        self.waiting.push_front(sequence);
        self.preemptions += 1;
    }

    /// The sequence starts over with other rotary frequencies. No step in flight names it, since it could
    /// not be planned any further.
    fn recompute(&mut self, index: usize) {
        let outgrown = self.running.remove(index);
        let mut sequence = self.release(outgrown);
        sequence.salt_for_rotary();
        self.waiting.push_front(sequence);
    }

    /// The place in the queue of the next to run: first come, first served. A sequence gets blocks for all its
    /// known tokens at once, and only if a block is left for everyone already running: else it would be computed
    /// only to be preempted. One whose next block another is computing waits to share it, and lets others pass.
    fn admissible(&self) -> Option<usize> {
        if self.free_slots.is_empty() || self.running.iter().any(|running| running.sequence.is_quarantined())
        {
            return None;
        }
        for (place, next) in self.waiting.iter().enumerate() {
            let (keys, running) = (next.skippable(), &self.running);
            let cached = self.pools.cached(keys);
            if !running.iter().any(|other| other.will_publish(keys, cached.len())) {
                return self.pools.has_room(cached, next.tokens.len(), running.len()).then_some(place);
            }
        }
        None
    }

    fn admit(&mut self) {
        let mut planned: usize = self.shares().iter().map(|(_, positions)| positions.len()).sum();
        let first_new = self.running.len();
        while let Some(place) = self.admissible()
            && if self.waiting[place].is_quarantined() {
                self.running.len() == first_new
            } else {
                planned < self.limits.step_tokens
            }
            && let Some((slot, sequence)) = self.free_slots.pop().zip(self.waiting.remove(place))
        {
            let running = Running::new(sequence, slot, &mut self.pools);
            planned += running.next_positions(self.limits.step_tokens).len();
            self.running.push(running);
        }
    }

    fn retire(&mut self, index: usize) {
        self.retired.push(self.running.remove(index));
        self.release_retired();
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
        running.sequence
    }

    fn in_flight(&self) -> u64 {
        self.planned_steps - self.recorded_steps
    }

    fn index_of(&self, id: SequenceId) -> Option<usize> {
        self.running.iter().position(|running| running.sequence.id == id)
    }
}
