//! Some models' rotary frequencies depend on a sequence's length, and with them every cached key.

use super::prefix::Salt;

/// Sequences of up to so many tokens all have the same frequencies.
#[derive(Clone, Copy, Debug)]
pub enum RotaryLimit {
    /// Longer ones share a second set, so a sequence that outgrows the limit is computed again.
    Longrope(usize),
    /// A longer prompt has its own length's. Each token of an answer has those of the length up to it.
    Dynamic(usize),
}

impl RotaryLimit {
    /// The length whose frequencies the first tokens get, if they are computed while `known` are known.
    pub(super) fn length(self, prompt_len: usize, known: usize) -> usize {
        match self {
            Self::Longrope(_) => known,
            Self::Dynamic(_) => prompt_len,
        }
    }

    /// What keeps the blocks of a sequence that starts with this length's frequencies apart from others'.
    pub(super) fn salt(self, length: usize) -> Option<Salt> {
        match self {
            Self::Longrope(limit) => (length > limit).then(|| Salt::new(0, "long rotary factors", ())),
            Self::Dynamic(limit) => (length > limit).then(|| Salt::new(0, "rotary length", length)),
        }
    }

    /// How many tokens can be computed after an admission with so many.
    pub(super) fn max_computed(self, admitted: usize) -> usize {
        match self {
            Self::Longrope(limit) if admitted <= limit => limit,
            _ => usize::MAX,
        }
    }
}
