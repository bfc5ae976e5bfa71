//! What the Kubernetes API looks like on the wire. Nothing here does I/O.

pub mod answer;
pub mod call;
mod json;
mod protobuf;
pub mod query;
pub mod review;
pub mod status;
pub mod version;
pub mod watch;
