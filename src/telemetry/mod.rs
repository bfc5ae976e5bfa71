//! Metrics and logs.

mod attribution;
pub mod callers;
pub mod client_certificates;
pub mod log;
mod metrics;
mod record;
mod series;

pub use self::attribution::LastCaller;
pub use self::metrics::{BackendMetrics, GaugeGuard, Metrics, total};
pub use self::record::Record;
pub use self::series::SeriesCache;
