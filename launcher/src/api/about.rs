//! The routes that describe the server. None of them waits for the scheduler or a shard, or wakes a model.

use super::{
    App, ServedModel,
    error::{ApiError, OpenAiError, Result, TgiError},
    loaded::Named,
    query::Query,
    served::ModelFacts,
};
use crate::{
    observe::metrics::{MEMORY_WAITERS, READY, REQUEST_MEMORY, REQUEST_MEMORY_IN_USE, SLEEPING},
    status::{self, Status},
};
use axum::{
    Json, Router,
    extract::{Path, State, rejection::PathRejection},
    http::{HeaderMap, StatusCode, Uri, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use serde::Serialize;
use std::sync::Arc;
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

/// The status of the model, or else of the whole server.
fn status_of(app: &App, model: Option<&Arc<ServedModel>>) -> Status {
    let mut whole = app.status.borrow().clone();
    if !app.has_several {
        return whole;
    }
    if let Some(model) = model {
        let own = model.status.borrow().clone();
        return if whole.state == status::State::Ready {
            own
        } else {
            Status { state: whole.state, reason: whole.reason, ..own }
        };
    }
    for model in &app.models {
        let own = model.status.borrow();
        whole.restarts += own.restarts;
        whole.sleeps += own.sleeps;
        whole.shards.extend_from_slice(&own.shards);
        whole.kv_blocks.total += own.kv_blocks.total;
        whole.kv_blocks.in_use += own.kv_blocks.in_use;
    }
    whole
}

/// The status as this caller may see it.
fn status_for(app: &App, model: Option<&Arc<ServedModel>>, headers: &HeaderMap) -> Status {
    let status = status_of(app, model);
    if app.options.keys.check(headers).is_ok() { status } else { status.without_details() }
}

/// Whether the launcher works
#[utoipa::path(get, path = "/live", tag = "Server", responses((status = OK, description = "It does")))]
pub async fn live() {}

/// Whether a request would be served now
///
/// Also at `/ping` and `/`. A model that sleeps counts as healthy.
#[utoipa::path(get, path = "/health", tag = "Server", params(("model" = Option<String>, Query)), responses(
    (status = "4XX", description = "There is no such model", body = TgiError),
    (status = OK, description = "It would"),
    (status = SERVICE_UNAVAILABLE, description = "Why not", body = TgiError),
))]
pub async fn health(State(app): State<App>, uri: Uri, headers: HeaderMap) -> Result<()> {
    let reason = status_for(&app, Query::of(&uri).model(&app, &headers)?, &headers).unready_because();
    reason.map_or(Ok(()), |reason| Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "healthcheck", reason)))
}

#[derive(Serialize, ToSchema)]
pub struct NamedStatus {
    /// Null for all of several models together, and for a caller who lacks the server's key
    model: Option<String>,
    #[serde(flatten)]
    status: Status,
}

#[derive(Serialize, ToSchema)]
pub struct StatusReply {
    #[serde(flatten)]
    own: NamedStatus,
    /// Under `--models`: each one's
    #[serde(skip_serializing_if = "Option::is_none")]
    models: Option<Vec<NamedStatus>>,
}

/// The state of the shards and the cache
///
/// Names, process ids, causes and warnings need the key, if the server has one.
#[utoipa::path(get, path = "/status", tag = "Server", params(("model" = Option<String>, Query)), responses(
    (status = OK, description = "The state", body = StatusReply),
    (status = "4XX", description = "There is no such model", body = TgiError),
))]
pub async fn status(State(app): State<App>, uri: Uri, headers: HeaderMap) -> Result<Json<StatusReply>> {
    let has_key = app.options.keys.check(&headers).is_ok();
    let named = |model: Option<&Arc<ServedModel>>| NamedStatus {
        model: model.filter(|_| has_key).map(|model| model.name().into()),
        status: status_for(&app, model, &headers),
    };
    let chosen = Query::of(&uri).model(&app, &headers)?.or(app.models.first().filter(|_| !app.has_several));
    let models = chosen.is_none().then(|| app.models.iter().map(Some).map(named).collect());
    Ok(Json(StatusReply { own: named(chosen), models }))
}

/// Prometheus metrics
#[utoipa::path(get, path = "/metrics", tag = "Server", responses((status = OK, description = "The metrics", body = String)))]
pub async fn metrics(State(app): State<App>) -> impl IntoResponse {
    metrics::gauge!(READY).set(u8::from(app.status.borrow().unready_because().is_none()));
    for model in &app.models {
        let status = model.status.borrow();
        model.label.apply(|| {
            metrics::gauge!(READY).set(u8::from(status.unready_because().is_none()));
            metrics::gauge!(SLEEPING).set(u8::from(status.state == status::State::Sleeping));
        });
    }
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
    fn new(id: &str, parent: Option<&str>) -> Self {
        Self {
            id: id.into(),
            object: "model",
            created: 0,
            owned_by: id.into(),
            parent: parent.map(Into::into),
        }
    }

    /// Lists each name that leads to this model or to an adapter of it.
    fn all_of(app: &App, model: &ServedModel) -> Vec<Self> {
        let aliases = model.options.served_names.iter().skip(1).map(|alias| Self::new(alias, None));
        let Some(loaded) = model.loaded().filter(|_| !app.has_several) else {
            let adapters = model.options.adapter_names.iter().map(|name| Self::new(name, Some(model.name())));
            return [Self::new(model.name(), None)].into_iter().chain(aliases).chain(adapters).collect();
        };
        let parent = loaded.base.model_id.as_str();
        let services = loaded.all();
        let own =
            services.iter().map(|each| Self::new(&each.model_id, each.adapter.as_ref().map(|_| parent)));
        own.chain(aliases).collect()
    }
}

/// The served models and their adapters
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI", responses(
    (status = OK, description = "The first answers a request that names none", body = Models),
    (status = UNAUTHORIZED, description = "The key is missing or wrong", body = OpenAiError),
))]
pub async fn models(State(app): State<App>) -> Json<Models> {
    Json(Models {
        object: "list",
        data: app.models.iter().flat_map(|model| Model::all_of(&app, model)).collect(),
    })
}

/// A name stands for what it does in a request.
pub async fn model(State(app): State<App>, name: Result<Path<String>, PathRejection>) -> Response {
    let name = name.map_or_else(|_| char::REPLACEMENT_CHARACTER.into(), |Path(name)| name);
    match app.model_for(&Named { model: name.clone(), ..Named::default() }) {
        Ok(model) => {
            let mut all = Model::all_of(&app, model);
            Json(all.swap_remove(all.iter().position(|each| each.id == name).unwrap_or(0))).into_response()
        }
        Err(error) => error.into_openai_response(),
    }
}

#[derive(Serialize, ToSchema)]
pub struct Info {
    #[serde(flatten)]
    model: ModelFacts,
    max_best_of: usize,
    max_stop_sequences: usize,
    validation_workers: usize,
    max_client_batch_size: usize,
    router: &'static str,
    version: &'static str,
    sha: Option<String>,
    docker_label: Option<String>,
}

pub(super) fn facts(app: &App, model: &ServedModel) -> Result<ModelFacts> {
    app.check_open()?;
    model
        .facts()
        .ok_or_else(|| ApiError::unavailable(model.status.borrow().unready_because().unwrap_or_default()))
}

/// The model, and the limits in force
///
/// Of several models, it describes the one that is named, or else the first.
#[utoipa::path(get, path = "/info", tag = "Server", params(("model" = Option<String>, Query)), responses(
    (status = OK, description = "The model and the limits", body = Info),
    (status = "4XX", description = "There is no such model", body = TgiError),
    (status = SERVICE_UNAVAILABLE, description = "The model is not loaded yet", body = TgiError),
))]
pub async fn info(State(app): State<App>, uri: Uri, headers: HeaderMap) -> Result<Json<Info>> {
    let model = Query::of(&uri).model(&app, &headers)?.unwrap_or(&app.models[0]);
    let options = &model.options;
    let mut facts = facts(&app, model).map_err(|error| {
        match status_for(&app, Some(model), &headers).unready_because() {
            Some(message) if !options.shards_only => ApiError { message, ..error },
            _ => error,
        }
    })?;
    if options.keys.check(&headers).is_err() {
        facts.model_id = None;
        facts.model_sha = None;
        facts.served_model_name = None;
    }
    Ok(Json(Info {
        model: facts,
        max_best_of: options.max_best_of,
        max_stop_sequences: options.max_stop_sequences,
        validation_workers: app.options.validation_workers,
        max_client_batch_size: options.max_client_batch_size,
        router: "text-generation-router",
        version: env!("CARGO_PKG_VERSION"),
        sha: None,
        docker_label: None,
    }))
}
