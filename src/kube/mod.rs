//! What the Kubernetes API looks like on the wire. Nothing here does I/O.

mod cbor;
mod json;
mod protobuf;
pub mod query;
pub mod request_info;
pub mod responses;
pub mod review;
pub mod status;
pub mod version;
pub mod watch;

/// Empty for anything but an array. The API leaves empty lists out, or writes them as `null`.
pub fn items(list: &serde_json::Value) -> impl Iterator<Item = &serde_json::Value> {
    list.as_array().into_iter().flatten()
}
