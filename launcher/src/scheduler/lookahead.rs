//! Lookahead: an entry reserves N positions past its known tokens, and its step returns from 1 to N + 1 tokens.
//!
//! Speculative decoding and multi-step decoding are both that, and neither changes an answer. The rest of the
//! scheduler only asks a [`Lookahead`] for its length. So another source of tokens is one more variant:
//! [`Planner::propose`] chooses it, and `driver/wire.rs` sends it.

use super::{Scheduler, blocks::Pools, sequence::Running, shares::Shares};
use std::ops::Range;

/// The tokens that one multi-step decode may sample, over all its sequences. More sequences make each forward pass
/// longer, so there are fewer passes.
const MAX_MULTI_STEP_TOKENS: usize = 32;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Lookahead {
    #[default]
    None,
    /// Speculative decoding. One forward pass verifies these draft tokens, and samples one more token for each
    /// that it accepts.
    Draft(Vec<u32>),
    /// The same, with up to so many draft tokens that the shards' own proposer makes.
    Propose(usize),
    /// Multi-step decoding. So many more times, the shards compute the token just sampled and sample another,
    /// with no round trip in between.
    MultiStep(usize),
}

impl Lookahead {
    /// The number of positions that it reserves.
    pub fn len(&self) -> usize {
        match self {
            Self::None => 0,
            Self::Draft(tokens) => tokens.len(),
            Self::Propose(count) | Self::MultiStep(count) => *count,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many of its positions hold draft tokens. Each takes a row of the step, and may be rejected.
    pub fn draft_len(&self) -> usize {
        match self {
            Self::Draft(_) | Self::Propose(_) => self.len(),
            Self::None | Self::MultiStep(_) => 0,
        }
    }
}

/// Gives each entry of one step its lookahead, out of what the step's known tokens leave.
pub struct Planner {
    /// The rows of the step that are still free for draft tokens.
    spare_rows: usize,
    extra_steps: usize,
}

impl Planner {
    pub fn new(scheduler: &Scheduler, shares: &Shares) -> Self {
        let limits = &scheduler.limits;
        let spare_tokens = limits.step_tokens - shares.values().sum::<usize>();
        let spare_outputs = limits.outputs - shares.len();
        Self { spare_rows: spare_tokens.min(spare_outputs), extra_steps: scheduler.decode_steps() - 1 }
    }

    /// Reserves KV cache blocks for a lookahead after these positions. If they are lacking, the entry does without.
    pub fn reserve(
        &mut self,
        running: &mut Running,
        positions: &Range<usize>,
        pools: &mut Pools,
    ) -> Lookahead {
        let start = positions.end;
        // An entry that only samples from kept logits has no forward pass.
        let lookahead = if positions.is_empty() { Lookahead::None } else { self.propose(running, start) };
        if !pools.grow(&mut running.holding, start + lookahead.len()) {
            return Lookahead::None;
        }
        self.spare_rows -= lookahead.draft_len();
        lookahead
    }

    fn propose(&self, running: &Running, start: usize) -> Lookahead {
        // The step samples one token anyway, and the answer's last token is never computed.
        let max_len = running.tokens_left().saturating_sub(1).min(running.max_computed - start);
        let lookahead = if running.has_draft() {
            running.draft(max_len.min(self.spare_rows))
        } else {
            Lookahead::MultiStep(max_len.min(self.extra_steps))
        };
        if lookahead.is_empty() { Lookahead::None } else { lookahead }
    }
}

impl Scheduler {
    /// How many forward passes the next step runs. It is above 1 only while every sequence just decodes, and no
    /// request waits for the step's end.
    pub(super) fn decode_steps(&self) -> usize {
        let all_decode = !self.running.is_empty() && self.running.values().all(Running::only_decodes);
        if !all_decode || !self.waiting.is_empty() || self.pools.has_states() {
            return 1;
        }
        let max_tokens = MAX_MULTI_STEP_TOKENS.min(self.limits.step_tokens);
        (max_tokens / self.running.len()).clamp(1, self.limits.max_decode_steps)
    }
}
