//! Ends a thinking that has used up its tokens, by leaving the model nothing to write but the closer.

use super::{Reader, Thinking};
use crate::text::Vocabulary;
use std::{collections::VecDeque, sync::Arc};

#[derive(Clone)]
pub struct Budget {
    vocabulary: Arc<Vocabulary>,
    reader: Reader,
    left: usize,
    /// The closer's tokens that are still to come.
    closer: VecDeque<u32>,
}

impl Budget {
    pub fn of(thinking: Thinking, vocabulary: &Arc<Vocabulary>) -> Option<Self> {
        let budget = thinking.budget?;
        let closer = vocabulary.encode(thinking.style.closer(), false).ok()?;
        Some(Self {
            vocabulary: vocabulary.clone(),
            reader: Reader::new(thinking),
            left: budget.saturating_sub(closer.len()),
            closer: closer.into(),
        })
    }

    /// Takes the token just written, and narrows the mask for the next.
    pub fn narrow(&mut self, token: u32, mask: Arc<[u8]>) -> Arc<[u8]> {
        let spent = self.reader.push(&self.vocabulary.token_text(token), false).thought_tokens;
        self.left = self.left.saturating_sub(spent);
        let place = |id: u32| (id as usize / 8, 1 << (id % 8));
        // In the middle of a character, the closer has to wait.
        let is_due = |id: &mut u32| {
            let (byte, bit) = place(*id);
            self.left == 0 && self.reader.is_thinking() && mask.get(byte).is_some_and(|bits| bits & bit != 0)
        };
        let Some((byte, bit)) = self.closer.pop_front_if(is_due).map(place) else { return mask };
        (0..mask.len()).map(|at| if at == byte { bit } else { 0 }).collect()
    }
}
