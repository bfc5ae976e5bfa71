//! Metrics and logs.

pub mod callers;
pub mod client_certificates;
pub mod log;
mod metrics;
mod record;
mod series;

pub use metrics::{BackendMetrics, Gauged, Metrics, total};
pub use record::Record;
pub use series::SeriesCache;
