//! The process: its listeners, its threads, signals, reload and drain.
//!
//! The control thread accepts connections, probes backends and serves the admin listener. Each worker
//! has a runtime and backend connections of its own, and keeps the connections that it is given.

mod admin_server;
mod balancing;
mod cluster_listeners;
mod clusters;
pub mod control;
mod directory;
mod drain;
mod guarding;
mod inheritance;
mod keys;
mod listeners;
mod loading;
mod placement;
mod reload;
mod run;
mod runtime;
mod served_cluster;
mod shedding;
mod signals;
mod start;
mod start_error;
mod successor;
mod systemd;
mod takeover;
mod watched_files;
mod workers;

pub use self::run::run;
pub use self::runtime::local_runtime;
pub use self::start::Launch;
pub use self::successor::started_to_replace;
pub use self::systemd::take_stored_listener;
