//! vLLM's and llama.cpp's flags, and what each comes to here.

use serde_json::Value;

#[derive(Clone, Copy)]
pub enum Meaning {
    /// Our flag of this name, with the same value.
    Same(&'static str),
    /// Our flags for this value, or advice.
    Converted(fn(&str) -> Result<Vec<String>, String>, &'static str),
    /// These flags of ours.
    Stands(&'static [&'static str]),
    /// What it asks for is always so.
    Needless,
    /// It changes no answer, and is passed over for this reason.
    Ignored(&'static str),
    /// Refused with this advice, unless it has one of these values.
    Refused(&'static [&'static str], &'static str),
}
use Meaning::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Takes {
    Nothing,
    One,
    /// Every word up to the next flag.
    Several,
}
use Takes::*;

const TUNES_VLLM: Meaning = Ignored("it tunes a part of vLLM that has no counterpart here");
const LOGS: Meaning = Ignored("`LOG_LEVEL` and `--json-output` set what is logged");
const FROM_THE_FILES: Meaning = Ignored("formats are told from the model's files");
const NO_TLS: Meaning = Refused(&[], "put a proxy that speaks TLS in front");

/// The names of a row have spaces between them. A name that is ours too is listed for its other values.
#[rustfmt::skip]
pub const FLAGS: &[(&str, Takes, Meaning)] = &[
    // vLLM's.
    ("--model -m -hf --hf-repo", One, Same("model-id")),
    ("--host", One, Same("hostname")),
    ("--tensor-parallel-size -tp", One, Same("num-shard")),
    ("--max-model-len --ctx-size -c", One, Converted(context_length, "`--max-total-tokens`")),
    ("--max-num-seqs --parallel -np", One, Same("max-batch-size")),
    ("--max-num-batched-tokens", One, Converted(step_tokens, "`--max-batch-prefill-tokens`")),
    ("--gpu-memory-utilization", One, Same("cuda-memory-fraction")),
    ("--download-dir", One, Same("huggingface-hub-cache")),
    ("--max-logprobs", One, Same("max-top-n-tokens")),
    ("--otlp-traces-endpoint", One, Same("otlp-endpoint")),
    ("--served-model-name --alias", Several, Same("served-model-name")),
    ("--lora-modules", Several, Converted(adapter, "`--lora-adapters`")),
    ("--allowed-origins", One, Converted(origins, "`--cors-allow-origin`")),
    ("--allowed-media-domains", Several, Same("allow-image-hosts")),
    ("--dtype", One, Converted(dtype, "`auto`, `half` and `float` are taken too")),
    ("--kv-cache-dtype", One, Converted(kv_cache_dtype, "`auto`, `fp8` and `fp8_e4m3` are taken too")),
    ("--generation-config", One, Converted(generation_config, "`vllm` is `none`")),
    ("--rope-scaling", One, Converted(rope_scaling, "JSON is refused")),
    ("--tool-call-parser", One, Converted(tool_call_parser, "A parser that we lack leaves it to the chat template")),
    ("--reasoning-parser", One, Converted(reasoning_parser, "A parser that we lack leaves it to the chat template")),
    ("--quantization -q", One, Converted(quantization, "`--quantize`, or nothing for a format that the checkpoint names")),
    ("--speculative-config -sc", One, Converted(speculation, "`--speculate` and `--draft-model`")),
    ("--speculative-model --spec-draft-model --model-draft -md", One, Same("draft-model")),
    ("--num-speculative-tokens --spec-draft-n-max --draft-max", One, Same("speculate")),
    ("--cpu-offload-gb", One, Converted(offload, "`--offload`, which finds the size itself")),
    ("--limit-mm-per-prompt", One, Converted(image_limit, "`--language-model-only` for 0 images; else the context is the limit")),
    ("--enable-prefix-caching", Nothing, Stands(&["--prefix-caching=true"])),
    ("--no-enable-prefix-caching", Nothing, Stands(&["--prefix-caching=false"])),
    ("--enforce-eager", Nothing, Stands(&["--cuda-graphs=0"])),
    ("--enable-auto-tool-choice --enable-reasoning --enable-chunked-prefill --async-scheduling", Nothing, Needless),
    ("--enable-lora --enable-sleep-mode --enable-expert-parallel -ep --enable-prompt-tokens-details", Nothing, Needless),
    ("--enable-request-id-headers --no-enforce-eager --no-trust-remote-code", Nothing, Needless),
    ("--no-enable-chunked-prefill", Nothing, Ignored("`--max-batch-prefill-tokens` sets the size of a chunk")),
    ("--seed", One, Ignored("a request's own `seed` repeats its answer")),
    ("--task --runner --convert", One, Ignored("the model's files say whether it embeds, and `--pooling` overrules them")),
    ("--tokenizer-mode --config-format --chat-template-content-format --model-impl", One, FROM_THE_FILES),
    ("--load-format", One, Refused(&["auto", "safetensors", "pt", "gguf", "bitsandbytes", "mistral", "fastsafetensors"], "leave it out, since formats are told from the model's files")),
    ("--uvicorn-log-level --max-log-len", One, LOGS),
    ("--disable-log-requests --enable-log-requests --no-enable-log-requests --enable-log-outputs", Nothing, LOGS),
    ("--disable-log-stats --disable-uvicorn-access-log", Nothing, LOGS),
    ("--swap-space --block-size --compilation-config -cc -O --distributed-executor-backend --api-server-count", One, TUNES_VLLM),
    ("--attention-backend --moe-backend --guided-decoding-backend --performance-mode --stream-interval", One, TUNES_VLLM),
    ("--mm-encoder-tp-mode --mm-processor-cache-type --mm-processor-cache-gb --max-cpu-loras --scheduling-policy", One, TUNES_VLLM),
    ("--max-cudagraph-capture-size --max-seq-len-to-capture --mamba-cache-mode --mamba-ssm-cache-dtype", One, TUNES_VLLM),
    ("--disable-custom-all-reduce --no-async-scheduling --calculate-kv-scales --skip-mm-profiling", Nothing, TUNES_VLLM),
    ("--pipeline-parallel-size -pp", One, Refused(&["1"], "use `--num-shard`, which takes any number, with `--nnodes` for several hosts")),
    ("--data-parallel-size -dp", One, Refused(&["1"], "use `--num-shard` to split one copy of the model, or start a server for each copy")),
    ("--decode-context-parallel-size -dcp", One, Refused(&["1"], "use `--num-shard`")),
    ("--kv-cache-memory-bytes --num-gpu-blocks-override", One, Refused(&[], "use `--max-batch-total-tokens`")),
    ("--kv-transfer-config --kv-offloading-size", One, Refused(&[], "use `--kv-cache-dir`")),
    ("--hf-overrides", One, Refused(&[], "edit a copy of `config.json`, or use `--rope-scaling` and `--rope-factor`")),
    ("--override-generation-config", One, Refused(&[], "use `--generation-config` with an edited copy of the file")),
    ("--default-chat-template-kwargs --chat-template-kwargs", One, Refused(&[], "send `chat_template_kwargs` in requests, or use `--chat-template`")),
    ("--mm-processor-kwargs --media-io-kwargs", One, Refused(&[], "use `--max-image-tokens` and `--max-image-pixels`. Video is not read")),
    ("--allowed-local-media-path", One, Refused(&[], "send images as `data:` URLs, or use `--allow-image-hosts`")),
    ("--tool-parser-plugin --reasoning-parser-plugin", One, Refused(&[], "leave it out, since formats are learnt from the chat template")),
    ("--pooler-config --override-pooler-config", One, Refused(&[], "use `--pooling`")),
    ("--logits-processors", Several, Refused(&[], "send `logit_bias`, `bad_words` or a grammar in requests")),
    ("--hf-token", One, Refused(&[], "set the variable `HF_TOKEN`, which keeps it out of `ps`")),
    ("--config", One, Refused(&[], "use `--models`, which takes the flags in TOML")),
    ("--ssl-keyfile --ssl-certfile --ssl-ca-certs --ssl-key-file --ssl-cert-file", One, NO_TLS),
    ("--root-path", One, Refused(&[], "leave it out, since every page works behind a proxy's prefix")),
    ("--headless", Nothing, Refused(&[], "use `--nnodes` and `--node-rank`")),
    // llama.cpp's.
    ("--chat-template-file", One, Same("chat-template")),
    ("--sleep-idle-seconds", One, Same("sleep-after")),
    ("--slot-save-path", One, Same("kv-cache-dir")),
    ("--jinja --cont-batching -cb --metrics --embedding --embeddings --reranking", Nothing, Needless),
    ("--flash-attn -fa", Several, Needless),
    ("--n-gpu-layers --gpu-layers -ngl --n-cpu-moe", One, Ignored("`--device` chooses the device, and `--offload` places what does not fit")),
    ("--threads -t", One, Ignored("every core that the process may use is used, and `taskset` limits those")),
    ("--batch-size --ubatch-size -ub", One, Ignored("`--max-batch-prefill-tokens` sets the size of a step")),
    ("--cache-type-k --cache-type-v -ctk -ctv", One, Refused(&["f16", "bf16"], "use `--kv-cache-dtype int8` or `int4`")),
    ("--temp --top-k --top-p --min-p --repeat-penalty", One, Refused(&[], "send it in requests, or use `--generation-config`")),
    ("--models-dir --models-preset --models-max", One, Refused(&[], "use `--models`")),
    ("--mmproj", One, Refused(&[], "serve the model's safetensors, since no vision tower is read from GGUF")),
];

type Flags = Result<Vec<String>, String>;

/// `value` is left as it is, unless the first of a pair names it. An empty second leaves the flag out.
fn renaming(flag: &str, value: &str, pairs: &[(&str, &str)]) -> Flags {
    let renamed = pairs.iter().find(|(theirs, _)| theirs.split(' ').any(|name| name == value));
    Ok(match renamed {
        Some((_, "")) => Vec::new(),
        _ => vec![format!("--{flag}={}", renamed.map_or(value, |(_, ours)| ours))],
    })
}

fn dtype(value: &str) -> Flags {
    renaming("dtype", value, &[("auto", ""), ("half", "float16"), ("float", "float32")])
}

fn kv_cache_dtype(value: &str) -> Flags {
    renaming("kv-cache-dtype", value, &[("auto", ""), ("fp8 fp8_e4m3", "fp8_e4m3fn")])
}

fn generation_config(value: &str) -> Flags {
    renaming("generation-config", value, &[("vllm", "none")])
}

fn quantization(value: &str) -> Flags {
    let named_by_the_checkpoint = "None modelopt modelopt_fp4 mxfp4 gguf moe_wna16 auto-round fbgemm_fp8";
    renaming(
        "quantize",
        value,
        &[("awq_marlin", "awq"), ("gptq_marlin", "gptq"), (named_by_the_checkpoint, "")],
    )
}

fn tool_call_parser(value: &str) -> Flags {
    let others = "deepseek_v3 deepseek_v31 deepseek_v32 deepseek_v4 kimi_k2 minimax minimax_m2 llama4_json internlm \
                  jamba xlam seed_oss step3 hunyuan_a13b ernie45 olmo3 longcat granite-20b-fc functiongemma";
    renaming("tool-call-parser", value, &[(others, "")])
}

fn reasoning_parser(value: &str) -> Flags {
    let others = "deepseek_v3 deepseek_v4 kimi_k2 minimax_m2 minimax_m2_append_think mistral granite seed_oss step3 \
                  hunyuan_a13b ernie45 olmo3 nemotron_v3";
    renaming("reasoning-parser", value, &[(others, "")])
}

fn rope_scaling(value: &str) -> Flags {
    match value.starts_with('{') {
        true => Err(
            "put that JSON into a copy of `config.json`, or use `linear` or `dynamic` with `--rope-factor`"
                .into(),
        ),
        false => renaming("rope-scaling", value, &[]),
    }
}

/// vLLM writes thousands as `k`, and 1,024 as `K`. Whatever else is no number is refused later.
fn count(value: &str) -> String {
    let units = [('k', 1e3), ('K', 1024.0), ('m', 1e6), ('M', 1024.0 * 1024.0)];
    let scaled =
        units.iter().find_map(|&(unit, size)| Some(value.strip_suffix(unit)?.parse::<f64>().ok()? * size));
    scaled.map_or(value.into(), |count| count.round().to_string())
}

fn context_length(value: &str) -> Flags {
    renaming("max-total-tokens", &count(value), &[("auto -1 0", "")])
}

fn step_tokens(value: &str) -> Flags {
    renaming("max-batch-prefill-tokens", &count(value), &[])
}

fn offload(gigabytes: &str) -> Flags {
    let gigabytes: f64 = gigabytes.parse().map_err(|_| "it is a number. `--offload` needs none")?;
    Ok(Vec::from_iter((gigabytes > 0.0).then(|| "--offload".into())))
}

fn json(value: &str) -> Result<Value, String> {
    value.parse().map_err(|error| format!("it is not valid JSON ({error})"))
}

fn origins(value: &str) -> Flags {
    let origins: Vec<String> =
        serde_json::from_value(json(value)?).map_err(|_| "it is a JSON list of origins")?;
    Ok(origins.iter().map(|origin| format!("--cors-allow-origin={origin}")).collect())
}

fn adapter(value: &str) -> Flags {
    if !value.starts_with('{') {
        return renaming("lora-adapters", value, &[]);
    }
    let given = json(value)?;
    let (name, path) =
        given["name"].as_str().zip(given["path"].as_str()).ok_or("it needs a `name` and a `path`")?;
    Ok(vec![format!("--lora-adapters={name}={path}")])
}

fn image_limit(value: &str) -> Flags {
    let has_none = json(value)
        .map_or_else(|_| value.split(',').any(|pair| pair == "image=0"), |limits| limits["image"] == 0);
    Ok(Vec::from_iter(has_none.then(|| "--language-model-only".into())))
}

fn speculation(value: &str) -> Flags {
    let config = json(value)?;
    let method = config["method"].as_str().unwrap_or("draft_model");
    if !(["ngram", "draft_model"].contains(&method) || method.ends_with("mtp")) {
        return Err(format!(
            "the method `{method}` is not built. Use `--speculate auto`, perhaps with `--draft-model`"
        ));
    }
    let tokens = config["num_speculative_tokens"].as_u64().map_or("auto".into(), |tokens| tokens.to_string());
    let draft = config["model"].as_str().filter(|model| *model != "ngram");
    Ok([format!("--speculate={tokens}")]
        .into_iter()
        .chain(draft.map(|model| format!("--draft-model={model}")))
        .collect())
}
