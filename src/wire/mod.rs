//! Fewer system calls and TLS records for the same bytes, with no timer and no buffer on an idle connection.
//!
//! ```text
//! h2 ─ Corked ─ rustls ─ ReadAhead ─ the socket
//! ```

mod buffer;
mod cork;
mod frames;
mod helpings;
mod read_ahead;

pub use buffer::Buffer;
pub use cork::{Cork, Corked};
#[cfg(test)]
pub use frames::frame;
pub use frames::{FrameHeader, Frames};
pub use helpings::{BUSY_ROUND, Helping, Helpings, Portion};
pub use read_ahead::ReadAhead;
