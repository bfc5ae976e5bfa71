//! Looks for the set-up mistakes that are common in a control plane behind a load balancer. It stores nothing
//! in the cluster, and needs no running gateway.

mod agreement;
mod backends;
mod bypass;
mod certificates;
mod checks;
mod documents;
mod environment;
mod finding;
mod impersonation;
mod proxy_variables;
mod server;
mod service;
mod tls;
mod trust;

pub use self::checks::{Installation, config_findings, run_checks};
pub use self::finding::{Finding, Level};
