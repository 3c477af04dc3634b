//! `/tokenize` and `/chat_tokenize`. A text need not fit the context length.

use super::request;
use crate::api::{
    App, Job, body,
    error::{ApiError, Result},
    openai,
    openapi::{ChatRequest, GenerateRequest, TgiErrors},
    tokenizing::Wanted,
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

/// A token in the list and in the JSON, apart from its text, which may be written twice and escaped.
const PLACED_TOKEN_BYTES: usize = 200;
const TEXT_COPIES: usize = 16;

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
    handle(app, request, |job, body| {
        let request::Body { inputs, .. } = body::parse(body)?;
        let inputs = job.with_image_tokens(&inputs)?;
        with_texts(job, &inputs, job.place("inputs", &inputs, true, Wanted::All)?)
    })
    .await
}

/// The prompt that a chat request makes, and its tokens
#[utoipa::path(post, path = "/chat_tokenize", tag = "TGI", request_body = ChatRequest, responses(
    (status = OK, description = "The prompt and its tokens", body = ChatTokens),
    TgiErrors,
))]
pub async fn chat_tokenize(State(app): State<App>, request: Request) -> Result<Response> {
    handle(app, request, |job, body| {
        let rendered = openai::conversation::read(job, body)?.render(job)?;
        Ok(ChatTokens {
            tokenize_response: with_texts(job, &rendered.text, rendered.tokens)?,
            templated_text: rendered.text,
        })
    })
    .await
}

async fn handle<T: Serialize + 'static>(
    app: App,
    request: Request,
    work: fn(&Job, &Value) -> Result<T>,
) -> Result<Response> {
    let (accepted, body) = app.accept(request).await.map_err(ApiError::counted)?;
    let (size, respond) =
        (body.size, move |job: &Job, body: &body::Body| Ok(Json(work(job, &body.json)?).into_response()));
    accepted.work(body, size, respond).await.map_err(ApiError::counted)
}

/// Takes the memory for the reply too.
fn with_texts(job: &Job, text: &str, tokens: Vec<PlacedId>) -> Result<Vec<PlacedToken>> {
    job.keep(tokens.len() * PLACED_TOKEN_BYTES + text.len() * TEXT_COPIES)?;
    let place = |(id, bytes): PlacedId| PlacedToken {
        id,
        text: String::from_utf8_lossy(text.as_bytes().get(bytes.clone()).unwrap_or_default()).into(),
        start: bytes.start,
        stop: bytes.end,
    };
    Ok(tokens.into_iter().map(place).collect())
}
