//! TGI's own routes.

mod reply;
mod request;
pub mod tokenize;

use super::{
    Accepted, App,
    body::Body,
    error::{ApiError, Result},
    generation::{self, Delivery},
    openai,
    openapi::{AnyReply, Event, GenerateRequest, Invocation, TgiErrors},
    sse,
};
use axum::{
    Json,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use futures_util::StreamExt;
use reply::Generated;
pub use reply::StreamEvent;
pub use request::Parameters;
use request::{Route, Translated};

/// Generate, streamed or not
///
/// A whole reply is a list of one, and by default begins with the prompt.
#[utoipa::path(post, path = "/", tag = "TGI", request_body = GenerateRequest, responses(
    (status = OK, description = "The answer", content((Vec<Generated> = "application/json"), (Event = "text/event-stream"))),
    TgiErrors,
))]
pub async fn root(State(app): State<App>, request: Request) -> Result<Response> {
    handle(app, request, Route::Root).await
}

/// Generate a whole answer
#[utoipa::path(post, path = "/generate", tag = "TGI", request_body = GenerateRequest, responses(
    (status = OK, description = "The answer", body = Generated),
    TgiErrors,
))]
pub async fn generate(State(app): State<App>, request: Request) -> Result<Response> {
    handle(app, request, Route::Whole).await
}

/// Generate, with an event for each token
#[utoipa::path(post, path = "/generate_stream", tag = "TGI", request_body = GenerateRequest, responses(
    (status = OK, description = "Each event holds a `StreamEvent`", body = Event, content_type = "text/event-stream"),
    TgiErrors,
))]
pub async fn generate_stream(State(app): State<App>, request: Request) -> Result<Response> {
    handle(app, request, Route::Stream).await
}

/// SageMaker's route
#[utoipa::path(post, path = "/invocations", tag = "TGI", request_body = Invocation, responses(
    (status = OK, description = "The answer", content((AnyReply = "application/json"), (Event = "text/event-stream"))),
    (status = "4XX", description = "An error, in the shape of the body's route", body = AnyReply),
    (status = SERVICE_UNAVAILABLE, description = "Likewise", body = AnyReply),
))]
pub async fn invocations(State(app): State<App>, request: Request) -> Result<Response> {
    let (accepted, body) = app.accept(request).await.map_err(ApiError::counted)?;
    if body.json.get("inputs").is_some() {
        respond(accepted, body, Route::Root).await.map_err(ApiError::counted)
    } else {
        Ok(openai::respond_to_either(accepted, body).await)
    }
}

async fn handle(app: App, request: Request, route: Route) -> Result<Response> {
    let (accepted, body) = app.accept(request).await.map_err(ApiError::counted)?;
    respond(accepted, body, route).await.map_err(ApiError::counted)
}

/// The whole reply of `/generate`.
pub(super) async fn answer(accepted: Accepted, body: Body) -> Result<Response> {
    respond(accepted, body, Route::Whole).await
}

async fn respond(accepted: Accepted, mut body: Body, route: Route) -> Result<Response> {
    let (service, renaming, size) = (&accepted.service, std::mem::take(&mut body.renaming), body.size);
    let translated =
        accepted.work(body, size, move |job, body| request::translate(job, &body.json, route)).await;
    let Translated { order, mut reply, input } = translated.map_err(|error| renaming.apply(error))?;
    let streaming = order.delivery == Delivery::Streamed;
    let mut generations = generation::start(&accepted, order).await?;
    if streaming {
        let events = generations.remove(0).map(move |piece| match piece {
            Ok(piece) => sse::event(&reply.event(&piece)),
            Err(error) => sse::event(&error.counted().tgi_body()),
        });
        return Ok((input.stream_headers(service), sse::respond(events)).into_response());
    }
    let answers = generation::collect(generations).await?;
    let headers = input.whole_headers(service, &answers);
    accepted
        .render(answers, move |answers| match reply.whole(&answers) {
            whole if route == Route::Root => (headers, Json([whole])).into_response(),
            whole => (headers, Json(whole)).into_response(),
        })
        .await
}
