//! Why the gateway cannot start.

use std::net::SocketAddr;

use crate::config::Problems;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Keys(#[from] Problems),
    #[error("cannot listen on {address}: {error}; {remedy}")]
    Listen { address: SocketAddr, error: std::io::Error, remedy: &'static str },
    #[error("cannot take over: {0}; the running gateway is left as it was")]
    Takeover(String),
    #[error("cannot start: {0}")]
    System(#[from] std::io::Error),
    #[error("cannot set up metrics: {0}")]
    Metrics(#[from] prometheus::Error),
}
