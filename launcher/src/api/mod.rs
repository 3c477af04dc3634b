//! The HTTP server. It answers from the moment the port is open, long before the model is loaded.

mod about;
mod body;
mod chat;
mod completions;
mod error;
mod generation;
mod openai;
mod service;
mod sse;
mod tgi;
mod validate;

use crate::{
    driver::Rejection,
    scheduler::Refusal,
    status::{SharedStatus, State},
};
use axum::{
    Router,
    extract::{DefaultBodyLimit, Request},
    http::{Method, StatusCode, Uri},
    routing::{get, post},
};
use error::{ApiError, Result};
use metrics_exporter_prometheus::PrometheusHandle;
pub use service::{Options, Service};
use std::{
    sync::{Arc, OnceLock},
    time::Instant,
};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

pub type App = Arc<AppState>;

pub struct AppState {
    pub model_id: String,
    pub payload_limit: usize,
    pub status: SharedStatus,
    pub metrics: PrometheusHandle,
    pub service: OnceLock<Arc<Service>>,
    /// The requests that a shutdown waits for.
    pub accepted: TaskTracker,
}

/// A request that the server has taken on. A shutdown waits until every clone is dropped.
#[derive(Clone)]
struct Accepted {
    service: Arc<Service>,
    status: SharedStatus,
    at: Instant,
    _token: TaskTrackerToken,
}

pub fn router(app: App) -> Router {
    let no_route = |status| {
        async move |method: Method, uri: Uri| {
            ApiError::new(status, "route", format!("there is no `{method} {}`", uri.path()))
        }
    };
    Router::new()
        .route("/generate", post(tgi::generate))
        .route("/generate_stream", post(tgi::generate_stream))
        .route("/v1/completions", post(completions::completions))
        .route("/v1/chat/completions", post(chat::chat_completions))
        .route("/v1/models", get(about::models))
        .route("/info", get(about::info))
        .route("/health", get(about::health))
        .route("/live", get(about::live))
        .route("/status", get(about::status))
        .route("/metrics", get(about::metrics))
        .fallback(no_route(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(no_route(StatusCode::METHOD_NOT_ALLOWED))
        .layer(DefaultBodyLimit::max(app.payload_limit))
        .with_state(app)
}

impl AppState {
    fn service(&self) -> Result<&Arc<Service>> {
        self.service.get().ok_or_else(|| self.unavailable())
    }

    fn unavailable(&self) -> ApiError {
        ApiError::unavailable(self.status.borrow().unready_because().unwrap_or_default())
    }

    async fn accept(&self, request: Request) -> Result<(Accepted, serde_json::Value)> {
        metrics::counter!("tgi_request_count").increment(1);
        // Read first: a client that stalls in its body must not hold a shutdown up.
        let body = body::read(request, self.payload_limit).await?;
        if self.status.borrow().state == State::Draining {
            return Err(self.unavailable());
        }
        let (service, status) = (self.service()?.clone(), self.status.clone());
        // The scheduler counts generations too, but only once they have been tokenized.
        if self.accepted.len() >= service.options.max_concurrent_requests {
            return Err(Rejection::Refused(Refusal::Overloaded).into());
        }
        Ok((Accepted { service, status, at: Instant::now(), _token: self.accepted.token() }, body))
    }
}

impl Accepted {
    /// While the shards restart, a new request waits, but only until `--recovery-timeout` has run out.
    async fn outwait_recovery(&self) -> Result<()> {
        let Some(since) = self.status.borrow().recovering_since else { return Ok(()) };
        let mut status = self.status.subscribe();
        let recovered = status.wait_for(|status| status.recovering_since.is_none());
        match tokio::time::timeout_at(since + self.service.options.recovery_timeout, recovered).await {
            Ok(_) => Ok(()),
            Err(_) => Err(ApiError::unavailable(self.status.borrow().unready_because().unwrap_or_default())),
        }
    }
}
