//! Watches on the wire: the request, where events begin and end, and what one says.

mod event;
mod framing;
mod request;
pub mod table;

pub use self::event::{Encoding, Event, EventKind, ObjectType};
pub use self::framing::{Boundary, Framer};
pub use self::request::{Scope, Start, WatchRequest, has_shard_info, list_version};
