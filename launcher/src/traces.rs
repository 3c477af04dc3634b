//! OpenTelemetry spans for `--otlp-endpoint`: one for each request, and one for each of its generations.
//! They hold counts and times, never text. Without the flag they do nothing.

use crate::failure::{Failure, Name};
use axum::http::HeaderMap;
use opentelemetry::{
    Context, KeyValue,
    global::{self, BoxedSpan},
    propagation::TextMapPropagator,
    trace::{Span, SpanKind, Status, TraceContextExt, Tracer},
};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::{Resource, propagation::TraceContextPropagator, trace::SdkTracerProvider};
use std::{collections::HashMap, time::Duration};

const TRACER: &str = "shardline";
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Collector {
    pub endpoint: String,
    pub service_name: String,
}

pub struct Exporter(Option<SdkTracerProvider>);

impl Exporter {
    pub fn start(collector: Option<&Collector>) -> Result<Self, Failure> {
        let Some(Collector { endpoint, service_name }) = collector else { return Ok(Self(None)) };
        let exporter =
            SpanExporter::builder().with_tonic().with_endpoint(endpoint).build().map_err(|error| {
                Failure::new(Name::ArgumentValidation, format!("`--otlp-endpoint` cannot be used: {error}"))
            })?;
        let resource = Resource::builder().with_service_name(service_name.clone()).build();
        let provider =
            SdkTracerProvider::builder().with_batch_exporter(exporter).with_resource(resource).build();
        global::set_tracer_provider(provider.clone());
        Ok(Self(Some(provider)))
    }

    pub async fn flush(self) {
        let Some(provider) = self.0 else { return };
        // It blocks, while the event loop does the sending.
        let flushed =
            tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(FLUSH_TIMEOUT)).await;
        if let Ok(Err(error)) = flushed {
            tracing::warn!("The last traces were not sent: {error}");
        }
    }
}

/// Ends when its last clone is dropped.
#[derive(Clone)]
pub struct Request(Context);

impl Request {
    pub fn begin(route: &str, headers: &HeaderMap) -> Self {
        let header = |name: &str| Some((name.to_owned(), headers.get(name)?.to_str().ok()?.to_owned()));
        let carried: HashMap<_, _> = ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
        let (caller, tracer) = (TraceContextPropagator::new().extract(&carried), global::tracer(TRACER));
        let span = tracer
            .span_builder(route.to_owned())
            .with_kind(SpanKind::Server)
            .start_with_context(&tracer, &caller);
        Self(caller.with_span(span))
    }

    pub fn generation(&self, prompt_tokens: usize) -> Generation {
        let mut span = global::tracer(TRACER).start_with_context("generation", &self.0);
        span.set_attribute(KeyValue::new("gen_ai.usage.input_tokens", prompt_tokens as i64));
        Generation(span)
    }
}

pub struct Generation(BoxedSpan);

impl Generation {
    pub fn succeed(&mut self, generated_tokens: u32, finish: &str, queued: Duration) {
        self.0.set_attribute(KeyValue::new("gen_ai.usage.output_tokens", i64::from(generated_tokens)));
        self.0.set_attribute(KeyValue::new("finish_reason", finish.to_owned()));
        self.0.set_attribute(KeyValue::new("queue_seconds", queued.as_secs_f64()));
        self.0.end();
    }

    pub fn fail(&mut self, kind: &'static str) {
        self.0.set_status(Status::error(kind));
        self.0.end();
    }
}
