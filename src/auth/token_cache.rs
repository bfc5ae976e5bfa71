//! Remembers whether each backend has recently accepted or rejected each token. The cache is used to choose lanes and
//! backends, never to identify a caller.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use super::token::TokenHash;
use crate::balance::BackendId;
use crate::limits::{RecentMap, TokenBucket};

pub struct TokenCache {
    seen: RecentMap<(TokenHash, BackendId), (TokenStatus, Instant), MAX_ENTRIES>,
    aged: Instant,
    /// The time at which each backend was last reported for rejecting a token that another backend accepted.
    outliers: HashMap<BackendId, Instant>,
    /// Limits wasted second opinions: retries of a rejected token that the other backends reject too.
    second_opinions: TokenBucket,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenStatus {
    Unknown,
    Accepted,
    Rejected,
}

impl TokenCache {
    pub fn new(now: Instant) -> Self {
        Self {
            seen: RecentMap::default(),
            aged: now,
            outliers: HashMap::new(),
            second_opinions: TokenBucket::new(5, 1, now),
        }
    }

    pub fn status(&self, token: TokenHash, backend: BackendId, now: Instant) -> TokenStatus {
        let entry = self.seen.get(&(token, backend));
        entry.filter(|(_, seen)| now - *seen < TTL).map_or(TokenStatus::Unknown, |(status, _)| *status)
    }

    pub fn record(&mut self, token: TokenHash, backend: BackendId, status: TokenStatus, now: Instant) {
        if self.seen.is_full() || now - self.aged >= TTL {
            self.seen.rotate();
            self.aged = now;
        }
        self.seen.insert((token, backend), (status, now));
    }

    /// Returns whether a token that `backend` has rejected should be tried on another backend. A flood of bad tokens
    /// uses up the budget for this. After that, a rejection is retried only if `backend` has disagreed with the others
    /// before.
    pub fn may_retry_elsewhere(&mut self, backend: BackendId, now: Instant) -> bool {
        self.outliers.get(&backend).is_some_and(|seen| now - *seen < OUTLIER_TTL)
            || self.second_opinions.has_token(now)
    }

    pub fn record_unanimous_rejection(&mut self, now: Instant) {
        self.second_opinions.take(now);
    }

    /// Records that `backend` has rejected a token that another accepted. Returns whether that is worth a warning.
    pub fn record_disagreement(&mut self, backend: BackendId, now: Instant) -> bool {
        self.outliers.retain(|_, seen| now - *seen < OUTLIER_TTL);
        let is_due = self.outliers.get(&backend).is_none_or(|reported| now - *reported >= WARNING_INTERVAL);
        if is_due {
            self.outliers.insert(backend, now);
        }
        is_due
    }
}

const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// How long a token's status is remembered. Each response renews it, so a token in steady use stays accepted.
const TTL: Duration = Duration::from_secs(60);
const OUTLIER_TTL: Duration = Duration::from_secs(3600);
const MAX_ENTRIES: usize = 32_768;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn proof_is_for_one_backend_and_runs_out() {
        let (now, token) = (Instant::now(), TokenHash::of("a"));
        let mut tokens = TokenCache::new(now);
        tokens.record(token, BackendId(1), TokenStatus::Accepted, now);
        assert_eq!(tokens.status(token, BackendId(1), now + TTL / 2), TokenStatus::Accepted);
        assert_eq!(tokens.status(token, BackendId(2), now), TokenStatus::Unknown);
        assert_eq!(tokens.status(token, BackendId(1), now + TTL), TokenStatus::Unknown);
    }

    #[test]
    fn a_flood_of_bad_tokens_ends_second_opinions_except_on_a_backend_that_has_disagreed() {
        let now = Instant::now();
        let mut tokens = TokenCache::new(now);
        assert!(tokens.record_disagreement(BackendId(2), now));
        assert!(!tokens.record_disagreement(BackendId(2), now), "the second warning comes too soon");
        assert!(tokens.may_retry_elsewhere(BackendId(1), now));
        (0..5).for_each(|_| tokens.record_unanimous_rejection(now));
        assert!(!tokens.may_retry_elsewhere(BackendId(1), now));
        assert!(tokens.may_retry_elsewhere(BackendId(2), now));
    }

    /// Records `count` tokens at once in a cache of the given `age`, and one more a second later. Returns how many
    /// tokens the cache then knows.
    fn known_after_a_flood(count: usize, age: Duration) -> usize {
        let start = Instant::now();
        let (mut tokens, later) = (TokenCache::new(start), start + age + Duration::from_secs(1));
        let flood = || (0..count).map(|n| TokenHash::of(&n.to_string()));
        flood().for_each(|token| tokens.record(token, BackendId(1), TokenStatus::Rejected, start + age));
        tokens.record(TokenHash::of("last"), BackendId(1), TokenStatus::Rejected, later);
        flood().filter(|token| tokens.status(*token, BackendId(1), later) == TokenStatus::Rejected).count()
            + 1
    }

    #[test]
    fn a_flood_of_tokens_is_bounded() {
        assert!(known_after_a_flood(5 * MAX_ENTRIES, Duration::ZERO) <= 2 * MAX_ENTRIES);
    }

    #[test]
    fn a_generation_that_has_just_filled_up_is_not_dropped_for_its_age() {
        assert_eq!(known_after_a_flood(MAX_ENTRIES + 1, TTL - Duration::from_secs(1)), MAX_ENTRIES + 2);
    }
}
