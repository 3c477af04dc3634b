//! What one request's reply may hold, and where in the model's format it begins.

use super::{
    Reader, ReplyFormat, Symbol,
    matcher::{Input, Outcome},
    pattern::Pattern,
};
use crate::text::schema::{ArgumentTypes, Source, Types};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// No marker that a generation prompt ends with is longer.
const PROMPT_END_BYTES: usize = 256;

pub struct Function {
    pub name: String,
    /// The schema of its arguments.
    pub schema: Source,
}

/// The functions that a reply may call.
#[derive(Clone, Serialize, Deserialize)]
pub struct Callable {
    pub(super) names: Vec<String>,
    pub(super) schemas: Vec<Source>,
    pub(super) is_required: bool,
    /// Whether a reply may hold several calls.
    pub(super) parallel: bool,
}

impl Callable {
    pub fn new(functions: Vec<Function>, is_required: bool, parallel: bool) -> Self {
        let (names, schemas) = functions.into_iter().map(|function| (function.name, function.schema)).unzip();
        Self { names, schemas, is_required, parallel }
    }
}

/// A place in a reply, outside its calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Phase {
    /// At the start, where the model may still think.
    Start,
    Thinking,
    /// After the thinking, or after any other part that has a closing marker.
    Between,
    Content,
}

#[derive(Clone)]
pub struct ExpectedReply {
    pub(super) format: Arc<ReplyFormat>,
    pub(super) phase: Phase,
    pub(super) callable: Option<Arc<Callable>>,
    /// For each function, once the grammar has been compiled. It is empty where the format itself shows the types.
    pub argument_types: Arc<[ArgumentTypes]>,
    /// The maximum number of tokens in the thinking. Only a grammar's guide enforces it.
    pub thinking_budget: Option<usize>,
}

impl ExpectedReply {
    pub fn new(format: Arc<ReplyFormat>, callable: Option<Callable>) -> Self {
        Self {
            format,
            phase: Phase::Start,
            callable: callable.map(Arc::new),
            argument_types: Arc::default(),
            thinking_budget: None,
        }
    }

    /// A template may open the thinking itself, or close it. `continued` is the text of the message that the
    /// reply goes on from. Markers anywhere else in the prompt are somebody's text.
    pub fn after_prompt(self, prompt: &str, continued: Option<&str>) -> Self {
        let begun = continued.unwrap_or_default().trim();
        let before = prompt.trim_end().strip_suffix(begun).unwrap_or(prompt);
        let mut phase = self.format.phase_at_end_of(before);
        if !begun.is_empty() {
            phase = match &self.format.thinking {
                Some(thinking) if self.format.ends_with(begun, &thinking.close) => Phase::Between,
                Some(thinking)
                    if (phase == Phase::Thinking || begun.starts_with(&thinking.open.written()))
                        && !begun.contains(&thinking.close.written()) =>
                {
                    Phase::Thinking
                }
                _ => Phase::Content,
            };
        }
        Self { phase, ..self }
    }

    pub fn may_think(&self) -> bool {
        self.format.has_thinking() && matches!(self.phase, Phase::Start | Phase::Thinking)
    }

    pub fn has_tools(&self) -> bool {
        self.callable.is_some()
    }

    pub fn reader(&self) -> Reader {
        Reader::new(self.clone())
    }

    pub(super) fn names(&self) -> &[String] {
        self.callable.as_ref().map_or(&[], |callable| &callable.names)
    }

    pub(super) fn types_of(&self, function: usize, key: &str) -> Types {
        self.argument_types.get(function).map_or(Types::ALL, |types| types.of(key))
    }
}

impl ReplyFormat {
    fn phase_at_end_of(&self, prompt: &str) -> Phase {
        match &self.thinking {
            Some(thinking) if !self.closer_ends_any_message && self.ends_with(prompt, &thinking.close) => {
                Phase::Between
            }
            Some(thinking) if self.ends_with(prompt, &thinking.open) => Phase::Thinking,
            _ if self.ends_with(prompt, &self.content.open) => Phase::Between,
            _ => Phase::Start,
        }
    }

    fn ends_with(&self, text: &str, pattern: &Pattern) -> bool {
        let text = text.trim_end();
        let end = &text[text.floor_char_boundary(text.len().saturating_sub(PROMPT_END_BYTES))..];
        let symbols = Symbol::of_text(&self.vocabulary, end);
        let input = Input { symbols: &symbols, is_last: true, names: &[] };
        let reaches_end = |start: usize| matches!(input.skip(start).find(pattern), Outcome::Found(found) if start + found.length == symbols.len());
        (0..symbols.len()).any(reaches_end)
    }
}
