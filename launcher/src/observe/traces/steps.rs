//! A span for a step that a generation took part in, and under it one for each rank.

use super::{TRACER, export::SHARD_TRACER};
use crate::proto::shard::Timing;
use opentelemetry::{
    Context, KeyValue, global,
    trace::{Span, SpanContext, SpanKind, Status, TraceContextExt, Tracer},
};
use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant, SystemTime},
};

/// A span for every token on every rank would swamp a collector, so later decode steps are thinned out.
const FIRST_DECODES: u32 = 16;
const THEN_ONE_IN: u32 = 64;

pub struct StepSpan<'a> {
    pub method: &'static str,
    pub number: u64,
    pub sequences: usize,
    /// These two are of the traced generation alone.
    pub tokens: usize,
    pub is_decoding: bool,
    pub sent: Instant,
    /// By rank. Absent if the step was lost with the shards.
    pub timings: Option<&'a [(u32, Timing)]>,
}

pub struct Steps {
    generation: Context,
    decodes: AtomicU32,
}

impl Steps {
    pub(super) fn under(generation: SpanContext) -> Self {
        Self { generation: Context::new().with_remote_span_context(generation), decodes: AtomicU32::new(0) }
    }

    /// Call it as the step ends.
    pub fn record(&self, step: &StepSpan) {
        if step.is_decoding && step.timings.is_some() {
            let earlier = self.decodes.fetch_add(1, Relaxed);
            if earlier >= FIRST_DECODES && !earlier.is_multiple_of(THEN_ONE_IN) {
                return;
            }
        }
        let (tracer, counts) = (
            global::tracer(TRACER),
            [("step", step.number as usize), ("batch_size", step.sequences), ("tokens", step.tokens)],
        );
        let span = tracer
            .span_builder(step.method)
            .with_kind(SpanKind::Client)
            .with_start_time(SystemTime::now() - step.sent.elapsed())
            .with_attributes(counts.map(|(name, count)| KeyValue::new(name, count as i64)))
            .start_with_context(&tracer, &self.generation);
        let context = Context::new().with_span(span);
        match step.timings.zip(SHARD_TRACER.get()) {
            Some((timings, shards)) => timings.iter().for_each(|(rank, timing)| {
                shards
                    .span_builder(format!("shard.{}", step.method))
                    .with_kind(SpanKind::Server)
                    .with_start_time(moment(timing.began))
                    .with_attributes([KeyValue::new("rank", i64::from(*rank))])
                    .start_with_context(shards, &context)
                    .end_with_timestamp(moment(timing.ended));
            }),
            None => context.span().set_status(Status::error("lost with the shards")),
        }
    }
}

fn moment(nanoseconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(nanoseconds)
}
