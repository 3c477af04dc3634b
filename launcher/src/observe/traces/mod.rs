//! What one request leaves behind: a line in the log and, with `--otlp-endpoint`, OpenTelemetry spans for the
//! request, each of its generations, and their steps. They hold ids, counts and times, never text.

mod export;
mod losses;
pub mod request_log;
mod steps;

use crate::observe::logs::request_line;
use axum::http::{HeaderMap, HeaderName};
pub use export::{Collector, Exporter};
use opentelemetry::{
    Context, KeyValue, global,
    propagation::TextMapPropagator,
    trace::{SpanKind, Status, TraceContextExt, Tracer},
};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};
pub use steps::{StepSpan, Steps};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const TRACER: &str = "shardline";
/// Each queued span holds a copy of `tracestate`. The standard asks that this much be passed on.
const MAX_HEADER_BYTES: usize = 512;

/// Ends when its last clone is dropped.
#[derive(Clone)]
pub struct Request {
    context: Context,
    /// Absent for a line of a batch file.
    id: Option<Arc<str>>,
    route: Arc<str>,
    began: Instant,
    log: Weak<request_log::Entry>,
}

impl Request {
    pub fn begin(route: &str, headers: &HeaderMap) -> Self {
        let header = |name: &str| {
            let value = headers.get(name).filter(|value| value.len() <= MAX_HEADER_BYTES)?;
            Some((name.to_owned(), value.to_str().ok()?.to_owned()))
        };
        let carried: HashMap<_, _> = ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
        let (caller, tracer) = (TraceContextPropagator::new().extract(&carried), global::tracer(TRACER));
        let id = headers.get(REQUEST_ID).and_then(|id| id.to_str().ok()).map(Arc::<str>::from);
        let span = tracer
            .span_builder(route.to_owned())
            .with_kind(SpanKind::Server)
            .with_attributes(id.clone().map(|id| KeyValue::new("request_id", id)))
            .start_with_context(&tracer, &caller);
        let (context, log) = (caller.with_span(span), request_log::current());
        if let Some(entry) = log.upgrade() {
            entry.notes().trace_id = trace_id(&context);
        }
        Self { context, id, route: route.into(), began: Instant::now(), log }
    }

    pub fn generation(&self, prompt_tokens: usize) -> Generation {
        let context =
            self.context.with_span(global::tracer(TRACER).start_with_context("generation", &self.context));
        context.span().set_attribute(KeyValue::new("gen_ai.usage.input_tokens", prompt_tokens as i64));
        Generation { request: Self { context, ..self.clone() }, prompt_tokens }
    }
}

pub struct Generation {
    /// With the generation's span in place of the request's.
    request: Request,
    prompt_tokens: usize,
}

impl Generation {
    /// Absent unless this trace is being recorded.
    pub fn steps(&self) -> Option<Steps> {
        let span = self.request.context.span();
        span.is_recording().then(|| Steps::under(span.span_context().clone()))
    }

    pub fn succeed(&mut self, generated_tokens: u32, finish: &str, queued: Duration) {
        let span = self.request.context.span();
        span.set_attribute(KeyValue::new("gen_ai.usage.output_tokens", i64::from(generated_tokens)));
        span.set_attribute(KeyValue::new("finish_reason", finish.to_owned()));
        span.set_attribute(KeyValue::new("queue_seconds", queued.as_secs_f64()));
        let Request { context, id, route, began, .. } = &self.request;
        if let Some(request_id) = id.as_deref() {
            request_line!(
                request_id,
                trace_id = trace_id(context),
                route = &**route,
                outcome = finish,
                prompt_tokens = self.prompt_tokens,
                generated_tokens,
                queue_seconds = queued.as_secs_f64(),
                seconds = began.elapsed().as_secs_f64(),
                "Finished a generation"
            );
        }
        span.end();
    }

    /// The request's one line tells of it, however many of its generations fail.
    pub fn fail(&mut self, kind: &'static str) {
        if let Some(entry) = self.request.log.upgrade() {
            entry.notes().ended_early.get_or_insert((kind, self.prompt_tokens));
        }
        let span = self.request.context.span();
        span.set_status(Status::error(kind));
        span.end();
    }
}

fn trace_id(context: &Context) -> Option<String> {
    let span = context.span();
    span.span_context().is_valid().then(|| span.span_context().trace_id().to_string())
}
