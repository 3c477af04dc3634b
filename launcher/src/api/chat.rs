//! `/v1/chat/completions`.

use super::{
    App, Service, body,
    error::{ApiError, Result},
    generation::Piece,
    openai::{self, Choice},
    validate,
};
use crate::{proto::shard::sampling::Logprobs, scheduler::Token, text::Vocabulary};
use axum::{
    extract::{Request, State},
    http::StatusCode,
    response::Response,
};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use std::sync::Arc;

#[derive(Deserialize)]
struct Body {
    messages: Vec<Map<String, Value>>,
    max_tokens: Option<i64>,
    max_completion_tokens: Option<i64>,
    logprobs: Option<bool>,
    top_logprobs: Option<i64>,
}

pub async fn chat_completions(State(app): State<App>, request: Request) -> Response {
    openai::or_error(chat(app, request).await)
}

async fn chat(app: App, request: Request) -> Result<Response> {
    let (accepted, body) = app.accept(request).await?;
    let service = &accepted.service;
    let (common, mut request) = openai::read_common(&accepted, &body)?;
    body::refuse_unsupported(&body, &[("echo", &["false"])])?;
    let Body { messages, max_tokens, max_completion_tokens, logprobs, top_logprobs } = body::parse(&body)?;
    request.sampling.top_n = validate::top_n(service, "top_logprobs", top_logprobs)?;
    let logprobs = logprobs == Some(true);
    if logprobs {
        request.sampling.set_logprobs(Logprobs::Raw);
    } else if request.sampling.top_n > 0 {
        return Err(ApiError::invalid("top_logprobs", "needs `logprobs` to be true"));
    }

    let messages: Vec<_> = messages.into_iter().enumerate().map(plain_message).collect::<Result<_>>()?;
    let last = messages.last().ok_or_else(|| ApiError::invalid("messages", "must not be empty"))?;
    request.starts_afresh = last["role"] != "assistant";
    request.prompt = service.on_worker(move |service| prompt(service, messages)).await?;
    validate::prompt(service, "messages", &request.prompt)?;
    let field = if max_completion_tokens.is_some() { "max_completion_tokens" } else { "max_tokens" };
    request.max_new_tokens =
        validate::new_tokens(service, field, max_completion_tokens.or(max_tokens), 1, request.prompt.len())?;
    let choice = ChatChoice { vocabulary: service.text.vocabulary.clone(), logprobs, begun: false };
    openai::respond(accepted, common, vec![(request, choice)]).await
}

/// Joins text parts and drops nulls. Other keys reach the template as they are.
fn plain_message((index, mut message): (usize, Map<String, Value>)) -> Result<Value> {
    let invalid =
        |key: &str, complaint: &str| ApiError::invalid(&format!("messages[{index}].{key}"), complaint);
    message.retain(|_, value| !value.is_null());
    if message.get("role").and_then(Value::as_str).is_none_or(str::is_empty) {
        return Err(invalid("role", "must be a string such as \"user\""));
    }
    match message.get("content") {
        Some(Value::String(_)) => {}
        Some(Value::Array(parts)) => {
            let text = |(place, part): (usize, &Value)| match (part["type"].as_str(), part["text"].as_str()) {
                (Some("text"), Some(text)) => Ok(text.to_owned()),
                (Some(kind), _) if kind != "text" => Err(invalid(
                    &format!("content[{place}]"),
                    &format!("has the type `{kind:.40}`, and only text is supported"),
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

fn prompt(service: &Service, messages: Vec<Value>) -> Result<Vec<u32>> {
    let refuse = |message: String| ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, "template_error", message);
    let Some(template) = &service.text.chat else {
        let advice = "use /v1/completions, or start the server with `--chat-template`";
        return Err(refuse(format!("This model has no chat template to render `messages` with: {advice}")));
    };
    let text = template
        .render(messages)
        .map_err(|cause| refuse(format!("The chat template refused `messages`: {cause}")))?;
    // A template writes its own start token, if the model wants one.
    service.encode("messages", &text, false)
}

struct ChatChoice {
    vocabulary: Arc<Vocabulary>,
    logprobs: bool,
    begun: bool,
}

impl Choice for ChatChoice {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    fn render(&mut self, pieces: &[Piece], streaming: bool) -> Value {
        let mut message =
            json!({"content": pieces.iter().map(|piece| piece.text.as_str()).collect::<String>()});
        // Clients join the deltas' strings, the role's too.
        if !std::mem::replace(&mut self.begun, true) {
            message["role"] = "assistant".into();
        }
        let tokens = pieces.iter().filter_map(|piece| piece.token.as_ref());
        let logprobs = self
            .logprobs
            .then(|| json!({"content": tokens.map(|token| self.entry(token)).collect::<Value>()}));
        json!({if streaming { "delta" } else { "message" }: message, "logprobs": logprobs})
    }
}

impl ChatChoice {
    fn entry(&self, token: &Token) -> Value {
        let describe = |id: u32, logprob: Option<f32>| json!({"token": self.vocabulary.token_text(id), "logprob": logprob, "bytes": self.vocabulary.token_bytes(id)});
        let mut entry = describe(token.id, token.logprob);
        entry["top_logprobs"] = token.top.iter().map(|&(id, logprob)| describe(id, Some(logprob))).collect();
        entry
    }
}
