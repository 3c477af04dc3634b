//! From `messages` and `tools` to the text of a prompt.

use super::tools::Tools;
use crate::{
    api::{
        Service,
        body::{self, excerpt},
        error::{ApiError, Result},
        openapi,
    },
    text::Conversation,
};
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

#[derive(Deserialize, ToSchema)]
pub struct ConversationFields {
    /// A last message from the assistant is continued
    #[schema(value_type = Vec<openapi::Message>, min_items = 1)]
    messages: Vec<Map<String, Value>>,
    #[schema(value_type = Option<Vec<openapi::Tool>>)]
    tools: Option<Vec<Value>>,
    #[schema(value_type = Option<openapi::ToolChoice>)]
    tool_choice: Option<Value>,
    /// By default, true for a model with a style of calls of its own
    parallel_tool_calls: Option<bool>,
    /// Introduces the tools, where the chat template has no way of its own
    tool_prompt: Option<String>,
    /// Further variables for the chat template, such as `enable_thinking`
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize, ToSchema)]
pub struct PastCall {
    id: Option<String>,
    function: PastFunction,
}

#[derive(Deserialize, ToSchema)]
struct PastFunction {
    name: String,
    /// A JSON object, or its text
    arguments: Option<Value>,
}

pub struct Prompted {
    pub text: String,
    /// Whether the reply goes on from the last message, rather than answering it.
    pub continues: bool,
    /// Absent if none may be called.
    pub(super) tools: Option<Tools>,
}

impl Prompted {
    pub(in crate::api) fn read(service: &Service, body: &Value) -> Result<Self> {
        let fields: ConversationFields = body::parse(body)?;
        let messages: Vec<_> =
            fields.messages.into_iter().enumerate().map(plain_message).collect::<Result<_>>()?;
        if messages.is_empty() {
            return Err(ApiError::invalid("messages", "must not be empty"));
        }
        let refuse =
            |message: String| ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, "template_error", message);
        let Some(chat) = &service.text.chat else {
            let advice = "use /v1/completions, or start the server with `--chat-template`";
            return Err(refuse(format!(
                "This model has no chat template to render `messages` with: {advice}"
            )));
        };
        // A model that was never taught to call tends to go on calling until its tokens run out.
        let several = fields.parallel_tool_calls.unwrap_or(chat.own_style().is_some());
        let offered = fields.tools.unwrap_or_default();
        let tools = Tools::read(service, offered, fields.tool_choice, several, chat.own_style())?;
        let conversation = Conversation {
            messages,
            tools: tools.as_ref().map_or_else(Vec::new, |tools| tools.shown.clone()),
            tool_prompt: fields.tool_prompt.filter(|prompt| !prompt.is_empty()),
            variables: fields.chat_template_kwargs.unwrap_or_default(),
        };
        let continues = conversation.is_unfinished();
        let text = chat.render(conversation).map_err(|cause| {
            refuse(format!(
                "The chat template refused `messages`: {}",
                &cause[..cause.floor_char_boundary(500)]
            ))
        })?;
        Ok(Self { text, continues, tools })
    }
}

/// Joins text parts, drops nulls and gives calls one shape. Other keys reach the template as they are.
fn plain_message((index, mut message): (usize, Map<String, Value>)) -> Result<Value> {
    let invalid =
        |key: &str, complaint: &str| ApiError::invalid(&format!("messages[{index}].{key}"), complaint);
    message.retain(|key, value| !(value.is_null() || (key == "tool_calls" && *value == json!([]))));
    if message.get("role").and_then(Value::as_str).is_none_or(str::is_empty) {
        return Err(invalid("role", "must be a string such as \"user\""));
    }
    if let Some(calls) = message.get_mut("tool_calls") {
        let past = Vec::<PastCall>::deserialize(&*calls);
        let wrong =
            |_| invalid("tool_calls", r#"must be a list of {"id", "function": {"name", "arguments"}}"#);
        *calls = past.map_err(wrong)?.into_iter().map(plain_call).collect();
    }
    match message.get("content") {
        Some(Value::String(_)) => {}
        Some(Value::Array(parts)) => {
            let text = |(place, part): (usize, &Value)| match (part["type"].as_str(), part["text"].as_str()) {
                (Some("text"), Some(text)) => Ok(text.to_owned()),
                (Some(kind), _) if kind != "text" => Err(invalid(
                    &format!("content[{place}]"),
                    &format!("has the type `{}`, and only text is supported", excerpt(kind)),
                )),
                _ => {
                    Err(invalid(&format!("content[{place}]"), "must be {\"type\": \"text\", \"text\": ...}"))
                }
            };
            let joined: String = parts.iter().enumerate().map(text).collect::<Result<_>>()?;
            message.insert("content".into(), joined.into());
        }
        None if message.contains_key("tool_calls") => _ = message.insert("content".into(), "".into()),
        _ => return Err(invalid("content", "must be a string or a list of text parts")),
    }
    Ok(message.into())
}

fn plain_call(PastCall { id, function: PastFunction { name, arguments } }: PastCall) -> Value {
    let arguments = match arguments {
        Some(Value::String(text)) if !text.trim().is_empty() => text,
        Some(Value::String(_)) | None => "{}".into(),
        Some(object) => object.to_string(),
    };
    json!({"id": id.unwrap_or_default(), "type": "function", "function": {"name": name, "arguments": arguments}})
}
