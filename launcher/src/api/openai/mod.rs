//! OpenAI's routes, which are also the lines of `shardline generate`.

mod chat;
mod common;
mod completions;
pub(super) mod conversation;
mod reply;

use super::{
    Accepted, App, Job,
    body::{Body, too_large},
    body_size::BodySize,
    cost::Input,
    error::{ApiError, OpenAiError, Result},
    fields,
    generation::{self, Delivery, Pieces},
    openapi::{ChatRequest, CompletionRequest, Event, OpenAiErrors},
    pooling, sse,
};
use crate::{scheduler::Salt, share::Account, text::json_line};
use axum::{
    Json,
    extract::{Request, State},
    http::HeaderMap,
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

const CHAT_PATH: &str = "/v1/chat/completions";
const COMPLETIONS_PATH: &str = "/v1/completions";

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

/// What a line of a batch file came to.
pub struct LineReply {
    pub custom_id: Option<Value>,
    /// A JSON object on one line.
    pub json: Result<String, OpenAiError>,
    pub memory: Account,
}

/// The line is a request's body, or holds one as in OpenAI's batch files. It is never streamed. A line that is
/// longer than [`max_line_bytes`] may have been cut, and its `length` is refused.
pub async fn answer_line(app: &App, line: Vec<u8>, length: usize) -> LineReply {
    let account = app.share.open();
    let mut custom_id = None;
    let answer = async {
        let (service, limit) = (app.service()?, app.options.payload_limit);
        if length > limit {
            return Err(too_large(limit));
        }
        let lease = account.take(BodySize::expected(length)).await?;
        let mut body = Body::decode(service, line, lease).await?;
        custom_id = body.json.get("custom_id").cloned();
        let mut url = None;
        if body.json["body"].is_object() {
            body = body.checked(service, fields::BATCH_LINE).await?;
            url = body.json["url"].as_str().map(String::from);
            body.json = body.json["body"].take();
        }
        let route = route_of_line(url.as_deref(), &body.json)?;
        let mut body = body.checked(service, route).await?;
        body.json["stream"] = false.into();
        let (service, salts) = (app.service_for(route, &body)?, body.salts(Salt::new(0, "batch", ()))?);
        let mut accepted = app.admit(service, "generate", &HeaderMap::new(), account.clone(), salts)?;
        let body = accepted.take_images(body, route, true).await?;
        match route {
            fields::CHAT => whole(accepted, body, chat::translate).await,
            fields::COMPLETIONS => whole(accepted, body, completions::translate).await,
            _ => pooling::answer(accepted, body, route).await,
        }
    };
    let json = answer.await.map_err(|error| error.openai_body());
    LineReply { custom_id, json, memory: account }
}

fn route_of_line(url: Option<&str>, body: &Value) -> Result<fields::Routes> {
    let (route, path) = match fields::chat_or_completions(body) {
        fields::CHAT => (fields::CHAT, CHAT_PATH),
        _ if !body["prompt"].is_null() => (fields::COMPLETIONS, COMPLETIONS_PATH),
        _ if !body["query"].is_null() => (fields::RERANK, "/v1/rerank"),
        _ if !body["input"].is_null() => (fields::EMBEDDINGS, "/v1/embeddings"),
        _ => (fields::COMPLETIONS, COMPLETIONS_PATH),
    };
    // Some providers' files leave the version out.
    match url.filter(|url| !path.ends_with(url)) {
        Some(_) => Err(ApiError::invalid("url", format!("must be `{path}` for such a body"))),
        None => Ok(route),
    }
}

pub fn max_line_bytes(app: &App) -> usize {
    app.options.payload_limit.min(BodySize::longest_within(app.share.open().limit()))
}

async fn whole<C: Choice>(accepted: Accepted, body: Body, translate: Translate<C>) -> Result<String> {
    let (generations, reply, ..) = start(&accepted, body, translate).await?;
    accepted
        .render(generation::collect(generations).await?, move |answers| json_line(&reply.whole(&answers)))
        .await
}
