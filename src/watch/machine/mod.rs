//! Every decision about an open watch: to stay, move, retry, refresh or end.
//!
//! `Machine::step` takes an input, a read-only view of the cluster and the time, and returns actions. Nothing in
//! this folder does I/O or reads a clock. `docs/architecture.md` lists the states and the invariants.

mod action;
mod cluster;
mod cursor;
mod input;
mod object;
mod refresh;
mod search;
mod state;
mod upstream;

#[cfg(test)]
pub use self::action::EndReason;
pub use self::action::{Action, Actions, Attempt, Ending, Finish, Lookup, MoveReason, OpenFrom};
pub use self::cluster::{BackendStatus, Cluster, Floors};
pub use self::cursor::Unresumable;
pub use self::input::{AttemptError, Finding, FirstItem, Input, LookupError, QuietSpan, WatchSpec};
pub use self::state::Machine;
