//! Whether a backend is ready, and whether it believes the gateway.
//!
//! Only probes and transport errors count. A 5xx may come from a webhook, an aggregated API or a pod.

mod condition;
mod line;
mod probe;
mod vet;

pub use condition::{Condition, failed_checks};
pub use line::Line;
pub use probe::PROBE_HEADER;
pub(super) use probe::keep_probing;
pub use vet::{Failed, NAMES_PATH, Pass, vet};
pub(super) use vet::{YOUNG, keep_vetting};
