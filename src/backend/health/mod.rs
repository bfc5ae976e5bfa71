//! Whether a backend is alive, whether it is ready, and whether it believes the gateway.
//!
//! Only probes, pings and transport errors count. A 5xx may come from a webhook, an aggregated API or a pod.

mod asserted_user;
mod condition;
pub(super) mod eligibility;
mod line;
mod liveness;
mod probe;
mod vet;

pub use condition::{Condition, failed_checks};
pub use eligibility::Abandon;
pub use line::Line;
pub(super) use liveness::{CONVINCING_PONGS, Heartbeat, keep_checking_liveness};
pub use probe::PROBE_HEADER;
pub(super) use probe::keep_probing;
pub(super) use vet::keep_vetting;
pub use vet::{Failed, NAMES_PATH, Pass, vet};
