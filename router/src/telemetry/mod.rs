//! Prometheus metrics, OpenTelemetry traces and the request log.

pub mod metrics;
pub mod request_id;
mod request_recorder;
pub mod traces;

pub use request_recorder::{RequestRecorder, reject};
pub use traces::Exporter;
