//! Finds stop strings in text that arrives in pieces.

use std::{ops::Range, sync::Arc};

/// A clone shares the strings, and goes on from the same place.
#[derive(Clone)]
pub struct StopStrings {
    strings: Arc<[StopString]>,
    /// For each string, how many of its bytes the text so far ends with.
    progress: Vec<usize>,
    /// Whether the match stays in the text, as on TGI's routes. Nothing then needs holding back.
    keep_match: bool,
    /// The longest end of the text so far that could begin a match.
    tail: String,
    /// The parts of `tail` that spell special tokens. They can match, but only whole, and are never sent.
    hidden: Vec<Range<usize>>,
    pub matched: Option<String>,
}

/// It is matched as Knuth, Morris and Pratt do, so a token costs the same however long the string is.
struct StopString {
    text: String,
    /// For the first so many bytes, the length of the longest shorter beginning that they end with.
    fallbacks: Vec<u32>,
}

impl StopString {
    fn new(text: &str) -> Self {
        let mut string = Self { text: text.into(), fallbacks: vec![0, 0] };
        for (length, byte) in text.bytes().enumerate().skip(1) {
            string.fallbacks.push(string.advance(string.fall_back(length), byte) as u32);
        }
        string
    }

    fn fall_back(&self, progress: usize) -> usize {
        self.fallbacks[progress] as usize
    }

    fn advance(&self, mut progress: usize, byte: u8) -> usize {
        while self.text.as_bytes().get(progress) != Some(&byte) {
            if progress == 0 {
                return 0;
            }
            progress = self.fall_back(progress);
        }
        progress + 1
    }
}

impl StopStrings {
    /// No string may be empty.
    pub fn new<'a>(strings: impl IntoIterator<Item = &'a String>, keep_match: bool) -> Self {
        let strings: Arc<[_]> = strings.into_iter().map(|text| StopString::new(text)).collect();
        let progress = vec![0; strings.len()];
        Self { strings, progress, keep_match, tail: String::new(), hidden: Vec::new(), matched: None }
    }

    /// The text that may now be sent, and whether it ends at a match.
    pub fn push(&mut self, piece: &str) -> (String, bool) {
        let old_length = self.tail.len();
        let sent = if self.keep_match { old_length } else { 0 };
        self.tail += piece;
        let length = self.tail.len();
        let is_edge = |at: usize| !self.hidden.iter().any(|token| token.start < at && at < token.end);
        let (mut earliest, mut held_from) = (None, length);
        for (string, progress) in self.strings.iter().zip(&mut self.progress) {
            for (end, byte) in (old_length + 1..).zip(piece.bytes()) {
                *progress = string.advance(*progress, byte);
                let start = end - *progress;
                if *progress == string.text.len() && is_edge(start) && is_edge(end) {
                    earliest = Some(earliest.unwrap_or((start, end)).min((start, end)));
                }
            }
            while !is_edge(length - *progress) {
                *progress = string.fall_back(*progress);
            }
            held_from = held_from.min(length - *progress);
        }
        if let Some((start, end)) = earliest {
            let last = self.shown(sent..if self.keep_match { end } else { start });
            self.matched = Some(self.tail[start..end].into());
            self.forget(length);
            return (last, true);
        }
        let free = self.shown(sent..if self.keep_match { length } else { held_from });
        self.forget(held_from);
        (free, false)
    }

    /// Like [`Self::push`], for a special token that the text leaves out. It counts if a string spells it.
    pub fn push_hidden(&mut self, spelling: &str) -> (String, bool) {
        if !self.strings.iter().any(|stop| stop.text.contains(spelling)) {
            return (String::new(), false);
        }
        self.hidden.push(self.tail.len()..self.tail.len() + spelling.len());
        self.push(spelling)
    }

    /// The text that was held back for a match that never came.
    pub fn release(&mut self) -> String {
        let held = if self.keep_match { String::new() } else { self.shown(0..self.tail.len()) };
        self.forget(self.tail.len());
        held
    }

    /// This part of the tail, without its special tokens.
    fn shown(&self, part: Range<usize>) -> String {
        let is_shown = |at: usize| !self.hidden.iter().any(|token| token.contains(&(part.start + at)));
        let characters = self.tail.get(part.clone()).unwrap_or_default().char_indices();
        characters.filter(|&(at, _)| is_shown(at)).map(|(_, character)| character).collect()
    }

    /// Drops the tail's first `bytes`.
    fn forget(&mut self, bytes: usize) {
        self.tail.drain(..bytes);
        if self.tail.is_empty() {
            self.progress.fill(0);
        }
        self.hidden.retain(|token| token.start >= bytes);
        self.hidden.iter_mut().for_each(|token| *token = token.start - bytes..token.end - bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    fn stream(stops: &[String], keep_match: bool, pieces: &[String]) -> (String, bool) {
        let (mut strings, mut sent) = (StopStrings::new(stops, keep_match), String::new());
        for piece in pieces {
            let (text, stopped) = strings.push(piece);
            sent += &text;
            if stopped {
                return (sent, true);
            }
        }
        (sent + &strings.release(), false)
    }

    #[test]
    fn only_what_could_begin_a_match_is_held_back() {
        let mut strings = StopStrings::new(&["END".into()], false);
        assert_eq!(strings.push("the EN"), ("the ".into(), false));
        assert_eq!(strings.push("E"), ("EN".into(), false));
        assert_eq!(strings.push("NDing"), ("".into(), true));
    }

    #[test]
    fn a_special_token_matches_whole_and_is_never_sent() {
        for keep_match in [false, true] {
            let mut strings = StopStrings::new(&["a<s>b".into(), "s".into(), "<".into()], keep_match);
            let mut sent = String::new();
            for piece in ["a", "<s>", "c", "</s>", "a", "<s>", "b"] {
                let (text, stopped) =
                    if piece.len() > 1 { strings.push_hidden(piece) } else { strings.push(piece) };
                assert_eq!(stopped, piece == "b");
                sent += &text;
            }
            assert_eq!(sent, if keep_match { "acab" } else { "ac" });
            assert_eq!(strings.matched.unwrap(), "a<s>b");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_stream_ends_at_the_earliest_match(
            stops in vec("[abé]{1,4}", 0..4),
            pieces in vec("[abé🙂]{0,3}", 0..8),
            keep_match: bool,
        ) {
            let first_match = (1..=pieces.len()).find_map(|count| {
                let text = pieces[..count].concat();
                let (start, stop) = stops.iter().filter_map(|stop| Some((text.find(stop)?, stop))).min()?;
                Some((text[..start].to_owned() + if keep_match { stop } else { "" }, true))
            });
            prop_assert_eq!(stream(&stops, keep_match, &pieces), first_match.unwrap_or((pieces.concat(), false)));
        }
    }
}
