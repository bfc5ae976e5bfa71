//! Decisions about load. They have no sockets and no clock, so that tables can test them.

pub mod allowance;
pub mod pick;
pub mod rebalance;
pub mod shed;
