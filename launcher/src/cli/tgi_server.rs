//! The command line of `text-generation-server`, TGI's Python program, put into our own words.

use clap::{Args, Parser};
use std::ffi::OsString;

pub const NAME: &str = "text-generation-server";

#[derive(Parser)]
#[command(name = NAME, version, about = "Shardline, with the command line of TGI's shard", args_override_self = true)]
pub enum Command {
    /// Runs the shards alone, as `shardline --shards-only` does
    Serve(Serve),
    /// Fetches a hub model ahead of time
    DownloadWeights(Download),
    /// Runs `shardline quantize`
    #[command(disable_help_flag = true)]
    Quantize {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
}

/// Every switch also has a `--no-` form.
#[derive(Args)]
struct Common {
    model_id: String,
    #[arg(long)]
    revision: Option<String>,
    #[arg(long)]
    logger_level: Option<String>,
    #[arg(long, overrides_with = "no_json_output")]
    json_output: bool,
    #[arg(long, hide = true)]
    no_json_output: bool,
    #[arg(long, overrides_with = "no_trust_remote_code")]
    trust_remote_code: bool,
    #[arg(long, hide = true)]
    no_trust_remote_code: bool,
}

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    common: Common,
    /// The process with RANK 0 starts all WORLD_SIZE shards, and any other only waits
    #[arg(long, overrides_with = "no_sharded", requires = "world_size")]
    sharded: bool,
    #[arg(long, hide = true)]
    no_sharded: bool,
    #[arg(long, env)]
    world_size: Option<u32>,
    #[arg(long, env, default_value_t = 0)]
    rank: u32,
    #[arg(long, default_value = "/tmp/text-generation-server")]
    uds_path: String,
    #[arg(long)]
    quantize: Option<String>,
    #[arg(long)]
    speculate: Option<String>,
    #[arg(long)]
    dtype: Option<String>,
    #[arg(long)]
    kv_cache_dtype: Option<String>,
    #[arg(long)]
    otlp_endpoint: Option<String>,
    #[arg(long, default_value = "text-generation-inference.server")]
    otlp_service_name: String,
    #[arg(long)]
    max_input_tokens: Option<String>,
}

#[derive(Args)]
pub struct Download {
    #[command(flatten)]
    common: Common,
    #[arg(long, default_value = ".safetensors", hide = true)]
    extension: String,
    #[arg(long, overrides_with = "no_auto_convert", hide = true)]
    auto_convert: bool,
    #[arg(long, hide = true)]
    no_auto_convert: bool,
    #[arg(long, overrides_with = "no_merge_lora", hide = true)]
    merge_lora: bool,
    #[arg(long, hide = true)]
    no_merge_lora: bool,
}

#[derive(Default)]
pub struct Translation {
    /// `None` for a rank that only waits.
    pub arguments: Option<Vec<OsString>>,
    pub log_level: Option<String>,
    pub warning: Option<&'static str>,
}

impl Command {
    pub fn translate(self) -> Translation {
        match self {
            Self::Serve(serve) if serve.sharded && serve.rank > 0 => Translation::default(),
            Self::Serve(serve) => {
                let shards = serve.world_size.filter(|_| serve.sharded).unwrap_or(1);
                let flags = [
                    ("model-id", Some(serve.common.model_id.clone())),
                    ("num-shard", Some(shards.to_string())),
                    ("shard-uds-path", Some(serve.uds_path)),
                    ("quantize", serve.quantize),
                    ("speculate", serve.speculate),
                    ("dtype", serve.dtype),
                    ("kv-cache-dtype", serve.kv_cache_dtype),
                    ("otlp-endpoint", serve.otlp_endpoint),
                    ("otlp-service-name", Some(serve.otlp_service_name)),
                    ("max-input-tokens", serve.max_input_tokens),
                ];
                // TGI's shard opens no port, so Shardline's must not take one that another program needs.
                serve
                    .common
                    .after(&["serve", "--shards-only", "--hostname=127.0.0.1", "--port=0"], flags.into())
            }
            Self::DownloadWeights(Download { common, extension, merge_lora, .. }) => {
                let warning = match merge_lora {
                    true => Some("`--merge-lora` is ignored: adapters are not supported"),
                    false => (extension != ".safetensors")
                        .then_some("`--extension` is ignored: the files that `serve` reads are fetched"),
                };
                Translation { warning, ..common.after(&["download-weights", &common.model_id], Vec::new()) }
            }
            Self::Quantize { arguments } => {
                let arguments = Some(["quantize".into()].into_iter().chain(arguments).collect());
                Translation { arguments, ..Translation::default() }
            }
        }
    }
}

impl Common {
    fn after(&self, start: &[&str], mut flags: Vec<(&str, Option<String>)>) -> Translation {
        flags.push(("revision", self.revision.clone()));
        let mut arguments: Vec<OsString> = start.iter().map(Into::into).collect();
        arguments.extend(
            flags.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?).into())),
        );
        arguments.extend(self.json_output.then(|| "--json-output".into()));
        arguments.extend(self.trust_remote_code.then(|| "--trust-remote-code".into()));
        Translation { arguments: Some(arguments), log_level: self.logger_level.clone(), warning: None }
    }
}
