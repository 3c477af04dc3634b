//! Tool calls: how a model is shown them, how it is held to them, and how they are read from its answer.

mod format;
mod parser;
mod rules;
mod spelled;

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
}

impl Style {
    pub fn opener(self) -> &'static str {
        match self {
            Self::Hermes => "<tool_call>",
            Self::Llama3 => "<|python_tag|>",
            Self::Mistral => "[TOOL_CALLS]",
        }
    }

    pub fn closer(self) -> Option<&'static str> {
        (self == Self::Hermes).then_some("</tool_call>")
    }

    fn arguments_key(self) -> &'static str {
        if self == Self::Llama3 { "parameters" } else { "arguments" }
    }

    pub fn new_call_id(self) -> String {
        let letters = |count| (0..count).map(|_| fastrand::alphanumeric()).collect::<String>();
        if self == Self::Mistral { letters(MISTRAL_ID_LENGTH) } else { format!("call_{}", letters(24)) }
    }
}

/// Mistral's templates refuse an id of any other length.
const MISTRAL_ID_LENGTH: usize = 9;
