//! The client side of the gateway: accepting connections, serving HTTP/1.1 and HTTP/2, and the state of each connection
//! and request.

mod accept;
mod arrival_queue;
mod call;
mod client;
mod cluster_table;
mod flood;
mod go_client;
mod head;
mod http1;
mod http2;
mod proxy_protocol;
mod refusal;
mod registry;
mod reply;
mod service;
mod shared_state;
mod slow_readers;
mod socket;
mod stalled_handshakes;
mod totals;
mod worker_state;

pub use self::accept::{AcceptedConnection, serve_connection};
pub use self::call::Call;
pub use self::client::Client;
pub use self::cluster_table::ClusterTable;
pub use self::head::{Head, remove_hop_by_hop};
pub use self::refusal::Refusal;
pub use self::registry::{ConnectionLoad, ConnectionRegistry, GoawayReason, LoadSnapshot, RequestAtBackend};
pub use self::reply::{Reply, Responder, Stop};
pub use self::service::{Service, Services};
pub use self::shared_state::SharedState;
pub use self::slow_readers::Stall;
pub use self::totals::{Budgets, WorkerTotals};
pub use self::worker_state::{Stage, WorkerState};
