//! Traffic rules: which one a request falls under, and whether its limit lets the request through.

mod grant;
mod limiter;
mod matching;
mod rules;

pub use self::grant::Grant;
pub use self::matching::{RequestAttributes, UserInfo};
pub use self::rules::Policy;
