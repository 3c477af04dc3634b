//! Builds a chat request's `messages` and `tools`, in the plainest shape, which every template takes.

use super::place::Place;
use crate::api::error::Result;
use serde_json::{Value, json};

/// Between texts that a client sent apart, and the model gets as one.
pub const BREAK: &str = "\n\n";

#[derive(Default)]
pub struct History {
    messages: Vec<Value>,
}

impl History {
    pub fn finish(self) -> Value {
        self.messages.into()
    }

    /// Most templates take instructions only in front, and drop or refuse later ones. So those join the
    /// message before them, which also keeps a tool loop one turn, and its prompt's prefix the same.
    pub fn instruct(&mut self, text: &str) {
        let role = match self.messages.last().and_then(|last| last["role"].as_str()) {
            _ if text.is_empty() => return,
            None | Some("system") => "system",
            Some("tool") => "tool",
            Some(_) => "user",
        };
        self.say(role, text);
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
        match &mut self.turn("assistant")["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            none => *none = json!([call]),
        }
    }

    /// Most templates show no ids, so each result goes behind its call's turn, in the order of the calls.
    pub fn result(&mut self, id: &Place, text: &str) -> Result<()> {
        let given = id.text()?;
        let order =
            |turn: &Value, id: &str| turn["tool_calls"].as_array()?.iter().position(|call| call["id"] == id);
        let found =
            self.messages.iter().enumerate().rev().find_map(|(at, turn)| Some((at, order(turn, given)?)));
        let (at, own) = found.ok_or_else(|| id.invalid("names no earlier call"))?;
        let turn = &self.messages[at];
        let is_earlier =
            |other: &&Value| other["tool_call_id"].as_str().is_some_and(|id| order(turn, id) <= Some(own));
        let earlier = self.messages[at + 1..].iter().take_while(is_earlier).count();
        let name = &turn["tool_calls"][own]["function"]["name"];
        let result = json!({"role": "tool", "tool_call_id": given, "name": name, "content": text});
        self.messages.insert(at + 1 + earlier, result);
        Ok(())
    }

    fn turn(&mut self, role: &str) -> &mut Value {
        if self.messages.last().is_none_or(|last| last["role"] != role) {
            self.messages.push(json!({"role": role, "content": ""}));
        }
        self.messages.last_mut().expect("there is one now")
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
    web_search: Option<Place<'a>>,
}

impl<'a> Toolbox<'a> {
    /// `tool` has the description and `strict`.
    pub fn add(&mut self, name: &str, tool: &Place, parameters: &Value) -> Result<()> {
        if name.is_empty() || self.functions.iter().any(|earlier| earlier["function"]["name"] == name) {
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

    pub fn keep_only(&mut self, names: &[String]) {
        self.functions.retain(|tool| names.iter().any(|name| tool["function"]["name"] == *name));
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
