//! OpenAI's routes for chat and completions.

mod chat;
mod common;
mod completions;
pub(super) mod conversation;
mod prompt_logprobs;
mod reply;

use super::{
    Accepted, App, Job,
    body::Body,
    cost::Input,
    error::{ApiError, Result},
    fields,
    generation::{self, Delivery, Pieces},
    openapi::{ChatRequest, CompletionRequest, Event, OpenAiErrors},
    sse,
};
use crate::text::json_line;
use axum::{
    Json,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
pub use chat::ChatFields;
use chat::ChatPart;
use common::Translated;
pub use common::{Common, CommonFields};
pub use completions::CompletionFields;
use completions::TextPart;
use reply::{Choice, Envelope, Reply};
use serde_json::Value;

type Translate<C> = fn(&Job, &Value) -> Result<Translated<C>>;

/// Answer a conversation
#[utoipa::path(post, path = "/v1/chat/completions", tag = "OpenAI", request_body = ChatRequest, responses(
    (status = OK, description = "The answer, or its chunks and then `[DONE]`", content(
        (Envelope<ChatPart> = "application/json"), (Event = "text/event-stream"),
    )),
    OpenAiErrors,
))]
pub async fn chat_completions(State(app): State<App>, request: Request) -> Response {
    handle(app, request, chat::translate).await
}

/// Continue one or more prompts
#[utoipa::path(post, path = "/v1/completions", tag = "OpenAI", request_body = CompletionRequest, responses(
    (status = OK, description = "The answer, or its chunks and then `[DONE]`", content(
        (Envelope<TextPart> = "application/json"), (Event = "text/event-stream"),
    )),
    OpenAiErrors,
))]
pub async fn completions(State(app): State<App>, request: Request) -> Response {
    handle(app, request, completions::translate).await
}

async fn handle<C: Choice>(app: App, request: Request, translate: Translate<C>) -> Response {
    match app.accept(request).await {
        Ok((accepted, body)) => or_error(respond(accepted, body, translate).await),
        Err(error) => or_error(Err(error)),
    }
}

pub(super) async fn respond_to_either(accepted: Accepted, body: Body) -> Response {
    or_error(match is_chat(&body) {
        true => respond(accepted, body, chat::translate).await,
        false => respond(accepted, body, completions::translate).await,
    })
}

fn is_chat(body: &Body) -> bool {
    fields::chat_or_completions(&body.json) == fields::CHAT
}

fn or_error(outcome: Result<Response>) -> Response {
    outcome.map_err(ApiError::counted).unwrap_or_else(ApiError::into_openai_response)
}

async fn respond<C: Choice>(accepted: Accepted, body: Body, translate: Translate<C>) -> Result<Response> {
    let (generations, reply, input, delivery) = start(&accepted, body, translate).await?;
    if delivery == Delivery::Streamed {
        let chunks = reply.chunks(generations, accepted.service.workers.replies.clone());
        return Ok((input.stream_headers(&accepted.service), sse::respond(chunks)).into_response());
    }
    let answers = generation::collect(generations).await?;
    let headers = input.whole_headers(&accepted.service, &answers);
    accepted.render(answers, move |answers| (headers, Json(reply.whole(&answers))).into_response()).await
}

async fn start<C: Choice>(
    accepted: &Accepted,
    mut body: Body,
    translate: Translate<C>,
) -> Result<(Vec<Pieces>, Reply<C>, Input, Delivery)> {
    let (renaming, size) = (std::mem::take(&mut body.renaming), body.size);
    let renamed = |error| renaming.apply(error);
    let Translated { order, reply, input } =
        accepted.work(body, size, move |job, body| translate(job, &body.json)).await.map_err(renamed)?;
    let delivery = order.delivery;
    Ok((generation::start(accepted, order).await.map_err(renamed)?, reply, input, delivery))
}

/// The whole reply, as JSON on one line.
pub(super) async fn answer(accepted: Accepted, body: Body, route: fields::Routes) -> Result<String> {
    match route {
        fields::CHAT => whole(accepted, body, chat::translate).await,
        _ => whole(accepted, body, completions::translate).await,
    }
}

async fn whole<C: Choice>(accepted: Accepted, body: Body, translate: Translate<C>) -> Result<String> {
    let (generations, reply, ..) = start(&accepted, body, translate).await?;
    accepted
        .render(generation::collect(generations).await?, move |answers| json_line(&reply.whole(&answers)))
        .await
}
