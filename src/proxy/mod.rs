//! The request path. `serve.rs` shows it from top to bottom.

mod buffered_response;
mod dispatcher;
mod forward;
mod rejection;
mod rule_enforcer;
mod serve;
mod tunnel;

pub use self::forward::relay_response;
pub use self::serve::{Call, ClusterView, Proxy, SharedState};
