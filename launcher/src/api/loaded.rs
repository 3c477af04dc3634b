//! A model that has been loaded, and the names that a request may give for it and for its LoRA adapters.

use super::{
    ModelBans, Service,
    body::excerpt,
    error::{ApiError, Result},
};
use crate::{
    driver::Adapter,
    grammars::Grammars,
    proto::{control::ListedAdapter, shard},
    text::Text,
};
use axum::http::StatusCode;
use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

/// TGI's clients use these for the base model, beside its own id.
pub const BASE_NAMES: [&str; 2] = ["", "tgi"];

/// What a request says of the model that is to answer it. Either may be empty.
#[derive(Clone, Default)]
pub(super) struct Named {
    pub model: String,
    /// TGI's, which is never a mere label.
    pub adapter_id: String,
}

pub struct LoadedModel {
    pub base: Arc<Service>,
    /// It answers a request that names no model. It is the base, unless `--model-id` is an adapter.
    pub default: Arc<Service>,
    adapters: Mutex<BTreeMap<String, Arc<Service>>>,
    /// Where there is a choice, a mistyped name must not get the base model's answer.
    refuses_other_names: bool,
    grammars: Vec<Arc<Grammars>>,
}

impl LoadedModel {
    /// `texts` are the tokenizers and templates that listed adapters bring along.
    pub(super) fn new(
        model_id: &str,
        mut base: Service,
        listed: &[ListedAdapter],
        texts: &[Arc<Text>],
    ) -> Self {
        let served_name = base.options.served_names.first().cloned();
        if !listed.iter().any(|adapter| adapter.name == model_id) {
            base.model_id = served_name.clone().unwrap_or(base.model_id);
        }
        let base = Arc::new(base);
        // Adapters with the same text and vocabulary share one grammar parent.
        let mut variants = HashMap::from([((None, base.model_vocabulary), base.clone())]);
        let mut adapters = BTreeMap::new();
        for each in listed {
            let variant = variants.entry((each.text, each.vocabulary)).or_insert_with(|| {
                let text = each.text.map_or(&base.text, |index| &texts[index as usize]);
                Arc::new(base.with_text(text.clone(), each.vocabulary))
            });
            let message =
                shard::Adapter { name: each.name.clone(), digest: each.digest.clone(), ..Default::default() };
            adapters.insert(each.name.clone(), variant.with_adapter(Adapter { message, _files: Vec::new() }));
        }
        if let Some(name) = &served_name
            && let Some(adapter) = adapters.remove(model_id)
        {
            adapters.insert(name.clone(), Arc::new(Service { model_id: name.clone(), ..(*adapter).clone() }));
        }
        Self {
            default: adapters.get(served_name.as_deref().unwrap_or(model_id)).unwrap_or(&base).clone(),
            refuses_other_names: served_name.is_some()
                || base.options.runtime_adapters
                || adapters.keys().any(|name| name != model_id),
            grammars: variants.into_values().map(|variant| variant.grammars.clone()).collect(),
            adapters: Mutex::new(adapters),
            base,
        }
    }

    pub(super) fn adapters(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Service>>> {
        self.adapters.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn service_for(&self, Named { model, adapter_id }: &Named) -> Result<Arc<Service>> {
        if !adapter_id.is_empty() {
            return self.find(adapter_id).ok_or_else(|| unknown("adapter_id", adapter_id));
        }
        let any_other = || (!self.refuses_other_names).then(|| self.default.clone());
        self.find(model).or_else(any_other).ok_or_else(|| unknown("model", model))
    }

    pub(super) fn find(&self, name: &str) -> Option<Arc<Service>> {
        let served_names = &self.base.options.served_names;
        match name {
            "" => Some(self.default.clone()),
            _ if served_names.iter().any(|served| served == name) => Some(self.default.clone()),
            _ if served_names.is_empty() && BASE_NAMES.contains(&name) => Some(self.default.clone()),
            _ if name == self.base.model_id => Some(self.base.clone()),
            _ => self.adapters().get(name).cloned(),
        }
    }

    /// The default comes first, since some clients take the first.
    pub(super) fn all(&self) -> Vec<Arc<Service>> {
        let mut all = vec![self.base.clone()];
        all.extend(self.adapters().values().cloned());
        all.sort_by_key(|service| !Arc::ptr_eq(service, &self.default));
        all
    }

    /// Ends every open request with this reason, and the grammars' processes.
    pub async fn stop(&self, reason: String) {
        self.base.driver.close(reason);
        self.base.driver.save_prefixes().await;
        for grammars in &self.grammars {
            grammars.stop().await;
        }
    }
}

pub(super) fn unknown(field: &str, name: &str) -> ApiError {
    let message =
        format!("`{field}` names no model of this server: `{}`. GET /v1/models lists them", excerpt(name));
    ApiError { field: Some(field.into()), ..ApiError::new(StatusCode::NOT_FOUND, "not_found", message) }
}

impl Service {
    fn with_text(&self, text: Arc<Text>, model_vocabulary: u32) -> Self {
        Self {
            grammars: Grammars::new(&text, model_vocabulary, self.options.validation_workers),
            model_bans: ModelBans { rules: self.model_bans.rules.clone(), end_ids: text.end_ids.clone() }
                .into(),
            model_vocabulary,
            text,
            ..self.clone()
        }
    }

    pub(super) fn with_adapter(&self, adapter: Adapter) -> Arc<Self> {
        Arc::new(Self {
            model_id: adapter.message.name.clone(),
            adapter: Some(adapter.into()),
            ..self.clone()
        })
    }
}
