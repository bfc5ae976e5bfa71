//! Coordinates several gateways in front of one cluster. They find one another through Leases, and publish
//! themselves as the endpoints of the `kubernetes` Service.
//!
//! All of this is opt-in and runs outside the request path. A failure is logged and retried, and never stops
//! the gateway from serving.

mod endpoints;
mod lease;
mod peers;
mod replica;

pub use self::replica::Replica;
