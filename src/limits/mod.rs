//! The counters, buckets, budgets and maps that bound what clients can make the gateway do.

mod budget;
mod recent_map;
mod token_bucket;

pub use self::budget::{Budget, Quota, Reservation};
pub use self::recent_map::RecentMap;
pub use self::token_bucket::TokenBucket;
