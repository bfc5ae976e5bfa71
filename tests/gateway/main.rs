//! Tests the real gateway binary, in front of real apiservers wherever they can produce the case.
//!
//! All the tests are in one program, so that it is linked only once.

mod balancing;
mod certificates;
mod cli;
mod clients;
mod components;
mod connections;
mod differential;
mod disagreement;
mod discovery;
mod doctor;
mod endpoints;
mod failover;
mod goaway;
mod health;
mod identity;
mod incidents;
mod isolation;
mod later_releases;
mod lifecycle;
mod operating;
mod packaging;
mod pictures;
mod proxy_protocol;
mod quiet_watches;
mod replay;
mod replicas;
mod rig;
mod rotation;
mod rules;
mod setup;
mod smuggling;
mod soak;
mod stacks;
mod telemetry;
mod tls_settings;
mod trusted_headers;
mod tunnels;
mod upgrade;
mod watch_failover;
mod watch_history;
mod watch_lists;
mod watches;
mod workshop;
