//! Sends spans to the collector. Shards only time their steps, so the launcher sends their spans too.

use super::{TRACER, losses::CountedBatches};
use opentelemetry::{global, trace::TracerProvider};
use opentelemetry_otlp::{ExporterBuildError, SpanExporter, WithExportConfig};
use opentelemetry_sdk::{
    Resource,
    trace::{SdkTracer, SdkTracerProvider},
};
use std::{sync::OnceLock, time::Duration};

const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Its spans appear under a service of their own.
pub(super) static SHARD_TRACER: OnceLock<SdkTracer> = OnceLock::new();

#[derive(Clone)]
pub struct Collector {
    pub endpoint: String,
    pub service_name: String,
}

pub struct Exporter(Vec<SdkTracerProvider>);

impl Exporter {
    pub fn start(collector: Option<&Collector>) -> Result<Self, ExporterBuildError> {
        let Some(Collector { endpoint, service_name }) = collector else { return Ok(Self(Vec::new())) };
        let launcher = provider(endpoint, service_name.clone())?;
        let shards = provider(endpoint, format!("{}.shard", service_name.trim_end_matches(".router")))?;
        global::set_tracer_provider(launcher.clone());
        SHARD_TRACER.get_or_init(|| shards.tracer(TRACER));
        Ok(Self(vec![launcher, shards]))
    }

    pub async fn flush(self) {
        // They block, while the event loop does the sending.
        let flush = |provider: SdkTracerProvider| {
            tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(FLUSH_TIMEOUT))
        };
        let outcomes = futures_util::future::join_all(self.0.into_iter().map(flush)).await;
        if let Some(error) = outcomes.into_iter().flatten().find_map(Result::err) {
            tracing::warn!("The last traces were not sent: {error}");
        }
    }
}

fn provider(endpoint: &str, service_name: String) -> Result<SdkTracerProvider, ExporterBuildError> {
    let exporter = SpanExporter::builder().with_tonic().with_endpoint(endpoint).build()?;
    let resource = Resource::builder().with_service_name(service_name).build();
    Ok(SdkTracerProvider::builder()
        .with_span_processor(CountedBatches::new(exporter))
        .with_resource(resource)
        .build())
}
