//! What an operator sees of a running server: logs, Prometheus metrics and OpenTelemetry traces.

pub mod logs;
pub mod metrics;
pub mod model_label;
pub mod traces;
