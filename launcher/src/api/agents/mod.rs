//! The APIs that agents speak: OpenAI's Responses and Anthropic's Messages. Each answer is a list of parts,
//! which the API dresses in its own way.

mod messages;
mod openapi;
mod parts;
mod responses;

use super::{
    Accepted, App, Job,
    body::Body,
    conversation::CallNames,
    error::{ApiError, Result},
    fields,
    generation::{self, Delivery, Order, Pieces},
    openai::Common,
    openapi::{AnthropicErrors, OpenAiErrors},
    sse,
};
use axum::{
    Json,
    extract::{Request, State},
    response::{IntoResponse, Response, sse::Event},
};
use futures_util::{Stream, StreamExt, stream};
use openapi::{MessagesRequest, Prompt, ResponsesRequest, TypedEvent};
use parts::{Answer, Change};
use serde::Serialize;
use serde_json::Value;
use std::time::Duration;
use tokio::time::{Instant, timeout_at};

/// Agents give up on a stream without events, whatever comments it has.
const LONGEST_SILENCE: Duration = Duration::from_secs(15);

/// One API's way of saying an answer. An event is a JSON object, and is named by its `type`.
trait Dialect: Sized + Send + 'static {
    /// `common` has been read from the fields that are named as on the chat route. This completes it.
    fn read(job: &Job, body: &Value, common: &mut Common) -> Result<(CallNames, Self)>;
    fn refusal(error: ApiError) -> Response;
    /// Errors speak of the chat route's fields. Each pair is such a name, and this API's.
    const NAMES: &[(&str, &str)];

    fn whole(&self, answer: &Answer) -> impl Serialize;
    fn opening(&mut self, answer: &Answer) -> Vec<Value>;
    fn change(&mut self, answer: &Answer, change: Change) -> Vec<Value>;
    fn sign_of_life(&mut self, answer: &Answer) -> Value;
    fn closing(&mut self, answer: &Answer) -> Vec<Value>;
    fn failure(&mut self, answer: &Answer, error: &ApiError) -> Vec<Value>;
}

/// Answer in OpenAI's Responses format
///
/// Nothing is stored, so each request carries the whole conversation.
#[utoipa::path(post, path = "/v1/responses", tag = "OpenAI", request_body = ResponsesRequest, responses(
    (status = OK, description = "The response, or its events", content(
        (responses::ResponseObject = "application/json"), (TypedEvent = "text/event-stream"),
    )),
    OpenAiErrors,
))]
pub async fn responses(State(app): State<App>, request: Request) -> Response {
    respond::<responses::Responses>(app, request).await.unwrap_or_else(refusal::<responses::Responses>)
}

/// Answer in Anthropic's Messages format
#[utoipa::path(post, path = "/v1/messages", tag = "Anthropic", request_body = MessagesRequest, responses(
    (status = OK, description = "The message, or its events", content(
        (messages::MessageObject = "application/json"), (TypedEvent = "text/event-stream"),
    )),
    AnthropicErrors,
))]
pub async fn messages(State(app): State<App>, request: Request) -> Response {
    respond::<messages::Messages>(app, request).await.unwrap_or_else(refusal::<messages::Messages>)
}

/// Count the tokens of the prompt that a Messages request makes
#[utoipa::path(post, path = "/v1/messages/count_tokens", tag = "Anthropic", request_body = Prompt, responses(
    (status = OK, description = "The count, to which no limit applies", body = messages::TokenCount),
    AnthropicErrors,
))]
pub async fn count_tokens(State(app): State<App>, request: Request) -> Response {
    let counted = async {
        let (accepted, body) = app.accept(request).await?;
        let size = body.size;
        accepted.work(body, size, |job, body| messages::count(job, &body.json)).await
    };
    counted.await.map_or_else(refusal::<messages::Messages>, |count| Json(count).into_response())
}

fn refusal<D: Dialect>(error: ApiError) -> Response {
    D::refusal(error.counted().renamed(D::NAMES).with_makers_status())
}

async fn respond<D: Dialect>(app: App, request: Request) -> Result<Response> {
    let (accepted, body) = app.accept(request).await?;
    answer_in::<D>(accepted, body).await
}

/// For a line of a batch file.
pub(super) async fn answer(accepted: Accepted, body: Body, route: fields::Routes) -> Result<Response> {
    match route {
        fields::RESPONSES => {
            let answer = answer_in::<responses::Responses>(accepted, body).await;
            answer.map_err(|error| error.renamed(responses::Responses::NAMES))
        }
        _ => {
            let answer = answer_in::<messages::Messages>(accepted, body).await;
            answer.map_err(|error| error.renamed(messages::Messages::NAMES))
        }
    }
}

async fn answer_in<D: Dialect>(accepted: Accepted, body: Body) -> Result<Response> {
    let (service, size) = (&accepted.service, body.size);
    let read = |job: &Job, body: &Body| {
        let mut common = Common::read(job, &body.json, &job.text.sampling_defaults)?;
        Ok((D::read(job, &body.json, &mut common)?, common))
    };
    let ((call_names, dialect), Common { fields, mut request, constraint, input, .. }) =
        accepted.work(body, size, read).await?;
    request.sampling.count_from = request.prompt.len() as u32;
    let streaming = fields.stream == Some(true);
    let delivery = Delivery::of(streaming, &request.sampling);
    let order = Order { requests: vec![request], copies: 1, constraint, delivery };
    let mut generations = generation::start(&accepted, order).await?;
    let mut answer = Answer::new(service.model_id.clone(), input.tokens, call_names, streaming);
    if streaming {
        let events = events(dialect, answer, generations.remove(0));
        return Ok((input.stream_headers(service), sse::respond(events)).into_response());
    }
    let answers = generation::collect(generations).await?;
    let headers = input.whole_headers(service, &answers);
    accepted
        .render(answers, move |answers| {
            for piece in answers.into_iter().flatten() {
                answer.push(piece);
            }
            (headers, Json(dialect.whole(&answer))).into_response()
        })
        .await
}

fn events<D: Dialect>(mut dialect: D, answer: Answer, pieces: Pieces) -> impl Stream<Item = Event> {
    let opening = dialect.opening(&answer);
    let later = stream::unfold(Some((dialect, answer, pieces)), async |open| {
        let (mut dialect, mut answer, mut pieces) = open?;
        let (mut events, deadline) = (Vec::new(), Instant::now() + LONGEST_SILENCE);
        while events.is_empty() {
            match timeout_at(deadline, pieces.next()).await {
                Err(_) => events.push(dialect.sign_of_life(&answer)),
                Ok(Some(Ok(piece))) => {
                    for change in answer.push(piece) {
                        events.extend(dialect.change(&answer, change));
                    }
                }
                Ok(Some(Err(error))) => return Some((dialect.failure(&answer, &error.counted()), None)),
                Ok(None) => return Some((dialect.closing(&answer), None)),
            }
        }
        Some((events, Some((dialect, answer, pieces))))
    });
    stream::iter([opening]).chain(later).flat_map(stream::iter).map(|event| sse::typed_event(&event))
}
