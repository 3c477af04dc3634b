//! The flags as typed. Those that TGI has keep its names and variables.

use bytesize::ByteSize;
use clap::{Args, builder::BoolishValueParser};
use std::{path::PathBuf, time::Duration};

const MODEL: &str = "Model";
const DEVICES: &str = "Devices";
const LIMITS: &str = "Limits";
const SERVER: &str = "Server";
const FAULTS: &str = "Faults and shutdown";

#[derive(Args)]
pub struct HubFlags {
    /// The hub commit, branch or tag
    #[arg(long, env, help_heading = MODEL)]
    pub revision: Option<String>,
    /// Where hub models are kept [default: the hub client's own cache]
    #[arg(long, env, value_name = "DIR", help_heading = MODEL)]
    pub huggingface_hub_cache: Option<String>,
    /// Run the Python code in the model's repository, where a model or tokenizer needs it
    #[arg(long, env, value_parser = BoolishValueParser::new(), help_heading = MODEL)]
    pub trust_remote_code: bool,
    /// Log JSON lines
    #[arg(long, env, value_parser = BoolishValueParser::new(), help_heading = SERVER)]
    pub json_output: bool,
}

#[derive(Args)]
pub struct ServeFlags {
    /// A hub id, a folder, or DeepSpeed's JSON list of model-parallel parts
    #[arg(long, env, help_heading = MODEL)]
    pub model_id: String,
    #[command(flatten)]
    pub hub: HubFlags,
    /// A folder that holds the weight files, in place of the model's own
    #[arg(long, env, value_name = "DIR", help_heading = MODEL)]
    pub weights_cache_override: Option<String>,
    /// The type that weights and cache are kept in [default: the checkpoint's]
    #[arg(long, env, value_parser = ["bfloat16", "float16", "float32"], help_heading = MODEL)]
    pub dtype: Option<String>,
    /// `int8` or `int4` quantizes as the model loads; a quantized checkpoint needs no flag
    #[arg(long, env, value_name = "METHOD", help_heading = MODEL)]
    pub quantize: Option<String>,
    /// A hub id, folder or tokenizer.json to take the tokenizer from
    #[arg(long, env = "SHARDLINE_TOKENIZER", help_heading = MODEL)]
    pub tokenizer: Option<String>,
    /// A tokenizer_config.json in place of the model's own
    #[arg(long, env, value_name = "FILE", help_heading = MODEL)]
    pub tokenizer_config_path: Option<String>,
    /// A Jinja chat template in place of the model's own
    #[arg(long, env = "SHARDLINE_CHAT_TEMPLATE", value_name = "FILE", help_heading = MODEL)]
    pub chat_template: Option<String>,

    /// How many shards to split the model over [default: one per GPU, or one on a CPU]
    #[arg(long, env, value_name = "N", help_heading = DEVICES)]
    pub num_shard: Option<u32>,
    /// `true` demands several shards; `false` makes one the default
    #[arg(long, env, value_parser = BoolishValueParser::new(), help_heading = DEVICES)]
    pub sharded: Option<bool>,
    /// `auto` takes the GPUs if there are any
    #[arg(long, env = "SHARDLINE_DEVICE", default_value = "auto", value_parser = ["auto", "cpu", "cuda"], help_heading = DEVICES)]
    pub device: String,
    /// `auto` is native on a CPU, triton on GPUs from sm_80 on, and reference on older ones
    #[arg(long, env = "SHARDLINE_KERNELS", default_value = "auto", value_parser = ["auto", "native", "triton", "reference"], help_heading = DEVICES)]
    pub kernels: String,
    /// The decode batch sizes to record as CUDA graphs; 0 records none [default: up to --max-batch-size]
    #[arg(long, env, value_delimiter = ',', value_name = "N,N,...", help_heading = DEVICES)]
    pub cuda_graphs: Vec<u32>,
    /// How shards add up their results; `auto` is shm on a CPU and nccl on GPUs
    #[arg(long, env = "SHARDLINE_COLLECTIVE", default_value = "auto", value_parser = ["auto", "shm", "gloo", "nccl"], help_heading = DEVICES)]
    pub collective: String,
    /// The most that all our processes hold together, such as 900MiB or 4GB [default: what is free]
    #[arg(long, env = "SHARDLINE_MAX_CPU_MEMORY", value_name = "SIZE", help_heading = DEVICES)]
    pub max_cpu_memory: Option<ByteSize>,
    /// The most to use of each GPU [default: all of it]
    #[arg(long, env = "SHARDLINE_MAX_GPU_MEMORY", value_name = "SIZE", help_heading = DEVICES)]
    pub max_gpu_memory: Option<ByteSize>,
    /// The share to use of each GPU's memory
    #[arg(long, env, default_value_t = 1.0, value_name = "SHARE", help_heading = DEVICES)]
    pub cuda_memory_fraction: f64,

    /// Queued and running generations; more are answered with 429
    #[arg(long, env, default_value_t = 128, value_name = "N", help_heading = LIMITS)]
    pub max_concurrent_requests: u32,
    /// The longest prompt [default: one less than --max-total-tokens]
    #[arg(long, env, value_name = "N", help_heading = LIMITS)]
    pub max_input_tokens: Option<u32>,
    /// The old name of --max-input-tokens
    #[arg(long, env, value_name = "N", help_heading = LIMITS)]
    pub max_input_length: Option<u32>,
    /// Prompt and output of one request [default: the model's context, or what fits]
    #[arg(long, env, value_name = "N", help_heading = LIMITS)]
    pub max_total_tokens: Option<u32>,
    /// Tokens in one step; longer prompts are cut into chunks [default: 512 on a CPU, 4096 on GPUs]
    #[arg(long, env, value_name = "N", help_heading = LIMITS)]
    pub max_batch_prefill_tokens: Option<u32>,
    /// The most tokens that the KV cache holds [default: what fits]
    #[arg(long, env, value_name = "N", help_heading = LIMITS)]
    pub max_batch_total_tokens: Option<u32>,
    /// Sequences in one step [default: --max-concurrent-requests]
    #[arg(long, env, value_name = "N", help_heading = LIMITS)]
    pub max_batch_size: Option<u32>,
    /// Stop strings in one request
    #[arg(long, env, default_value_t = 4, value_name = "N", help_heading = LIMITS)]
    pub max_stop_sequences: usize,
    /// The cap on `top_n_tokens`, `top_logprobs` and `logprobs`
    #[arg(long, env, default_value_t = 5, value_name = "N", help_heading = LIMITS)]
    pub max_top_n_tokens: u32,
    /// Prompts in one /v1/completions request
    #[arg(long, env, default_value_t = 4, value_name = "N", help_heading = LIMITS)]
    pub max_client_batch_size: u32,
    /// Bytes in a request's body
    #[arg(long, env, default_value_t = 2_000_000, value_name = "BYTES", help_heading = LIMITS)]
    pub payload_limit: usize,

    /// The address to listen on; a HOSTNAME variable counts if it is an IP address [default: 127.0.0.1]
    #[arg(long, help_heading = SERVER)]
    pub hostname: Option<String>,
    /// The HTTP port; 0 takes a free one
    #[arg(long, short, env, default_value_t = 3000, help_heading = SERVER)]
    pub port: u16,
    /// Threads that tokenize prompts
    #[arg(long, env, default_value_t = 2, value_name = "N", help_heading = SERVER)]
    pub validation_workers: u32,
    /// Let /generate's `decoder_input_details` fill `details.prefill`
    #[arg(long, env, value_parser = BoolishValueParser::new(), help_heading = SERVER)]
    pub enable_prefill_logprobs: bool,
    /// Shard N listens on PREFIX-N [default: in a private temporary folder]
    #[arg(long, env, value_name = "PREFIX", help_heading = SERVER)]
    pub shard_uds_path: Option<PathBuf>,

    /// Restarts in a row without progress, before giving up
    #[arg(long, env = "SHARDLINE_MAX_RESTARTS", default_value_t = 5, value_name = "N", help_heading = FAULTS)]
    pub max_restarts: u32,
    /// How long shards may make no progress before they are restarted
    #[arg(long, env = "SHARDLINE_STEP_TIMEOUT", default_value = "60", value_parser = seconds, value_name = "SECONDS", help_heading = FAULTS)]
    pub step_timeout: Duration,
    /// How long into a restart new requests wait, before they are answered with 503
    #[arg(long, env = "SHARDLINE_RECOVERY_TIMEOUT", default_value = "30", value_parser = seconds, value_name = "SECONDS", help_heading = FAULTS)]
    pub recovery_timeout: Duration,
    /// How long accepted requests may run on after SIGTERM or SIGINT
    #[arg(long, short, env, default_value = "90", value_parser = seconds, value_name = "SECONDS", help_heading = FAULTS)]
    pub graceful_termination_timeout: Duration,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    match text.trim().parse::<f64>() {
        Ok(seconds) if (0.0..=1e9).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected a number of seconds from 0 to 1000000000"),
    }
}
