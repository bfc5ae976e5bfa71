//! Decisions about load. They have no sockets and no clock, so that tables can test them.

mod backend_id;
pub mod pick;
pub mod rebalance;
pub mod shed;

pub use self::backend_id::BackendId;
