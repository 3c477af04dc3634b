//! A Messages request, rewritten as a chat request.

use crate::api::{
    agents::{
        history::{BREAK, CHAT_ONLY, History, Toolbox, rewritten},
        place::Place,
    },
    body,
    error::Result,
};
use serde_json::{Value, json};

const UNSUPPORTED: &[(&str, &[&str])] = &[("container", &[]), ("mcp_servers", &[])];
/// Claude Code's first system block. It is meant for Anthropic's servers and differs from one request to
/// the next, so in the prompt it would defeat the prefix cache.
const BILLING_NOTE: &str = "x-anthropic-billing-header:";

pub fn as_chat(body: Value) -> Result<Value> {
    body::refuse_unsupported(&body, UNSUPPORTED)?;
    body::refuse_unsupported(&body, CHAT_ONLY)?;
    let given = Place::of(&body);
    let (output, choice) = (given.get("output_config").options()?, given.get("tool_choice").options()?);
    let format = output.get("format").given().or(given.get("output_format").given());
    let (variables, budget) = thinking(&given)?;
    let fields = [
        ("messages", messages(&given)?),
        ("tools", tools(&given)?),
        ("tool_choice", tool_choice(&choice)?),
        ("parallel_tool_calls", json!(choice.value["disable_parallel_tool_use"].as_bool().map(|one| !one))),
        ("stop", body["stop_sequences"].clone()),
        ("response_format", format.map_or(Ok(Value::Null), response_format)?),
        ("reasoning_effort", output.value["effort"].clone()),
        ("chat_template_kwargs", variables),
        ("thinking_token_budget", budget),
    ];
    Ok(rewritten(body, fields))
}

fn text<'a>(block: &Place<'a>) -> Result<&'a str> {
    if block.kind()? == "text" { block.get("text").text() } else { Err(block.not_text()) }
}

fn messages(given: &Place) -> Result<Value> {
    let mut history = History::default();
    if let Some(system) = given.get("system").given() {
        for part in system.texts(text)? {
            let after_note =
                part.strip_prefix(BILLING_NOTE).map(|note| note.split_once('\n').unwrap_or_default().1);
            history.instruct(after_note.unwrap_or(part));
        }
    }
    let messages = given.get("messages").items()?;
    if messages.is_empty() {
        return Err(given.get("messages").invalid("must hold at least one message"));
    }
    for message in messages {
        let (role, content) = (message.get("role").text()?, message.get("content"));
        match role {
            "system" => history.instruct(&content.texts(text)?.join(BREAK)),
            "user" | "assistant" if content.value.is_array() => {
                content.items()?.iter().try_for_each(|block| add_block(&mut history, role, block))?;
            }
            "user" | "assistant" => history.say(role, &content.texts(text)?.concat()),
            _ => return Err(message.get("role").invalid(r#"must be "user", "assistant" or "system""#)),
        }
    }
    Ok(history.finish())
}

fn add_block(history: &mut History, role: &str, block: &Place) -> Result<()> {
    match (block.kind()?, role) {
        ("thinking", "assistant") => history.think(block.get("thinking").text()?),
        // Only the model that wrote it could read it.
        ("redacted_thinking", "assistant") => {}
        ("tool_use", "assistant") => {
            let input = block.get("input").object()?.value.to_string();
            history.call(block.get("id").text()?, block.get("name").text()?, &input);
        }
        ("tool_result", "user") => {
            let parts = block.get("content").given().map(|content| content.texts(text)).transpose()?;
            let failed = if block.value["is_error"] == true { "Error: " } else { "" };
            history.result(
                &block.get("tool_use_id"),
                &format!("{failed}{}", parts.unwrap_or_default().join(BREAK)),
            )?;
        }
        ("thinking" | "redacted_thinking" | "tool_use" | "tool_result", _) => {
            return Err(block.unsupported(&format!("which a message from the {role} cannot hold")));
        }
        _ => history.say(role, text(block)?),
    }
    Ok(())
}

fn tools(given: &Place) -> Result<Value> {
    let mut toolbox = Toolbox::default();
    for tool in given.get("tools").items()? {
        match tool.kind_or("custom")? {
            "custom" => {
                toolbox.add(tool.get("name").text()?, &tool, tool.get("input_schema").object()?.value)?
            }
            _ => toolbox.add_built_in(tool)?,
        }
    }
    toolbox.finish()
}

fn tool_choice(choice: &Place) -> Result<Value> {
    Ok(match choice.kind_or("auto")? {
        word @ ("auto" | "none") => word.into(),
        "any" => "required".into(),
        "tool" => json!({"function": {"name": choice.get("name").text()?}}),
        _ => return Err(choice.unsupported("and there are auto, any, tool and none")),
    })
}

fn response_format(format: Place) -> Result<Value> {
    match format.kind()? {
        "json_schema" => Ok(json!({"type": "json", "value": format.get("schema").object()?.value})),
        _ => Err(format.unsupported("and there is only json_schema")),
    }
}

/// The template's variables, and the budget. Without `thinking`, the template's own default holds.
fn thinking(given: &Place) -> Result<(Value, Value)> {
    let Some(thinking) = given.get("thinking").options()?.given() else { return Ok(Default::default()) };
    let enabled = match thinking.kind()? {
        "enabled" | "adaptive" | "between_tools" => true,
        "disabled" => false,
        _ => return Err(thinking.unsupported("and there are enabled, adaptive and disabled")),
    };
    let mut variables =
        given.get("chat_template_kwargs").options()?.value.as_object().cloned().unwrap_or_default();
    variables.entry("enable_thinking").or_insert(enabled.into());
    Ok((variables.into(), thinking.value["budget_tokens"].clone()))
}
