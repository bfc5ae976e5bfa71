//! Batches reads and writes, so that the same bytes take fewer system calls and TLS records. An idle connection
//! needs no timer and no buffer for this.
//!
//! ```text
//! h2 ─ Corked ─ rustls ─ ReadAhead ─ the socket
//! ```

mod buffer;
mod cork;
mod frames;
mod read_ahead;
mod read_limiter;

pub use self::buffer::Buffer;
pub use self::cork::{Cork, Corked};
#[cfg(test)]
pub use self::frames::frame;
pub use self::frames::{FrameHeader, FrameScanner};
pub use self::read_ahead::ReadAhead;
pub use self::read_limiter::{FrameLimit, MAX_BATCHING_DELAY, ReadLimit, ReadLimiter};
