//! Load-balancing decisions. They use no sockets and no clock, so that table-driven tests can cover them.

mod backend_id;
pub mod pick;
pub mod rebalance;
pub mod shed;

pub use self::backend_id::BackendId;
