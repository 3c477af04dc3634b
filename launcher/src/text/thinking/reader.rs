//! Splits a model's text into thinking and answer, as it arrives. Where it is cut makes no difference.

use super::{LABEL, Phase, Style, Thinking, harmony};
use std::mem::take;

#[derive(Default)]
pub struct Split {
    pub thought: String,
    pub answer: String,
    /// How many tokens have now turned out to be thinking, its markers included.
    pub thought_tokens: usize,
}

#[derive(Clone)]
pub struct Reader {
    style: Style,
    phase: Phase,
    held: String,
    /// Tokens that may yet turn out to open the thinking.
    unplaced: usize,
    /// White space that counts only if more thinking follows. Absent until some has come.
    pause: Option<String>,
}

impl Reader {
    pub fn new(Thinking { style, phase, .. }: Thinking) -> Self {
        Self { style, phase, held: String::new(), unplaced: 0, pause: None }
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.phase, Phase::Labelling | Phase::Thinking)
    }

    /// Takes one token's text.
    pub fn push(&mut self, piece: &str, last: bool) -> Split {
        self.held += piece;
        self.unplaced += 1;
        let (mut split, mut has_thought) = (Split::default(), self.is_thinking());
        while let Some(next) = self.advance(&mut split, last) {
            if let Some(pause) = self.pause.as_mut().filter(|_| self.phase == Phase::Thinking) {
                *pause = "\n".into();
            }
            self.phase = next;
            has_thought |= self.is_thinking();
        }
        if has_thought {
            split.thought_tokens = take(&mut self.unplaced);
        } else if self.phase != Phase::Undecided {
            self.unplaced = 0;
        }
        split
    }

    /// Passes on what is settled. Gives the next phase, if this one has ended.
    fn advance(&mut self, split: &mut Split, last: bool) -> Option<Phase> {
        let (opener, closer) = (self.style.opener(), self.style.closer());
        match (self.phase, self.style) {
            (Phase::Undecided, Style::Harmony) => self.read_header(split, last),
            (Phase::Undecided, _) => self.read_opener(last),
            (Phase::Labelling, _) if LABEL.starts_with(&self.held) => None,
            (Phase::Labelling, _) => {
                self.held = self.held.strip_prefix(LABEL).unwrap_or(&self.held).into();
                Some(Phase::Thinking)
            }
            (Phase::Closed, _) => {
                self.held = self.held.trim_start_matches('\n').into();
                (!self.held.is_empty()).then_some(Phase::Answering)
            }
            (_, Style::Harmony) => self.pass_until(&[(closer, Phase::Undecided)], split, last),
            (Phase::Thinking, _) => self.pass_until(&[(closer, Phase::Closed)], split, last),
            // Gemma may think again at any point. An answer may well speak of `<think>`, though.
            (Phase::Answering, Style::Gemma4) => {
                self.pass_until(&[(opener, Phase::Labelling), (closer, Phase::Answering)], split, last)
            }
            (Phase::Answering, Style::Think) => self.pass_until(&[], split, last),
        }
    }

    fn read_opener(&mut self, last: bool) -> Option<Phase> {
        let (opener, begun) = (self.style.opener(), self.held.trim_start());
        let Some(rest) = begun.strip_prefix(opener) else {
            return (last || !opener.starts_with(begun)).then_some(Phase::Answering);
        };
        self.held = rest.into();
        Some(if self.style == Style::Gemma4 { Phase::Labelling } else { Phase::Thinking })
    }

    fn read_header(&mut self, split: &mut Split, last: bool) -> Option<Phase> {
        let begun = self.held.trim_start();
        if !harmony::HEADER_STARTS.iter().any(|start| begun.starts_with(start)) {
            let may_follow = !last && harmony::HEADER_STARTS.iter().any(|start| start.starts_with(begun));
            return (!may_follow).then_some(Phase::Answering);
        }
        let length = begun.find(harmony::MESSAGE).map_or(begun.len(), |end| end + harmony::MESSAGE.len());
        if length > harmony::LONGEST_HEADER {
            return Some(Phase::Answering);
        }
        let (header, rest) = begun.split_once(harmony::MESSAGE)?;
        if let Some(name) = harmony::called(header) {
            split.answer.extend([harmony::CALL, name, harmony::MESSAGE]);
        }
        let phase = harmony::phase_under(header);
        self.held = rest.into();
        Some(phase)
    }

    fn pass_until(&mut self, exits: &[(&str, Phase)], split: &mut Split, last: bool) -> Option<Phase> {
        let held = take(&mut self.held);
        let found = exits.iter().filter_map(|&(marker, next)| Some((held.find(marker)?, marker.len(), next)));
        let found = found.min_by_key(|&(at, ..)| at);
        let begun = |&(marker, _): &(&str, Phase)| {
            (1..marker.len()).rev().find(|&length| !last && held.ends_with(&marker[..length]))
        };
        let (end, skipped) = match found {
            Some((at, length, _)) => (at, length),
            None => (held.len() - exits.iter().filter_map(begun).max().unwrap_or(0), 0),
        };
        match self.phase {
            Phase::Thinking => self.think(&held[..end], &mut split.thought),
            _ => split.answer += &held[..end],
        }
        self.held = held[end + skipped..].into();
        found.map(|(.., next)| next)
    }

    /// The white space around the thinking is the format's, and templates write it anew.
    fn think(&mut self, text: &str, thought: &mut String) {
        let text = if self.pause.is_none() { text.trim_start() } else { text };
        let (said, trailing) = text.split_at(text.trim_end().len());
        if !said.is_empty() {
            *thought += &self.pause.replace(String::new()).unwrap_or_default();
            *thought += said;
        }
        if let Some(pause) = &mut self.pause {
            *pause += trailing;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(style: Style, prompt: &str, tokens: &[&str]) -> (String, String, usize) {
        let (mut reader, mut all) = (Reader::new(Thinking::after(style, prompt, None)), Split::default());
        for (index, token) in tokens.iter().enumerate() {
            let split = reader.push(token, index + 1 == tokens.len());
            all.thought += &split.thought;
            all.answer += &split.answer;
            all.thought_tokens += split.thought_tokens;
        }
        (all.thought, all.answer, all.thought_tokens)
    }

    #[test]
    fn thinking_is_told_from_the_answer_and_counted_with_its_markers() {
        let analysis = ["<|channel|>", "analysis", "<|message|>", "Hm", "<|end|>"];
        let last = ["<|start|>", "assistant", "<|channel|>", "final", "<|message|>", "Yes"];
        let cases: [(Style, &str, &[&str], _); 9] = [
            (
                Style::Think,
                "",
                &["\n", "<th", "ink>", "\nHm\n", "</think>", "\n\n", " Yes"],
                ("Hm", " Yes", 5),
            ),
            (Style::Think, "<think>\n", &["Hm", "</think>", "<think>"], ("Hm", "<think>", 2)),
            (Style::Think, "<think>\n", &["a <", " b </"], ("a < b </", "", 2)),
            (Style::Think, "", &[" <", "b>", "<think>"], ("", " <b><think>", 0)),
            (Style::Think, "</think>\n\n", &["<think>", "a"], ("", "<think>a", 0)),
            (
                Style::Gemma4,
                "",
                &["<|channel>", "thought", "\n", "Hm", "<channel|>", "Yes"],
                ("Hm", "Yes", 5),
            ),
            (Style::Gemma4, "", &["<|channel>"], ("", "", 1)),
            (Style::Harmony, "", &[&analysis[..], &last].concat(), ("Hm", "Yes", 5)),
            (Style::Harmony, "", &["to", " be"], ("", "to be", 0)),
        ];
        for (style, prompt, tokens, (thought, answer, count)) in cases {
            assert_eq!(read(style, prompt, tokens), (thought.into(), answer.into(), count), "{tokens:?}");
        }
    }
}
