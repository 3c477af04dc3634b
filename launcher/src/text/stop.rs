//! Finds stop strings in text that arrives in pieces.

pub struct StopStrings {
    strings: Vec<String>,
    /// Whether the match stays in the text, as on TGI's routes. Nothing then needs holding back.
    keep_match: bool,
    /// The longest end of the text so far that could begin a match.
    tail: String,
    pub matched: Option<String>,
}

impl StopStrings {
    /// No string may be empty.
    pub fn new(strings: Vec<String>, keep_match: bool) -> Self {
        Self { strings, keep_match, tail: String::new(), matched: None }
    }

    /// The text that may now be sent, and whether it ends at a match.
    pub fn push(&mut self, piece: &str) -> (String, bool) {
        let sent = if self.keep_match { self.tail.len() } else { 0 };
        let text = std::mem::take(&mut self.tail) + piece;
        let matches =
            self.strings.iter().filter_map(|stop| text.find(stop).map(|start| (start, start + stop.len())));
        if let Some((start, end)) = matches.min() {
            self.matched = Some(text[start..end].into());
            return (text[sent..if self.keep_match { end } else { start }].into(), true);
        }
        let may_begin = |&start: &usize| self.strings.iter().any(|stop| stop.starts_with(&text[start..]));
        let held_from = text.char_indices().map(|(start, _)| start).find(may_begin).unwrap_or(text.len());
        self.tail = text[held_from..].into();
        (text[sent..if self.keep_match { text.len() } else { held_from }].into(), false)
    }

    /// The text that was held back for a match that never came.
    pub fn release(&mut self) -> String {
        if self.keep_match { String::new() } else { std::mem::take(&mut self.tail) }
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
