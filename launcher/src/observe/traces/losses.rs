//! Counts the spans that never reach the collector, and says so now and then. The SDK drops them in silence.

use crate::observe::{logs::one_line, metrics::DROPPED_SPANS};
use opentelemetry::Context;
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    trace::{
        BatchSpanProcessor, OTEL_BSP_MAX_QUEUE_SIZE, OTEL_BSP_MAX_QUEUE_SIZE_DEFAULT, Span, SpanData,
        SpanExporter, SpanProcessor,
    },
};
use std::{
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

const REPORT_EVERY: Duration = Duration::from_secs(60);

/// The SDK's batching, with the bound of its queue enforced here, where it can be counted.
#[derive(Debug)]
pub struct CountedBatches {
    batches: BatchSpanProcessor,
    queued: Arc<AtomicUsize>,
    max_queued: usize,
}

#[derive(Debug)]
struct CountedExports<E> {
    exporter: E,
    queued: Arc<AtomicUsize>,
}

impl CountedBatches {
    pub fn new(exporter: impl SpanExporter + 'static) -> Self {
        let queued = Arc::<AtomicUsize>::default();
        let batches =
            BatchSpanProcessor::builder(CountedExports { exporter, queued: queued.clone() }).build();
        let max_queued = std::env::var(OTEL_BSP_MAX_QUEUE_SIZE).ok().and_then(|size| size.parse().ok());
        Self { batches, queued, max_queued: max_queued.unwrap_or(OTEL_BSP_MAX_QUEUE_SIZE_DEFAULT) }
    }
}

impl SpanProcessor for CountedBatches {
    fn on_start(&self, span: &mut Span, context: &Context) {
        self.batches.on_start(span, context);
    }

    fn on_end(&self, span: SpanData) {
        if self.queued.fetch_add(1, Relaxed) < self.max_queued {
            self.batches.on_end(span);
        } else {
            self.queued.fetch_sub(1, Relaxed);
            lose(1, "it does not take them as fast as they come");
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.batches.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.batches.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.batches.set_resource(resource);
    }
}

impl<E: SpanExporter> SpanExporter for CountedExports<E> {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let spans = batch.len();
        self.queued.fetch_sub(spans, Relaxed);
        self.exporter.export(batch).await.inspect_err(|error| lose(spans, &error.to_string()))
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.exporter.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}

fn lose(spans: usize, cause: &str) {
    static LOST: AtomicUsize = AtomicUsize::new(0);
    static REPORTED: Mutex<Option<Instant>> = Mutex::new(None);
    metrics::counter!(DROPPED_SPANS).increment(spans as u64);
    let lost = LOST.fetch_add(spans, Relaxed) + spans;
    let mut reported = REPORTED.lock().unwrap_or_else(PoisonError::into_inner);
    if reported.is_none_or(|at| at.elapsed() > REPORT_EVERY) {
        *reported = Some(Instant::now());
        tracing::warn!(
            "Traces do not reach the collector at `--otlp-endpoint`, and {lost} spans are lost so far: {}",
            one_line(cause)
        );
    }
}
