//! What generation routes work with, once the model is known.

use super::{
    Keys,
    error::{ApiError, Result},
    validate,
};
use crate::{driver, text::Text};
use axum::http::{HeaderValue, StatusCode};
use std::{sync::Arc, time::Duration};
use tokio::sync::Semaphore;

/// A body of more bytes than this takes milliseconds to parse and tokenize.
pub const LONG_BODY: usize = 32 << 10;

/// The flags that concern requests.
#[derive(Clone)]
pub struct Options {
    pub max_concurrent_requests: usize,
    pub max_input_tokens: Option<usize>,
    pub max_best_of: usize,
    pub max_choices: usize,
    pub max_stop_sequences: usize,
    pub max_top_n_tokens: u32,
    pub max_client_batch_size: usize,
    pub max_grammar_bytes: usize,
    pub payload_limit: usize,
    pub validation_workers: usize,
    pub prefill_logprobs: bool,
    pub grammars: bool,
    pub shards_only: bool,
    /// Without one, a request waits for as long as restarts go on.
    pub recovery_timeout: Option<Duration>,
    pub client_timeout: Duration,
    pub keys: Keys,
    pub cors_origins: Vec<HeaderValue>,
    pub hostname: Option<String>,
}

pub struct Service {
    pub model_id: String,
    pub commit: Option<String>,
    pub pipeline_tag: Option<String>,
    pub dtype: String,
    pub shards: u32,
    pub compute_type: HeaderValue,
    pub options: Options,
    pub max_input_tokens: usize,
    pub max_total_tokens: usize,
    pub model_vocabulary: u32,
    /// The stop strings of the model's generation config.
    pub model_stops: Vec<String>,
    pub text: Text,
    pub driver: driver::Handle,
    pub workers: Workers,
}

/// Four queues, each with `--validation-workers` threads, so that quick work never waits behind slow.
pub struct Workers {
    bodies: Queues,
    grammars: Queues,
}

struct Queues {
    short: Arc<Semaphore>,
    long: Arc<Semaphore>,
}

impl Workers {
    pub fn new(threads: usize) -> Self {
        let queue = || Arc::new(Semaphore::new(threads));
        let queues = || Queues { short: queue(), long: queue() };
        Self { bodies: queues(), grammars: queues() }
    }
}

impl Service {
    /// Runs the validation and tokenizing of a body of this many bytes.
    pub(super) async fn on_worker<T: Send + 'static>(
        self: &Arc<Self>,
        bytes: usize,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.in_turn(&self.workers.bodies, bytes, work).await
    }

    pub(super) async fn on_grammar_worker<T: Send + 'static>(
        self: &Arc<Self>,
        bytes: usize,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.in_turn(&self.workers.grammars, bytes, work).await
    }

    async fn in_turn<T: Send + 'static>(
        self: &Arc<Self>,
        queues: &Queues,
        bytes: usize,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let queue = if bytes > LONG_BODY { &queues.long } else { &queues.short };
        let (service, permit) = (self.clone(), queue.clone().acquire_owned().await);
        aside(move || {
            let _permit = permit;
            work(&service)
        })
        .await?
    }

    pub(super) fn encode(&self, field: &str, text: &str, add_special: bool) -> Result<Vec<u32>> {
        if text.is_empty() {
            return Err(ApiError::invalid(field, "must not be empty"));
        }
        validate::text(self, field, text)?;
        self.text.vocabulary.encode(text, add_special).map_err(|cause| untokenizable(field, &cause))
    }
}

pub fn untokenizable(field: &str, cause: &str) -> ApiError {
    ApiError::invalid(field, format!("cannot be tokenized: {cause}"))
}

/// Runs work that grows with a text's length on another thread, where it stalls no stream.
pub async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|panic| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", panic.to_string()))
}
