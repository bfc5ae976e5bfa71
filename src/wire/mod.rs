//! Fewer system calls and TLS records for the same bytes, with no timer and no buffer on an idle connection.
//!
//! ```text
//! h2 ─ Corked ─ rustls ─ ReadAhead ─ the socket
//! ```

mod buffer;
mod cork;
mod read_ahead;

pub use cork::{Cork, Corked};
pub use read_ahead::ReadAhead;
