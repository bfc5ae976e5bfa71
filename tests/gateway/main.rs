//! The real binary, in front of real apiservers wherever they can give the case.
//!
//! It is one program so that it is linked once.

mod balancing;
mod cli;
mod components;
mod connections;
mod disagreement;
mod failover;
mod goaway;
mod health;
mod identity;
mod lifecycle;
mod replay;
mod rig;
mod telemetry;
mod tunnels;
mod watch_history;
mod watches;
mod workshop;
