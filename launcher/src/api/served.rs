//! A model that the server offers, whether or not it is loaded now.

use super::{
    Options, Service,
    error::{ApiError, Result},
    loaded::LoadedModel,
};
use crate::{
    observe::model_label::ModelLabel,
    proto::control::{Deployment, Findings, ListedAdapter},
    residency::{Hold, Tenancy},
    share::Account,
    status::SharedStatus,
    text::{Text, format::FormatSummary},
};
use serde::Serialize;
use std::sync::Arc;
use tokio::sync::watch;
use utoipa::ToSchema;

pub struct ServedModel {
    /// As `--model-id` gives it.
    model_id: String,
    pub options: Options,
    pub status: SharedStatus,
    pub tenancy: Tenancy,
    pub label: ModelLabel,
    /// A server's only model stays here while it sleeps. One of several does not, since its tokenizer is large.
    loaded: watch::Sender<Option<Arc<LoadedModel>>>,
    facts: watch::Sender<Option<ModelFacts>>,
}

/// What `/info` says of a model. It is kept while the model sleeps.
#[derive(Clone, Serialize, ToSchema)]
pub struct ModelFacts {
    /// It may be a path, so like the next two it is null for a caller who lacks the server's key
    pub model_id: Option<String>,
    pub model_sha: Option<String>,
    /// The name that replies give as their `model`
    pub served_model_name: Option<String>,
    model_pipeline_tag: Option<String>,
    pub model_dtype: String,
    /// The checkpoint's formats, or `--quantize`. Null for dense weights
    pub quantization: Option<String>,
    pub kv_cache_dtype: String,
    pub device: String,
    pub num_shard: u32,
    pub has_chat_template: bool,
    takes_images: bool,
    /// `generate`, `embed` or `rerank`
    task: &'static str,
    /// Null without a chat template
    chat_format: Option<FormatSummary>,
    pub max_concurrent_requests: usize,
    pub max_input_tokens: usize,
    pub max_total_tokens: usize,
}

impl ServedModel {
    pub(super) fn new(
        model_id: String,
        options: Options,
        status: SharedStatus,
        tenancy: Tenancy,
        label: ModelLabel,
    ) -> Self {
        Self {
            model_id,
            options,
            status,
            tenancy,
            label,
            loaded: Default::default(),
            facts: Default::default(),
        }
    }

    pub fn name(&self) -> &str {
        self.options.served_names.first().unwrap_or(&self.model_id)
    }

    /// Notes what the check has found.
    pub fn describe(&self, findings: &Findings, deployment: &Deployment, text: &Text) {
        let (listing, pooling) = (findings.listing.as_ref(), findings.pooling.as_ref());
        let kv_cache_dtype = deployment.model_options.as_ref().map(|options| &options.kv_cache_dtype);
        let max_total_tokens = deployment.max_total_tokens as usize;
        self.facts.send_replace(Some(ModelFacts {
            model_id: Some(self.model_id.clone()),
            model_sha: listing.map(|listing| listing.commit.clone()),
            served_model_name: Some(self.name().into()),
            model_pipeline_tag: listing.and_then(|listing| listing.pipeline_tag.clone()),
            model_dtype: deployment.dtype.clone(),
            quantization: Some(findings.quantization.clone()).filter(|formats| !formats.is_empty()),
            kv_cache_dtype: kv_cache_dtype
                .filter(|dtype| !dtype.is_empty())
                .unwrap_or(&deployment.dtype)
                .clone(),
            device: deployment.device.clone(),
            num_shard: deployment.shards,
            has_chat_template: text.chat.is_some(),
            takes_images: deployment.images.is_some(),
            task: pooling.map_or("generate", |pooling| if pooling.reranks { "rerank" } else { "embed" }),
            chat_format: text.chat.as_ref().map(|chat| chat.format(true).summary()),
            max_concurrent_requests: deployment.max_concurrent_requests as usize,
            max_input_tokens: self.options.longest_input(max_total_tokens, pooling.is_none()),
            max_total_tokens,
        }));
    }

    pub fn facts(&self) -> Option<ModelFacts> {
        self.facts.borrow().clone()
    }

    /// Gives the service of the requests that name no adapter.
    pub fn open(&self, base: Service, adapters: &[ListedAdapter], their_texts: &[Arc<Text>]) -> Arc<Service> {
        let loaded = LoadedModel::new(&self.model_id, base, adapters, their_texts);
        let default = loaded.default.clone();
        self.loaded.send_replace(Some(loaded.into()));
        // A GPU may have had less room than planned, and an adapter may bring its own template.
        self.facts.send_modify(|facts| {
            let Some(facts) = facts else { return };
            facts.max_input_tokens = default.max_input_tokens;
            facts.max_total_tokens = default.max_total_tokens;
            facts.has_chat_template = default.text.chat.is_some();
            facts.chat_format = default.text.chat.as_ref().map(|chat| chat.format(true).summary());
        });
        default
    }

    /// Ends its open requests with this reason.
    pub async fn close(&self, reason: String) {
        if let Some(loaded) = self.loaded() {
            loaded.stop(reason).await;
        }
    }

    /// Frees its tokenizer and its scheduler.
    pub fn forget(&self) {
        self.loaded.send_replace(None);
    }

    pub(super) fn loaded(&self) -> Option<Arc<LoadedModel>> {
        self.loaded.borrow().clone()
    }

    /// Wakes it if it sleeps, and keeps it awake.
    pub(super) async fn hold(&self, account: &Account) -> Result<(Hold, Arc<LoadedModel>)> {
        let hold = match self.tenancy.is_open() {
            true => self.tenancy.hold().await,
            false => account.stalled(self.tenancy.hold()).await,
        };
        let hold =
            hold.map_err(|cause| ApiError::unavailable(format!("The model is not available: {cause}")))?;
        Ok((hold, self.loaded().expect("a model that serves is loaded")))
    }
}
