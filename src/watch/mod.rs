//! Relays a watch event by event, and carries it on elsewhere when its backend fails.
//!
//! `machine/` makes every decision, and does no I/O. `driver` feeds it inputs and carries its actions out, with
//! `stream` towards the backend, `client_stream` towards the client, and `attempt` and `lookup` for further requests.

mod attempt;
mod client_stream;
mod driver;
mod gzip;
mod initial_events;
mod lookup;
mod machine;
#[cfg(test)]
mod model;
mod queues;
mod rebalance;
mod registry;
mod session;
mod stream;
mod watch_view;
mod watches;

pub use self::client_stream::MIN_AGE;
pub use self::driver::{OpenedWatch, relay_watch};
pub use self::rebalance::keep_rebalancing;
pub use self::stream::{Item, Stream};
pub use self::watches::Watches;
