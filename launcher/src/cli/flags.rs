//! The flags as typed. Those that TGI has keep its names and variables.

use crate::proto::control::ModelOptions;
use bytesize::ByteSize;
use clap::{ArgAction, Args, builder::BoolishValueParser};
use std::{path::PathBuf, time::Duration};

const MODEL: &str = "Model";
const ADAPTERS: &str = "LoRA adapters";
const IMAGES: &str = "Images";
const DEVICES: &str = "Devices";
const HOSTS: &str = "Several hosts";
const PREFIX_CACHING: &str = "Prefix caching";
const SPECULATION: &str = "Speculative decoding";
const LIMITS: &str = "Limits";
const SERVER: &str = "Server";
const FAULTS: &str = "Faults and shutdown";

#[derive(Args)]
pub struct HubFlags {
    /// The hub commit, branch or tag
    #[arg(long, env, help_heading = MODEL)]
    pub revision: Option<String>,
    /// Where hub models are kept [default: HF_HUB_CACHE, else HUGGINGFACE_HUB_CACHE, else under HF_HOME]
    // The hub client reads and ranks those variables itself.
    #[arg(long, value_name = "DIR", help_heading = MODEL)]
    pub huggingface_hub_cache: Option<String>,
    /// Run the Python code in the model's repository, wherever transformers would
    #[arg(long, env, value_parser = BoolishValueParser::new(), help_heading = MODEL)]
    pub trust_remote_code: bool,
    /// Log JSON lines
    #[arg(long, env, value_parser = BoolishValueParser::new(), help_heading = SERVER)]
    pub json_output: bool,
}

#[derive(Args)]
pub struct ServeFlags {
    /// A hub id, a folder, a GGUF file, `REPO:QUANT`, or DeepSpeed's JSON list of model-parallel parts
    #[arg(long, env, help_heading = MODEL)]
    pub model_id: String,
    /// Serve several models, from a TOML file with a table of flags for each name; each is loaded when it is asked for
    #[arg(long, value_name = "FILE", help_heading = MODEL)]
    pub models: Option<String>,
    /// The name that requests must give as their `model`; may be repeated [default: any name will do]
    #[arg(long, env = "SHARDLINE_SERVED_MODEL_NAME", value_name = "NAME", help_heading = MODEL)]
    pub served_model_name: Vec<String>,
    #[command(flatten)]
    pub hub: HubFlags,
    /// A folder that holds the weight files, in place of the model's own
    #[arg(long, env, value_name = "DIR", help_heading = MODEL)]
    pub weights_cache_override: Option<String>,
    /// Serve the weights as they are, although a PEFT adapter is stored with them
    #[arg(long, env = "SHARDLINE_IGNORE_ADAPTER", value_parser = BoolishValueParser::new(), help_heading = MODEL)]
    pub ignore_adapter: bool,
    /// The type that weights and the KV cache are kept in [default: the checkpoint's]
    #[arg(long, env, value_parser = ["bfloat16", "float16", "float32"], help_heading = MODEL)]
    pub dtype: Option<String>,
    /// Quantize keys and values: 8 bits halve their memory, and `int4` leaves a third [default: as --dtype]
    #[arg(long, env, value_parser = ["fp8_e4m3fn", "int8", "int4"], value_name = "DTYPE", help_heading = MODEL)]
    pub kv_cache_dtype: Option<String>,
    /// Quantize as the model loads: `int8`, `int4`, or TGI's `fp8`, `eetq` and `bitsandbytes[-nf4|-fp4]`. A quantized checkpoint needs no flag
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
    /// A file or folder in place of the model's generation_config.json; `none` keeps only its end tokens
    #[arg(long, env = "SHARDLINE_GENERATION_CONFIG", default_value = "auto", value_name = "auto|none|PATH", help_heading = MODEL)]
    pub generation_config: String,
    #[command(flatten, next_help_heading = MODEL)]
    pub formats: crate::text::format::FormatFlags,
    /// Replaces the model's rotary scaling [default: linear, if --rope-factor is given]
    #[arg(long, env, value_parser = ["linear", "dynamic"], help_heading = MODEL)]
    pub rope_scaling: Option<String>,
    /// How many times --rope-scaling multiplies the context length [default: 1]
    #[arg(long, env, value_name = "FACTOR", help_heading = MODEL)]
    pub rope_factor: Option<f64>,
    /// Serve embeddings, or a reranker's scores, pooled in this way; `none` generates text [default: as sentence-transformers' files say]
    #[arg(long, env = "SHARDLINE_POOLING", value_parser = ["cls", "mean", "last", "yes-no", "none"], help_heading = MODEL)]
    pub pooling: Option<String>,

    /// Adapters that a request may name as its `model`: hub ids, `ID@REVISION` or `NAME=FOLDER`
    #[arg(long, env, value_delimiter = ',', value_name = "ID,NAME=PATH,...", help_heading = ADAPTERS)]
    pub lora_adapters: Vec<String>,
    /// How many adapters are in memory, and so in one step; the others wait on disk [default: up to 16, in an eighth of the budget]
    #[arg(long, env = "SHARDLINE_MAX_LORAS", value_name = "N", help_heading = ADAPTERS)]
    pub max_loras: Option<u32>,
    /// Let every caller load adapters from this host's folders, and unload them, with /v1/load_lora_adapter and /v1/unload_lora_adapter
    #[arg(long, env = "SHARDLINE_ALLOW_RUNTIME_LORA", value_parser = BoolishValueParser::new(), help_heading = ADAPTERS)]
    pub allow_runtime_lora: bool,
    /// The rank that adapters loaded at run time have room for. Listed ones may have any
    #[arg(long, env = "SHARDLINE_MAX_LORA_RANK", default_value_t = 16, value_name = "N", help_heading = ADAPTERS)]
    pub max_lora_rank: u32,

    /// Leave the vision tower out, and refuse images
    #[arg(long, env = "SHARDLINE_LANGUAGE_MODEL_ONLY", value_parser = BoolishValueParser::new(), help_heading = IMAGES)]
    pub language_model_only: bool,
    /// Hosts that images may be fetched from; `*.example.com` and `*` reach public addresses only [default: none, so only `data:` URLs]
    #[arg(long, env = "SHARDLINE_ALLOW_IMAGE_HOSTS", value_delimiter = ',', value_name = "HOST,...", help_heading = IMAGES)]
    pub allow_image_hosts: Vec<String>,
    /// An image is scaled down to so many tokens, in models that take any size [default: 2048 on a CPU, 4096 on GPUs, or 1152 where memory is short]
    #[arg(long, env = "SHARDLINE_MAX_IMAGE_TOKENS", value_name = "N", help_heading = IMAGES)]
    pub max_image_tokens: Option<u32>,
    /// A file with more pixels is refused, unless it is a JPEG that can be decoded smaller [default: 25000000, or 4200000 where memory is short]
    #[arg(long, env = "SHARDLINE_MAX_IMAGE_PIXELS", value_name = "N", help_heading = IMAGES)]
    pub max_image_pixels: Option<u32>,

    /// The tensor parallel size: how many shards to split the model over, on all hosts together [default: one per GPU, or one per CPU host]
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
    /// How shards all-reduce their results; `auto` is nccl on GPUs, shm on one CPU host and gloo on several
    #[arg(long, env = "SHARDLINE_COLLECTIVE", default_value = "auto", value_parser = ["auto", "shm", "gloo", "nccl"], help_heading = DEVICES)]
    pub collective: String,
    /// The maximum memory of all our processes together, such as 900MiB or 4GB [default: what is free]
    #[arg(long, env = "SHARDLINE_MAX_CPU_MEMORY", value_name = "SIZE", help_heading = DEVICES)]
    pub max_cpu_memory: Option<ByteSize>,
    /// The part of that for reading, tokenizing and answering requests [default: up to 2GiB of what the model leaves]
    #[arg(long, env = "SHARDLINE_MAX_REQUEST_MEMORY", value_name = "SIZE", help_heading = DEVICES)]
    pub max_request_memory: Option<ByteSize>,
    /// The maximum memory to use of each GPU [default: all of it]
    #[arg(long, env = "SHARDLINE_MAX_GPU_MEMORY", value_name = "SIZE", help_heading = DEVICES)]
    pub max_gpu_memory: Option<ByteSize>,
    /// Keep the weights that do not fit in RAM or on disk, and read them at each step
    #[arg(long, env = "SHARDLINE_OFFLOAD", value_parser = BoolishValueParser::new(), help_heading = DEVICES)]
    pub offload: bool,
    /// Keep offloaded weights here between starts; implies --offload [default: nameless files in TMPDIR or /var/tmp]
    #[arg(long, env = "SHARDLINE_OFFLOAD_DIR", value_name = "DIR", help_heading = DEVICES)]
    pub offload_dir: Option<String>,
    /// The share to use of each GPU's memory
    #[arg(long, env, default_value_t = 1.0, value_name = "SHARE", help_heading = DEVICES)]
    pub cuda_memory_fraction: f64,

    /// How many hosts share the model; each needs the same secret in SHARDLINE_CLUSTER_TOKEN
    #[arg(long, env = "SHARDLINE_NNODES", default_value_t = 1, value_name = "N", help_heading = HOSTS)]
    pub nnodes: u32,
    /// This host's number; host 0 leads, and takes the requests
    #[arg(long, alias = "node_rank", env = "SHARDLINE_NODE_RANK", default_value_t = 0, value_name = "N", help_heading = HOSTS)]
    pub node_rank: u32,
    /// The leader's name or address, on which it listens for the other hosts [default: 127.0.0.1]
    #[arg(long, alias = "master_addr", env, value_name = "HOST", help_heading = HOSTS)]
    pub master_addr: Option<String>,
    /// The leader's port for the other hosts; there, 0 takes a free one [default: 29500]
    #[arg(long, alias = "master_port", env, value_name = "PORT", help_heading = HOSTS)]
    pub master_port: Option<u16>,

    /// Reuse the KV cache of prompts and answers that began alike
    #[arg(long, env, default_value = "true", action = ArgAction::Set, value_parser = BoolishValueParser::new(), help_heading = PREFIX_CACHING)]
    pub prefix_caching: bool,
    /// Also keep the prefix cache in this folder, where it outlasts sleep, restarts and the server
    #[arg(long, env = "SHARDLINE_KV_CACHE_DIR", value_name = "DIR", help_heading = PREFIX_CACHING)]
    pub kv_cache_dir: Option<String>,
    /// The maximum size of that folder's files, of all models together [default: 10GB]
    #[arg(long, env = "SHARDLINE_KV_CACHE_DIR_SIZE", value_name = "SIZE", help_heading = PREFIX_CACHING)]
    pub kv_cache_dir_size: Option<ByteSize>,
    /// Verify up to N draft tokens in each step, or with `auto` as many as pay; they come from --draft-model, the checkpoint's MTP head or n-gram lookup; on a CPU, no answer changes [default: auto with a draft model, or where an offloaded model gains as its own draft; otherwise 0]
    #[arg(long, env, value_name = "N|auto", value_parser = speculate, help_heading = SPECULATION)]
    pub speculate: Option<Speculate>,
    /// A smaller model with the same tokenizer, or Gemma 4's assistant, named as --model-id is; or `self`, for a 4-bit copy of the model that stays in memory
    #[arg(long, env, value_name = "MODEL|self", help_heading = SPECULATION)]
    pub draft_model: Option<String>,

    /// Queued and running generations; more are answered with 429 [default: 128 on a CPU, 512 on GPUs]
    #[arg(long, env, value_name = "N", help_heading = LIMITS)]
    pub max_concurrent_requests: Option<u32>,
    /// The longest prompt [default: one less than --max-total-tokens]
    #[arg(long, env, value_name = "N", help_heading = LIMITS)]
    pub max_input_tokens: Option<u32>,
    /// The old name of --max-input-tokens
    #[arg(long, env, value_name = "N", help_heading = LIMITS)]
    pub max_input_length: Option<u32>,
    /// The context length: prompt and output of one request [default: the model's, or what fits]
    #[arg(long, env, value_name = "N", help_heading = LIMITS)]
    pub max_total_tokens: Option<u32>,
    /// Tokens in one step; chunked prefill spreads a longer prompt over several [default: 512 on a CPU; 8192 on GPUs, or 4096 where memory is short]
    #[arg(long, env, value_name = "N", help_heading = LIMITS)]
    pub max_batch_prefill_tokens: Option<u32>,
    /// The maximum number of tokens in the paged KV cache [default: what fits]
    #[arg(long, env, value_name = "N", help_heading = LIMITS)]
    pub max_batch_total_tokens: Option<u32>,
    /// Sequences in one step of continuous batching [default: --max-concurrent-requests; without that, 128 on a GPU where memory is short]
    #[arg(long, env, value_name = "N", help_heading = LIMITS)]
    pub max_batch_size: Option<u32>,
    /// The cap on `best_of`
    #[arg(long, env, default_value_t = 2, value_name = "N", help_heading = LIMITS)]
    pub max_best_of: u32,
    /// The cap on `n`
    #[arg(long, env = "SHARDLINE_MAX_CHOICES", default_value_t = 128, value_name = "N", help_heading = LIMITS)]
    pub max_choices: u32,
    /// Stop strings in one request
    #[arg(long, env, default_value_t = 256, value_name = "N", help_heading = LIMITS)]
    pub max_stop_sequences: usize,
    /// The cap on `top_n_tokens`, `top_logprobs` and `logprobs`
    #[arg(long, env, default_value_t = 32, value_name = "N", help_heading = LIMITS)]
    pub max_top_n_tokens: u32,
    /// Prompts, inputs or documents in one request
    #[arg(long, env, default_value_t = 2048, value_name = "N", help_heading = LIMITS)]
    pub max_client_batch_size: u32,
    /// Bytes in a request's body
    #[arg(long, env, default_value_t = 33_554_432, value_name = "BYTES", help_heading = LIMITS)]
    pub payload_limit: usize,
    /// Bytes in a request's JSON Schema, regular expression or tools
    #[arg(long, env = "SHARDLINE_MAX_GRAMMAR_BYTES", default_value_t = 1_048_576, value_name = "BYTES", help_heading = LIMITS)]
    pub max_grammar_bytes: usize,
    /// How long a client may take over its headers or its body, or leave a reply unread
    #[arg(long, env = "SHARDLINE_CLIENT_TIMEOUT", default_value = "30", value_parser = seconds, value_name = "SECONDS", help_heading = LIMITS)]
    pub client_timeout: Duration,
    /// How long an HTTP connection may rest between requests; keep it above a load balancer's idle time
    #[arg(long, env = "SHARDLINE_KEEP_ALIVE_TIMEOUT", default_value = "620", value_parser = seconds, value_name = "SECONDS", help_heading = LIMITS)]
    pub keep_alive_timeout: Duration,

    /// The address to listen on, or `::` for all of IPv4 and IPv6; a HOSTNAME variable counts if it is an IP address [default: SHARDLINE_DEFAULT_HOSTNAME, or 127.0.0.1]
    #[arg(long, help_heading = SERVER)]
    pub hostname: Option<String>,
    /// The HTTP port; 0 takes a free one
    #[arg(long, short, env, default_value_t = 3000, help_heading = SERVER)]
    pub port: u16,
    /// Also serve `shardline.v1.Inference`, on this port; 0 takes a free one
    #[arg(long, env = "SHARDLINE_GRPC_PORT", value_name = "PORT", help_heading = SERVER)]
    pub grpc_port: Option<u16>,
    /// A bearer token that requests need; may be repeated. The variable takes one on each line, and keeps them out of `ps`
    #[arg(long, env, value_name = "KEY", allow_hyphen_values = true, help_heading = SERVER)]
    pub api_key: Vec<String>,
    /// An origin whose pages may call the server, or `*`; may be repeated [default: none]
    #[arg(long, env, value_name = "ORIGIN", help_heading = SERVER)]
    pub cors_allow_origin: Vec<String>,
    /// Refuse requests with a grammar, a `response_format` or tools
    #[arg(long, env, value_parser = BoolishValueParser::new(), help_heading = SERVER)]
    pub disable_grammar_support: bool,
    /// Supervise the shards, and leave their `Prefill` and `Decode` to a program of yours
    #[arg(long, env = "SHARDLINE_SHARDS_ONLY", value_parser = BoolishValueParser::new(), help_heading = SERVER)]
    pub shards_only: bool,
    /// Send traces to this OpenTelemetry collector, over gRPC without TLS
    #[arg(long, env, value_name = "URL", help_heading = SERVER)]
    pub otlp_endpoint: Option<String>,
    /// The service's name in traces
    #[arg(long, env, default_value = "text-generation-inference.router", value_name = "NAME", help_heading = SERVER)]
    pub otlp_service_name: String,
    /// End a model's shards once it has had no request for this long; the next request starts them [default: never]
    #[arg(long, env = "SHARDLINE_SLEEP_AFTER", value_parser = seconds, value_name = "SECONDS", help_heading = SERVER)]
    pub sleep_after: Option<Duration>,
    /// For `shardline.LLM`, which holds the other end of that pipe.
    #[arg(long, hide = true)]
    pub end_with_stdin: bool,
    /// Log the build and the GPUs before starting
    #[arg(long, short, help_heading = SERVER)]
    pub env: bool,
    /// Threads that tokenize short prompts; long prompts, long replies, quick grammars and slow grammars each have as many again [default: 2, or 1 on one core]
    #[arg(long, env, value_name = "N", help_heading = SERVER)]
    pub validation_workers: Option<u32>,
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

impl ServeFlags {
    /// The flags that reach the model. Nothing else in the launcher needs to know a new one.
    pub fn model_options(&self) -> ModelOptions {
        let (rope_scaling, rope_factor) = match (self.rope_scaling.as_deref(), self.rope_factor) {
            (None, None) => ("", 0.0),
            (scaling, factor) => (scaling.unwrap_or("linear"), factor.unwrap_or(1.0)),
        };
        ModelOptions {
            quantize: self.quantize.clone().unwrap_or_default(),
            kv_cache_dtype: self.kv_cache_dtype.clone().unwrap_or_default(),
            rope_scaling: rope_scaling.into(),
            rope_factor,
            trust_remote_code: self.hub.trust_remote_code,
            ignore_adapter: self.ignore_adapter,
            pooling: self.pooling.clone().unwrap_or_default(),
            language_model_only: self.language_model_only,
        }
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    match text.trim().parse::<f64>() {
        Ok(seconds) if (0.0..=1e9).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected a number of seconds from 0 to 1000000000"),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Speculate {
    Auto,
    Tokens(u32),
}

impl Speculate {
    pub fn tokens(self) -> Option<u32> {
        if let Self::Tokens(tokens) = self { Some(tokens) } else { None }
    }
}

fn speculate(given: &str) -> Result<Speculate, &'static str> {
    match given {
        "auto" => Ok(Speculate::Auto),
        _ => given.parse().map(Speculate::Tokens).map_err(|_| "it is a number of draft tokens, or `auto`"),
    }
}
