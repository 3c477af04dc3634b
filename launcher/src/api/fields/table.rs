//! Every field that OpenAI, Anthropic, TGI, vLLM, SGLang or llama.cpp let a request have, and what we do
//! with it. To honour one more, read it in its route and add it to a row of `Read`.
//! A sampling parameter needs no change here: its name comes from `sampling/mod.rs`, and the first row wins.

use super::Rule::{self, *};
use crate::api::sampling;
use serde_json::{Value, json};

/// A set of routes, with a bit for each.
pub type Routes = u16;

pub const COMPLETIONS: Routes = 1;
pub const CHAT: Routes = 1 << 1;
pub const RESPONSES: Routes = 1 << 2;
pub const MESSAGES: Routes = 1 << 3;
/// TGI's own routes. Their rows are for the members of `parameters`, and for any that stand beside it.
pub const TGI: Routes = 1 << 4;
/// A line of a batch file that holds its request as `body`.
pub const BATCH_LINE: Routes = 1 << 5;
pub const EMBEDDINGS: Routes = 1 << 6;
pub const RERANK: Routes = 1 << 7;
/// The routes that load and unload adapters.
pub const ADAPTERS: Routes = 1 << 8;

const OPENAI: Routes = COMPLETIONS | CHAT;
const CONVERSATIONS: Routes = CHAT | RESPONSES | MESSAGES;
const REQUESTS: Routes = COMPLETIONS | CONVERSATIONS | TGI;
const POOLING: Routes = EMBEDDINGS | RERANK;
const ANY: Routes = Routes::MAX;

const BUDGET: &str = "thinking_token_budget";
const THINKS: &str = "chat_template_kwargs.enable_thinking";
const STATELESS: &str = "this server stores nothing, so send the whole conversation as `input`";

/// The routes, the fields' paths with spaces between them, and the rule. The first row that has both the
/// route and the field counts. A field that only other routes' rows have is refused.
#[rustfmt::skip]
pub const FIELDS: &[(Routes, &str, Rule)] = &[
    // What the routes honour.
    (REQUESTS, sampling::NAMES, Read),
    (REQUESTS & !TGI, sampling::token_rules::NAMES, Read),
    (REQUESTS, "stream", Read),
    (REQUESTS & !MESSAGES, "stop", Read),
    (REQUESTS & !TGI, "ignore_eos response_format.type response_format.value", Read),
    (REQUESTS & !TGI, "response_format.json_schema.schema response_format.json_schema.strict", Read),
    (REQUESTS & !TGI, "response_format response_format.json_schema stream_options", Object),
    (OPENAI, "max_tokens n logprobs prompt_logprobs return_token_ids include_stop_str_in_output", Read),
    (OPENAI, "stream_options.include_usage stream_options.continuous_usage_stats", Read),
    (COMPLETIONS, "prompt echo add_special_tokens", Read),
    (CONVERSATIONS, "tools tool_choice parallel_tool_calls tool_prompt documents", Read),
    (CONVERSATIONS, "add_generation_prompt continue_final_message chat_template_kwargs", Read),
    (CONVERSATIONS, "reasoning_effort thinking_token_budget", Read),
    (CHAT, "messages max_completion_tokens top_logprobs", Read),
    (RESPONSES, "input instructions max_output_tokens include reasoning.effort text.format", Read),
    (RESPONSES, "text", Object),
    (MESSAGES, "messages system max_tokens stop_sequences output_format", Read),
    (MESSAGES, "thinking.type thinking.budget_tokens output_config.effort output_config.format", Read),
    (MESSAGES, "output_config", Object),
    (TGI, "inputs parameters do_sample max_new_tokens truncate return_full_text best_of", Read),
    (TGI, "details decoder_input_details top_n_tokens grammar.type grammar.value grammar.json_schema", Read),
    (TGI, "grammar", Object),
    (REQUESTS | POOLING, "model adapter_id cache_salt", Read),
    (POOLING, "truncate truncate_prompt_tokens prompt_name instruction", Read),
    (EMBEDDINGS, "input encoding_format dimensions normalize input_type", Read),
    (RERANK, "query documents top_n return_documents raw_scores", Read),
    (ADAPTERS, "lora_name lora_path load_inplace", Read),
    (BATCH_LINE, "body url", Read),
    (CONVERSATIONS, "reasoning thinking", Object),
    (OPENAI, "structured_outputs", Object),
    (ANY, "prompt_cache_options", Object),

    // Other names for those.
    (OPENAI | MESSAGES, "max_completion_tokens max_output_tokens max_new_tokens", Alias("max_tokens")),
    (RESPONSES, "max_tokens max_completion_tokens max_new_tokens", Alias("max_output_tokens")),
    (TGI, "max_tokens max_completion_tokens max_output_tokens", Alias("max_new_tokens")),
    (OPENAI, "n_predict", Converted("max_tokens", limit)),
    (CONVERSATIONS, "thinking_budget_tokens reasoning_budget_tokens", Converted(BUDGET, limit)),
    (CONVERSATIONS, "thinking.budget_tokens reasoning.max_tokens", Alias(BUDGET)),
    (CONVERSATIONS, "thinking.type", Converted(THINKS, |kind| (*kind != "disabled").into())),
    (MESSAGES, "stop", Alias("stop_sequences")),
    (REQUESTS, "stop_sequences", Alias("stop")),
    (REQUESTS, "repeat_penalty", Alias("repetition_penalty")),
    (REQUESTS, "typ_p", Alias("typical_p")),
    (REQUESTS, "sampling_seed", Alias("seed")),
    (REQUESTS, "extra_key", Alias("cache_salt")),
    (OPENAI, "n_cmpl", Alias("n")),
    (COMPLETIONS, "n_probs", Converted("logprobs", unless_zero)),
    (CHAT, "n_probs", Converted("top_logprobs", unless_zero)),
    (REQUESTS & !TGI, "min_new_tokens", Alias("min_tokens")),
    (OPENAI, "no_stop_trim", Alias("include_stop_str_in_output")),
    (CONVERSATIONS, "reasoning.effort reasoning.reasoning_effort", Alias("reasoning_effort")),
    (CONVERSATIONS, "enable_thinking reasoning.enabled", Alias(THINKS)),
    (REQUESTS & !TGI, "response_format.schema", Alias("response_format.value")),
    (TGI, "grammar.schema", Alias("grammar.value")),
    (EMBEDDINGS, "inputs", Alias("input")),
    (RERANK, "texts", Alias("documents")),
    (RERANK, "top_k", Alias("top_n")),
    (RERANK, "return_text", Alias("return_documents")),
    (OPENAI, "regex guided_regex structured_outputs.regex", Format("regex")),
    (OPENAI, "json_schema guided_json structured_outputs.json", Format("json")),
    (OPENAI, "guided_choice structured_outputs.choice", Format("choice")),
    (OPENAI, "grammar ebnf guided_grammar structured_outputs.grammar", Format("grammar")),
    (OPENAI, "structured_outputs.json_object", Converted("response_format", json_object)),

    // These say who asks, or how the maker is to schedule, store, cache or bill the request.
    (ANY, "model user metadata client_metadata store safety_identifier request_id rid custom_id", Inert),
    (ANY, "method service_tier priority speed inference_geo prediction diagnostics", Inert),
    (ANY, "cache_control cache_prompt prompt_cache_key prompt_cache_retention", Inert),
    (ANY, "prompt_cache_options.mode prompt_cache_options.ttl stream_options.include_obfuscation", Inert),
    // Replies hold the usage and the whole thinking anyway.
    (ANY, "stream_options.include_usage reasoning.summary reasoning.generate_summary", Inert),
    (ANY, "thinking.display", Inert),
    // A format is enforced, whatever it is called.
    (ANY, "response_format.json_schema.name", Inert),
    // These only tune something that is refused.
    (ANY, "parallel_tool_calls max_tool_calls spaces_between_special_tokens", Inert),
    (ANY, "mirostat_tau mirostat_eta dynatemp_exponent xtc_threshold adaptive_decay", Inert),
    (ANY, "dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers", Inert),

    (RESPONSES, "previous_response_id conversation prompt previous_input_messages", Advice(STATELESS)),
    (MESSAGES, "context_management", Unless(only_clears_thinking, "to clear earlier thinking")),
    (ANY, "repeat_last_n", Unless(covers_the_context, "as -1: the penalty counts the whole context")),
    (CHAT, "functions", Advice("use `tools`")),
    (TGI, "response_format", Advice("use `grammar`")),
    (ANY, "response_format.json_schema.properties", Advice("the schema belongs in its member `schema`")),
    (OPENAI, "structural_tag structured_outputs.structural_tag", Advice("use `tools`")),
    (RERANK, "max_tokens_per_doc max_chunks_per_doc", Advice("use `truncate_prompt_tokens`")),
    (EMBEDDINGS, "messages", Advice("use `input`")),
    // Fields of the routes for embeddings and adapters mean nothing elsewhere.
    (REQUESTS, "query instruction prompt_name input_type encoding_format dimensions normalize top_n", Logged),
    // No server reads another route's prompt. Agents send the last two unasked, as hints to the model.
    (ANY, "prompt messages input inputs parameters body url text.verbosity reasoning.context", Logged),

    // The rest would change the output. Each is served only with a value that asks for nothing.
    (TGI, "add_special_tokens include_stop_str_in_output no_stop_trim", Neutral(&["true"])),
    (POOLING, "add_special_tokens use_activation", Neutral(&["true"])),
    (POOLING, "stream", Neutral(&["false"])),
    (POOLING, "truncation_side truncation_direction", Neutral(&[r#""right""#, r#""Right""#])),
    (POOLING, "embed_dtype", Neutral(&[r#""float32""#])),
    (POOLING, "endianness", Neutral(&[r#""native""#, r#""little""#])),
    (RERANK, "rank_fields", Neutral(&[r#"["text"]"#])),
    (ANY, "skip_special_tokens add_generation_prompt do_sample generate detokenize", Neutral(&["true"])),
    (ANY, "include_reasoning separate_reasoning stream_reasoning parse_tool_calls", Neutral(&["true"])),
    (ANY, "echo logprobs ignore_eos add_special_tokens continue_final_message", Neutral(&["false"])),
    (ANY, "include_stop_str_in_output no_stop_trim use_beam_search early_stopping", Neutral(&["false"])),
    (ANY, "details decoder_input_details return_full_text watermark background", Neutral(&["false"])),
    (ANY, "return_token_ids return_tokens return_tokens_as_token_ids", Neutral(&["false"])),
    (ANY, "return_prompt_token_ids return_hidden_states return_routed_experts", Neutral(&["false"])),
    (ANY, "return_sampling_mask post_sampling_probs grammar_lazy reasoning.exclude", Neutral(&["false"])),
    (ANY, "stream_options.continuous_usage_stats prompt_cache_options.prewarm", Neutral(&["false"])),
    (ANY, "structured_outputs.json_object structured_outputs.disable_any_whitespace", Neutral(&["false"])),
    (ANY, "structured_outputs.disable_additional_properties", Neutral(&["false"])),
    (ANY, "n n_cmpl best_of num_return_sequences num_beams length_penalty tfs_z", Neutral(&["1"])),
    (ANY, "top_a min_tokens min_new_tokens top_logprobs top_n_tokens n_probs", Neutral(&["0"])),
    (ANY, "mirostat dynatemp_range xtc_probability dry_multiplier n_indent", Neutral(&["0"])),
    (ANY, "no_repeat_ngram_size max_repetition_pattern_size", Neutral(&["0"])),
    (ANY, "min_keep", Neutral(&["0", "1"])),
    (ANY, "top_n_sigma t_max_predict_ms", Neutral(&["0", "-1"])),
    (ANY, "adaptive_target n_predict reasoning_budget", Neutral(&["-1"])),
    (ANY, "function_call tool_choice", Neutral(&[r#""none""#, r#""auto""#])),
    (ANY, "modalities", Neutral(&[r#"["text"]"#])),
    (ANY, "verbosity", Neutral(&[r#""medium""#])),
    (ANY, "truncation", Neutral(&[r#""disabled""#])),
    (ANY, "reasoning.mode", Neutral(&[r#""standard""#])),
    (ANY, "reasoning_format", Neutral(&[r#""auto""#, r#""deepseek""#])),
    // OpenAI's, Anthropic's and TGI's.
    (ANY, "suffix audio moderation web_search_options context_management", Neutral(&[])),
    (ANY, "reasoning.experimental output_config.task_budget", Neutral(&[])),
    (ANY, "container mcp_servers compaction thread resumption guideline", Neutral(&[])),
    // vLLM's.
    (ANY, "logits_processors logprob_token_ids", Neutral(&[])),
    (ANY, "truncate_prompt_tokens prompt_embeds chat_template repetition_detection", Neutral(&[])),
    (ANY, "mm_processor_kwargs kv_transfer_params vllm_xargs guided_whitespace_pattern", Neutral(&[])),
    (ANY, "structured_outputs.whitespace_pattern", Neutral(&[])),
    // SGLang's.
    (ANY, "stop_regex lora_path session_params custom_logit_processor custom_params", Neutral(&[])),
    (ANY, "input_ids input_embeds sampling_params image_data task", Neutral(&[])),
    // llama.cpp's.
    (ANY, "samplers lora grammar_triggers preserved_tokens generation_prompt response_fields", Neutral(&[])),
];

/// llama.cpp writes "no limit" as -1.
fn limit(given: &Value) -> Value {
    if *given == -1 { Value::Null } else { given.clone() }
}

fn unless_zero(given: &Value) -> Value {
    if *given == 0 { Value::Null } else { given.clone() }
}

fn json_object(is_wanted: &Value) -> Value {
    if *is_wanted == false { Value::Null } else { json!({"type": "json_object"}) }
}

/// Claude Code asks for this in every request. The chat template decides which earlier thinking is shown.
fn only_clears_thinking(management: &Value, _request: &Value) -> bool {
    let clears_thinking =
        |edit: &Value| edit["type"].as_str().is_some_and(|kind| kind.starts_with("clear_thinking_"));
    management["edits"].as_array().is_some_and(|edits| edits.iter().all(clears_thinking))
}

/// llama.cpp's window for `repeat_penalty`, which matters only if there is a penalty.
fn covers_the_context(window: &Value, request: &Value) -> bool {
    let is_off = |name: &&str| request[name].as_f64().is_none_or(|penalty| penalty == 1.0);
    *window == -1 || ["repeat_penalty", "repetition_penalty"].iter().all(is_off)
}
