//! evenkeel is an HTTP/2-aware gateway that stands in front of a cluster's kube-apiservers.
//!
//! This library exists for the `evenkeel` binary, its tests and its benchmarks. It is not a public API,
//! and any release may change it. `docs/architecture.md` is the map.

// A panic would end a request, or a connection that many clients share, on someone's bad input.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod admin;
pub mod api;
mod backend;
pub mod balance;
mod body;
pub mod cli;
pub mod config;
mod doctor;
pub mod identity;
mod policy;
mod proxy;
mod replicas;
mod server;
mod setup;
mod telemetry;
mod text;
pub mod tls;
mod wire;

/// On the gateway's own calls.
const USER_AGENT: &str = concat!("evenkeel/", env!("CARGO_PKG_VERSION"));
