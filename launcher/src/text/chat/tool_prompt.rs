//! Tells a model of its tools, where the chat template does not.

use super::template::python_json;
use crate::text::{
    conversation::{Message, Role, Tool},
    format::ReplyFormat,
};

const INTRODUCTION: &str = "You can call these functions, where they help you to answer:";

/// Puts the tools in the system message, so that later turns share the prompt's prefix.
pub fn introduce(
    messages: &mut Vec<Message>,
    tools: &[Tool],
    introduction: Option<&str>,
    format: &ReplyFormat,
) {
    let listed: String = tools.iter().map(|tool| python_json(&tool.definition) + "\n").collect();
    let example = format.example_call("function_name", "argument_name", "value");
    let text = format!(
        "{}\n{listed}\nTo call a function, write:\n{example}\nOnce you have the results, answer in plain words.",
        introduction.unwrap_or(INTRODUCTION)
    );
    match messages.first_mut().filter(|first| first.role.is_instruction()) {
        Some(instructions) => instructions.prepend(text),
        None => messages.insert(0, Message::with_text(Role::System, text)),
    }
}
