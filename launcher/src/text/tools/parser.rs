//! Splits an answer into text and calls, as it arrives. Where the pieces are cut makes no difference.

use super::{
    ARGUMENTS_MARKER, CLOSING_TAG, Style, gemma, harmony,
    tagged::{self, Types},
};
use serde::Deserialize;
use serde_json::value::RawValue;
use std::{collections::HashMap, sync::Arc};

#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Text(String),
    /// `arguments` is a JSON object, as the model wrote it.
    Call {
        name: String,
        arguments: String,
    },
}

#[derive(Clone)]
pub struct CallParser {
    style: Style,
    /// By name. Llama 3's calls have no marker, so only the name tells one from an answer in JSON.
    functions: Arc<HashMap<String, Types>>,
    held: String,
    after_call: bool,
    wrote_text: bool,
}

enum Reading {
    /// With the length of their text.
    Calls(Vec<Part>, usize),
    Incomplete,
    NoCall,
}

#[derive(Deserialize)]
struct Written<'a> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

impl CallParser {
    pub(super) fn new(style: Style, functions: HashMap<String, Types>) -> Self {
        Self {
            style,
            functions: Arc::new(functions),
            held: String::new(),
            after_call: false,
            wrote_text: false,
        }
    }

    pub fn style(&self) -> Style {
        self.style
    }

    /// The parts that are settled. With the `last` piece, a call that never ended comes out as text.
    pub fn push(&mut self, piece: &str, last: bool) -> Vec<Part> {
        self.held += piece;
        let mut parts = Vec::new();
        while let Some((start, body)) = self.next_opening() {
            match self.read(&self.held[body..]) {
                Reading::Calls(calls, length) => {
                    let rest = self.held[body + length..].to_owned();
                    self.release(self.held[..start].trim_end().len(), &mut parts);
                    self.held = rest;
                    parts.extend(calls);
                    self.after_call = true;
                }
                Reading::Incomplete if !last => {
                    self.release(self.held[..start].trim_end().len(), &mut parts);
                    return parts;
                }
                _ => self.release(body.max(start + 1), &mut parts),
            }
        }
        self.release(if last { self.held.len() } else { self.settled() }, &mut parts);
        parts
    }

    /// Where the next call may begin, and where its JSON would.
    fn next_opening(&self) -> Option<(usize, usize)> {
        let opener = self.style.opener();
        if self.style != Style::Llama3 {
            return self.held.find(opener).map(|start| (start, start + opener.len()));
        }
        let rest = self.without_trailer(&self.held).trim_start();
        let start = self.held.len() - rest.len();
        let marked = rest.starts_with(opener);
        (!self.wrote_text && (marked || rest.starts_with('{')))
            .then_some((start, start + if marked { opener.len() } else { 0 }))
    }

    /// What follows a call and belongs to it.
    fn trailer(&self) -> &'static str {
        if matches!(self.style, Style::Hermes | Style::QwenXml) { CLOSING_TAG } else { ";" }
    }

    fn without_trailer<'a>(&self, text: &'a str) -> &'a str {
        if !self.after_call {
            return text;
        }
        let text = text.trim_start();
        text.strip_prefix(self.trailer()).unwrap_or(text).trim_start()
    }

    /// How much of what is held can be neither a marker nor the white space before one.
    fn settled(&self) -> usize {
        if self.after_call && self.trailer().starts_with(self.held.trim_start()) {
            return 0;
        }
        let opener = self.style.opener();
        let begun =
            (1..opener.len()).rev().find(|&length| self.held.ends_with(&opener[..length])).unwrap_or(0);
        self.held[..self.held.len() - begun].trim_end().len()
    }

    fn release(&mut self, length: usize, parts: &mut Vec<Part>) {
        let text = self.without_trailer(&self.held[..length]).to_owned();
        if !text.is_empty() {
            self.held.drain(..length);
            (self.after_call, self.wrote_text) = (false, true);
            parts.push(Part::Text(text));
        }
    }

    fn read(&self, written: &str) -> Reading {
        let call = match self.style {
            Style::QwenXml | Style::Glm => tagged::read(self.style, written, &self.functions),
            Style::Gemma4 => gemma::read(written),
            Style::MistralArgs => return self.read_json(written, Some(ARGUMENTS_MARKER)),
            Style::Harmony => return self.read_json(written, Some(harmony::MESSAGE)),
            Style::Hermes | Style::Llama3 | Style::Mistral => return self.read_json(written, None),
        };
        call.map_or(Reading::Incomplete, |(name, arguments, rest)| {
            Reading::Calls(vec![Part::Call { name: name.into(), arguments }], written.len() - rest.len())
        })
    }

    /// With `after_name`, the name stands in front of that marker, and the JSON is only the arguments.
    fn read_json(&self, written: &str, after_name: Option<&str>) -> Reading {
        let (name, body) = match after_name.map(|marker| written.split_once(marker)) {
            None => (None, written),
            Some(Some((name, body))) => (Some(name.trim()), body),
            Some(None) => return Reading::Incomplete,
        };
        if body.trim_start().starts_with(|first| !matches!(first, '{' | '[')) {
            return Reading::NoCall;
        }
        // Cut after a bracket, since a number that is cut short reads as wrong rather than as incomplete.
        let closed = &body[..body.rfind(['}', ']']).map_or(0, |last| last + 1)];
        let mut values = serde_json::Deserializer::from_str(closed).into_iter::<&RawValue>();
        let json = match values.next() {
            Some(Ok(json)) => json,
            Some(Err(error)) if !error.is_eof() => return Reading::NoCall,
            _ => return Reading::Incomplete,
        };
        let length = written.len() - body.len() + values.byte_offset();
        let written = match name {
            Some(name) => Ok(vec![Written { name: name.into(), arguments: Some(json) }]),
            None if json.get().starts_with('[') => serde_json::from_str(json.get()),
            None => serde_json::from_str(json.get()).map(|one| vec![one]),
        };
        let calls = written
            .ok()
            .and_then(|written| written.into_iter().map(|one| self.call(one)).collect::<Option<Vec<_>>>());
        calls.filter(|calls| !calls.is_empty()).map_or(Reading::NoCall, |calls| Reading::Calls(calls, length))
    }

    fn call(&self, Written { name, arguments }: Written) -> Option<Part> {
        if self.style == Style::Llama3 && !self.functions.contains_key(&name) {
            return None;
        }
        let json = arguments.map_or("{}", RawValue::get);
        // Some models put the object in a string, as OpenAI does.
        let arguments = serde_json::from_str::<String>(json).unwrap_or_else(|_| json.into());
        let is_object =
            serde_json::from_str::<&RawValue>(&arguments).is_ok_and(|value| value.get().starts_with('{'));
        is_object.then_some(Part::Call { name, arguments })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    /// Calls are shown as `«name arguments»`.
    fn parsed(style: Style, pieces: &[&str]) -> String {
        let mut parser = CallParser::new(style, [("f".into(), Types::default())].into());
        let mut parts: Vec<_> = pieces.iter().flat_map(|piece| parser.push(piece, false)).collect();
        parts.extend(parser.push("", true));
        let shown = |part| match part {
            Part::Text(text) => text,
            Part::Call { name, arguments } => format!("«{name} {arguments}»"),
        };
        parts.into_iter().map(shown).collect()
    }

    #[test]
    fn each_style_is_read_and_what_is_no_call_stays_text() {
        let cases = [
            (
                Style::Hermes,
                "One moment.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"</tool_call>\"}}\n</tool_call>\n<tool_call>{\"arguments\": \"{}\", \"name\": \"g\"}</tool_call>\n",
                Some("One moment.«f {\"a\": \"</tool_call>\"}»«g {}»"),
            ),
            (Style::Hermes, "Write <tool_call> like so. \n", None),
            (Style::Hermes, "<tool_call>{\"name\": \"f\", \"arguments\": {\"cut", None),
            (
                Style::Llama3,
                "<|python_tag|>{\"name\": \"f\", \"parameters\": {\"n\": 1e400}}; {\"name\": \"f\"}",
                Some("«f {\"n\": 1e400}»«f {}»"),
            ),
            (Style::Llama3, " {\"name\": \"Ada\", \"born\": 1815}", None),
            (
                Style::MistralArgs,
                "Well[TOOL_CALLS]f[ARGS]{\"a\": 1}[TOOL_CALLS]g[ARGS]{}",
                Some("Well«f {\"a\": 1}»«g {}»"),
            ),
            (Style::Llama3, "Like {\"name\": \"f\", \"parameters\": {}}", None),
            (
                Style::Mistral,
                "[TOOL_CALLS] [{\"name\": \"f\", \"arguments\": {}, \"id\": \"a\"}, {\"name\": \"g\"}] Done",
                Some("«f {}»«g {}»Done"),
            ),
        ];
        for (style, answer, expected) in cases {
            assert_eq!(parsed(style, &[answer]), expected.unwrap_or(answer));
        }
    }

    const FRAGMENTS: &[&str] = &[
        "<tool_call>",
        "</tool_call>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "<|python_tag|>",
        "{\"name\": \"f\", \"arguments\": {\"é}\": -1.5e3}}",
        "{\"name\": \"f\"}",
        "[",
        "]",
        "{",
        "}",
        "\"",
        ",",
        ";",
        " ",
        "\n",
        "<",
        "日",
    ];

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn an_answer_cut_anywhere_reads_as_it_does_whole(
            style in select(&[Style::Hermes, Style::Llama3, Style::Mistral, Style::MistralArgs][..]),
            fragments in vec(select(FRAGMENTS), 0..9),
            width in 1..8usize,
        ) {
            let answer = fragments.concat();
            let pieces: Vec<String> = answer.chars().collect::<Vec<_>>().chunks(width).map(String::from_iter).collect();
            let whole = parsed(style, &[&answer]);
            prop_assert_eq!(&parsed(style, &pieces.iter().map(String::as_str).collect::<Vec<_>>()), &whole);
            prop_assert!(whole.contains('«') || whole == answer, "text is never lost");
        }
    }
}
