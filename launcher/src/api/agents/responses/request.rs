//! A Responses request, rewritten as a chat request.

use crate::api::{
    agents::{
        history::{BREAK, CHAT_ONLY, History, Toolbox, rewritten},
        place::Place,
    },
    body,
    error::{ApiError, Result},
};
use serde_json::{Value, json};
use std::collections::HashMap;

const STATEFUL: [&str; 3] = ["previous_response_id", "conversation", "prompt"];
const STATELESS: &str = "this server stores nothing, so send the whole conversation as `input`";
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("background", &["false"]),
    ("truncation", &["\"disabled\""]),
    ("context_management", &[]),
    ("moderation", &[]),
];
const LONGEST_NAMESPACE: usize = 256;
/// A custom tool takes free text. The model sees a function with this one argument.
pub const CUSTOM_INPUT: &str = "input";

/// A tool as the client knows it.
pub struct Offered {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

/// Also gives the tools, by the names that the model calls them.
pub fn as_chat(body: Value) -> Result<(Value, HashMap<String, Offered>)> {
    if let Some(field) = STATEFUL.into_iter().find(|field| !body[field].is_null()) {
        return Err(ApiError::invalid(field, format!("is not supported: {STATELESS}")));
    }
    body::refuse_unsupported(&body, UNSUPPORTED)?;
    body::refuse_unsupported(&body, CHAT_ONLY)?;
    let given = Place::of(&body);
    if body["include"].as_array().is_some_and(|all| all.contains(&"message.output_text.logprobs".into())) {
        return Err(given
            .get("include")
            .invalid("asks for log-probabilities, which /v1/chat/completions gives"));
    }
    let (mut toolbox, mut offered) = (Toolbox::default(), HashMap::new());
    for tool in given.get("tools").items()? {
        add_tool(tool, None, &mut toolbox, &mut offered)?;
    }
    let fields = [
        ("messages", messages(&given)?),
        ("tool_choice", tool_choice(&given.get("tool_choice"), &mut toolbox)?),
        ("tools", toolbox.finish()?),
        ("max_tokens", body["max_output_tokens"].clone()),
        ("response_format", response_format(&given.get("text").options()?.get("format").options()?)?),
        ("reasoning_effort", given.get("reasoning").options()?.value["effort"].clone()),
    ];
    Ok((rewritten(body, fields), offered))
}

fn text<'a>(part: &Place<'a>) -> Result<&'a str> {
    match part.kind()? {
        "input_text" | "output_text" | "text" | "reasoning_text" | "summary_text" => part.get("text").text(),
        "refusal" => part.get("refusal").text(),
        _ => Err(part.not_text()),
    }
}

fn joined(content: &Place) -> Result<String> {
    Ok(content.texts(text)?.join(BREAK))
}

fn messages(given: &Place) -> Result<Value> {
    let (mut history, input) = (History::default(), given.get("input"));
    if let Some(instructions) = given.get("instructions").given() {
        history.instruct(instructions.text()?);
    }
    match input.value {
        Value::String(text) => history.say("user", text),
        Value::Array(items) if !items.is_empty() => {
            input.items()?.iter().try_for_each(|item| add_item(&mut history, item))?;
        }
        _ => return Err(input.invalid("must be a string, or a list of at least one item")),
    }
    Ok(history.finish())
}

fn add_item(history: &mut History, item: &Place) -> Result<()> {
    match item.kind_or("message")? {
        "message" => match item.get("role").text()? {
            "system" | "developer" => history.instruct(&joined(&item.get("content"))?),
            role @ ("user" | "assistant") => history.say(role, &joined(&item.get("content"))?),
            _ => {
                return Err(item
                    .get("role")
                    .invalid(r#"must be "user", "assistant", "system" or "developer""#));
            }
        },
        "reasoning" => {
            let texts = ["content", "summary"].into_iter().filter_map(|key| item.get(key).given());
            let texts: Vec<_> = texts.map(|texts| joined(&texts)).collect::<Result<_>>()?;
            history.think(texts.iter().find(|text| !text.is_empty()).map_or("", String::as_str));
        }
        "function_call" => {
            history.call(item.get("call_id").text()?, &called(item)?, item.get("arguments").text()?);
        }
        "custom_tool_call" => {
            let arguments = json!({CUSTOM_INPUT: item.get("input").text()?}).to_string();
            history.call(item.get("call_id").text()?, &called(item)?, &arguments);
        }
        "function_call_output" | "custom_tool_call_output" => {
            history.result(&item.get("call_id"), &joined(&item.get("output"))?)?;
        }
        "item_reference" => return Err(item.unsupported(&format!("and {STATELESS}"))),
        _ => {
            return Err(
                item.unsupported("and only messages, reasoning, calls and their outputs are supported")
            );
        }
    }
    Ok(())
}

fn full_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or(name.into(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

/// The model's name for the tool that a call or a choice names.
fn called(item: &Place) -> Result<String> {
    Ok(full_name(item.value["namespace"].as_str(), item.get("name").text()?))
}

fn add_tool<'a>(
    tool: Place<'a>,
    namespace: Option<&str>,
    toolbox: &mut Toolbox<'a>,
    offered: &mut HashMap<String, Offered>,
) -> Result<()> {
    let parameters = match tool.kind()? {
        "function" => tool.get("parameters").options()?.value.clone(),
        "custom" => {
            let description = match tool.value["format"]["definition"].as_str() {
                Some(grammar) => format!("The tool's input, as plain text in this grammar:\n{grammar}"),
                None => "The tool's input, as plain text".into(),
            };
            let properties = json!({CUSTOM_INPUT: {"type": "string", "description": description}});
            json!({"type": "object", "properties": properties, "required": [CUSTOM_INPUT]})
        }
        "namespace" if namespace.is_none() => {
            let (name, members) = (tool.get("name").text()?, tool.get("tools").items()?);
            // Each member's name repeats it.
            if name.len() > LONGEST_NAMESPACE {
                return Err(tool.get("name").invalid(format!("may have at most {LONGEST_NAMESPACE} bytes")));
            }
            return members.into_iter().try_for_each(|member| add_tool(member, Some(name), toolbox, offered));
        }
        _ => return toolbox.add_built_in(tool),
    };
    let (name, is_custom) = (tool.get("name").text()?, tool.kind()? == "custom");
    let own = Offered { name: name.into(), namespace: namespace.map(String::from), is_custom };
    offered.insert(full_name(namespace, name), own);
    toolbox.add(&full_name(namespace, name), &tool, &parameters)
}

fn tool_choice(choice: &Place, toolbox: &mut Toolbox) -> Result<Value> {
    let mode = |choice: &Place| match choice.value.as_str() {
        Some("auto" | "none" | "required") => Ok(choice.value.clone()),
        _ => Err(choice.invalid(r#"must be "auto", "none" or "required""#)),
    };
    match choice.value {
        Value::Null => Ok(Value::Null),
        Value::Object(_) => match choice.kind()? {
            "function" | "custom" => Ok(json!({"function": {"name": called(choice)?}})),
            "allowed_tools" => {
                toolbox.keep_only(&choice.get("tools").items()?.iter().map(called).collect::<Result<_>>()?);
                mode(&choice.get("mode"))
            }
            _ => Err(choice.unsupported("and only a function or a custom tool can be chosen")),
        },
        _ => mode(choice),
    }
}

fn response_format(format: &Place) -> Result<Value> {
    match format.kind_or("text")? {
        "text" => Ok(Value::Null),
        "json_object" => Ok(json!({"type": "json_object"})),
        "json_schema" => Ok(json!({"type": "json", "value": format.get("schema").object()?.value})),
        _ => Err(format.unsupported("and there are text, json_object and json_schema")),
    }
}
