//! What the Kubernetes API looks like on the wire. Nothing here does I/O.

pub mod access_review;
pub mod api_resource;
pub mod cache_use;
mod cbor;
pub mod deprecation;
mod json;
pub mod objects;
mod protobuf;
pub mod query;
pub mod request_info;
pub mod responses;
pub mod review;
pub mod status;
pub mod version;
pub mod watch;
