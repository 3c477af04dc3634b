//! `/tokenize` and `/chat_tokenize`. A text need not fit the context, unless it has megabytes.

use super::request;
use crate::api::{
    App, Service, body,
    error::{ApiError, Result},
    openai,
    openapi::{ChatRequest, GenerateRequest, TgiErrors},
    service::untokenizable,
    validate,
};
use crate::text::PlacedId;
use axum::{
    Json,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

/// `start` and `stop` count the text's bytes.
#[derive(Serialize, ToSchema)]
pub struct PlacedToken {
    pub id: u32,
    pub text: String,
    pub start: usize,
    pub stop: usize,
}

#[derive(Serialize, ToSchema)]
struct ChatTokens {
    tokenize_response: Vec<PlacedToken>,
    templated_text: String,
}

/// The tokens of `inputs`
#[utoipa::path(post, path = "/tokenize", tag = "TGI", request_body = GenerateRequest, responses(
    (status = OK, description = "The tokens", body = Vec<PlacedToken>),
    TgiErrors,
))]
pub async fn tokenize(State(app): State<App>, request: Request) -> Result<Response> {
    handle(app, request, |service, body| {
        let request::Body { inputs, .. } = body::parse(body)?;
        placed_tokens(service, "inputs", &inputs, true)
    })
    .await
}

/// The prompt that a chat request makes, and its tokens
#[utoipa::path(post, path = "/chat_tokenize", tag = "TGI", request_body = ChatRequest, responses(
    (status = OK, description = "The prompt and its tokens", body = ChatTokens),
    TgiErrors,
))]
pub async fn chat_tokenize(State(app): State<App>, request: Request) -> Result<Response> {
    handle(app, request, |service, body| {
        let rendered = openai::conversation::read(body)?.render(service)?;
        Ok(ChatTokens {
            tokenize_response: with_texts(&rendered.text, rendered.tokens),
            templated_text: rendered.text,
        })
    })
    .await
}

async fn handle<T: Serialize + 'static>(
    app: App,
    request: Request,
    work: fn(&Service, &Value) -> Result<T>,
) -> Result<Response> {
    let (accepted, body) = app.accept(request).await.map_err(ApiError::counted)?;
    let respond = move |service: &_| Ok(Json(work(service, &body.json)?).into_response());
    accepted.service.on_worker(body.bytes, respond).await.map_err(ApiError::counted)
}

pub fn placed_tokens(
    service: &Service,
    field: &str,
    text: &str,
    add_special: bool,
) -> Result<Vec<PlacedToken>> {
    validate::text(service, field, text)?;
    let tokens = service.text.vocabulary.encode_with_offsets(text, add_special);
    Ok(with_texts(text, tokens.map_err(|cause| untokenizable(field, &cause))?))
}

fn with_texts(text: &str, tokens: Vec<PlacedId>) -> Vec<PlacedToken> {
    let place = |(id, bytes): PlacedId| PlacedToken {
        id,
        text: String::from_utf8_lossy(text.as_bytes().get(bytes.clone()).unwrap_or_default()).into(),
        start: bytes.start,
        stop: bytes.end,
    };
    tokens.into_iter().map(place).collect()
}
