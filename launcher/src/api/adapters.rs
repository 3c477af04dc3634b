//! vLLM's routes that load and unload LoRA adapters at run time.

use super::{
    App, Service, body,
    error::{ApiError, Result},
    loaded::{self, BASE_NAMES, LoadedModel},
    openapi::OpenAiErrors,
};
use crate::{
    driver::{Adapter, Unanswered},
    proto::shard,
};
use axum::{
    extract::{Request, State},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, de::DeserializeOwned};
use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::Path,
};
use tracing::info;
use utoipa::ToSchema;

const MAX_LOADED: usize = 256;
/// The descriptors that those keep open.
pub const MAX_RUNTIME_FILES: usize = 2 * MAX_LOADED;
const MAX_NAME_BYTES: usize = 256;
const CONFIG_FILE: &str = "adapter_config.json";
const WEIGHT_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

#[derive(Deserialize, ToSchema)]
pub struct Load {
    /// The name that requests then give as their `model`
    lora_name: String,
    /// A folder on the server's host, as PEFT's `save_pretrained` writes it
    lora_path: String,
    /// Replaces an adapter of that name. Requests that have begun keep the old one
    load_inplace: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
pub struct Unload {
    lora_name: String,
}

/// Load a LoRA adapter, under `--allow-runtime-lora`
#[utoipa::path(post, path = "/v1/load_lora_adapter", tag = "Server", request_body = Load, responses(
    (status = OK, description = "Every shard has checked it", body = String),
    OpenAiErrors,
))]
pub async fn load(State(app): State<App>, request: Request) -> Response {
    respond(app, request, async |models, given: Load| {
        given.check_name(models)?;
        let adapter = checked(&models.base, &given).await?;
        // Another request may have taken the name meanwhile.
        given.check_name(models)?;
        models.adapters().insert(given.lora_name.clone(), models.base.with_adapter(adapter));
        info!("Loaded the adapter `{}`", given.lora_name.escape_debug());
        Ok(format!("The adapter `{}` is loaded.", given.lora_name))
    })
    .await
}

/// Unload a LoRA adapter, under `--allow-runtime-lora`
#[utoipa::path(post, path = "/v1/unload_lora_adapter", tag = "Server", request_body = Unload, responses(
    (status = OK, description = "New requests cannot name it. Those that have begun are answered", body = String),
    OpenAiErrors,
))]
pub async fn unload(State(app): State<App>, request: Request) -> Response {
    respond(app, request, async |models, Unload { lora_name }| {
        if lora_name == models.default.model_id {
            return Err(ApiError::invalid("lora_name", "is `--model-id`, which cannot be unloaded"));
        }
        models.adapters().remove(&lora_name).ok_or_else(|| loaded::unknown("lora_name", &lora_name))?;
        info!("Unloaded the adapter `{}`", lora_name.escape_debug());
        Ok(format!("The adapter `{lora_name}` is unloaded."))
    })
    .await
}

async fn respond<T: DeserializeOwned>(
    app: App,
    request: Request,
    work: impl AsyncFnOnce(&LoadedModel, T) -> Result<String>,
) -> Response {
    let outcome = async {
        if !app.options.runtime_adapters {
            let message = "adapters are loaded and unloaded at run time only under `--allow-runtime-lora`";
            return Err(ApiError::new(StatusCode::NOT_FOUND, "route", message));
        }
        let (accepted, body) = app.accept(request).await?;
        accepted.outwait_recovery().await?;
        // The flag does not go with `--models`.
        let loaded = app.models[0].loaded().expect("a request was accepted");
        work(&loaded, body::parse(&body.json)?).await
    };
    match outcome.await {
        Ok(message) => message.into_response(),
        Err(error) => error.counted().with_makers_status().into_openai_response(),
    }
}

impl Load {
    fn check_name(&self, models: &LoadedModel) -> Result<()> {
        let (name, adapters) = (self.lora_name.as_str(), models.adapters());
        let loaded = adapters.values().flat_map(|service| &service.adapter);
        let complaint = if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            format!("must have from 1 to {MAX_NAME_BYTES} bytes")
        } else if BASE_NAMES.contains(&name)
            || name == models.base.model_id
            || name == models.default.model_id
            || models.base.options.served_names.contains(&self.lora_name)
        {
            "is a name of the model itself".into()
        } else if adapters.contains_key(name) {
            match self.load_inplace {
                Some(true) => return Ok(()),
                _ => "is taken: unload that adapter first, or give `load_inplace`".into(),
            }
        } else if loaded.filter(|adapter| !adapter.message.weights_path.is_empty()).count() >= MAX_LOADED {
            format!("would be one more than the {MAX_LOADED} adapters that can be loaded at run time")
        } else {
            return Ok(());
        };
        Err(ApiError::invalid("lora_name", complaint))
    }
}

async fn checked(base: &Service, given: &Load) -> Result<Adapter> {
    let refuse = |complaint: String| ApiError::invalid("lora_path", complaint);
    let (name, folder) = (given.lora_name.clone(), given.lora_path.clone());
    let opened = base.workers.replies.run(move || open(name, Path::new(&folder))).await?;
    let mut adapter = opened.map_err(|error| {
        refuse(format!(
            "must be a folder on this host with `{CONFIG_FILE}` and `{}`: {error}",
            WEIGHT_FILES[0]
        ))
    })?;
    let verdicts = base.driver.check_adapter(adapter.message.clone()).await.map_err(|why| match why {
        Unanswered::Closed(closed) => closed.into(),
        Unanswered::Failed => refuse("makes the shards fail as they read it".into()),
    })?;
    if let Some(refusal) = verdicts.iter().find(|verdict| !verdict.problem.is_empty()) {
        return Err(refuse(format!("cannot be served: {}", refusal.problem)));
    } else if verdicts.iter().any(|verdict| verdict.digest != verdicts[0].digest) {
        return Err(refuse("was being written while it was read".into()));
    }
    adapter.message.digest.clone_from(&verdicts[0].digest);
    Ok(adapter)
}

/// The files stay open, so that the adapter outlasts their replacement or deletion, and restarts of the shards.
fn open(name: String, folder: &Path) -> io::Result<Adapter> {
    let (folder, own_process) = (fs::canonicalize(folder)?, fs::canonicalize("/proc/self")?);
    let hold = |name: &str| {
        // Opening a named pipe would otherwise wait for its writer.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(folder.join(name), flags, Mode::empty())?);
        if !file.metadata()?.is_file() {
            return Err(io::Error::other(format!("`{name}` is not a regular file")));
        }
        Ok((format!("{}/fd/{}/{name}", own_process.display(), file.as_raw_fd()), file))
    };
    let weights_name = WEIGHT_FILES.into_iter().find(|name| folder.join(name).exists());
    let (config_path, config) = hold(CONFIG_FILE)?;
    let (weights_path, weights) = hold(weights_name.unwrap_or(WEIGHT_FILES[0]))?;
    let folder = folder.display().to_string();
    let message = shard::Adapter { name, config_path, weights_path, folder, digest: Vec::new() };
    Ok(Adapter { message, _files: vec![config, weights] })
}
