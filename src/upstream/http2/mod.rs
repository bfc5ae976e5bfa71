//! HTTP/2 connections to a backend.

mod connection;
mod keep_alive;
mod pool;

pub use self::connection::Slot;
pub use self::pool::Http2Pool;
