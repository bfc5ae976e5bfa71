//! The admin listener, in plain HTTP: probes, metrics, the status page, reports, blocks and drains.

mod access;
pub mod client;
mod commands;
mod gateway;
mod history;
mod listener;
mod pages;
mod process_state;
pub mod report;
mod reporter;
mod routes;
mod scrape;

pub use self::gateway::{GatewayReporter, Serving};
pub use self::listener::serve_admin;
pub use self::process_state::{ProcessState, Unapplied};
pub use self::reporter::Reporter;
pub use self::routes::Admin;
