//! Ends a thinking that has used up its tokens, by leaving the model nothing to write but the closer.

use super::{ExpectedReply, Reader, Symbol};
use std::{collections::VecDeque, sync::Arc};

#[derive(Clone)]
pub struct Budget {
    /// Absent once the thinking is over.
    reader: Option<Reader>,
    left: usize,
    /// The closer's tokens that are still to come.
    closer: VecDeque<u32>,
}

impl Budget {
    pub fn of(expected: &ExpectedReply) -> Option<Self> {
        let format = &expected.format;
        let closer = format.vocabulary.encode(&format.thinking.as_ref()?.close.written(), false).ok()?;
        let left = expected.thinking_budget?.saturating_sub(closer.len());
        Some(Self { reader: Some(expected.reader()), left, closer: closer.into() })
    }

    /// Takes the token just written, and narrows the mask for the next.
    pub fn narrow(&mut self, token: u32, mask: Arc<[u8]>) -> Arc<[u8]> {
        let Some(reader) = &mut self.reader else { return mask };
        let vocabulary = &reader.expected().format.vocabulary;
        let symbols = match vocabulary.is_special(token) {
            true => vec![Symbol::Token(token)],
            false => vocabulary.token_text(token).chars().map(Symbol::Char).collect(),
        };
        let reading = reader.push(symbols, false);
        self.left = self.left.saturating_sub(reading.thought_tokens);
        let is_due = self.left == 0 && reader.is_thinking();
        if !reading.calls.is_empty() {
            self.reader = None;
        }
        let place = |id: u32| (id as usize / 8, 1 << (id % 8));
        // In the middle of a character, the closer has to wait.
        let is_allowed = |id: &mut u32| {
            let (byte, bit) = place(*id);
            is_due && mask.get(byte).is_some_and(|bits| bits & bit != 0)
        };
        let Some((byte, bit)) = self.closer.pop_front_if(is_allowed).map(place) else { return mask };
        (0..mask.len()).map(|at| if at == byte { bit } else { 0 }).collect()
    }
}
