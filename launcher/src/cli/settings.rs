//! The flags, checked against each other and sorted by who needs them.

use super::{
    adapters,
    cluster::cluster,
    flags::{HubFlags, ServeFlags, Speculate},
};
use crate::{
    api,
    failure::{Failure, Name},
    observe::traces::Collector,
    ports,
    proto::control,
    supervisor::{Cluster, Policy},
    text::format::FormatFlags,
};
use axum::http::{HeaderValue, Uri};
use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs},
    path::PathBuf,
    time::Duration,
};

/// Far above any real use, and low enough that no size computed from a limit overflows.
const MAX_TOKENS: u32 = 1 << 30;
const MAX_SHARDS: u32 = 1024;
const DEFAULT_KV_CACHE_DIR_BYTES: u64 = 10_000_000_000;
const MIN_REQUEST_MEMORY: u64 = 16_000_000;
/// Shardline's own, and then those of TGI's that name a format that we read or make.
const QUANTIZATIONS: [&str; 10] = [
    "int8",
    "int4",
    "gptq",
    "awq",
    "compressed-tensors",
    "fp8",
    "eetq",
    "bitsandbytes",
    "bitsandbytes-nf4",
    "bitsandbytes-fp4",
];

#[derive(Clone)]
pub struct Settings {
    pub model_id: String,
    pub address: SocketAddr,
    pub grpc_address: Option<SocketAddr>,
    /// Present if the model spans hosts.
    pub cluster: Option<Cluster>,
    pub collector: Option<Collector>,
    pub probe: control::Settings,
    pub options: api::Options,
    pub policy: Policy,
    pub prefix_caching: bool,
    pub formats: FormatFlags,
    pub socket_prefix: Option<PathBuf>,
    pub drain_timeout: Duration,
    pub ends_with_stdin: bool,
}

impl Settings {
    pub fn for_api(&self) -> (String, api::Options) {
        (self.model_id.clone(), self.options.clone())
    }

    pub fn is_worker(&self) -> bool {
        self.cluster.as_ref().is_some_and(|cluster| cluster.host > 0)
    }
}

pub(super) fn invalid(cause: impl AsRef<str>) -> Failure {
    Failure::new(Name::ArgumentValidation, cause)
}

pub fn model_source(model_id: &str, hub: &HubFlags) -> control::ModelSource {
    let (revision, hub_cache) = (hub.revision.clone(), hub.huggingface_hub_cache.clone());
    control::ModelSource {
        model_id: model_id.into(),
        revision,
        hub_cache,
        fetches_code: hub.trust_remote_code,
        listing: None,
    }
}

impl TryFrom<ServeFlags> for Settings {
    type Error = Failure;

    fn try_from(flags: ServeFlags) -> Result<Self, Failure> {
        check_ranges(&flags)?;
        let max_input_tokens = flags.max_input_tokens.or(flags.max_input_length);
        check_combinations(&flags, max_input_tokens)?;
        let cluster = cluster(&flags)?;
        let chosen = |choice: &String| Some(choice.clone()).filter(|choice| choice != "auto");
        // This honours the affinity mask and a cgroup's quota.
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
        let probe = control::Settings {
            model: Some(model_source(&flags.model_id, &flags.hub)),
            model_options: Some(flags.model_options()),
            adapters: adapters::listed(&flags)?,
            runtime_adapters: flags.allow_runtime_lora,
            max_adapter_rank: flags.max_lora_rank,
            max_adapters: flags.max_loras,
            max_image_tokens: flags.max_image_tokens,
            max_image_pixels: flags.max_image_pixels,
            draft_tokens: flags.speculate.and_then(Speculate::tokens),
            speculates_auto: flags.speculate == Some(Speculate::Auto),
            draft: flags.draft_model.as_deref().filter(|name| *name != "self").map(|name| {
                // `--revision` is the model's, and no code is run for a draft.
                control::ModelSource { revision: None, fetches_code: false, ..model_source(name, &flags.hub) }
            }),
            drafts_itself: flags.draft_model.as_deref() == Some("self"),
            may_draft_itself: !flags.shards_only && flags.speculate.and_then(Speculate::tokens).is_none(),
            device: chosen(&flags.device),
            kernels: chosen(&flags.kernels),
            collective: chosen(&flags.collective),
            generation_config: chosen(&flags.generation_config),
            weights_folder: flags.weights_cache_override,
            tokenizer: flags.tokenizer,
            tokenizer_config: flags.tokenizer_config_path,
            chat_template: flags.chat_template,
            dtype: flags.dtype,
            shards: flags.num_shard.or((flags.sharded == Some(false)).then_some(1)),
            must_shard: flags.sharded == Some(true),
            cores,
            max_input_tokens,
            max_total_tokens: flags.max_total_tokens,
            max_step_tokens: flags.max_batch_prefill_tokens,
            max_cache_tokens: flags.max_batch_total_tokens,
            max_sequences: flags
                .max_concurrent_requests
                .into_iter()
                .chain(flags.max_batch_size)
                .min()
                .unwrap_or(0),
            max_cpu_memory: flags.max_cpu_memory.map(|size| size.0),
            max_request_memory: flags.max_request_memory.map(|size| size.0),
            max_concurrent_requests: flags.max_concurrent_requests.unwrap_or(0),
            max_gpu_memory: flags.max_gpu_memory.map(|size| size.0),
            cuda_memory_fraction: flags.cuda_memory_fraction,
            cuda_graphs: flags.cuda_graphs,
            offload: flags.offload || flags.offload_dir.is_some(),
            offload_dir: flags.offload_dir,
            hosts: flags.nnodes,
            host: flags.node_rank,
            plan_only: false,
            runs_a_batch: false,
            block_store: flags.kv_cache_dir.map(|folder| control::BlockStore {
                folder,
                max_bytes: flags.kv_cache_dir_size.map_or(DEFAULT_KV_CACHE_DIR_BYTES, |size| size.0),
                model_key: Vec::new(),
            }),
            shared_budget: None,
            input_flag: if flags.max_input_length.is_some() {
                "--max-input-length"
            } else {
                "--max-input-tokens"
            }
            .into(),
        };
        let options = api::Options {
            max_concurrent_requests: flags.max_concurrent_requests.map(|requests| requests as usize),
            max_input_tokens: max_input_tokens.map(|tokens| tokens as usize),
            max_stop_sequences: flags.max_stop_sequences,
            max_top_n_tokens: flags.max_top_n_tokens,
            max_client_batch_size: flags.max_client_batch_size as usize,
            payload_limit: flags.payload_limit,
            validation_workers: flags.validation_workers.unwrap_or(cores.min(2)) as usize,
            prefill_logprobs: flags.enable_prefill_logprobs,
            max_best_of: flags.max_best_of as usize,
            max_choices: flags.max_choices as usize,
            max_grammar_bytes: flags.max_grammar_bytes,
            grammars: !flags.disable_grammar_support,
            shards_only: flags.shards_only,
            recovery_timeout: Some(flags.recovery_timeout),
            client_timeout: flags.client_timeout,
            keep_alive_timeout: flags.keep_alive_timeout,
            keys: keys(&flags.api_key)?,
            hostname: flags.hostname.clone(),
            runtime_adapters: flags.allow_runtime_lora,
            served_names: distinct(flags.served_model_name),
            adapter_names: probe.adapters.iter().map(|adapter| adapter.name.clone()).collect(),
            image_hosts: api::ImageHosts::new(&flags.allow_image_hosts).map_err(|entry| {
                invalid(format!("`--allow-image-hosts` has `{}`, which is no host", entry.escape_debug()))
                    .with_hint("It reads like images.example.com,*.example.org,10.0.0.7:9000")
            })?,
            cors_origins: flags
                .cors_allow_origin
                .iter()
                .map(|given| origin(given))
                .collect::<Result<_, _>>()?,
        };
        let address = address(flags.hostname.as_deref(), flags.port)?;
        Ok(Self {
            address,
            // A copy keeps the zone of a link-local address.
            grpc_address: flags.grpc_port.map(|port| {
                let mut address = address;
                address.set_port(port);
                address
            }),
            cluster,
            collector: flags
                .otlp_endpoint
                .map(|endpoint| collector(endpoint, flags.otlp_service_name))
                .transpose()?,
            model_id: flags.model_id,
            probe,
            options,
            policy: Policy {
                max_restarts: flags.max_restarts,
                step_timeout: flags.step_timeout,
                sleep_after: flags.sleep_after,
            },
            prefix_caching: flags.prefix_caching,
            formats: flags.formats,
            socket_prefix: flags.shard_uds_path,
            ends_with_stdin: flags.end_with_stdin,
            drain_timeout: flags.graceful_termination_timeout,
        })
    }
}

fn check_ranges(flags: &ServeFlags) -> Result<(), Failure> {
    let counts = [
        ("num-shard", flags.num_shard, 1..=MAX_SHARDS),
        ("nnodes", Some(flags.nnodes), 1..=MAX_SHARDS),
        ("max-concurrent-requests", flags.max_concurrent_requests, 1..=MAX_TOKENS),
        ("max-input-tokens", flags.max_input_tokens, 1..=MAX_TOKENS),
        ("max-input-length", flags.max_input_length, 1..=MAX_TOKENS),
        ("max-total-tokens", flags.max_total_tokens, 2..=MAX_TOKENS),
        ("max-batch-prefill-tokens", flags.max_batch_prefill_tokens, 1..=MAX_TOKENS),
        ("max-batch-total-tokens", flags.max_batch_total_tokens, 2..=MAX_TOKENS),
        ("max-batch-size", flags.max_batch_size, 1..=MAX_TOKENS),
        ("max-client-batch-size", Some(flags.max_client_batch_size), 1..=MAX_TOKENS),
        ("max-best-of", Some(flags.max_best_of), 1..=MAX_TOKENS),
        ("max-choices", Some(flags.max_choices), 1..=MAX_TOKENS),
        ("max-loras", flags.max_loras, 1..=1024),
        ("max-lora-rank", Some(flags.max_lora_rank), 1..=1024),
        ("max-image-tokens", flags.max_image_tokens, 16..=1 << 16),
        ("max-image-pixels", flags.max_image_pixels, 1..=MAX_TOKENS),
        ("speculate", flags.speculate.and_then(Speculate::tokens), 0..=64),
        ("validation-workers", flags.validation_workers, 1..=256),
    ];
    if flags.max_request_memory.is_some_and(|size| size.0 < MIN_REQUEST_MEMORY) {
        return Err(invalid("`--max-request-memory` must be at least 16MB, or no request would fit"));
    }
    for (name, value, range) in counts {
        if let Some(value) = value.filter(|value| !range.contains(value)) {
            return Err(invalid(format!(
                "`--{name}` is {value}, but must be from {} to {}",
                range.start(),
                range.end()
            )));
        }
    }
    for (name, size) in [
        ("max-cpu-memory", flags.max_cpu_memory),
        ("max-gpu-memory", flags.max_gpu_memory),
        ("kv-cache-dir-size", flags.kv_cache_dir_size),
    ] {
        if let Some(size) = size.filter(|size| size.0 < 1_000_000) {
            let cause = format!("`--{name}` is only {} bytes", size.0);
            return Err(invalid(cause).with_hint("Sizes have a unit, as in 900MiB or 4GB"));
        }
    }
    let fraction = flags.cuda_memory_fraction;
    if !(fraction > 0.0 && fraction <= 1.0) {
        return Err(invalid(format!(
            "`--cuda-memory-fraction` is {fraction}, but must be above 0 and at most 1"
        )));
    }
    for (name, timeout) in [("step-timeout", flags.step_timeout), ("client-timeout", flags.client_timeout)] {
        if timeout < Duration::from_millis(100) {
            return Err(invalid(format!("`--{name}` must be at least 0.1 seconds")));
        }
    }
    if let Some(factor) = flags.rope_factor.filter(|factor| !(1.0..=1e4).contains(factor)) {
        return Err(invalid(format!("`--rope-factor` is {factor}, but must be from 1 to 10000")));
    }
    Ok(())
}

fn check_combinations(flags: &ServeFlags, input: Option<u32>) -> Result<(), Failure> {
    let (total, cache) = (flags.max_total_tokens, flags.max_batch_total_tokens);
    let cause = if flags.model_id.is_empty() {
        "`--model-id` is empty".into()
    } else if flags.cuda_graphs.len() > 1 && flags.cuda_graphs.contains(&0) {
        "`--cuda-graphs` takes batch sizes above 0, or 0 alone to record none".into()
    } else if let Some(method) = flags.quantize.as_deref().filter(|method| !QUANTIZATIONS.contains(method)) {
        format!("`--quantize {method}` is not supported: the methods are {}", QUANTIZATIONS.join(", "))
    } else if flags.max_input_tokens.is_some() && flags.max_input_length.is_some() {
        "`--max-input-tokens` and `--max-input-length` are one setting: give only one".into()
    } else if flags.shards_only && flags.grpc_port.is_some() {
        "`--grpc-port` takes requests, and with `--shards-only` there is no scheduler to give them to".into()
    } else if flags.shards_only && flags.speculate.is_some_and(|asked| asked != Speculate::Tokens(0)) {
        "`--speculate` is the scheduler's work, and with `--shards-only` there is no scheduler".into()
    } else if flags.shards_only && flags.draft_model.is_some() {
        "`--draft-model` needs the scheduler, and with `--shards-only` there is none".into()
    } else if flags.shards_only && (flags.sleep_after.is_some() || flags.kv_cache_dir.is_some()) {
        "`--sleep-after` and `--kv-cache-dir` need the scheduler, and with `--shards-only` there is none"
            .into()
    } else if flags.kv_cache_dir.is_some() && !flags.prefix_caching {
        "`--kv-cache-dir` keeps the prefix cache, which `--prefix-caching false` turns off".into()
    } else if flags.kv_cache_dir.is_none() && flags.kv_cache_dir_size.is_some() {
        "`--kv-cache-dir-size` needs `--kv-cache-dir`".into()
    } else if flags.kv_cache_dir.as_deref() == Some("") {
        "`--kv-cache-dir` is empty".into()
    } else if flags.served_model_name.iter().any(|name| name.is_empty()) {
        "`--served-model-name` is empty".into()
    } else if flags.draft_model.as_deref() == Some("") {
        "`--draft-model` is empty".into()
    } else if flags.draft_model.is_some() && flags.speculate == Some(Speculate::Tokens(0)) {
        "`--speculate 0` leaves `--draft-model` nothing to do: give only one of them".into()
    } else if flags.allow_runtime_lora && (flags.nnodes > 1 || flags.shards_only) {
        "`--allow-runtime-lora` goes with neither `--nnodes` nor `--shards-only`: list the adapters in `--lora-adapters`".into()
    } else if flags.language_model_only && !flags.allow_image_hosts.is_empty() {
        "`--language-model-only` refuses images, so `--allow-image-hosts` cannot go with it".into()
    } else if flags.sharded == Some(true) && flags.num_shard == Some(1) {
        "`--sharded true` contradicts `--num-shard 1`".into()
    } else if let Some((input, total)) = input.zip(total).filter(|(input, total)| input >= total) {
        format!("`--max-input-tokens` ({input}) must be less than `--max-total-tokens` ({total})")
    } else if let Some((total, cache)) = total.zip(cache).filter(|(total, cache)| total > cache) {
        format!("`--max-total-tokens` ({total}) must be at most `--max-batch-total-tokens` ({cache})")
    } else if let Some((input, cache)) = input.zip(cache).filter(|(input, cache)| input >= cache) {
        format!("`--max-input-tokens` ({input}) must be less than `--max-batch-total-tokens` ({cache})")
    } else {
        return Ok(());
    };
    Err(invalid(cause))
}

fn distinct(mut names: Vec<String>) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    names.retain(|name| seen.insert(name.clone()));
    names
}

fn keys(values: &[String]) -> Result<api::Keys, Failure> {
    api::Keys::new(values).ok_or_else(|| {
        invalid("`API_KEY` or `--api-key` must be printable ASCII, and not empty")
            .with_hint("To serve without a key, unset the variable and leave the flag out")
    })
}

/// A browser sends an origin in lower case and without a path, and no other spelling would ever match.
fn origin(given: &str) -> Result<HeaderValue, Failure> {
    let origin = given.trim().trim_end_matches('/').to_lowercase();
    let is_bare = |uri: Uri| uri.scheme().is_some() && uri.path() == "/" && !origin.contains([',', '?']);
    let valid = origin
        .parse()
        .ok()
        .filter(|_| ["*", "null"].contains(&&*origin) || origin.parse().is_ok_and(is_bare));
    valid.ok_or_else(|| {
        invalid(format!("`--cors-allow-origin {given}` is not one origin"))
            .with_hint("An origin reads like https://example.com:8443; repeat the flag for several")
    })
}

fn collector(endpoint: String, service_name: String) -> Result<Collector, Failure> {
    let endpoint = if endpoint.contains("://") { endpoint } else { format!("http://{endpoint}") };
    if !endpoint.parse::<Uri>().is_ok_and(|uri| uri.scheme_str() == Some("http")) {
        return Err(invalid("`--otlp-endpoint` must read like http://localhost:4317; TLS is not supported"));
    }
    Ok(Collector { endpoint, service_name })
}

/// An IPv6 address may be written as in a URL.
pub(super) fn unbracketed(host: &str) -> &str {
    host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host)
}

/// An image sets this, since its own `HOSTNAME` would be overwritten.
fn default_address() -> Result<IpAddr, Failure> {
    match std::env::var("SHARDLINE_DEFAULT_HOSTNAME").ok().filter(|given| !given.is_empty()) {
        Some(given) => unbracketed(&given).parse().map_err(|_| {
            invalid(format!("`SHARDLINE_DEFAULT_HOSTNAME` is `{given}`, which is no IP address"))
        }),
        None => Ok(Ipv4Addr::LOCALHOST.into()),
    }
}

fn address(hostname: Option<&str>, port: u16) -> Result<SocketAddr, Failure> {
    let Some(hostname) = hostname else {
        // Docker and Kubernetes set this variable to the container's name.
        let variable =
            std::env::var("HOSTNAME").ok().and_then(|name| unbracketed(&name).parse::<IpAddr>().ok());
        return Ok((variable.map_or_else(default_address, Ok)?, port).into());
    };
    let found = (unbracketed(hostname), port).to_socket_addrs().ok().and_then(ports::first_local);
    found.ok_or_else(|| invalid(format!("`--hostname {hostname}` is neither an IP address nor a known name")))
}
