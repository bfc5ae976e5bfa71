//! Coordinates several gateways in front of one cluster, through its API. With Leases they share their load, and publish
//! themselves as the endpoints of the `kubernetes` Service. With ConfigMaps they share blocks, drains and reports.
//!
//! All of this runs outside the request path. A failure is logged and retried, and never stops the gateway from serving.

mod config_maps;
mod endpoints;
mod lease;
mod peers;
mod replica;
mod sharing;

pub use self::replica::Replica;
pub use self::sharing::Sharing;
