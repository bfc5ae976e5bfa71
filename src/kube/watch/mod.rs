//! The wire format of watches: the request, where each event begins and ends, and what an event contains.

mod event;
mod framing;
mod request;
pub mod table;

pub use self::event::{Encoding, Event, EventKind, ObjectType};
pub use self::framing::{Boundary, Framer};
pub use self::request::{Scope, Start, WatchRequest, has_shard_info, list_version, selects_one_name};
