//! The routes that describe the server. None of them waits for the scheduler or a shard.

use super::{
    App,
    error::{ApiError, Result},
};
use crate::status::Status;
use axum::{
    Json,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
};
use serde_json::{Value, json};

pub async fn live() {}

pub async fn health(State(app): State<App>) -> Result<()> {
    let reason = app.status.borrow().unready_because();
    reason.map_or(Ok(()), |reason| Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "healthcheck", reason)))
}

pub async fn status(State(app): State<App>) -> Json<Status> {
    Json(app.status.borrow().clone())
}

pub async fn metrics(State(app): State<App>) -> impl IntoResponse {
    ([(CONTENT_TYPE, "text/plain; version=0.0.4")], app.metrics.render())
}

pub async fn models(State(app): State<App>) -> Json<Value> {
    Json(
        json!({"object": "list", "data": [{"id": app.model_id, "object": "model", "created": 0, "owned_by": app.model_id}]}),
    )
}

pub async fn info(State(app): State<App>) -> Result<Json<Value>> {
    let service = app.service()?;
    Ok(Json(json!({
        "model_id": service.model_id,
        "model_sha": service.commit,
        "model_pipeline_tag": service.pipeline_tag,
        "model_dtype": service.dtype,
        "max_concurrent_requests": service.options.max_concurrent_requests,
        "max_best_of": 1,
        "max_stop_sequences": service.options.max_stop_sequences,
        "max_input_tokens": service.max_input_tokens,
        "max_total_tokens": service.max_total_tokens,
        "validation_workers": service.options.validation_workers,
        "max_client_batch_size": service.options.max_client_batch_size,
        "router": "text-generation-router",
        "version": env!("CARGO_PKG_VERSION"),
        "sha": null,
        "docker_label": null,
    })))
}
