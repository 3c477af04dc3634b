//! The routes that describe the server. None of them waits for the scheduler or a shard.

use super::{
    App, Service,
    error::{ApiError, OpenAiError, Result, TgiError},
};
use crate::{
    observe::metrics::{MEMORY_WAITERS, READY, REQUEST_MEMORY, REQUEST_MEMORY_IN_USE},
    status::Status,
    text::format::FormatSummary,
};
use axum::{
    Json, Router,
    extract::{Path, State, rejection::PathRejection},
    http::{HeaderMap, StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use serde::Serialize;
use utoipa::ToSchema;

/// All that a host other than the leader answers.
pub fn worker_router(app: App) -> Router {
    let reason = "this host only runs shards: send requests to the one with `--node-rank 0`";
    Router::new()
        .route("/live", get(live))
        .route("/health", get(health))
        .route("/status", get(status))
        .route("/metrics", get(metrics))
        .fallback(async move || ApiError::new(StatusCode::NOT_FOUND, "route", reason))
        .with_state(app)
}

/// The status as this caller may see it.
fn status_for(app: &App, headers: &HeaderMap) -> Status {
    let status = app.status.borrow().clone();
    if app.options.keys.check(headers).is_ok() { status } else { status.without_details() }
}

/// Whether the launcher works
#[utoipa::path(get, path = "/live", tag = "Server", responses((status = OK, description = "It does")))]
pub async fn live() {}

/// Whether a request would be served now
///
/// Also at `/ping` and `/`.
#[utoipa::path(get, path = "/health", tag = "Server", responses(
    (status = OK, description = "It would"),
    (status = SERVICE_UNAVAILABLE, description = "Why not", body = TgiError),
))]
pub async fn health(State(app): State<App>, headers: HeaderMap) -> Result<()> {
    let reason = status_for(&app, &headers).unready_because();
    reason.map_or(Ok(()), |reason| Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "healthcheck", reason)))
}

/// The state of the shards and the cache
///
/// Process ids and warnings need the key, if the server has one.
#[utoipa::path(get, path = "/status", tag = "Server", responses((status = OK, description = "The state", body = Status)))]
pub async fn status(State(app): State<App>, headers: HeaderMap) -> Json<Status> {
    Json(status_for(&app, &headers))
}

/// Prometheus metrics
#[utoipa::path(get, path = "/metrics", tag = "Server", responses((status = OK, description = "The metrics", body = String)))]
pub async fn metrics(State(app): State<App>) -> impl IntoResponse {
    metrics::gauge!(READY).set(u8::from(app.status.borrow().unready_because().is_none()));
    let usage = app.share.usage();
    metrics::gauge!(REQUEST_MEMORY).set(usage.capacity as f64);
    metrics::gauge!(REQUEST_MEMORY_IN_USE).set(usage.used as f64);
    metrics::gauge!(MEMORY_WAITERS).set(usage.waiters as f64);
    ([(CONTENT_TYPE, "text/plain; version=0.0.4")], app.metrics.render())
}

#[derive(Serialize, ToSchema)]
pub struct Model {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: String,
    /// For a LoRA adapter: its base model
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Models {
    object: &'static str,
    data: Vec<Model>,
}

impl Model {
    /// Until the model is loaded, only its name is known.
    fn of(app: &App, service: Option<&Service>) -> Self {
        let id = service.map_or(&app.model_id, |service| &service.model_id).clone();
        let base = app.models.get().filter(|_| service.is_some_and(|service| service.adapter.is_some()));
        Self {
            owned_by: id.clone(),
            id,
            object: "model",
            created: 0,
            parent: base.map(|models| models.base.model_id.clone()),
        }
    }
}

/// The served model and its adapters
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI", responses(
    (status = OK, description = "The first answers a request that names none", body = Models),
    (status = UNAUTHORIZED, description = "The key is missing or wrong", body = OpenAiError),
))]
pub async fn models(State(app): State<App>) -> Json<Models> {
    let data = match app.models.get() {
        Some(models) => models.all().iter().map(|service| Model::of(&app, Some(service))).collect(),
        None => vec![Model::of(&app, None)],
    };
    Json(Models { object: "list", data })
}

/// A name stands for what it does in a request.
pub async fn model(State(app): State<App>, name: Result<Path<String>, PathRejection>) -> Response {
    let name = name.map_or_else(|_| char::REPLACEMENT_CHARACTER.into(), |Path(name)| name);
    match app.models.get().map(|models| models.named(&name)).transpose() {
        Ok(service) => Json(Model::of(&app, service.as_deref())).into_response(),
        Err(error) => error.into_openai_response(),
    }
}

#[derive(Serialize, ToSchema)]
pub struct Info {
    /// It may be a path, so like `model_sha` it is null for a caller who lacks the server's key
    model_id: Option<String>,
    model_sha: Option<String>,
    model_pipeline_tag: Option<String>,
    model_dtype: String,
    has_chat_template: bool,
    takes_images: bool,
    /// `generate`, `embed` or `rerank`
    task: &'static str,
    /// Null without a chat template
    chat_format: Option<FormatSummary>,
    max_concurrent_requests: usize,
    max_best_of: usize,
    max_stop_sequences: usize,
    max_input_tokens: usize,
    max_total_tokens: usize,
    validation_workers: usize,
    max_client_batch_size: usize,
    router: &'static str,
    version: &'static str,
    sha: Option<String>,
    docker_label: Option<String>,
}

/// The model, and the limits in force
#[utoipa::path(get, path = "/info", tag = "Server", responses(
    (status = OK, description = "The model and the limits", body = Info),
    (status = SERVICE_UNAVAILABLE, description = "The model is not loaded yet", body = TgiError),
))]
pub async fn info(State(app): State<App>, headers: HeaderMap) -> Result<Json<Info>> {
    let (options, has_key) = (&app.options, app.options.keys.check(&headers).is_ok());
    let service = app.service().map_err(|error| match status_for(&app, &headers).unready_because() {
        Some(message) if !options.shards_only => ApiError { message, ..error },
        _ => error,
    })?;
    Ok(Json(Info {
        model_id: has_key.then(|| service.model_id.clone()),
        model_sha: service.commit.clone().filter(|_| has_key),
        model_pipeline_tag: service.pipeline_tag.clone(),
        model_dtype: service.dtype.clone(),
        has_chat_template: service.text.chat.is_some(),
        takes_images: service.images.is_some(),
        task: service
            .pooling
            .as_ref()
            .map_or("generate", |pooling| if pooling.reranks { "rerank" } else { "embed" }),
        chat_format: service.text.chat.as_ref().map(|chat| chat.format(true).summary()),
        max_concurrent_requests: service.max_requests,
        max_best_of: options.max_best_of,
        max_stop_sequences: options.max_stop_sequences,
        max_input_tokens: service.max_input_tokens,
        max_total_tokens: service.max_total_tokens,
        validation_workers: options.validation_workers,
        max_client_batch_size: options.max_client_batch_size,
        router: "text-generation-router",
        version: env!("CARGO_PKG_VERSION"),
        sha: None,
        docker_label: None,
    }))
}
