//! What operators have changed at run time for all of a cluster's gateways: blocks and drains.
//!
//! Each gateway has a whole copy, and acts on it at once. Copies are merged, and for each block or backend the latest
//! order wins. So a gateway can be told while the API is down, and the others learn of it later.

mod orders;
mod store;

pub use self::orders::{Orders, Unblock};
pub use self::store::Overrides;
