//! The tasks that watch over one backend: is it alive, is it ready, and does it believe the gateway?
//!
//! Only probes, pings and transport errors count. A 5xx may come from a webhook, an aggregated API or a pod.

mod dns;
mod front_proxy;
mod liveness;
mod readiness;

pub use self::dns::keep_resolving;
pub use self::front_proxy::keep_checking_front_proxy;
pub use self::liveness::keep_checking_liveness;
pub use self::readiness::{PROBE_HEADER, keep_probing};
