//! evenkeel is an HTTP/2-aware gateway that stands in front of a cluster's kube-apiservers.
//!
//! This library exists for the `evenkeel` binary, its tests and its benchmarks. It is not a public API, and any release
//! may change it. Start with `docs/architecture.md` for an overview.

// A panic on one client's bad input would end its request, or even a connection that many clients share.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod admin;
pub mod auth;
pub mod balance;
mod callers;
pub mod cli;
mod clock;
mod cluster;
pub mod config;
mod crypto;
mod doctor;
mod downstream;
mod files;
#[cfg(test)]
mod fixtures;
mod guard;
mod io;
pub mod kube;
mod limits;
mod overrides;
mod policy;
mod process;
mod proxy;
mod replicas;
mod routing;
mod setup;
mod telemetry;
mod text;
mod tls;
mod upstream;
mod watch;

/// The `User-Agent` of the requests that the gateway makes for itself.
const USER_AGENT: &str = concat!("evenkeel/", env!("CARGO_PKG_VERSION"));
