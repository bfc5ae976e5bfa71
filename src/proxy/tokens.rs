//! Remembers how each backend has lately answered each token. This chooses lanes and backends, and
//! never says who a caller is.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::recent::Recent;
use crate::backend::{Backend, BackendId};
use crate::balance::allowance::Allowance;
use crate::identity::TokenHash;

pub struct Tokens {
    seen: Recent<(TokenHash, BackendId), (Standing, Instant), 32_768>,
    aged: Instant,
    /// When each backend was last reported for rejecting a token that another accepted.
    odd: HashMap<BackendId, Instant>,
    /// For second opinions that only confirm a rejection.
    waste: Allowance,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Unknown,
    Accepted,
    Rejected,
}

impl Tokens {
    pub fn new(now: Instant) -> Self {
        Self { seen: Recent::default(), aged: now, odd: HashMap::new(), waste: Allowance::new(5, 1, now) }
    }

    pub fn standing(&self, token: TokenHash, backend: BackendId, now: Instant) -> Standing {
        let entry = self.seen.get(&(token, backend));
        entry.filter(|(_, seen)| now - *seen < MEMORY).map_or(Standing::Unknown, |(standing, _)| *standing)
    }

    pub fn note(&mut self, token: TokenHash, backend: BackendId, standing: Standing, now: Instant) {
        if now - self.aged >= MEMORY {
            self.seen.age();
            self.aged = now;
        }
        self.seen.insert((token, backend), (standing, now));
    }

    /// Whether to ask another backend about a token that this one has rejected. A flood of bad tokens
    /// uses the allowance up, and then only a backend that is known to be odd is doubted.
    pub fn doubts(&mut self, backend: BackendId, now: Instant) -> bool {
        self.odd.get(&backend).is_some_and(|seen| now - *seen < ODD_MEMORY) || self.waste.has_some(now)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn proof_is_for_one_backend_and_runs_out() {
        let (now, token) = (Instant::now(), TokenHash::of("a"));
        let mut tokens = Tokens::new(now);
        tokens.note(token, BackendId(1), Standing::Accepted, now);
        assert_eq!(tokens.standing(token, BackendId(1), now + MEMORY / 2), Standing::Accepted);
        assert_eq!(tokens.standing(token, BackendId(2), now), Standing::Unknown);
        assert_eq!(tokens.standing(token, BackendId(1), now + MEMORY), Standing::Unknown);
    }
}
