//! What generation routes work with, once the model is known.

use super::error::{ApiError, Result};
use crate::{driver, text::Text};
use axum::http::StatusCode;
use std::{sync::Arc, time::Duration};
use tokio::sync::Semaphore;

/// The flags that concern requests.
#[derive(Clone)]
pub struct Options {
    pub max_concurrent_requests: usize,
    pub max_input_tokens: Option<usize>,
    pub max_stop_sequences: usize,
    pub max_top_n_tokens: u32,
    pub max_client_batch_size: usize,
    pub payload_limit: usize,
    pub validation_workers: usize,
    pub prefill_logprobs: bool,
    pub recovery_timeout: Duration,
}

pub struct Service {
    pub model_id: String,
    pub commit: Option<String>,
    pub pipeline_tag: Option<String>,
    pub dtype: String,
    pub options: Options,
    pub max_input_tokens: usize,
    pub max_total_tokens: usize,
    pub model_vocabulary: u32,
    pub text: Text,
    pub driver: driver::Handle,
    /// One permit for each of `--validation-workers`.
    pub workers: Arc<Semaphore>,
}

impl Service {
    /// Runs on one of the `--validation-workers`.
    pub async fn on_worker<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (service, permit) = (self.clone(), self.workers.clone().acquire_owned().await);
        aside(move || {
            let _permit = permit;
            work(&service)
        })
        .await?
    }

    pub async fn tokenize(self: &Arc<Self>, field: &'static str, text: String) -> Result<Vec<u32>> {
        if text.is_empty() {
            return Err(ApiError::invalid(field, "must not be empty"));
        }
        self.on_worker(move |service| service.encode(field, &text, true)).await
    }

    pub fn encode(&self, field: &str, text: &str, add_special: bool) -> Result<Vec<u32>> {
        let ids = self.text.vocabulary.encode(text, add_special);
        ids.map_err(|cause| ApiError::invalid(field, format!("cannot be tokenized: {cause}")))
    }
}

/// Runs work that grows with a text's length on another thread, where it stalls no stream.
pub async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|panic| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", panic.to_string()))
}
