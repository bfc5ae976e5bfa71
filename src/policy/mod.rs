//! Traffic rules: which one a request falls under, and whether its limit lets the request through.

mod limiter;
mod matching;
mod rules;

pub use self::limiter::Permit;
pub use self::matching::{RequestAttributes, UserInfo};
pub use self::rules::{Policy, Rule};
