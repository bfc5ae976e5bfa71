//! One rule's limit on the rate of requests, or on the number in flight.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use crate::config::Limit;
use crate::limits::TokenBucket;

pub struct Limiter {
    limit: Limit,
    /// The bucket for all users if the limit is shared. With a per-user limit, it serves the users that do not fit in
    /// `users`.
    shared: Arc<Bucket>,
    users: Mutex<Users>,
}

struct Users {
    buckets: HashMap<Box<str>, Arc<Bucket>>,
    tidied: Instant,
}

struct Bucket {
    token_bucket: Option<Mutex<TokenBucket>>,
    seats: Option<Arc<Semaphore>>,
    queue: Semaphore,
}

/// A request holds its permit for as long as it is in flight.
pub struct Permit {
    _seat: Option<OwnedSemaphorePermit>,
    _bucket: Arc<Bucket>,
}

impl Limiter {
    pub(super) fn new(limit: Limit) -> Self {
        let now = Instant::now();
        Self {
            shared: Bucket::new(&limit, now),
            users: Mutex::new(Users { buckets: HashMap::new(), tidied: now }),
            limit,
        }
    }

    /// Admits a request, or returns how long the client should wait. A dry run must not delay anyone, so it sets
    /// `may_queue` to false.
    pub async fn admit(&self, user: &str, may_queue: bool) -> Result<Permit, Duration> {
        let now = Instant::now();
        let bucket = self.bucket(user, now);
        let place = bucket.queue.try_acquire().ok().filter(|_| may_queue);
        let deadline = now + if place.is_some() { self.limit.queue_timeout } else { Duration::ZERO };
        let seat = match bucket.seats.clone() {
            None => None,
            Some(seats) => match seats.clone().try_acquire_owned() {
                Ok(seat) => Some(seat),
                Err(_) if place.is_none() => return Err(Duration::ZERO),
                Err(_) => tokio::time::timeout_at(deadline, seats.acquire_owned())
                    .await
                    .map_err(|_| Duration::ZERO)?
                    .ok(),
            },
        };
        if let Some(token_bucket) = &bucket.token_bucket {
            let now = Instant::now();
            let max_wait = deadline.saturating_duration_since(now);
            let wait =
                token_bucket.lock().unwrap_or_else(PoisonError::into_inner).reserve_within(now, max_wait)?;
            if !wait.is_zero() {
                tokio::time::sleep(wait).await;
            }
        }
        drop(place);
        Ok(Permit { _seat: seat, _bucket: bucket })
    }

    fn bucket(&self, user: &str, now: Instant) -> Arc<Bucket> {
        if !self.limit.per_user {
            return self.shared.clone();
        }
        let mut users = self.users.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(bucket) = users.buckets.get(user) {
            return bucket.clone();
        }
        if users.buckets.len() >= MAX_USERS && now - users.tidied >= Duration::from_secs(1) {
            // A bucket that is unused and full equals a new one, so dropping it lets nobody escape the limit.
            users.buckets.retain(|_, bucket| Arc::strong_count(bucket) > 1 || !bucket.is_refilled(now));
            users.tidied = now;
        }
        if users.buckets.len() >= MAX_USERS || user.len() > MAX_NAME_LENGTH {
            return self.shared.clone();
        }
        users.buckets.entry(user.into()).or_insert_with(|| Bucket::new(&self.limit, now)).clone()
    }
}

impl Bucket {
    fn new(limit: &Limit, now: Instant) -> Arc<Self> {
        Arc::new(Self {
            token_bucket: limit.rate.map(|rate| Mutex::new(TokenBucket::new(limit.burst, rate, now))),
            seats: limit.in_flight.map(|seats| Arc::new(Semaphore::new(seats as usize))),
            queue: Semaphore::new(limit.queue as usize),
        })
    }

    fn is_refilled(&self, now: Instant) -> bool {
        self.token_bucket.as_ref().is_none_or(|token_bucket| {
            token_bucket.lock().unwrap_or_else(PoisonError::into_inner).is_full(now)
        })
    }
}

/// This is twice the number of nodes in the largest cluster.
const MAX_USERS: usize = 10_000;
const MAX_NAME_LENGTH: usize = 1024;

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn limit(rate: Option<f64>, in_flight: Option<u32>, queue: u32) -> Limiter {
        Limiter::new(Limit {
            rate,
            burst: 2,
            in_flight,
            per_user: true,
            queue,
            queue_timeout: Duration::from_secs(60),
        })
    }

    #[tokio::test]
    async fn each_user_has_a_burst_and_is_then_told_how_long_to_wait() {
        let limiter = limit(Some(0.01), None, 0);
        for user in ["a", "b"] {
            assert!(limiter.admit(user, true).await.is_ok() && limiter.admit(user, true).await.is_ok());
            assert!(limiter.admit(user, true).await.is_err_and(|wait| (90..=100).contains(&wait.as_secs())));
        }
    }

    #[tokio::test]
    async fn a_queue_holds_so_many_and_no_more() {
        let limiter = limit(None, Some(1), 1);
        let first = limiter.admit("a", true).await;
        let mut second = Box::pin(limiter.admit("a", true));
        assert!(second.as_mut().now_or_never().is_none());
        assert!(limiter.admit("a", true).await.is_err());
        drop(first);
        assert!(second.await.is_ok());
    }

    #[tokio::test]
    async fn users_beyond_the_bound_share_one_bucket() {
        let (limiter, mut admitted) = (limit(Some(0.001), None, 0), 0);
        for user in 0..2 * MAX_USERS {
            admitted += usize::from(limiter.admit(&user.to_string(), true).await.is_ok());
        }
        assert_eq!((admitted, limiter.users.lock().unwrap().buckets.len()), (MAX_USERS + 2, MAX_USERS));
    }
}
