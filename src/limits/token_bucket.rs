//! A token bucket.

use std::time::Duration;

use tokio::time::Instant;

#[derive(Debug)]
pub struct TokenBucket {
    burst: f64,
    per_second: f64,
    left: f64,
    as_of: Instant,
}

impl TokenBucket {
    pub fn new(burst: u32, per_second: impl Into<f64>, now: Instant) -> Self {
        Self { burst: burst.into(), per_second: per_second.into(), left: burst.into(), as_of: now }
    }

    /// Creates a bucket that allows one warning every ten seconds, for a fault that every request or connection would
    /// otherwise report.
    pub fn for_warnings(now: Instant) -> Self {
        Self::new(1, 0.1, now)
    }

    pub fn has_token(&mut self, now: Instant) -> bool {
        self.refill(now);
        self.left >= 1.0
    }

    pub fn take(&mut self, now: Instant) -> bool {
        let granted = self.has_token(now);
        if granted {
            self.left -= 1.0;
        }
        granted
    }

    /// Takes a token in advance, and returns how long to wait before using it.
    pub fn reserve(&mut self, now: Instant) -> Duration {
        self.refill(now);
        self.left -= 1.0;
        Duration::from_secs_f64((-self.left / self.per_second).max(0.0))
    }

    /// Works like `reserve`, unless the wait would be longer than `max_wait`. Then it takes no token, and returns the
    /// wait as the error.
    pub fn reserve_within(&mut self, now: Instant, max_wait: Duration) -> Result<Duration, Duration> {
        let wait = self.reserve(now);
        if wait > max_wait {
            self.left += 1.0;
            return Err(wait);
        }
        Ok(wait)
    }

    pub fn is_full(&mut self, now: Instant) -> bool {
        self.refill(now);
        self.left >= self.burst
    }

    pub fn set_rate(&mut self, per_second: f64) {
        self.per_second = per_second;
    }

    fn refill(&mut self, now: Instant) {
        let earned = now.saturating_duration_since(self.as_of).as_secs_f64() * self.per_second;
        self.left = self.burst.min(self.left + earned);
        self.as_of = self.as_of.max(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_followed_by_the_rate() {
        let start = Instant::now();
        let mut token_bucket = TokenBucket::new(3, 2, start);
        let mut granted =
            |seconds| (0..10).filter(|_| token_bucket.take(start + Duration::from_secs(seconds))).count();
        assert_eq!([granted(0), granted(1), granted(100)], [3, 2, 3]);
    }

    #[test]
    fn reservations_are_spaced_at_the_rate() {
        let now = Instant::now();
        let mut token_bucket = TokenBucket::new(1, 4, now);
        assert_eq!([(); 3].map(|()| token_bucket.reserve(now).as_millis()), [0, 250, 500]);
    }
}
