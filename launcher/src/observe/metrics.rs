//! The Prometheus metrics. Those that TGI has keep its names; `docs/api.md` lists them all.

use super::model_label::Labelling;
use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use std::time::Duration;

pub const CHUNKS: &str = "shardline_prefill_chunks_total";
pub const PREEMPTIONS: &str = "shardline_preemptions_total";
pub const LATE_MASKS: &str = "shardline_late_masks_total";
pub const RESTARTS: &str = "shardline_restarts_total";
pub const SLEEPS: &str = "shardline_sleeps_total";
pub const READY: &str = "shardline_ready";
pub const SLEEPING: &str = "shardline_sleeping";
pub const BLOCKS_LOADED: &str = "shardline_kv_blocks_loaded_total";
pub const BLOCKS_SAVED: &str = "shardline_kv_blocks_saved_total";
pub const MISSING_HOSTS: &str = "shardline_missing_hosts";
pub const BLOCKS: &str = "shardline_kv_blocks";
pub const BLOCKS_IN_USE: &str = "shardline_kv_blocks_in_use";
pub const REQUEST_MEMORY: &str = "shardline_request_memory_bytes";
pub const REQUEST_MEMORY_IN_USE: &str = "shardline_request_memory_in_use_bytes";
pub const MEMORY_WAITERS: &str = "shardline_requests_waiting_for_memory";
pub const TOKENS: &str = "shardline_generated_tokens_total";
pub const CACHED_TOKENS: &str = "shardline_cached_prompt_tokens_total";
pub const DRAFT_TOKENS: &str = "shardline_guessed_tokens_total";
pub const ACCEPTED_DRAFT_TOKENS: &str = "shardline_accepted_guesses_total";
pub const FIRST_TOKEN: &str = "shardline_first_token_duration";
pub const BETWEEN_TOKENS: &str = "shardline_between_tokens_duration";
pub const DROPPED_LOG_LINES: &str = "shardline_dropped_log_lines_total";
pub const DROPPED_SPANS: &str = "shardline_dropped_spans_total";
pub const LOADED_BYTES: &str = "shardline_loading_done_bytes";
pub const BYTES_TO_LOAD: &str = "shardline_loading_total_bytes";

/// The help of TGI's metrics. None of them appears before it has a value.
const TGI_HELP: [(&str, &str); 27] = [
    ("tgi_request_count", "Requests received"),
    ("tgi_request_success", "Generations and pooling requests that finished"),
    ("tgi_request_failure", "Requests that were refused, failed or were dropped, by cause"),
    ("tgi_request_duration", "Seconds from a request's arrival to its end"),
    ("tgi_request_validation_duration", "Seconds from a request's arrival until it was queued"),
    ("tgi_request_queue_duration", "Seconds in the queue"),
    ("tgi_request_inference_duration", "Seconds from a request's first step to its end"),
    ("tgi_request_mean_time_per_token_duration", "A request's seconds of inference for each token"),
    ("tgi_request_input_length", "Tokens in a prompt"),
    ("tgi_request_max_new_tokens", "Tokens that a request allowed"),
    ("tgi_request_generated_tokens", "Tokens in an answer"),
    ("tgi_request_skipped_tokens", "Accepted draft tokens in an answer"),
    ("tgi_queue_size", "Sequences that are waiting"),
    ("tgi_batch_current_size", "Sequences that are running"),
    ("tgi_batch_current_max_tokens", "Tokens that the running sequences' blocks can hold"),
    ("tgi_batch_max_total_tokens", "Tokens that the KV cache can hold"),
    ("tgi_batch_total_tokens", "Tokens that the KV cache can hold"),
    ("tgi_batch_next_size", "Sequences admitted in one step"),
    ("tgi_batch_inference_count", "Steps sent to the shards"),
    ("tgi_batch_inference_success", "Steps that the shards answered"),
    ("tgi_batch_inference_failure", "Steps that were lost with the shards"),
    ("tgi_batch_inference_duration", "Seconds for a step, with the delivery of its tokens"),
    ("tgi_batch_forward_duration", "Seconds that the shards took for a step"),
    ("tgi_batch_filter_duration", "Seconds to record a step's outcomes"),
    ("tgi_batch_decode_duration", "Seconds to turn a token into text"),
    ("tgi_batch_concat", "Steps in which new sequences joined running ones"),
    ("tgi_batch_concat_duration", "Seconds to plan such a step"),
];

pub fn start() -> PrometheusHandle {
    let durations: Vec<_> = (1..=35).map(|power| 0.0001 * 1.5f64.powi(power)).collect();
    let lengths: Vec<_> = (0..=20).map(|power| f64::from(1 << power)).collect();
    let recorder = PrometheusBuilder::new()
        .set_buckets(&lengths)
        .and_then(|builder| builder.set_buckets_for_metric(Matcher::Suffix("duration".into()), &durations))
        .expect("the buckets are not empty")
        .build_recorder();
    let handle = recorder.handle();
    metrics::set_global_recorder(Labelling(recorder)).map_err(drop).expect("this runs once");
    // The exporter keeps a help text by the name alone, whatever the metric's type.
    TGI_HELP.into_iter().for_each(|(name, description)| describe_counter!(name, description));
    let counters = [
        (CHUNKS, "Prompt chunks that did not finish their prompt"),
        (PREEMPTIONS, "Sequences that gave up their cache blocks, to be recomputed later"),
        (LATE_MASKS, "Tokens under a grammar that missed a step, because their mask was not ready"),
        (RESTARTS, "Restarts of the shards"),
        (SLEEPS, "Times that the shards were ended on purpose"),
        (BLOCKS_LOADED, "Blocks of the KV cache that were read back from --kv-cache-dir"),
        (BLOCKS_SAVED, "Blocks of the KV cache that were written to --kv-cache-dir"),
        (TOKENS, "Tokens generated, counted as they come"),
        (CACHED_TOKENS, "Prompt tokens that were found in the prefix cache"),
        (DRAFT_TOKENS, "Draft tokens proposed for speculative decoding"),
        (ACCEPTED_DRAFT_TOKENS, "Draft tokens that were accepted"),
        (DROPPED_LOG_LINES, "Log lines that stderr did not take"),
        (DROPPED_SPANS, "Spans that did not reach the collector"),
    ];
    for (name, description) in counters {
        describe_counter!(name, description);
        counter!(name).absolute(0);
    }
    describe_histogram!(FIRST_TOKEN, "Seconds from a request's arrival to its first token");
    describe_histogram!(BETWEEN_TOKENS, "Seconds between two tokens of one answer");
    let gauges = [
        (READY, "1 while /health is 200"),
        (SLEEPING, "1 while the model has no shards, and a request would start them"),
        (MISSING_HOSTS, "Hosts that the leader is waiting for"),
        (BLOCKS, "Blocks in the KV cache"),
        (BLOCKS_IN_USE, "Blocks held by live requests"),
        (REQUEST_MEMORY, "The requests' share of memory, less what is set aside for connections"),
        (REQUEST_MEMORY_IN_USE, "The part of that share which requests hold"),
        (MEMORY_WAITERS, "Requests that wait for their part of that share"),
        (LOADED_BYTES, "Bytes done, of the latest download or loading"),
        (BYTES_TO_LOAD, "Bytes in all, of the latest download or loading"),
    ];
    for (name, description) in gauges {
        describe_gauge!(name, description);
        gauge!(name).set(0);
    }
    // Histograms keep every sample until this folds them in, which matters when nobody scrapes.
    let upkeep = handle.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(10)).await;
            upkeep.run_upkeep();
        }
    });
    handle
}
