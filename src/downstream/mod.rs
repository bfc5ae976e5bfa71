//! The clients' side: accepting connections, HTTP/1.1 and HTTP/2, and what is kept for each connection and request.

mod accept;
mod client;
mod flood;
mod go_client;
mod handshakes;
mod head;
mod http1;
mod http2;
mod proxy_protocol;
mod refusal;
mod registry;
mod reply;
mod slow_readers;
mod socket;

pub use self::accept::serve_connection;
pub use self::client::Client;
pub use self::handshakes::{HandshakeLimiter, Handshakes};
pub use self::head::{Head, remove_hop_by_hop};
pub use self::refusal::Refusal;
pub use self::registry::{ConnectionHandle, ConnectionRegistry, GoawayReason, LoadSnapshot};
pub use self::reply::{Reply, Responder, Stop};
pub use self::slow_readers::{SlowReaders, Stall};
