//! Tools, calls and results as plain text in the Hermes style, for a template that has no way of its own.

use serde_json::{Value, json};

const INTRODUCTION: &str = "You can call these functions, where they help you to answer:";
const HOW: &str = "To call one, write\n<tool_call>\n{\"name\": <its name>, \"arguments\": <a JSON object>}\n</tool_call>\n\
    Its result comes back between <tool_response> tags.";

pub fn spell_out(messages: Vec<Value>, tools: &[Value], introduction: Option<&str>) -> Vec<Value> {
    let mut plain: Vec<Value> = Vec::new();
    let mut after_result = false;
    for message in messages {
        let (content, is_result) =
            (message["content"].as_str().unwrap_or_default(), message["role"] == "tool");
        if let Some(calls) = message["tool_calls"].as_array() {
            let said = Some(content.to_owned()).filter(|content| !content.is_empty());
            let lines: Vec<_> = said.into_iter().chain(calls.iter().map(call_text)).collect();
            plain.push(json!({"role": message["role"], "content": lines.join("\n")}));
        } else if is_result || (after_result && message["role"] == "user") {
            let mut text = if is_result {
                format!("<tool_response>\n{content}\n</tool_response>")
            } else {
                content.into()
            };
            // Some templates insist that user and assistant take turns.
            if let Some(earlier) = plain.pop_if(|_| after_result) {
                text = format!("{}\n{text}", earlier["content"].as_str().unwrap_or_default());
            }
            plain.push(json!({"role": "user", "content": text}));
        } else {
            plain.push(message);
        }
        after_result = is_result;
    }
    // In the first message, since not every template has a system role, and so that later turns share a prefix.
    if let Some(first) = plain.first_mut().filter(|_| !tools.is_empty()) {
        let listed: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
        let content = first["content"].as_str().unwrap_or_default();
        first["content"] =
            format!("{}\n{listed}{HOW}\n\n{content}", introduction.unwrap_or(INTRODUCTION)).into();
    }
    plain
}

fn call_text(call: &Value) -> String {
    let (name, arguments) =
        (&call["function"]["name"], call["function"]["arguments"].as_str().unwrap_or("{}"));
    format!("<tool_call>\n{{\"name\": {name}, \"arguments\": {arguments}}}\n</tool_call>")
}
