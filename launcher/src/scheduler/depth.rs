//! `--speculate auto`: chooses how many draft tokens each sequence gets, down to none.
//!
//! If each draft token is accepted with chance `p`, a step with `k` of them gives `1 + p + ... + p^k` tokens. It takes
//! `1 + cost * k` times as long as a plain step. The depth is the `k` with the best quotient. `p` is measured for each
//! sequence, and `cost` for each load, which is the number of running sequences.

use std::time::Duration;

/// With more running sequences, none gets draft tokens. A step is then hardly bound by memory any longer.
pub const MAX_LOAD: usize = 16;
/// A smaller gain is within the error of the estimates.
const MIN_GAIN: f64 = 1.05;
/// While nobody drafts, trials may take this share of the time. They find out whether drafts have begun to pay.
const TRIAL_SHARE: f64 = 0.01;
/// The first step of a trial lets the proposer catch up, and the second is measured.
const TRIAL_STEPS: u32 = 2;
/// After so many steps with drafts, a plain one is timed again.
const STEPS_BETWEEN_PLAIN: u32 = 48;

/// What is expected before anything has been measured.
#[derive(Clone, Copy, Debug)]
pub struct Expectation {
    pub acceptance: f64,
    /// The time that the proposer takes for one token, as a share of a plain step.
    pub proposer_cost: f64,
    /// About so many rows make a step take twice as long as one row does.
    pub free_rows: f64,
    /// How many plain steps are timed at first. Where they take seconds, one is steady enough.
    pub plain_samples: u32,
}

/// A quotient of two sums, in which old terms fade.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fading {
    above: f64,
    below: f64,
}

impl Fading {
    /// The sums remember about the latest `memory` of `below`.
    fn add(&mut self, above: f64, below: f64, memory: f64) {
        let kept = (1.0 - 1.0 / memory).powf(below);
        *self = Self { above: self.above * kept + above, below: self.below * kept + below };
    }

    /// The quotient, drawn towards `prior` as if that had been seen `weight` times.
    fn towards(self, prior: f64, weight: f64) -> f64 {
        (self.above + prior * weight) / (self.below + weight)
    }
}

#[derive(Clone, Copy, Default)]
struct Load {
    /// In seconds.
    plain_step: f64,
    plain_samples: u32,
    steps_since_plain: u32,
    /// The time beyond a plain step's, in plain steps, over the mean depth.
    cost: Fading,
    /// Whether the latest step with drafts took a time that was far from the expected one.
    was_surprised: bool,
}

/// A step in which every running sequence computed one known token.
pub struct Timing {
    pub load: usize,
    pub drafts: usize,
    /// Whether every sequence with drafts also had some in its step before, so that nothing was caught up on.
    pub is_warm: bool,
    pub took: Duration,
}

pub struct Tuner {
    expected: Expectation,
    max_depth: usize,
    /// Of all sequences. It is what a new one starts from.
    acceptance: Fading,
    loads: [Load; MAX_LOAD],
    /// The seconds that trials may yet take.
    credit: f64,
    trial_steps_left: u32,
}

impl Tuner {
    pub fn new(expected: Expectation, max_depth: usize) -> Self {
        let loads = [Load::default(); MAX_LOAD];
        Self { expected, max_depth, acceptance: Fading::default(), loads, credit: 0.0, trial_steps_left: 0 }
    }

    /// The depth for a sequence with this record, among `load` running ones.
    pub fn depth(&self, own: Fading, load: usize) -> usize {
        let Some(known) = self.loads.get(load - 1) else { return 0 };
        if known.plain_samples < self.expected.plain_samples || known.steps_since_plain >= STEPS_BETWEEN_PLAIN
        {
            return 0;
        }
        let chance = own.towards(self.acceptance.towards(self.expected.acceptance, 2.0), 12.0);
        let cost = self.cost(load);
        let (mut best, mut best_gain, mut tokens) = (0, MIN_GAIN, 1.0);
        for depth in 1..=self.max_depth {
            tokens = 1.0 + chance * tokens;
            let gain = tokens / (1.0 + cost * depth as f64);
            if gain > best_gain {
                (best, best_gain) = (depth, gain);
            }
        }
        best.max(usize::from(self.trial_steps_left > 0))
    }

    /// What one more draft token for every sequence costs, in plain steps.
    fn cost(&self, load: usize) -> f64 {
        let Expectation { proposer_cost, free_rows, .. } = self.expected;
        let rows = load as f64 / free_rows;
        let prior = proposer_cost + rows.powi(2).min(1.0);
        self.loads[load - 1].cost.towards(prior, 2.0).max(0.0)
    }

    /// Notes that so many of a sequence's draft tokens were right, and whether the next was then wrong.
    pub fn note_verdicts(&mut self, own: &mut Fading, accepted: usize, rejected: bool) {
        let verdicts = (accepted + usize::from(rejected)) as f64;
        own.add(accepted as f64, verdicts, 48.0);
        self.acceptance.add(accepted as f64, verdicts, 256.0);
    }

    /// `unseen` counts the running sequences' tokens that the proposer would have to catch up on.
    pub fn note_time(&mut self, Timing { load, drafts, is_warm, took }: Timing, unseen: usize) {
        if load > MAX_LOAD {
            return;
        }
        let (seconds, cost) = (took.as_secs_f64(), self.cost(load));
        let known = &mut self.loads[load - 1];
        if drafts == 0 {
            // A step that something else held up says little about the next ones.
            let seconds =
                if known.plain_samples == 0 { seconds } else { seconds.min(1.5 * known.plain_step) };
            known.plain_samples = known.plain_samples.saturating_add(1);
            known.plain_step += (seconds - known.plain_step) / f64::from(known.plain_samples.min(4));
            known.steps_since_plain = 0;
        } else {
            known.steps_since_plain += 1;
        }
        let plain = known.plain_step;
        if drafts > 0 && is_warm && plain > 0.0 {
            let depth = drafts as f64 / load as f64;
            let is_surprise = !(0.5..2.0).contains(&(seconds / plain / (1.0 + cost * depth)));
            if is_surprise && !known.was_surprised {
                // Plain steps may have changed too, as they do when the page cache fills or empties.
                known.plain_samples = 0;
            } else {
                known.cost.add((seconds / plain - 1.0).min(2.0 * depth), depth, 64.0);
            }
            known.was_surprised = is_surprise;
        }

        if self.trial_steps_left > 0 {
            self.trial_steps_left -= 1;
            self.credit -= (seconds - plain).max(0.0);
        } else if drafts == 0 {
            self.credit += TRIAL_SHARE * seconds;
            let catching_up = unseen as f64 * self.expected.proposer_cost / self.expected.free_rows;
            if self.credit >= plain * (catching_up + f64::from(TRIAL_STEPS) * self.cost(load)) {
                self.trial_steps_left = TRIAL_STEPS;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXPECTED: Expectation =
        Expectation { acceptance: 0.7, proposer_cost: 0.1, free_rows: 12.0, plain_samples: 3 };

    /// Runs 2,000 steps on a made-up machine, and gives the tokens for each plain step's time.
    fn gain(tuner: &mut Tuner, load: usize, chance: f64, cost: f64) -> f64 {
        let (mut own, mut was_drafting) = (Fading::default(), false);
        let (mut tokens, mut time, mut luck) = (0, 0.0, 0.0);
        for _ in 0..2000 {
            let depth = tuner.depth(own, load);
            let mut is_right = || {
                luck = (luck + 0.618_034) % 1.0;
                luck < chance
            };
            let accepted = (0..depth).take_while(|_| is_right()).count();
            tuner.note_verdicts(&mut own, accepted, accepted < depth);
            let took = 1.0 + cost * depth as f64;
            let is_warm = std::mem::replace(&mut was_drafting, depth > 0);
            tuner.note_time(
                Timing { load, drafts: depth * load, is_warm, took: Duration::from_secs_f64(took) },
                0,
            );
            (tokens, time) = (tokens + 1 + accepted, time + took);
        }
        tokens as f64 / time
    }

    #[test]
    fn a_good_and_cheap_draft_goes_deep() {
        assert!(gain(&mut Tuner::new(EXPECTED, 24), 1, 0.95, 0.03) > 7.0);
    }

    #[test]
    fn a_draft_that_is_wrong_or_too_dear_costs_next_to_nothing() {
        for (load, chance, cost) in [(1, 0.0, 0.15), (1, 0.8, 1.2), (16, 0.8, 1.0)] {
            assert!(gain(&mut Tuner::new(EXPECTED, 8), load, chance, cost) > 0.98, "{load} {chance} {cost}");
        }
    }

    #[test]
    fn a_machine_that_becomes_slower_is_timed_anew() {
        let mut tuner = Tuner::new(Expectation { plain_samples: 1, ..EXPECTED }, 8);
        let timing =
            |drafts, seconds| Timing { load: 1, drafts, is_warm: true, took: Duration::from_secs(seconds) };
        tuner.note_time(timing(0, 1), 0);
        let before = tuner.depth(Fading::default(), 1);
        tuner.note_time(timing(before, 7), 0);
        assert_eq!(tuner.depth(Fading::default(), 1), 0);
        tuner.note_time(timing(0, 5), 0);
        assert_eq!(tuner.depth(Fading::default(), 1), before);
    }

    #[test]
    fn trials_find_that_drafts_pay_again_or_against_expectation() {
        let mut tuner = Tuner::new(EXPECTED, 8);
        gain(&mut tuner, 1, 0.0, 0.1);
        assert!(gain(&mut tuner, 1, 0.9, 0.1) > 2.0);
        assert!(gain(&mut tuner, 16, 0.9, 0.1) > 2.0);
        assert_eq!(tuner.depth(Fading::default(), MAX_LOAD + 1), 0);
    }
}
