//! Relays a watch event by event, and carries it on elsewhere when its backend fails.

mod cursor;
mod ending;
mod rebalance;
mod recover;
mod refresh;
mod registry;
mod relay;
mod search;
mod session;
mod stream;
mod warm;
mod watches;

pub use self::rebalance::keep_rebalancing;
pub use self::session::{OpenedWatch, relay_watch};
pub use self::watches::Watches;
