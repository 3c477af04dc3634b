//! A request that exceeds the context length. Clients shorten their history only if the refusal has the very
//! words or code of the API's maker.

use super::sse;
use axum::{extract::Request, middleware::Next, response::Response};
use futures_util::stream;
use serde_json::{Value, json};
use std::sync::{Arc, OnceLock};

pub const OPENAI_CODE: &str = "context_length_exceeded";

#[derive(Clone, Copy, Debug)]
pub struct Overflow {
    pub prompt_tokens: usize,
    /// The longest prompt that would have been served.
    pub max_prompt_tokens: usize,
    pub max_total_tokens: usize,
    /// Present if the prompt would fit by itself, but not with this many new tokens.
    pub new_tokens: Option<usize>,
}

impl Overflow {
    /// LiteLLM looks for the first sentence. LangChain sees only the message: it looks there for the code,
    /// and in a stream for "exceeds the context window".
    pub fn openai_message(self, details: &str) -> String {
        let limit = if self.new_tokens.is_some() { self.max_total_tokens } else { self.max_prompt_tokens };
        format!(
            "This model's maximum context length is {limit} tokens. \
             Your input exceeds the context window ({OPENAI_CODE}): {details}"
        )
    }

    /// Anthropic has a second wording for an answer that does not fit. Most clients know only the first.
    pub fn anthropic_message(self) -> String {
        let Self { prompt_tokens, max_prompt_tokens, max_total_tokens, new_tokens } = self;
        let too_long = format!("prompt is too long: {prompt_tokens} tokens > {max_prompt_tokens} maximum");
        let Some(new_tokens) = new_tokens else { return too_long };
        let sum = format!("{prompt_tokens} + {new_tokens} > {max_total_tokens}");
        format!("{too_long}; input length and `max_tokens` exceed context limit: {sum}")
    }
}

/// An extension of a request, in which whoever reads its body notes the model's name if it asks for a stream.
#[derive(Clone, Default)]
pub struct Streaming(pub Arc<OnceLock<String>>);

/// An extension of a response that refuses an overflow in OpenAI's shape: its `error`.
#[derive(Clone)]
pub struct Refused(pub Value);

/// On `/v1/responses`, OpenAI opens the stream before it finds an overflow. Codex recognises one only as a
/// `response.failed`, and OpenAI's own clients raise their exception at the `error` before it.
pub async fn fail_in_stream(mut request: Request, next: Next) -> Response {
    let streaming = Streaming::default();
    request.extensions_mut().insert(streaming.clone());
    let mut refusal = next.run(request).await;
    let (Some(Refused(error)), Some(model)) = (refusal.extensions_mut().remove(), streaming.0.get()) else {
        return refusal;
    };
    let (id, created_at) = (format!("resp_{:032x}", fastrand::u128(..)), jiff::Timestamp::now().as_second());
    let response = |status: &str, error: Value| {
        json!({
            "id": id, "object": "response", "created_at": created_at, "model": model, "status": status,
            "error": error, "output": [], "tools": [], "tool_choice": "auto", "parallel_tool_calls": true,
        })
    };
    let (message, param) = (&error["message"], &error["param"]);
    let failed = response("failed", json!({"code": OPENAI_CODE, "message": message}));
    let events = [
        json!({"type": "response.created", "response": response("in_progress", Value::Null)}),
        json!({"type": "error", "code": OPENAI_CODE, "message": message, "param": param, "error": error}),
        json!({"type": "response.failed", "response": failed}),
    ];
    sse::respond(stream::iter(events.into_iter().enumerate().map(|(number, mut event)| {
        event["sequence_number"] = number.into();
        sse::typed_event(&event)
    })))
}
