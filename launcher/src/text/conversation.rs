//! A conversation, as every route that takes one builds it. Nothing here knows of a chat template.

use serde_json::{Map, Value};
use std::sync::Arc;

/// Stands between two texts that a client sent apart and that the model gets as one message.
pub const PARAGRAPH_BREAK: &str = "\n\n";

#[derive(Clone, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// The tools that the model is shown.
    pub tools: Vec<Tool>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub role: Role,
    pub parts: Vec<Part>,
    /// Further keys of a chat message, such as `name`. The template gets them as they are.
    pub extra: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    /// The message is the result of a call. The id is empty if the client gave none.
    Tool {
        call_id: String,
    },
    /// A role that only this model's template knows.
    Other(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Text(String),
    Thinking(String),
    Call(Call),
    Image(Image),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    /// Which of the request's images it is.
    pub index: usize,
    /// The tokens that stand for it, spelled out.
    pub text: Arc<str>,
}

/// A call that the assistant made earlier.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub id: String,
    pub name: String,
    pub arguments: Map<String, Value>,
    /// The same arguments as the client spelled them, which is usually how the model did.
    pub arguments_text: Option<String>,
}

#[derive(Clone)]
pub struct Tool {
    pub name: String,
    /// OpenAI's `function` object, with its keys in the client's order. It always has `parameters`.
    pub definition: Map<String, Value>,
}

impl Conversation {
    /// Adds a part to the last message if that has this role, or else begins a message. The Responses and
    /// Messages APIs take several messages of one role in a row for one turn.
    pub fn append(&mut self, role: Role, part: Part) {
        match self.messages.last_mut() {
            Some(last) if last.role == role => last.append(part),
            _ => self.messages.push(Message::new(role, vec![part])),
        }
    }
}

impl Role {
    pub fn name(&self) -> &str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool { .. } => "tool",
            Self::Other(name) => name,
        }
    }

    pub fn from_name(name: &str) -> Self {
        let known =
            [Self::System, Self::Developer, Self::User, Self::Assistant, Self::Tool { call_id: "".into() }];
        known.into_iter().find(|role| role.name() == name).unwrap_or_else(|| Self::Other(name.into()))
    }

    pub fn is_instruction(&self) -> bool {
        matches!(self, Self::System | Self::Developer)
    }

    pub fn is_tool(&self) -> bool {
        matches!(self, Self::Tool { .. })
    }
}

impl Message {
    pub fn new(role: Role, parts: Vec<Part>) -> Self {
        Self { role, parts, extra: Map::new() }
    }

    /// Texts that follow each other become paragraphs of one.
    pub fn of_paragraphs(role: Role, parts: impl IntoIterator<Item = Part>) -> Self {
        let mut message = Self::new(role, Vec::new());
        parts.into_iter().for_each(|part| message.append(part));
        message
    }

    pub fn with_text(role: Role, text: impl Into<String>) -> Self {
        Self::new(role, vec![Part::Text(text.into())])
    }

    /// The text parts, each on a line of its own, as vLLM and llama.cpp join them.
    pub fn text(&self) -> String {
        let texts = self.parts.iter().filter_map(|part| match part {
            Part::Text(text) if !text.is_empty() => Some(text.as_str()),
            _ => None,
        });
        texts.collect::<Vec<_>>().join("\n")
    }

    pub fn thinking(&self) -> String {
        let texts = self.parts.iter().filter_map(|part| match part {
            Part::Thinking(text) if !text.is_empty() => Some(text.as_str()),
            _ => None,
        });
        texts.collect::<Vec<_>>().join(PARAGRAPH_BREAK)
    }

    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.parts.iter().filter_map(|part| match part {
            Part::Call(call) => Some(call),
            _ => None,
        })
    }

    pub fn calls_mut(&mut self) -> impl Iterator<Item = &mut Call> {
        self.parts.iter_mut().filter_map(|part| match part {
            Part::Call(call) => Some(call),
            _ => None,
        })
    }

    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.parts.iter().filter_map(|part| match part {
            Part::Image(image) => Some(image),
            _ => None,
        })
    }

    pub fn has_images(&self) -> bool {
        self.images().next().is_some()
    }

    pub fn has_calls(&self) -> bool {
        self.calls().next().is_some()
    }

    /// Adds a part. A text that follows a text becomes its next paragraph.
    pub fn append(&mut self, part: Part) {
        match (self.parts.last_mut(), part) {
            (Some(Part::Text(earlier)), Part::Text(text)) => {
                if !earlier.is_empty() && !text.is_empty() {
                    *earlier += PARAGRAPH_BREAK;
                }
                *earlier += &text;
            }
            (_, part) => self.parts.push(part),
        }
    }

    /// Takes over the parts of a later message.
    pub fn absorb(&mut self, later: Message) {
        later.parts.into_iter().for_each(|part| self.append(part));
    }

    /// Puts words right in front of the message's text.
    pub fn prefix(&mut self, words: &str) {
        match self.parts.first_mut() {
            Some(Part::Text(text)) => text.insert_str(0, words),
            _ => self.parts.insert(0, Part::Text(words.into())),
        }
    }

    /// Puts a paragraph in front of the message's text.
    pub fn prepend(&mut self, text: String) {
        let own = std::mem::replace(&mut self.parts, vec![Part::Text(text)]);
        own.into_iter().for_each(|part| self.append(part));
    }
}

impl Call {
    pub fn new(id: &str, name: &str, arguments: Map<String, Value>) -> Self {
        Self { id: id.into(), name: name.into(), arguments, arguments_text: None }
    }

    /// Takes arguments as text. An agent keeps a call that was cut short or malformed in its history, beside
    /// the error that it answered with, so whatever is no JSON object is kept under a key that says so.
    pub fn from_text(id: &str, name: &str, text: &str) -> Self {
        let invalid = || Map::from_iter([("invalid_json".into(), text.into())]);
        let (arguments, arguments_text) = match text.parse() {
            _ if text.trim().is_empty() => (Map::new(), None),
            Ok(Value::Object(arguments)) => (arguments, Some(text.into())),
            Ok(Value::Null) => (Map::new(), None),
            // Some clients encode the text a second time.
            Ok(Value::String(inner)) => (serde_json::from_str(&inner).unwrap_or_else(|_| invalid()), None),
            _ => (invalid(), None),
        };
        Self { arguments_text, ..Self::new(id, name, arguments) }
    }
}

impl Tool {
    pub fn new(name: &str, mut definition: Map<String, Value>) -> Self {
        definition.retain(|_, value| !value.is_null());
        let no_arguments = || serde_json::json!({"type": "object", "properties": {}});
        definition.entry("parameters").or_insert_with(no_arguments);
        Self { name: name.into(), definition }
    }

    /// The JSON Schema of the arguments.
    pub fn parameters(&self) -> &Value {
        &self.definition["parameters"]
    }

    pub fn is_strict(&self) -> bool {
        self.definition.get("strict") == Some(&Value::Bool(true))
    }
}
