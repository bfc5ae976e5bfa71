//! Metrics and logs.

mod caller_series;
pub mod client_certificates;
pub mod log;
mod metrics;
mod process_metrics;
mod record;
mod series;

pub use self::metrics::{BackendMetrics, GaugeGuard, Metrics, total};
pub use self::process_metrics::{ProcessMetrics, render};
pub use self::record::Record;
pub use self::series::SeriesCache;
