//! The process: its listeners, its threads, signals, reload and drain.
//!
//! The control thread accepts connections, probes backends and serves the admin listener. Each worker
//! has a runtime and backend connections of its own, and keeps the connections that it is given.

mod admin_server;
mod balancing;
pub mod control;
mod drain;
mod guarding;
mod keys;
mod listeners;
mod placement;
mod reload;
mod run;
mod runtime;
mod shedding;
mod signals;
mod start;
mod start_error;
mod successor;
mod systemd;
mod takeover;
mod workers;

pub use self::run::run;
pub use self::runtime::local_runtime;
pub use self::start::Launch;
pub use self::successor::started_to_replace;
pub use self::systemd::take_stored_listener;
