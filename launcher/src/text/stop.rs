//! Finds stop strings in text that arrives in pieces.

use std::ops::Range;

pub struct StopStrings {
    strings: Vec<String>,
    /// Whether the match stays in the text, as on TGI's routes. Nothing then needs holding back.
    keep_match: bool,
    /// The longest end of the text so far that could begin a match.
    tail: String,
    /// The parts of `tail` that spell special tokens. They can match, but only whole, and are never sent.
    hidden: Vec<Range<usize>>,
    pub matched: Option<String>,
}

impl StopStrings {
    /// No string may be empty.
    pub fn new(strings: Vec<String>, keep_match: bool) -> Self {
        Self { strings, keep_match, tail: String::new(), hidden: Vec::new(), matched: None }
    }

    /// The text that may now be sent, and whether it ends at a match.
    pub fn push(&mut self, piece: &str) -> (String, bool) {
        let sent = if self.keep_match { self.tail.len() } else { 0 };
        self.tail += piece;
        let text = &self.tail;
        let is_edge = |at: &usize| !self.hidden.iter().any(|token| token.start < *at && *at < token.end);
        let starts = || text.char_indices().map(|(start, _)| start).filter(is_edge);
        let match_at = |start: usize| {
            let matching = self.strings.iter().filter(|stop| text[start..].starts_with(*stop));
            Some((start, matching.map(|stop| start + stop.len()).filter(is_edge).min()?))
        };
        if let Some((start, end)) = starts().find_map(match_at) {
            let last = self.shown(sent..if self.keep_match { end } else { start });
            self.matched = Some(text[start..end].into());
            self.forget(self.tail.len());
            return (last, true);
        }
        let may_begin = |&start: &usize| self.strings.iter().any(|stop| stop.starts_with(&text[start..]));
        let held_from = starts().find(may_begin).unwrap_or(text.len());
        let free = self.shown(sent..if self.keep_match { text.len() } else { held_from });
        self.forget(held_from);
        (free, false)
    }

    /// Like [`Self::push`], for a special token that the text leaves out. It counts if a string spells it.
    pub fn push_hidden(&mut self, spelling: &str) -> (String, bool) {
        if !self.strings.iter().any(|stop| stop.contains(spelling)) {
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
        let is_shown = |at: &usize| part.contains(at) && !self.hidden.iter().any(|token| token.contains(at));
        self.tail.char_indices().filter(|(at, _)| is_shown(at)).map(|(_, character)| character).collect()
    }

    /// Drops the tail's first `bytes`.
    fn forget(&mut self, bytes: usize) {
        self.tail.drain(..bytes);
        self.hidden.retain(|token| token.start >= bytes);
        self.hidden.iter_mut().for_each(|token| *token = token.start - bytes..token.end - bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    fn stream(stops: &[String], keep_match: bool, pieces: &[String]) -> (String, bool) {
        let (mut strings, mut sent) = (StopStrings::new(stops.to_vec(), keep_match), String::new());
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
        let mut strings = StopStrings::new(vec!["END".into()], false);
        assert_eq!(strings.push("the EN"), ("the ".into(), false));
        assert_eq!(strings.push("E"), ("EN".into(), false));
        assert_eq!(strings.push("NDing"), ("".into(), true));
    }

    #[test]
    fn a_special_token_matches_whole_and_is_never_sent() {
        for keep_match in [false, true] {
            let mut strings = StopStrings::new(vec!["a<s>b".into(), "s".into(), "<".into()], keep_match);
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
