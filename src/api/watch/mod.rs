//! Watches on the wire: the request, where events begin and end, and what one says.

mod event;
mod framing;
mod request;

pub use event::{Encoding, Event, EventKind, ObjectType};
pub use framing::{Boundary, Framer};
pub use request::{Start, WatchRequest, list_version};
