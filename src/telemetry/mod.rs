//! Metrics and logs.

pub mod log;
mod metrics;
mod record;
mod series;

pub use metrics::{BackendMetrics, Gauged, Metrics};
pub use record::Record;
pub use series::SeriesCache;
