//! Writes calls as the model does: into prompts whose template cannot, and as examples.

use super::{
    Arguments, Origin, Pair, Pairs, ReplyFormat, Strings,
    pattern::{Fillers, Pattern},
};
use crate::text::{chat::python_json, conversation::Call, schema::Notation};
use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

/// How the model writes its replies, as the server has learnt it
#[derive(Clone, Serialize, ToSchema)]
pub struct FormatSummary {
    /// Null if the model's thinking is not told from its answer
    pub thinking: Option<Example>,
    /// What the model writes around its answer, if anything
    pub answer: Option<String>,
    pub tool_calls: Example,
    /// `json`, `python`, `tagged` or `fenced`
    pub arguments: &'static str,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct Example {
    pub example: String,
    pub source: Origin,
}

impl ReplyFormat {
    pub fn write_calls<'a>(&self, calls: impl IntoIterator<Item = &'a Call>) -> String {
        let (format, shape) = (&self.calls, &self.calls.shapes[0]);
        let mut text = String::new();
        for (index, call) in calls.into_iter().enumerate() {
            let id = index.to_string();
            let write = |pattern: &Pattern| pattern.write(Fillers { name: &call.name, key: "", id: &id });
            let lead =
                if index == 0 { &format.open } else { format.separator.as_ref().unwrap_or(&format.open) };
            text.extend([write(lead), write(&shape.head), self.write_arguments(call), write(&shape.tail)]);
        }
        text += &format.close.written();
        text.trim().into()
    }

    fn write_arguments(&self, call: &Call) -> String {
        match &self.calls.arguments {
            Arguments::Object(Notation::Fenced(fence)) => {
                fenced(&Value::Object(call.arguments.clone()), fence)
            }
            Arguments::Object(_) => {
                call.arguments_text.clone().unwrap_or_else(|| python_json(&call.arguments))
            }
            Arguments::Pairs(pairs) => {
                let each = call.arguments.iter().map(|(key, value)| write_pair(pairs, key, value));
                each.collect::<Vec<_>>().join(&pairs.separator.written())
            }
        }
    }

    /// A call of each name, as far as one reply can hold them, with placeholders for its one argument.
    pub fn example_calls(&self, names: &[&str], key: &str, value: &str) -> String {
        let call = |name: &&str| Call::new("", name, Map::from_iter([(key.into(), value.into())]));
        let count = if self.calls.separator.is_some() { names.len() } else { 1 };
        self.write_calls(&Vec::from_iter(names.iter().take(count).map(call)))
    }

    pub fn summary(&self) -> FormatSummary {
        let around = |span: &super::Span| format!("{}...{}", span.open.written(), span.close.written());
        let arguments = match &self.calls.arguments {
            Arguments::Object(Notation::Json) => "json",
            Arguments::Object(Notation::Fenced(_)) => "fenced",
            Arguments::Pairs(pairs) if !pairs.literal.after.is_blank() => "tagged",
            _ => "python",
        };
        FormatSummary {
            thinking: self
                .thinking
                .as_ref()
                .map(|span| Example { example: around(span), source: self.thinking_origin }),
            answer: (!self.content.open.is_blank() || !self.content.close.is_blank())
                .then(|| around(&self.content)),
            tool_calls: Example {
                example: self.example_calls(&["NAME"], "KEY", "VALUE"),
                source: self.calls_origin,
            },
            arguments,
        }
    }
}

impl FormatSummary {
    /// All the markers that the format has.
    pub fn markers(&self) -> String {
        let thinking = self.thinking.as_ref().map(|thinking| thinking.example.as_str());
        [thinking, self.answer.as_deref(), Some(&self.tool_calls.example)].into_iter().flatten().collect()
    }
}

impl std::fmt::Display for Example {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let source = match self.source {
            Origin::ChatTemplate => "as the chat template shows",
            Origin::TokenizerConfig => "as the tokenizer's config declares",
            Origin::Markers => "as its markers suggest",
            Origin::Flag => "as the flag says",
            Origin::Default => "for want of a format of its own",
        };
        write!(out, "`{}`, {source}", self.example.replace('\n', "\\n"))
    }
}

fn write_pair(pairs: &Pairs, key: &str, value: &Value) -> String {
    let is_keyword = pairs.literal.after.is_blank();
    let (Pair { before, padding, after, .. }, written) = match (&pairs.strings, value) {
        (Strings::Tagged(pair), Value::String(text)) => (pair, text.clone()),
        (_, Value::Bool(true)) if is_keyword => (&pairs.literal, "True".into()),
        (_, Value::Bool(false)) if is_keyword => (&pairs.literal, "False".into()),
        (_, Value::Null) if is_keyword => (&pairs.literal, "None".into()),
        _ => (&pairs.literal, python_json(value)),
    };
    let fillers = Fillers { key, ..Fillers::default() };
    format!("{}{}{written}{}{}", before.write(fillers), padding.0, padding.1, after.write(fillers))
}

fn fenced(value: &Value, fence: &str) -> String {
    match value {
        Value::String(text) => format!("{fence}{text}{fence}"),
        Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(|item| fenced(item, fence))).join(","))
        }
        Value::Object(members) => {
            let members = members.iter().map(|(key, value)| format!("{key}:{}", fenced(value, fence)));
            format!("{{{}}}", Vec::from_iter(members).join(","))
        }
        _ => value.to_string(),
    }
}
