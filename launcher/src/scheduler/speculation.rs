//! Speculative decoding: which sequences get draft tokens in the next step, and what is learnt from each step.

use super::{
    Lookahead, Outcome, Part, Produced, Scheduler, Step,
    depth::{Expectation, Fading, Timing},
    ngram::NgramProposer,
};
use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Speculation {
    /// For one sequence in one step.
    pub max_tokens: usize,
    /// Whether the shards have a proposer. Otherwise n-grams draft.
    pub in_shards: bool,
    /// Present under `--speculate auto`.
    pub tuning: Option<Expectation>,
}

/// One sequence's part in speculative decoding.
#[derive(Default)]
pub struct Drafter {
    /// Absent if the shards propose, or nobody does.
    ngrams: Option<NgramProposer>,
    /// The most draft tokens that its next step may have.
    depth: usize,
    acceptance: Fading,
    /// The tokens that have come since its latest step with drafts, or all of them.
    unseen: usize,
    /// Whether its latest step had drafts.
    is_warm: bool,
}

impl Drafter {
    pub fn new(speculation: Option<Speculation>, prompt: &[u32]) -> Self {
        let ngrams = speculation.filter(|each| !each.in_shards).map(|_| NgramProposer::new(prompt));
        Self { ngrams, unseen: prompt.len(), ..Self::default() }
    }

    pub fn has_draft(&self) -> bool {
        self.depth > 0 && self.ngrams.as_ref().is_none_or(NgramProposer::has_draft)
    }

    /// Whether it has drafts whatever its next token is.
    pub fn always_drafts(&self) -> bool {
        self.depth > 0 && self.ngrams.is_none()
    }

    pub fn draft(&self, tokens: &[u32], max_len: usize) -> Lookahead {
        let count = max_len.min(self.depth);
        match &self.ngrams {
            Some(ngrams) => Lookahead::Draft(ngrams.propose(tokens, count)),
            None => Lookahead::Propose(count),
        }
    }

    /// Is told of each new token, which is the last of these.
    pub fn follow(&mut self, tokens: &[u32]) {
        self.unseen += 1;
        if let Some(ngrams) = &mut self.ngrams {
            ngrams.follow(tokens);
        }
    }

    pub fn learn(&mut self, produced: &Produced) {
        if let Some(ngrams) = self.ngrams.as_mut().filter(|_| produced.accepted > 0 || produced.rejected) {
            ngrams.learn(produced.accepted);
        }
    }
}

impl Scheduler {
    pub(super) fn choose_depths(&mut self) {
        let Some(speculation) = self.limits.speculation else { return };
        let load = self.running.len();
        for sequence in self.running.values_mut().map(|running| &mut running.sequence) {
            sequence.drafter.depth = match &self.tuner {
                // Its drafts may be what the shards crashed on.
                _ if sequence.is_quarantined() => 0,
                Some(tuner) => tuner.depth(sequence.drafter.acceptance, load),
                None => speculation.max_tokens,
            };
        }
    }

    /// Tells `--speculate auto` how the oldest step in flight went, before that is recorded.
    pub fn measure(&mut self, step: &Step, outcomes: &[Outcome], took: Duration) {
        let Some(tuner) = &mut self.tuner else { return };
        let mut timing = Timing { load: step.entries.len(), drafts: 0, is_warm: true, took };
        let (mut is_typical, mut passes, mut unseen) = (true, 1, 0);
        for (entry, outcome) in step.entries.iter().zip(outcomes) {
            let (Some(running), Ok(produced)) = (self.running.get_mut(&entry.sequence), outcome) else {
                is_typical = false;
                continue;
            };
            let drafter = &mut running.sequence.drafter;
            tuner.note_verdicts(&mut drafter.acceptance, produced.accepted, produced.rejected);
            is_typical &= entry.part == Part::Decode && !entry.positions.is_empty();
            if let Lookahead::MultiStep(extra_steps) = entry.lookahead {
                passes = passes.max(1 + extra_steps as u32);
            }
            timing.drafts += produced.proposed;
            timing.is_warm &= produced.proposed == 0 || drafter.is_warm || drafter.ngrams.is_some();
            drafter.is_warm = produced.proposed > 0;
            if drafter.is_warm {
                drafter.unseen = 0;
            }
            unseen += drafter.unseen;
        }
        if is_typical && timing.load == self.running.len() {
            tuner.note_time(Timing { took: took / passes, ..timing }, unseen);
        }
    }
}
