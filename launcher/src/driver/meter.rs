//! The metrics of steps and tokens.

use crate::{
    observe::{
        metrics::{
            ACCEPTED_DRAFT_TOKENS, BETWEEN_TOKENS, BLOCKS, BLOCKS_IN_USE, CACHED_TOKENS, CHUNKS,
            DRAFT_TOKENS, FIRST_TOKEN, LATE_MASKS, PREEMPTIONS, TOKENS,
        },
        traces,
    },
    scheduler::{Counts, Kind, Limits, Step},
};
use metrics::{counter, gauge, histogram};
use std::{
    sync::{
        OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

/// The moments in one generation's life, and the work that it was spared.
pub struct Times {
    pub arrived: Instant,
    pub queued: Instant,
    /// When its first step was sent, and how many tokens the prefix cache had for it then.
    started: OnceLock<(Instant, usize)>,
    accepted_drafts: AtomicU32,
    pub(super) steps: OnceLock<traces::Steps>,
}

impl Times {
    pub fn queued_now(arrived: Instant) -> Self {
        Self {
            arrived,
            queued: Instant::now(),
            started: OnceLock::new(),
            accepted_drafts: AtomicU32::new(0),
            steps: OnceLock::new(),
        }
    }

    pub fn trace_steps(&self, steps: Option<traces::Steps>) {
        let _ = steps.map(|steps| self.steps.set(steps));
    }

    pub(super) fn note_start(&self, cached_tokens: usize) {
        if self.started.set((Instant::now(), cached_tokens)).is_ok() {
            counter!(CACHED_TOKENS).increment(cached_tokens as u64);
        }
    }

    pub(super) fn note_drafts(&self, proposed: usize, accepted: usize) {
        if proposed + accepted > 0 {
            self.accepted_drafts.fetch_add(accepted as u32, Relaxed);
            counter!(DRAFT_TOKENS).increment(proposed as u64);
            counter!(ACCEPTED_DRAFT_TOKENS).increment(accepted as u64);
        }
    }

    /// When its first step was sent.
    pub fn started(&self) -> Instant {
        self.started.get().map_or(self.queued, |started| started.0)
    }

    pub fn cached_tokens(&self) -> usize {
        self.started.get().map_or(0, |started| started.1)
    }

    pub fn accepted_drafts(&self) -> u32 {
        self.accepted_drafts.load(Relaxed)
    }
}

pub struct Meter {
    last_answer: Instant,
    cache_tokens: usize,
    published: Counts,
}

impl Meter {
    pub fn new(limits: &Limits) -> Self {
        let paged = limits.pools.iter().filter(|pool| pool.kind != Kind::Recurrent);
        let cache_tokens = paged.map(|pool| pool.blocks * pool.block_tokens).max().unwrap_or(0);
        gauge!("tgi_batch_max_total_tokens").set(cache_tokens as f64);
        gauge!("tgi_batch_total_tokens").set(cache_tokens as f64);
        Self { last_answer: Instant::now(), cache_tokens, published: Counts::default() }
    }

    /// Records a step whose tokens have been delivered. Returns how long the step took.
    pub fn answered(&mut self, method: &'static str, sent: Instant, answered: Instant) -> Duration {
        let started = self.started(sent);
        self.last_answer = answered;
        histogram!("tgi_batch_forward_duration", "method" => method).record(answered - started);
        histogram!("tgi_batch_filter_duration", "method" => method).record(answered.elapsed());
        histogram!("tgi_batch_inference_duration", "method" => method).record(started.elapsed());
        counter!("tgi_batch_inference_success", "method" => method).increment(1);
        answered - started
    }

    /// A step starts when the one before it ends, not when it is sent.
    pub fn started(&self, sent: Instant) -> Instant {
        sent.max(self.last_answer)
    }

    pub fn publish(&mut self, counts: Counts) {
        let held_tokens = self.cache_tokens * counts.blocks_in_use / counts.blocks.max(1);
        gauge!("tgi_queue_size").set(counts.waiting as f64);
        gauge!("tgi_batch_current_size").set(counts.running as f64);
        gauge!("tgi_batch_current_max_tokens").set(held_tokens as f64);
        gauge!(BLOCKS).set(counts.blocks as f64);
        gauge!(BLOCKS_IN_USE).set(counts.blocks_in_use as f64);
        // A model that is loaded again has a new scheduler, which counts from 0.
        let before = std::mem::replace(&mut self.published, counts);
        counter!(CHUNKS).increment(counts.chunks - before.chunks);
        counter!(PREEMPTIONS).increment(counts.preemptions - before.preemptions);
        counter!(LATE_MASKS).increment(counts.late_masks - before.late_masks);
    }

    pub fn publish_no_cache(&mut self) {
        self.publish(Counts { waiting: 0, running: 0, blocks: 0, blocks_in_use: 0, ..self.published });
    }
}

pub fn planned(step: &Step, began: Instant) {
    counter!("tgi_batch_inference_count", "method" => method(step)).increment(1);
    let admitted = step.entries.iter().filter(|entry| entry.admission.is_some()).count();
    if admitted > 0 {
        histogram!("tgi_batch_next_size").record(admitted as f64);
    }
    if (1..step.entries.len()).contains(&admitted) {
        counter!("tgi_batch_concat", "reason" => "chunking").increment(1);
        histogram!("tgi_batch_concat_duration", "method" => "decode").record(began.elapsed());
    }
}

pub fn lost(step: &Step) {
    counter!("tgi_batch_inference_failure", "method" => method(step)).increment(1);
}

pub fn token(times: &Times, previous: Option<Instant>) {
    counter!(TOKENS).increment(1);
    match previous {
        Some(previous) => histogram!(BETWEEN_TOKENS).record(previous.elapsed()),
        None => histogram!(FIRST_TOKEN).record(times.arrived.elapsed()),
    }
}

pub fn method(step: &Step) -> &'static str {
    if step.is_prefill() { "prefill" } else { "decode" }
}
