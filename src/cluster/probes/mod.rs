//! The tasks that monitor one backend: its liveness, its readiness, its DNS name and its trust in the front-proxy
//! certificate.
//!
//! These look at one backend alone. `outliers` compares the backends with one another.

mod dns;
mod front_proxy;
mod liveness;
mod readiness;
mod release;

pub use self::dns::keep_resolving;
pub use self::front_proxy::keep_checking_front_proxy;
pub use self::liveness::keep_checking_liveness;
pub use self::readiness::{PROBE_HEADER, keep_checking_readiness};
pub use self::release::keep_reading_release;
