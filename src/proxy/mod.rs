//! The request path. `serve.rs` shows it from top to bottom.

mod admission;
mod buffered_response;
mod dispatcher;
mod forward;
mod hint_reporter;
mod latency_sampler;
mod one_view;
mod pending_response;
mod rejection;
mod retry_policy;
mod rule_enforcer;
mod serve;
mod sharing;
mod token_namer;
mod token_users;
mod tunnel;
mod watch_opener;

pub use self::serve::Proxy;
pub use self::sharing::Herds;
