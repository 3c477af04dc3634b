//! Turns typed messages into the JSON that a chat template reads. Templates differ in the shape they expect.

use super::template::{ChatTemplate, Variables, python_json};
use crate::text::conversation::{Call, Message, Part, Role, Tool};
use serde_json::{Value, json};
use std::collections::HashMap;

/// Templates differ in where they look for an earlier turn's thinking, and clients in where they put it.
pub const THINKING_KEYS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];
const SHORT_ID_LENGTH: usize = 9;

#[derive(Clone, Debug, Default)]
pub struct Shape {
    /// The roles whose `content` must be a list of parts, as for vision models.
    pub roles_with_parts: Vec<&'static str>,
    /// Where there are no tools, `tools` must be an empty list.
    pub empty_tool_list: bool,
    pub tools_in: ToolPlace,
    /// Every tool must have a description.
    pub described_tools: bool,
    /// A call's `arguments` are JSON text, not an object.
    pub text_arguments: bool,
    /// A message that only calls has a `content` of `None`, not an empty one.
    pub null_content: bool,
    /// The assistant's messages must have the keys of thinking, even if those are empty.
    pub empty_thinking: bool,
    pub ids: Ids,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ToolPlace {
    #[default]
    Variable,
    /// The variable is read only if there is a system message.
    VariableWithSystem,
    /// JSON text under the system message's key `tools`, as for Phi-4-mini.
    SystemMessage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Ids {
    #[default]
    Any,
    /// Nine letters and digits, as Mistral's templates demand.
    Short,
    /// `functions.NAME:0`. Kimi's template writes a call's id in place of its name.
    Named,
}

/// How images reach the template. An inline image is this marker in the message's text.
#[derive(Clone, Copy)]
pub enum ImageForm<'a> {
    Parts,
    InlineInResults(&'a str),
    Inline(&'a str),
}

/// What a template is rendered with.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub messages: &'a [Message],
    pub tools: &'a [Tool],
    pub variables: &'a Variables,
    pub add_generation_prompt: bool,
    pub images: ImageForm<'a>,
}

impl Shape {
    pub fn render(&self, template: &ChatTemplate, inputs: Inputs) -> Result<String, minijinja::Error> {
        let mut ids = HashMap::new();
        let mut messages: Vec<_> =
            inputs.messages.iter().map(|message| self.message(message, inputs.images, &mut ids)).collect();
        let tools: Vec<_> = inputs.tools.iter().map(|tool| self.tool(tool)).collect();
        if !tools.is_empty() && self.tools_in != ToolPlace::Variable {
            if !inputs.messages.first().is_some_and(|first| first.role.is_instruction()) {
                messages
                    .insert(0, self.message(&Message::with_text(Role::System, ""), inputs.images, &mut ids));
            }
            if self.tools_in == ToolPlace::SystemMessage {
                let functions: Vec<_> = inputs.tools.iter().map(|tool| &tool.definition).collect();
                messages[0]["tools"] = python_json(&functions).into();
            }
        }
        let tools = Some(&tools[..]).filter(|tools| !tools.is_empty() || self.empty_tool_list);
        template.render(&messages, tools, inputs.variables, inputs.add_generation_prompt)
    }

    /// `ids` maps the id of each earlier call to the one that the template has been given for it.
    fn message(&self, message: &Message, images: ImageForm, ids: &mut HashMap<String, String>) -> Value {
        let marker = match images {
            ImageForm::Inline(marker) => Some(marker),
            ImageForm::InlineInResults(marker) if message.role.is_tool() => Some(marker),
            _ => None,
        };
        let text = match marker.filter(|_| message.has_images()) {
            Some(marker) => with_markers(message, marker),
            None => message.text(),
        };
        let role = message.role.name();
        let shaped_as = if message.role.is_instruction() { "system" } else { role };
        let content = match text {
            _ if message.has_images() && marker.is_none() => content_parts(message),
            text if text.is_empty() && self.null_content && message.has_calls() => Value::Null,
            text if self.roles_with_parts.contains(&shaped_as) => json!([{"type": "text", "text": text}]),
            text => text.into(),
        };
        let mut shaped = json!({"role": role, "content": content});
        let (thinking, needs_thinking) =
            (message.thinking(), self.empty_thinking && message.role == Role::Assistant);
        for key in THINKING_KEYS.into_iter().filter(|_| !thinking.is_empty() || needs_thinking) {
            shaped[key] = thinking.as_str().into();
        }
        if message.has_calls() {
            shaped["tool_calls"] = message.calls().map(|call| self.call(call, ids)).collect();
        }
        if let Role::Tool { call_id } = &message.role {
            shaped["tool_call_id"] = ids.get(call_id).unwrap_or(call_id).as_str().into();
        }
        for (key, value) in &message.extra {
            shaped[key] = value.clone();
        }
        shaped
    }

    fn call(&self, call: &Call, ids: &mut HashMap<String, String>) -> Value {
        let is_short =
            call.id.len() == SHORT_ID_LENGTH && call.id.chars().all(|letter| letter.is_ascii_alphanumeric());
        // A conversation may have begun on another server, with other ids.
        let id = match self.ids {
            Ids::Short if !is_short => format!("{:09x}", crc32fast::hash(call.id.as_bytes())),
            Ids::Named => format!("functions.{}:{}", call.name, ids.len()),
            _ => call.id.clone(),
        };
        ids.insert(call.id.clone(), id.clone());
        let arguments = match self.text_arguments {
            true => call.arguments_text.clone().unwrap_or_else(|| python_json(&call.arguments)).into(),
            false => Value::Object(call.arguments.clone()),
        };
        json!({"id": id, "type": "function", "function": {"name": call.name, "arguments": arguments}})
    }

    fn tool(&self, tool: &Tool) -> Value {
        let mut function = tool.definition.clone();
        if self.described_tools {
            function.entry("description").or_insert("".into());
        }
        json!({"type": "function", "function": function})
    }
}

/// Gives the form that transformers' processors take.
fn content_parts(message: &Message) -> Value {
    let shaped = message.parts.iter().filter_map(|part| match part {
        Part::Text(text) => Some(json!({"type": "text", "text": text})),
        Part::Image(_) => Some(json!({"type": "image"})),
        _ => None,
    });
    shaped.collect()
}

fn with_markers(message: &Message, marker: &str) -> String {
    let lines = message.parts.iter().filter_map(|part| match part {
        Part::Text(text) if !text.is_empty() => Some(text.as_str()),
        Part::Image(_) => Some(marker),
        _ => None,
    });
    lines.collect::<Vec<_>>().join("\n")
}

impl Ids {
    pub fn new_id(self) -> String {
        let letters = |count| (0..count).map(|_| fastrand::alphanumeric()).collect::<String>();
        if self == Self::Short { letters(SHORT_ID_LENGTH) } else { format!("call_{}", letters(24)) }
    }
}
