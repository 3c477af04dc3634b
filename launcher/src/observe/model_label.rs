//! Under `--models`, names the model in the metrics that are recorded for it.

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Label, Metadata, Recorder, SharedString, Unit};
use std::sync::Arc;

tokio::task_local! {
    static CURRENT: ModelLabel;
}

/// The default is that of a server with one model, and adds nothing.
#[derive(Clone, Default)]
pub struct ModelLabel(Option<Arc<str>>);

impl ModelLabel {
    pub fn of(name: &str) -> Self {
        Self(Some(name.into()))
    }

    pub fn current() -> Self {
        CURRENT.try_with(Clone::clone).unwrap_or_default()
    }

    pub fn during<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        CURRENT.scope(self.clone(), work)
    }

    pub fn apply<T>(&self, record: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope(self.clone(), record)
    }
}

/// Adds the current label to whatever is recorded.
pub struct Labelling<R>(pub R);

fn labelled<T>(key: &Key, register: impl FnOnce(&Key) -> T) -> T {
    match ModelLabel::current().0 {
        Some(name) => register(&key.with_extra_labels(vec![Label::new("model", name)])),
        None => register(key),
    }
}

impl<R: Recorder> Recorder for Labelling<R> {
    fn describe_counter(&self, name: KeyName, unit: Option<Unit>, description: SharedString) {
        self.0.describe_counter(name, unit, description);
    }

    fn describe_gauge(&self, name: KeyName, unit: Option<Unit>, description: SharedString) {
        self.0.describe_gauge(name, unit, description);
    }

    fn describe_histogram(&self, name: KeyName, unit: Option<Unit>, description: SharedString) {
        self.0.describe_histogram(name, unit, description);
    }

    fn register_counter(&self, key: &Key, metadata: &Metadata<'_>) -> Counter {
        labelled(key, |key| self.0.register_counter(key, metadata))
    }

    fn register_gauge(&self, key: &Key, metadata: &Metadata<'_>) -> Gauge {
        labelled(key, |key| self.0.register_gauge(key, metadata))
    }

    fn register_histogram(&self, key: &Key, metadata: &Metadata<'_>) -> Histogram {
        labelled(key, |key| self.0.register_histogram(key, metadata))
    }
}
