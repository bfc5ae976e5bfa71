//! HTTP/2 connections to a backend.

mod connection;
mod keep_alive;
mod pool;

pub use self::connection::StreamSlot;
pub use self::pool::Http2Pool;
