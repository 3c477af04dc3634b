//! Builds a chat request's `messages` and `tools`, in the plainest shape, which every template takes.

use super::place::Place;
use crate::api::error::Result;
use serde_json::{Value, json};
use std::collections::{BTreeMap, HashMap, HashSet};

/// Between texts that a client sent apart, and the model gets as one.
pub const BREAK: &str = "\n\n";

#[derive(Default)]
pub struct History {
    turns: Vec<Turn>,
    /// For each call's id, its turn and its place among that turn's calls.
    calls: HashMap<String, (usize, usize)>,
}

struct Turn {
    message: Value,
    /// By their calls' places, since most templates show no ids.
    results: BTreeMap<usize, Value>,
}

impl History {
    pub fn finish(self) -> Value {
        self.turns
            .into_iter()
            .flat_map(|turn| [turn.message].into_iter().chain(turn.results.into_values()))
            .collect()
    }

    /// Most templates take instructions only in front, and drop or refuse later ones. So those join the
    /// message before them, which also keeps a tool loop one turn, and its prompt's prefix the same.
    pub fn instruct(&mut self, text: &str) {
        let last = self
            .turns
            .last_mut()
            .map(|turn| turn.results.values_mut().next_back().unwrap_or(&mut turn.message));
        match last {
            _ if text.is_empty() => {}
            None => self.say("system", text),
            Some(last) if last["role"] == "assistant" => self.say("user", text),
            Some(last) => append(&mut last["content"], text),
        }
    }

    /// Messages of one role in a row are one turn.
    pub fn say(&mut self, role: &str, text: &str) {
        append(&mut self.turn(role)["content"], text);
    }

    pub fn think(&mut self, text: &str) {
        if !text.is_empty() {
            append(&mut self.turn("assistant")["reasoning_content"], text);
        }
    }

    pub fn call(&mut self, id: &str, name: &str, arguments: &str) {
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        let calls = &mut self.turn("assistant")["tool_calls"];
        let place = calls.as_array().map_or(0, Vec::len);
        match calls {
            Value::Array(calls) => calls.push(call),
            none => *none = json!([call]),
        }
        self.calls.insert(id.into(), (self.turns.len() - 1, place));
    }

    pub fn result(&mut self, id: &Place, text: &str) -> Result<()> {
        let &(turn, place) = self.calls.get(id.text()?).ok_or_else(|| id.invalid("names no earlier call"))?;
        let Turn { message, results } = &mut self.turns[turn];
        let name = &message["tool_calls"][place]["function"]["name"];
        let empty = || json!({"role": "tool", "tool_call_id": id.value, "name": name});
        append(&mut results.entry(place).or_insert_with(empty)["content"], text);
        Ok(())
    }

    fn turn(&mut self, role: &str) -> &mut Value {
        if self.turns.last().is_none_or(|last| last.message["role"] != role || !last.results.is_empty()) {
            self.turns.push(Turn { message: json!({"role": role, "content": ""}), results: BTreeMap::new() });
        }
        &mut self.turns.last_mut().expect("there is one now").message
    }
}

fn append(earlier: &mut Value, text: &str) {
    match earlier {
        Value::String(earlier) if !earlier.is_empty() => {
            earlier.extend([BREAK, text].into_iter().filter(|_| !text.is_empty()))
        }
        _ => *earlier = text.into(),
    }
}

#[derive(Default)]
pub struct Toolbox<'a> {
    functions: Vec<Value>,
    names: HashSet<String>,
    web_search: Option<Place<'a>>,
}

impl<'a> Toolbox<'a> {
    /// `tool` has the description and `strict`.
    pub fn add(&mut self, name: &str, tool: &Place, parameters: &Value) -> Result<()> {
        if name.is_empty() || !self.names.insert(name.into()) {
            return Err(tool.get("name").invalid("must be a name that no other tool has"));
        }
        let description = tool.get("description").given().map(|given| given.text()).transpose()?;
        let mut function = json!({"name": name, "description": description, "parameters": parameters});
        match tool.value["strict"] {
            Value::Bool(true) => function["strict"] = true.into(),
            Value::Bool(false) | Value::Null => {}
            _ => return Err(tool.get("strict").invalid("must be true or false")),
        }
        self.functions.push(json!({"type": "function", "function": function}));
        Ok(())
    }

    /// A tool that the API's maker defines or runs. Agents offer a web search unasked, beside their own
    /// tools, so there it is left out rather than refused.
    pub fn add_built_in(&mut self, tool: Place<'a>) -> Result<()> {
        if !tool.kind()?.starts_with("web_search") {
            return Err(tool.unsupported(NOT_BUILT_IN));
        }
        self.web_search = Some(tool);
        Ok(())
    }

    pub fn keep_only(&mut self, names: &HashSet<String>) {
        self.functions
            .retain(|tool| tool["function"]["name"].as_str().is_some_and(|name| names.contains(name)));
    }

    pub fn finish(self) -> Result<Value> {
        match self.web_search {
            Some(search) if self.functions.is_empty() => Err(search.unsupported(NOT_BUILT_IN)),
            _ => Ok(self.functions.into()),
        }
    }
}

const NOT_BUILT_IN: &str = "and this server has no built-in tools: describe it as a function";

/// The body with these fields replaced, unless their new value is null. What the API lacks and the chat
/// route has, such as `seed`, so comes along.
pub fn rewritten<const N: usize>(mut body: Value, fields: [(&str, Value); N]) -> Value {
    for (name, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
        body[name] = value;
    }
    body
}

/// The chat route's fields for which these APIs have no place in a reply.
pub const CHAT_ONLY: &[(&str, &[&str])] =
    &[("n", &["1"]), ("logprobs", &["false"]), ("top_logprobs", &["0"]), ("return_token_ids", &["false"])];
