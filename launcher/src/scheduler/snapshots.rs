//! Prefix caching for recurrent layers. Their state cannot be cut back to a prefix, so copies are kept where another
//! sequence is likely to start: where this one left a known prefix, at the end of its prompt, and at its answer's
//! latest block.

use super::{
    blocks::Holding,
    pool::{BlockId, Pool},
    prefix::{Key, Prefixes},
    step::Entry,
};

/// A long prompt that goes to the disk has one more snapshot, about so many tokens before its end. A later prompt
/// with another question about the same text starts there.
const QUESTION_TOKENS: usize = 96;
const MIN_LONG_PROMPT: usize = 1024;

pub struct Snapshots {
    block_tokens: usize,
    /// The positions within the prompt. The last is the highest.
    stops: [usize; 3],
    pub latest_of_answer: Option<Key>,
}

impl Snapshots {
    /// Other sequences began with the first `seen` blocks too.
    pub fn new(prefixes: &Prefixes, seen: usize, known: usize, goes_to_disk: bool) -> Self {
        let is_long = goes_to_disk && known >= prefixes.tokens_in(seen) + MIN_LONG_PROMPT;
        let before_question = if is_long { prefixes.within(known - QUESTION_TOKENS).len() } else { 0 };
        let stops = [seen, before_question, prefixes.within(known - 1).len()]
            .map(|blocks| prefixes.tokens_in(blocks));
        Self { block_tokens: prefixes.tokens_in(1), stops, latest_of_answer: None }
    }

    /// A state is copied between steps, so a chunk that starts here must end there.
    pub fn next_stop(&self, start: usize) -> Option<usize> {
        self.stops.into_iter().find(|&stop| stop > start)
    }

    /// How many draft tokens may follow `end` tokens. Accepted ones would skip the ends of blocks, where an answer's
    /// state is saved, so they stop short of every fourth.
    pub fn max_drafts(&self, end: usize) -> usize {
        (end + 1).next_multiple_of(4 * self.block_tokens) - end - 1
    }

    /// Takes a block for the state after `end` tokens, if that state is wanted and a block is available.
    pub fn reserve_at(&self, end: usize, states: &mut Pool, holding: &mut Holding) -> Option<BlockId> {
        let wanted =
            end.is_multiple_of(self.block_tokens) && (self.stops.contains(&end) || end > self.stops[2]);
        if !wanted || states.available() == 0 {
            return None;
        }
        let id = states.take();
        holding.snapshots.push(id);
        Some(id)
    }

    /// Publishes the snapshot that a computed entry has saved, and gives back the blocks that it used.
    pub fn record(&mut self, entry: &Entry, prefixes: &Prefixes, states: &mut Pool, holding: &mut Holding) {
        if let Some((id, &key)) = entry.save.zip(prefixes.within(entry.positions.end).last()) {
            states.publish(id, key);
            if entry.positions.end > self.stops[2]
                && let Some(earlier) = self.latest_of_answer.replace(key)
            {
                states.forget(&earlier);
            }
        }
        for id in entry.restore.into_iter().chain(entry.save) {
            holding.snapshots.retain(|&held| held != id);
            states.give_back(id);
        }
    }
}
