//! Tool calls: how a model is shown them, how it is held to them, and how they are read from its answer.

mod format;
mod gemma;
mod parser;
mod rules;
mod shapes;
mod spelled;
mod tagged;

use super::thinking::harmony;
pub use format::{Format, sample_tool};
pub use parser::{CallParser, Part};
pub use rules::{Function, Rules};
pub use spelled::spell_out;

/// How a model writes its calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    /// `<tool_call>{"name": ..., "arguments": ...}</tool_call>` for each call, as Hermes and Qwen do. A
    /// model with no style that we read is taught this one.
    Hermes,
    /// `{"name": ..., "parameters": ...}` in place of an answer, perhaps after `<|python_tag|>`.
    Llama3,
    /// `[TOOL_CALLS][{"name": ..., "arguments": ...}, ...]`.
    Mistral,
    /// `[TOOL_CALLS]name[ARGS]{...}` for each call, as Mistral's later models do.
    MistralArgs,
    /// `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`, a line for each.
    QwenXml,
    /// `<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`.
    Glm,
    /// `<|tool_call>call:name{key:value}<tool_call|>`.
    Gemma4,
    /// A message `to=functions.name` that holds JSON, and ends the answer.
    Harmony,
}

const ARGUMENTS_MARKER: &str = "[ARGS]";
const CLOSING_TAG: &str = "</tool_call>";

impl Style {
    pub fn opener(self) -> &'static str {
        match self {
            Self::Hermes | Self::QwenXml | Self::Glm => "<tool_call>",
            Self::Gemma4 => "<|tool_call>",
            Self::Harmony => harmony::CALL,
            Self::Llama3 => "<|python_tag|>",
            Self::Mistral | Self::MistralArgs => "[TOOL_CALLS]",
        }
    }

    /// All that a tokenizer may have special tokens for.
    pub fn markers(self) -> Vec<&'static str> {
        match self {
            Self::Hermes | Self::QwenXml => vec![self.opener(), CLOSING_TAG],
            Self::Glm => [self.opener(), CLOSING_TAG].into_iter().chain(tagged::GLM_MARKERS).collect(),
            Self::Gemma4 => vec![self.opener(), gemma::CLOSER, gemma::QUOTE],
            Self::Harmony => harmony::MARKERS.into(),
            Self::MistralArgs => vec![self.opener(), ARGUMENTS_MARKER],
            Self::Llama3 | Self::Mistral => vec![self.opener()],
        }
    }

    fn has_short_ids(self) -> bool {
        matches!(self, Self::Mistral | Self::MistralArgs)
    }

    fn arguments_key(self) -> &'static str {
        if self == Self::Llama3 { "parameters" } else { "arguments" }
    }

    pub fn new_call_id(self) -> String {
        let letters = |count| (0..count).map(|_| fastrand::alphanumeric()).collect::<String>();
        if self.has_short_ids() { letters(MISTRAL_ID_LENGTH) } else { format!("call_{}", letters(24)) }
    }
}

/// Mistral's templates refuse an id of any other length.
const MISTRAL_ID_LENGTH: usize = 9;
