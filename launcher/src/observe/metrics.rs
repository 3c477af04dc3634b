//! The Prometheus metrics. Those that TGI has keep its names; `docs/api.md` lists them all.

use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use std::time::Duration;

pub const CHUNKS: &str = "shardline_prefill_chunks_total";
pub const PREEMPTIONS: &str = "shardline_preemptions_total";
pub const LATE_MASKS: &str = "shardline_late_masks_total";
pub const RESTARTS: &str = "shardline_restarts_total";
pub const READY: &str = "shardline_ready";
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

pub fn start() -> PrometheusHandle {
    let durations: Vec<_> = (1..=35).map(|power| 0.0001 * 1.5f64.powi(power)).collect();
    let lengths: Vec<_> = (0..=20).map(|power| f64::from(1 << power)).collect();
    let handle = PrometheusBuilder::new()
        .set_buckets(&lengths)
        .and_then(|builder| builder.set_buckets_for_metric(Matcher::Suffix("duration".into()), &durations))
        .and_then(PrometheusBuilder::install_recorder)
        .expect("the buckets are not empty, and this runs once");
    let counters = [
        (CHUNKS, "Prompt chunks that did not finish their prompt"),
        (PREEMPTIONS, "Sequences that gave up their cache blocks, to be recomputed later"),
        (LATE_MASKS, "Tokens under a grammar that missed a step, because their mask was not ready"),
        (RESTARTS, "Restarts of the shards"),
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
