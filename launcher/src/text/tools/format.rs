//! What a chat template makes of tools, found by trying it, and conversations reshaped to suit.

use super::{MISTRAL_ID_LENGTH, Style};
use crate::text::template::ChatTemplate;
use regex::Regex;
use serde_json::{Map, Value, json};

const DESCRIPTION: &str = "Finds the sample";
const ARGUMENT: &str = "sample_value";

/// How each style writes the sample call.
const SIGNS: [(Style, &str); 8] = [
    (Style::QwenXml, r"<tool_call>\s*<function=find_sample>\s*<parameter=key>\s*sample_value"),
    (Style::Glm, r"<tool_call>find_sample\s*<arg_key>key</arg_key>\s*<arg_value>sample_value"),
    (Style::Gemma4, r#"<\|tool_call>call:find_sample\{key:<\|"\|>sample_value"#),
    (Style::Harmony, r#"to=functions\.find_sample[^{]*<\|message\|>\{\s*"key":\s*"sample_value""#),
    (Style::MistralArgs, r#"\[TOOL_CALLS\]find_sample(\[CALL_ID\]\w+)?\[ARGS\]\{\s*"key":\s*"sample_value""#),
    (Style::Hermes, r#"<tool_call>\s*\{[^<]*"arguments":\s*\{\s*"key":\s*"sample_value""#),
    (Style::Mistral, r#"\[TOOL_CALLS\]\s*\[\s*\{[^\]]*"arguments":\s*\{\s*"key":\s*"sample_value""#),
    (Style::Llama3, r#"\{\s*"name":\s*"find_sample",\s*"parameters":\s*\{\s*"key":\s*"sample_value""#),
];

#[derive(Clone, Copy, Default)]
pub struct Format {
    /// Present if the template lists the tools, and writes calls in a style that we read.
    pub style: Option<Style>,
    shows_calls: bool,
    text_arguments: bool,
    /// A message that only calls must have a `content` of `None`, not an empty one.
    null_content: bool,
    one_call_a_turn: bool,
    pub lists_tools: bool,
    /// It fails on a tool that has no description.
    pub needs_descriptions: bool,
}

pub fn sample_tool() -> Value {
    let key = json!({"type": "string", "description": "Its key"});
    let parameters = json!({"type": "object", "properties": {"key": key}, "required": ["key"]});
    json!({"type": "function", "function": {"name": "find_sample", "description": DESCRIPTION, "parameters": parameters}})
}

fn sample_conversation(calls: usize) -> Vec<Value> {
    let ids: Vec<_> = (0..calls).map(|index| format!("sample00{index}")).collect();
    let function = json!({"name": "find_sample", "arguments": json!({"key": ARGUMENT}).to_string()});
    let calls: Value =
        ids.iter().map(|id| json!({"id": id, "type": "function", "function": function})).collect();
    let opening = [
        json!({"role": "user", "content": "Hello"}),
        json!({"role": "assistant", "content": "", "tool_calls": calls}),
    ];
    let results = ids.iter().map(|id| json!({"role": "tool", "tool_call_id": id, "content": "Found"}));
    opening.into_iter().chain(results).collect()
}

impl Format {
    pub fn of(template: &ChatTemplate) -> Self {
        let tried = |format: Self, calls| {
            let text = template
                .render(format.adapt(&sample_conversation(calls))?, &[sample_tool()], &Map::new())
                .ok()?;
            (text.matches(ARGUMENT).count() >= calls).then_some(text)
        };
        let shapes = [(false, false), (true, false), (false, true), (true, true)];
        let shown = shapes.into_iter().find_map(|(text_arguments, null_content)| {
            let format = Self { shows_calls: true, text_arguments, null_content, ..Self::default() };
            Some((format, tried(format, 1)?))
        });
        let listing = |tool| template.render(sample_conversation(0)[..1].into(), &[tool], &Map::new());
        let lists_tools = listing(sample_tool()).is_ok_and(|text| text.contains(DESCRIPTION));
        let mut undescribed = sample_tool();
        undescribed["function"].as_object_mut().map(|function| function.remove("description"));
        let needs_descriptions = lists_tools && listing(undescribed).is_err();
        let Some((format, text)) = shown else {
            return Self { lists_tools, needs_descriptions, ..Self::default() };
        };
        let format = Self { lists_tools, needs_descriptions, ..format };
        let is_written = |sign| Regex::new(sign).expect("the pattern is valid").is_match(&text);
        let style = SIGNS.into_iter().find(|(_, sign)| text.contains(DESCRIPTION) && is_written(sign));
        Self { style: style.map(|(style, _)| style), one_call_a_turn: tried(format, 2).is_none(), ..format }
    }

    /// The messages as the template takes them, or `None` if it would drop their calls.
    pub fn adapt(&self, messages: &[Value]) -> Option<Vec<Value>> {
        if !self.shows_calls && messages.iter().any(|message| message.get("tool_calls").is_some()) {
            return None;
        }
        let mut messages = if self.one_call_a_turn { one_call_a_turn(messages) } else { messages.to_vec() };
        for message in &mut messages {
            if let Some(id) = message.get_mut("tool_call_id") {
                self.adapt_id(id);
            }
            let Some(Value::Array(calls)) = message.get_mut("tool_calls") else { continue };
            for call in calls {
                self.adapt_id(&mut call["id"]);
                let arguments = &mut call["function"]["arguments"];
                if let Some(parsed) =
                    arguments.as_str().filter(|_| !self.text_arguments).and_then(|text| text.parse().ok())
                {
                    *arguments = parsed;
                }
            }
            if self.null_content && message["content"] == "" {
                message["content"] = Value::Null;
            }
        }
        Some(messages)
    }

    /// A conversation may have begun on another server, with other ids.
    fn adapt_id(&self, id: &mut Value) {
        let given = id.as_str().unwrap_or_default();
        if self.style.is_some_and(Style::has_short_ids) && given.chars().count() != MISTRAL_ID_LENGTH {
            *id = format!("{:09x}", crc32fast::hash(given.as_bytes())).into();
        }
    }
}

/// Gives each call a turn of its own, followed by its result.
fn one_call_a_turn(messages: &[Value]) -> Vec<Value> {
    let mut turns = Vec::new();
    for group in messages.chunk_by(|_, next| next["role"] == "tool") {
        let (first, mut results) = (&group[0], group[1..].to_vec());
        let Some(calls) = first["tool_calls"].as_array() else {
            turns.extend_from_slice(group);
            continue;
        };
        for (index, call) in calls.iter().enumerate() {
            let mut turn =
                if index == 0 { first.clone() } else { json!({"role": first["role"], "content": ""}) };
            turn["tool_calls"] = json!([call]);
            turns.push(turn);
            turns.extend(results.extract_if(.., |result| result["tool_call_id"] == call["id"]).take(1));
        }
        turns.extend(results);
    }
    turns
}
