//! Remembers how each backend has lately answered each token. This chooses lanes and backends, and
//! never says who a caller is.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use super::token::TokenHash;
use crate::balance::BackendId;
use crate::limits::{RecentMap, TokenBucket};

pub struct TokenCache {
    seen: RecentMap<(TokenHash, BackendId), (TokenStatus, Instant), MAX_ENTRIES>,
    aged: Instant,
    /// When each backend was last reported for rejecting a token that another accepted.
    outliers: HashMap<BackendId, Instant>,
    /// For second opinions that only confirm a rejection.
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
        entry.filter(|(_, seen)| now - *seen < MEMORY).map_or(TokenStatus::Unknown, |(status, _)| *status)
    }

    pub fn note(&mut self, token: TokenHash, backend: BackendId, status: TokenStatus, now: Instant) {
        if self.seen.is_full() || now - self.aged >= MEMORY {
            self.seen.age();
            self.aged = now;
        }
        self.seen.insert((token, backend), (status, now));
    }

    /// Whether to ask another backend about a token that this one has rejected. A flood of bad tokens
    /// uses the budget up, and then only a backend that has disagreed before is doubted.
    pub fn deserves_second_opinion(&mut self, backend: BackendId, now: Instant) -> bool {
        self.outliers.get(&backend).is_some_and(|seen| now - *seen < OUTLIER_MEMORY)
            || self.second_opinions.has_token(now)
    }

    pub fn all_agreed(&mut self, now: Instant) {
        self.second_opinions.take(now);
    }

    /// Records that `backend` has rejected a token that another accepted. Returns whether that is worth a warning.
    pub fn disagreed(&mut self, backend: BackendId, now: Instant) -> bool {
        self.outliers.retain(|_, seen| now - *seen < OUTLIER_MEMORY);
        let is_due = self.outliers.get(&backend).is_none_or(|reported| now - *reported >= WARNING_INTERVAL);
        if is_due {
            self.outliers.insert(backend, now);
        }
        is_due
    }
}

const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// Each answer renews it, so a token in steady use stays proven.
const MEMORY: Duration = Duration::from_secs(60);
const OUTLIER_MEMORY: Duration = Duration::from_secs(3600);
const MAX_ENTRIES: usize = 32_768;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn proof_is_for_one_backend_and_runs_out() {
        let (now, token) = (Instant::now(), TokenHash::of("a"));
        let mut tokens = TokenCache::new(now);
        tokens.note(token, BackendId(1), TokenStatus::Accepted, now);
        assert_eq!(tokens.status(token, BackendId(1), now + MEMORY / 2), TokenStatus::Accepted);
        assert_eq!(tokens.status(token, BackendId(2), now), TokenStatus::Unknown);
        assert_eq!(tokens.status(token, BackendId(1), now + MEMORY), TokenStatus::Unknown);
    }

    #[test]
    fn a_flood_of_bad_tokens_ends_second_opinions_except_on_a_backend_that_has_disagreed() {
        let now = Instant::now();
        let mut tokens = TokenCache::new(now);
        assert!(tokens.disagreed(BackendId(2), now));
        assert!(!tokens.disagreed(BackendId(2), now), "the second warning comes too soon");
        assert!(tokens.deserves_second_opinion(BackendId(1), now));
        (0..5).for_each(|_| tokens.all_agreed(now));
        assert!(!tokens.deserves_second_opinion(BackendId(1), now));
        assert!(tokens.deserves_second_opinion(BackendId(2), now));
    }

    /// How many tokens are still known after so many are noted at once, and then one more a second later.
    fn known_after_a_flood(count: usize, age: Duration) -> usize {
        let start = Instant::now();
        let (mut tokens, later) = (TokenCache::new(start), start + age + Duration::from_secs(1));
        let flood = || (0..count).map(|n| TokenHash::of(&n.to_string()));
        flood().for_each(|token| tokens.note(token, BackendId(1), TokenStatus::Rejected, start + age));
        tokens.note(TokenHash::of("last"), BackendId(1), TokenStatus::Rejected, later);
        flood().filter(|token| tokens.status(*token, BackendId(1), later) == TokenStatus::Rejected).count()
            + 1
    }

    #[test]
    fn a_flood_of_tokens_is_bounded() {
        assert!(known_after_a_flood(5 * MAX_ENTRIES, Duration::ZERO) <= 2 * MAX_ENTRIES);
    }

    #[test]
    fn a_generation_that_has_just_filled_up_is_not_dropped_for_its_age() {
        assert_eq!(known_after_a_flood(MAX_ENTRIES + 1, MEMORY - Duration::from_secs(1)), MAX_ENTRIES + 2);
    }
}
