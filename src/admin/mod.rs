//! The admin listener, in plain HTTP: probes, metrics, the status page, reports, blocks and drains.

mod access;
pub mod client;
mod commands;
mod history;
mod listener;
mod pages;
pub mod report;
mod reporter;
mod routes;

pub use self::listener::serve_admin;
pub use self::reporter::{Reporter, Serving};
pub use self::routes::Admin;
