//! Turns tokens into text as they come.
//!
//! A token's text depends on its neighbours: it may hold part of a character, and some tokenizers strip
//! the first token's space. So each is decoded in a window with those before it.

use super::Vocabulary;
use std::{char::REPLACEMENT_CHARACTER, sync::Arc};

/// Enough to reach back to the start of any character.
const MAX_CONTEXT: usize = 8;
/// A window grows while its text ends in part of a character. Past this many tokens, its start is let go.
const MAX_WINDOW: usize = 32;

pub struct Decoder {
    vocabulary: Arc<Vocabulary>,
    window: Vec<u32>,
    /// How much of the window is only context, whose text is out.
    context: usize,
    /// The part of the window's text that is out.
    emitted: String,
}

impl Decoder {
    /// The text will read as a continuation of the tokens `before`.
    pub fn new(vocabulary: Arc<Vocabulary>, before: &[u32]) -> Self {
        let whole_characters = |count| {
            let window = &before[before.len() - count..];
            let text = vocabulary.decode(window);
            (!text.contains(REPLACEMENT_CHARACTER)).then(|| (window.to_vec(), text))
        };
        let (window, emitted) =
            (1..=before.len().min(MAX_CONTEXT)).find_map(whole_characters).unwrap_or_default();
        Self { vocabulary, context: window.len(), window, emitted }
    }

    /// The text that this token completes.
    pub fn push(&mut self, id: u32) -> String {
        if self.vocabulary.token_length(id) == 0 {
            return String::new();
        }
        self.window.push(id);
        let text = self.vocabulary.decode(&self.window);
        // A replacement character at the end may be the first bytes of a real one.
        let settled = text.trim_end_matches(REPLACEMENT_CHARACTER);
        if settled.len() == text.len() {
            return self.flush_text(&text);
        }
        let new = settled.strip_prefix(&self.emitted).unwrap_or_default();
        self.emitted += new;
        if self.window.len() > MAX_WINDOW { new.to_owned() + &self.slide(&text) } else { new.into() }
    }

    /// Shortens the window, and gives the replacement characters that can no longer become real ones: all but the last.
    fn slide(&mut self, text: &str) -> String {
        let but_last = |text: &str| text.strip_suffix(REPLACEMENT_CHARACTER).unwrap_or(text).to_owned();
        let certain = but_last(text.strip_prefix(&self.emitted).unwrap_or_default());
        self.window.drain(..self.window.len() - MAX_CONTEXT);
        self.context = MAX_CONTEXT - 1;
        self.emitted = but_last(&self.vocabulary.decode(&self.window));
        certain
    }

    /// Whatever is held back, with replacement characters for bytes that never became a character.
    pub fn flush(&mut self) -> String {
        self.flush_text(&self.vocabulary.decode(&self.window))
    }

    fn flush_text(&mut self, text: &str) -> String {
        let new = match text.strip_prefix(&self.emitted) {
            Some(new) => new.to_owned(),
            // With byte fallback, a stray byte spoils the whole run of bytes that it joins.
            None => self.vocabulary.decode(&self.window[self.context..]),
        };
        // Tokens without text are no context: the next one's space would be stripped.
        let own_text = self.vocabulary.decode(&self.window[self.context..]);
        if own_text.is_empty() {
            self.emitted = text.into();
        } else {
            self.window.drain(..self.context);
            self.emitted = own_text;
        }
        self.context = self.window.len();
        new
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::tests::{byte_level, sentencepiece};
    use proptest::{prelude::*, test_runner::RngSeed};

    fn streamed(vocabulary: &Arc<Vocabulary>, before: &[u32], ids: &[u32]) -> Vec<String> {
        let mut decoder = Decoder::new(vocabulary.clone(), before);
        let mut pieces: Vec<_> = ids.iter().map(|&id| decoder.push(id)).collect();
        pieces.push(decoder.flush());
        pieces
    }

    #[test]
    fn a_continuation_keeps_its_space_and_a_partial_character_waits() {
        let vocabulary = sentencepiece();
        let ids = vocabulary.encode("a é", false).unwrap();
        assert_eq!(streamed(&vocabulary, &[3], &ids), [" a", " ", "", "é", ""]);
        assert_eq!(streamed(&vocabulary, &[], &ids[..3]), ["a", " ", "", "\u{fffd}"]);
    }

    #[test]
    fn a_run_of_broken_characters_keeps_the_window_short() {
        let vocabulary = byte_level();
        let [lead, rest] = vocabulary.encode("é", false).unwrap()[..] else { panic!("it has two bytes") };
        for run in [vec![lead], vec![rest], vec![256, rest, lead], vec![999]] {
            let (ids, mut decoder) = (run.repeat(200), Decoder::new(vocabulary.clone(), &[]));
            let mut text = String::new();
            for &id in ids.iter().chain([&rest]) {
                text += &decoder.push(id);
                assert!(decoder.window.len() <= MAX_WINDOW);
            }
            assert_eq!(text + &decoder.flush(), vocabulary.decode(&[ids, vec![rest]].concat()));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_joined_stream_is_the_text(prompt in "[ab é日]{0,4}", answer in "[ab é日🙂\n\u{fffd}]{0,12}") {
            for vocabulary in [sentencepiece(), byte_level()] {
                let [before, ids] = [&prompt, &answer].map(|text| vocabulary.encode(text, false).unwrap());
                let whole = vocabulary.decode(&before) + &streamed(&vocabulary, &before, &ids).concat();
                prop_assert_eq!(whole, vocabulary.decode(&[before, ids].concat()));
            }
        }

        #[test]
        fn any_bytes_stream_as_they_decode_whole(ids in prop::collection::vec(0..260u32, 0..24)) {
            let vocabulary = byte_level();
            prop_assert_eq!(streamed(&vocabulary, &[], &ids).concat(), vocabulary.decode(&ids));
        }
    }
}
