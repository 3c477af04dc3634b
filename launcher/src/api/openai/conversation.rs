//! From the chat route's `messages` and `tools` to a typed conversation.

use crate::{
    api::{
        Job,
        conversation::{
            ConversationOptions, ConversationRequest, Offered, Place, ToolChoice, ToolKind, Toolbox,
            custom_call,
        },
        error::Result,
    },
    text::{
        chat::THINKING_KEYS,
        conversation::{Call, Message, Part, Role},
    },
};
use serde_json::{Map, Value, json};

/// The keys of a message that become its role and its parts.
const TYPED_KEYS: [&str; 5] = ["role", "content", "refusal", "tool_calls", "tool_call_id"];
/// OpenAI's clients and Ollama's carry these beside the content.
const NOT_TEXT: [&str; 2] = ["audio", "images"];

pub fn read(job: &Job, body: &Value) -> Result<ConversationRequest> {
    let given = Place::of(body);
    let messages = given.get("messages").required()?.items()?;
    let messages = messages.iter().map(|given| message(job, given)).collect::<Result<_>>()?;
    let mut toolbox = Toolbox::default();
    given.get("tools").items()?.iter().try_for_each(|tool| add_tool(tool, &mut toolbox))?;
    toolbox.choice = tool_choice(&given.get("tool_choice"))?;
    Ok(ConversationRequest { messages, toolbox, options: ConversationOptions::read(body)? })
}

fn message(job: &Job, given: &Place) -> Result<Message> {
    let role = match given.value["role"].as_str().filter(|role| !role.is_empty()).map(Role::from_name) {
        Some(Role::Tool { .. }) => Role::Tool { call_id: given.get("tool_call_id").text_or("")?.into() },
        Some(role) => role,
        None => return Err(given.get("role").invalid("must be a string such as \"user\"")),
    };
    let has = |key: &&str| !given.value[key].is_null() && given.value[key] != json!([]);
    if let Some(key) = NOT_TEXT.into_iter().find(has) {
        return Err(given.get(key).invalid("is not supported: `content` takes text and `image_url` parts"));
    } else if has(&"function_call") {
        return Err(given.get("function_call").invalid("is not supported: use `tool_calls`"));
    }

    let thinking =
        THINKING_KEYS.iter().find_map(|key| given.value[key].as_str().filter(|text| !text.is_empty()));
    let mut parts = Vec::from_iter(thinking.map(|text| Part::Thinking(text.into())));
    let content = given.get("content");
    match content.value {
        Value::String(text) => parts.push(Part::Text(text.clone())),
        Value::Array(_) => {
            for given in content.items()? {
                parts.push(job.image_at(&given, &role).map_or_else(|| part(&given), Ok)?);
            }
        }
        // An answer that ran out of tokens at once, or a tool that returned nothing, has no content.
        Value::Null if role == Role::Assistant || role.is_tool() => {}
        _ => return Err(content.invalid("must be a string or a list of parts")),
    }
    parts.extend(
        given.get("refusal").given().map(|text| text.text()).transpose()?.map(|text| Part::Text(text.into())),
    );
    for each in given.get("tool_calls").items()? {
        parts.push(Part::Call(call(&each)?));
    }

    let is_typed = |key: &str, value: &Value| {
        TYPED_KEYS.contains(&key) || (THINKING_KEYS.contains(&key) && value.is_string())
    };
    let members = given.value.as_object().into_iter().flatten();
    let extra = members.filter(|(key, value)| !value.is_null() && !is_typed(key, value));
    Ok(Message { role, parts, extra: extra.map(|(key, value)| (key.clone(), value.clone())).collect() })
}

fn part(given: &Place) -> Result<Part> {
    Ok(match given.kind()? {
        "text" => Part::Text(given.get("text").text()?.into()),
        "refusal" => Part::Text(given.get("refusal").text()?.into()),
        // Clients that also talk to Anthropic or Mistral send earlier thinking like this.
        "thinking" => Part::Thinking(given.get("thinking").texts(|part| part.get("text").text())?.concat()),
        _ => return Err(given.not_text()),
    })
}

fn call(given: &Place) -> Result<Call> {
    let id = given.get("id").text_or("")?;
    if given.kind_or("function")? == "custom" {
        let custom = given.get("custom");
        return Ok(custom_call(id, custom.get("name").text()?, custom.get("input").text()?));
    }
    let function = given.get("function").object()?;
    let name = function.get("name").text()?;
    Ok(match &function.value["arguments"] {
        Value::Object(arguments) => Call::new(id, name, arguments.clone()),
        Value::String(text) => Call::from_text(id, name, text),
        other => Call::from_text(id, name, &other.to_string()),
    })
}

fn add_tool(tool: &Place, toolbox: &mut Toolbox) -> Result<()> {
    match tool.kind_or("function")? {
        "function" => {
            let function = tool.get("function").object()?;
            function.get("parameters").options()?;
            // TGI also calls the schema `arguments`.
            let rename = |(key, value): (&String, &Value)| {
                (if key == "arguments" { "parameters" } else { key }.into(), value.clone())
            };
            let definition: Map<_, _> =
                function.value.as_object().into_iter().flatten().map(rename).collect();
            toolbox.add(&function, Offered::new(&function, None, ToolKind::Function)?, definition)
        }
        "custom" => toolbox.add_custom(&tool.get("custom").object()?, None),
        _ => toolbox.add_built_in(tool),
    }
}

fn tool_choice(choice: &Place) -> Result<ToolChoice> {
    let wrong = || {
        let forms = r#"must be "auto", "none", "required", {"function": {"name": ...}} or `allowed_tools`"#;
        choice.invalid(forms).of_kind("tool_error")
    };
    let name = |tool: &Value| {
        tool["function"]["name"]
            .as_str()
            .or(tool["custom"]["name"].as_str())
            .map(String::from)
            .ok_or_else(wrong)
    };
    Ok(match choice.value {
        Value::Null => ToolChoice::Auto,
        // TGI also takes a bare name.
        Value::String(word) => ToolChoice::of_word(word).unwrap_or_else(|| ToolChoice::Named(word.clone())),
        given if given["type"] == "allowed_tools" => {
            let allowed = choice.get("allowed_tools").object()?;
            let names =
                allowed.get("tools").items()?.iter().map(|tool| name(tool.value)).collect::<Result<_>>()?;
            ToolChoice::allowed(names, &allowed.get("mode"))?
        }
        given => ToolChoice::Named(name(given)?),
    })
}
