//! The counters, buckets, budgets and maps that bound what clients can make the gateway do.

mod budget;
mod counter;
mod recent_map;
mod share;
mod token_bucket;
mod weak_map;

pub use self::budget::{Budget, Charge, Quota, Reservation};
pub use self::counter::{CountGuard, Counter};
pub use self::recent_map::RecentMap;
pub use self::share::Share;
pub use self::token_bucket::TokenBucket;
pub use self::weak_map::WeakMap;
