//! Remembers how each backend has lately answered each token. This chooses lanes and backends, and
//! never says who a caller is.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use super::token::TokenHash;
use crate::balance::BackendId;
use crate::cluster::Backend;
use crate::limits::{RecentMap, TokenBucket};

pub struct TokenCache {
    seen: RecentMap<(TokenHash, BackendId), (TokenStatus, Instant), MAX_ENTRIES>,
    aged: Instant,
    /// When each backend was last reported for rejecting a token that another accepted.
    odd: HashMap<BackendId, Instant>,
    /// For second opinions that only confirm a rejection.
    waste: TokenBucket,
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
            odd: HashMap::new(),
            waste: TokenBucket::new(5, 1, now),
        }
    }

    pub fn standing(&self, token: TokenHash, backend: BackendId, now: Instant) -> TokenStatus {
        let entry = self.seen.get(&(token, backend));
        entry.filter(|(_, seen)| now - *seen < MEMORY).map_or(TokenStatus::Unknown, |(standing, _)| *standing)
    }

    pub fn note(&mut self, token: TokenHash, backend: BackendId, standing: TokenStatus, now: Instant) {
        if self.seen.is_full() || now - self.aged >= MEMORY {
            self.seen.age();
            self.aged = now;
        }
        self.seen.insert((token, backend), (standing, now));
    }

    /// Whether to ask another backend about a token that this one has rejected. A flood of bad tokens
    /// uses the allowance up, and then only a backend that is known to be odd is doubted.
    pub fn doubts(&mut self, backend: BackendId, now: Instant) -> bool {
        self.odd.get(&backend).is_some_and(|seen| now - *seen < ODD_MEMORY) || self.waste.has_token(now)
    }

    pub fn all_agreed(&mut self, now: Instant) {
        self.waste.take(now);
    }

    pub fn disagreed(&mut self, odd: &Backend, accepted_by: &Backend, now: Instant) {
        odd.metrics.token_disagreements.inc();
        self.odd.retain(|_, seen| now - *seen < ODD_MEMORY);
        if self.odd.get(&odd.id).is_none_or(|reported| now - *reported >= Duration::from_secs(60)) {
            self.odd.insert(odd.id, now);
            tracing::warn!(
                backend = &*odd.name,
                accepted_by = &*accepted_by.name,
                "backend rejects a token that another accepts; compare their sa.key, sa.pub and authentication flags",
            );
        }
    }
}

/// Each answer renews it, so a token in steady use stays proven.
const MEMORY: Duration = Duration::from_secs(60);
const ODD_MEMORY: Duration = Duration::from_secs(3600);
const MAX_ENTRIES: usize = 32_768;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn proof_is_for_one_backend_and_runs_out() {
        let (now, token) = (Instant::now(), TokenHash::of("a"));
        let mut tokens = TokenCache::new(now);
        tokens.note(token, BackendId(1), TokenStatus::Accepted, now);
        assert_eq!(tokens.standing(token, BackendId(1), now + MEMORY / 2), TokenStatus::Accepted);
        assert_eq!(tokens.standing(token, BackendId(2), now), TokenStatus::Unknown);
        assert_eq!(tokens.standing(token, BackendId(1), now + MEMORY), TokenStatus::Unknown);
    }

    /// How many tokens are still known after so many are noted at once, and then one more a second later.
    fn known_after_a_flood(count: usize, age: Duration) -> usize {
        let start = Instant::now();
        let (mut tokens, later) = (TokenCache::new(start), start + age + Duration::from_secs(1));
        let flood = || (0..count).map(|n| TokenHash::of(&n.to_string()));
        flood().for_each(|token| tokens.note(token, BackendId(1), TokenStatus::Rejected, start + age));
        tokens.note(TokenHash::of("last"), BackendId(1), TokenStatus::Rejected, later);
        flood().filter(|token| tokens.standing(*token, BackendId(1), later) == TokenStatus::Rejected).count()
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
