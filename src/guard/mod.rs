//! The guard, which limits the lists in flight while they make other requests slow.
//!
//! `slowdown` compares cheap requests with their usual latency. `controller` decides from that whom to hold and how
//! hard, and `queue` decides which list goes next. Those three take `now` and do no I/O. `gate` puts them behind one
//! lock for all workers.

mod class;
mod controller;
mod gate;
mod queue;
mod report;
#[cfg(test)]
mod simulation;
mod slowdown;

pub use self::class::{CheapKind, is_listing};
pub use self::gate::{Admission, Conditions, Guard, Permit, TICK};
pub use self::queue::Ticket;
pub use self::report::GuardReport;
