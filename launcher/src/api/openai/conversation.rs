//! From `messages` and `tools` to the text of a prompt.

use super::tools::Tools;
use crate::{
    api::{
        Service,
        body::{self, excerpt},
        error::{ApiError, Result},
        generation::GenerationRequest,
        openapi,
        structure::{self, Constraint},
        validate,
    },
    text::{Conversation, Effort, Grammar, THOUGHT_KEYS, thinking::Thinking, tools::CallParser},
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
    /// Reaches the chat template, and sets `enable_thinking` there: false for `none`, else true
    reasoning_effort: Option<Effort>,
    /// The thinking is closed when it has taken so many tokens
    #[schema(minimum = 1)]
    thinking_token_budget: Option<i64>,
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
    continues: bool,
    thinking: Option<Thinking>,
    /// Absent if none may be called.
    tools: Option<Tools>,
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
            effort: fields.reasoning_effort,
        };
        let continued = conversation.unfinished().map(String::from);
        let text = chat.render(conversation).map_err(|cause| {
            refuse(format!(
                "The chat template refused `messages`: {}",
                &cause[..cause.floor_char_boundary(500)]
            ))
        })?;
        let budget =
            validate::within("thinking_token_budget", fields.thinking_token_budget, 1..=i32::MAX.into())?;
        let mut thinking = chat.thinking.map(|style| Thinking::after(style, &text, continued.as_deref()));
        if let Some(thinking) = thinking.as_mut().filter(|thinking| thinking.may_think()) {
            thinking.budget = budget.map(|budget| budget as usize);
        }
        Ok(Self { text, continues: continued.is_some(), thinking, tools })
    }

    /// Tells the request how to read its answer. Makes one constraint of the answer's format, the tools
    /// and the thinking, and gives the parser for any calls.
    pub(in crate::api) fn direct(
        self,
        service: &Service,
        request: &mut GenerationRequest,
        format: Option<Constraint>,
    ) -> Result<(Option<Constraint>, Option<CallParser>)> {
        let (Self { continues, thinking, tools, .. }, vocabulary) = (self, &service.text.vocabulary);
        // A pattern may ask for the very space that a new message would lose.
        let is_exact = format.as_ref().is_some_and(|given| matches!(given.grammar, Grammar::Regex(_)));
        request.starts_afresh = !continues && !is_exact;
        request.thinking = thinking;
        let markers =
            [thinking.map(|own| own.style.markers()), tools.as_ref().map(|own| own.style().markers())];
        request.markers =
            markers.iter().flatten().flatten().filter_map(|text| vocabulary.special_id(text)).collect();

        if let Some(tools) = tools {
            let parser = tools.parser()?;
            return Ok((Some(tools.constraint(vocabulary, format, thinking)?), Some(parser)));
        }
        let constraint = match (thinking, format) {
            (Some(thinking), Some(Constraint { field, grammar, schema })) => {
                Some(Constraint { field, grammar: thinking.before(Some(grammar), vocabulary), schema })
            }
            (Some(thinking), None) if thinking.budget.is_some() => {
                let field = "thinking_token_budget";
                structure::check_allowed(service, field, 0)?;
                Some(Constraint { field, grammar: thinking.before(None, vocabulary), schema: None })
            }
            (_, format) => format,
        };
        Ok((constraint, None))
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
    // OpenAI's clients and Ollama's carry these beside the content.
    let is_given = |key: &&str| message.get(*key).is_some_and(|value| *value != json!([]));
    if let Some(key) = ["audio", "images"].into_iter().find(is_given) {
        return Err(invalid(key, "is not supported: only text is"));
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
        None if THOUGHT_KEYS.iter().chain(&["tool_calls"]).any(|key| message.contains_key(*key)) => {
            _ = message.insert("content".into(), "".into())
        }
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
