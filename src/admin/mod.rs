//! The admin listener, in plain HTTP: probes, metrics, the status page and drains.

mod access;
pub mod client;
mod history;
mod listener;
pub mod report;
mod routes;

pub use self::listener::serve_admin;
pub use self::routes::{Admin, Serving};
