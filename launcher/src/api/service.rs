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
    /// Runs work that grows with a request's text, where it stalls no stream.
    pub async fn off_thread<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (service, permit) = (self.clone(), self.workers.clone().acquire_owned().await);
        let done = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work(&service)
        });
        done.await.map_err(|error| {
            ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "tokenizer", error.to_string())
        })?
    }

    pub async fn tokenize(self: &Arc<Self>, field: &'static str, text: String) -> Result<Vec<u32>> {
        if text.is_empty() {
            return Err(ApiError::invalid(field, "must not be empty"));
        }
        self.off_thread(move |service| service.encode(field, &text, true)).await
    }

    pub fn encode(&self, field: &str, text: &str, add_special: bool) -> Result<Vec<u32>> {
        let ids = self.text.vocabulary.encode(text, add_special);
        ids.map_err(|cause| ApiError::invalid(field, format!("cannot be tokenized: {cause}")))
    }
}
