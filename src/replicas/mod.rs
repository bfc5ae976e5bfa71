//! Several gateways before one cluster: the Leases through which they find one another, and the endpoints of
//! the `kubernetes` Service.
//!
//! All of it is opt-in and runs beside the request path. A failure is logged and tried again, and never
//! stops the gateway serving.

mod endpoints;
mod lease;
mod peers;
mod replica;

pub use self::replica::Replica;
