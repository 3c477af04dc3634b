//! What generation routes work with, once the model is known.

use super::{ImageHosts, Keys, ModelBans, Workers};
use crate::{driver, grammars::Grammars, observe::model_label::ModelLabel, proto::control, text::Text};
use axum::http::HeaderValue;
use std::{sync::Arc, time::Duration};

/// The flags that concern requests.
#[derive(Clone)]
pub struct Options {
    /// As the flag gives it. `Service::max_requests` is what holds.
    pub max_concurrent_requests: Option<usize>,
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
    pub keep_alive_timeout: Duration,
    pub keys: Keys,
    pub cors_origins: Vec<HeaderValue>,
    pub hostname: Option<String>,
    pub runtime_adapters: bool,
    pub image_hosts: ImageHosts,
    /// If there are any, they replace `--model-id` as the model's name. Replies give the first.
    pub served_names: Vec<String>,
    pub adapter_names: Vec<String>,
}

impl Options {
    /// A prompt that is to be continued leaves room for one token.
    pub fn longest_input(&self, max_total_tokens: usize, generates: bool) -> usize {
        self.max_input_tokens.unwrap_or(usize::MAX).min(max_total_tokens - usize::from(generates))
    }
}

/// There is one for the base model, and one for each of its adapters.
#[derive(Clone)]
pub struct Service {
    pub model_id: String,
    pub label: ModelLabel,
    pub pipeline_tag: Option<String>,
    pub shards: u32,
    pub speculates: bool,
    pub compute_type: HeaderValue,
    pub options: Options,
    pub max_input_tokens: usize,
    pub max_total_tokens: usize,
    pub max_requests: usize,
    pub model_vocabulary: u32,
    pub model_bans: Arc<ModelBans>,
    /// The stop strings of the model's generation config.
    pub model_stops: Vec<String>,
    pub text: Arc<Text>,
    pub adapter: Option<Arc<driver::Adapter>>,
    /// Present if the model takes images.
    pub images: Option<Arc<control::Images>>,
    /// Why it does not, although it has a vision tower.
    pub tower_left_out: String,
    /// Present for an embedding model or a reranker, which generates nothing.
    pub pooling: Option<Arc<control::Pooling>>,
    pub grammars: Arc<Grammars>,
    pub driver: driver::Handle,
    pub workers: Workers,
}
