pub mod api;
pub mod balance;
pub mod body;
pub mod config;
pub mod identity;
pub mod telemetry;
pub mod tls;
