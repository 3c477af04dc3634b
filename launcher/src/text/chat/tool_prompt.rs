//! Tells a model of its tools, where the chat template does not.

use super::template::python_json;
use crate::text::{
    conversation::{Message, Part, Role, Tool},
    format::ReplyFormat,
};

const INTRODUCTION: &str = "You can call these functions, where they help you to answer:";
const HOW_TO_CALL: &str = "To call them, list every call that the question needs:";
const HOW_TO_ANSWER: &str = "If none of them helps, call none. Once you have the results, answer every part of the question in plain words.";
const ANSWER_NOW: &str = "Now answer in plain words.";

/// For a request in which nothing may be called. A result that comes as the user's text does not ask for an answer by
/// itself, and a small model then repeats its call.
pub fn ask_for_answer(messages: &mut [Message]) {
    if let Some(result) = messages.last_mut().filter(|last| last.role.is_tool()) {
        result.append(Part::Text(ANSWER_NOW.into()));
    }
}

/// Puts the tools in the system message, so that later turns share the prompt's prefix.
pub fn introduce(
    messages: &mut Vec<Message>,
    tools: &[Tool],
    introduction: Option<&str>,
    format: &ReplyFormat,
) {
    let listed: String = tools.iter().map(|tool| python_json(&tool.definition) + "\n").collect();
    let example = format.example_calls(&["function_name", "other_function"], "argument_name", "value");
    let text = format!(
        "{}\n{listed}\n{HOW_TO_CALL}\n{example}\n{HOW_TO_ANSWER}",
        introduction.unwrap_or(INTRODUCTION)
    );
    match messages.first_mut().filter(|first| first.role.is_instruction()) {
        Some(instructions) => instructions.prepend(text),
        None => messages.insert(0, Message::with_text(Role::System, text)),
    }
}
