//! The client certificates that expire soonest. An apiserver sees only the gateway's certificate, so its own
//! metric for this does not count the clients behind a gateway.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use crate::clock::UnixSeconds;
use crate::text::clip;

/// Maps each certificate to the time when it was last used.
#[derive(Default)]
pub struct ClientCertificates(Mutex<BTreeMap<ExpiringCertificate, UnixSeconds>>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExpiringCertificate {
    /// The earliest expiry time in the certificate's chain.
    pub not_after: UnixSeconds,
    pub user: String,
}

impl ClientCertificates {
    /// A connection that is in use calls `note` this often.
    pub const NOTE_INTERVAL: UnixSeconds = 60;

    pub fn record(&self, user: &str, not_after: UnixSeconds, now: UnixSeconds) {
        let mut table = self.table();
        table.insert(ExpiringCertificate { not_after, user: clip(user, MAX_NAME_LENGTH).into() }, now);
        if table.len() > MAX_ENTRIES {
            table.pop_last();
        }
    }

    /// Drops the certificates that have not been used lately. Call it regularly, because they take up room that others
    /// need.
    pub fn forget_unused(&self, now: UnixSeconds) {
        self.table().retain(|_, last_used| now - *last_used < RETENTION);
    }

    pub fn soonest(&self, count: usize) -> Vec<ExpiringCertificate> {
        self.table().keys().take(count).cloned().collect()
    }

    fn table(&self) -> MutexGuard<'_, BTreeMap<ExpiringCertificate, UnixSeconds>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// How long an unused certificate is remembered. Even a client that only watches makes a request at least every ten
/// minutes.
const RETENTION: UnixSeconds = 15 * 60;
/// A certificate that is evicted from a full table is added again by its next `note`, once there is room.
const MAX_ENTRIES: usize = 256;
const MAX_NAME_LENGTH: usize = 160;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_soonest_are_kept_for_as_long_as_they_are_used() {
        let certificates = ClientCertificates::default();
        let users = || certificates.soonest(2).into_iter().map(|entry| entry.user).collect::<Vec<_>>();
        (0..1000).for_each(|node| certificates.record(&format!("node-{node}"), 9000 - node, 0));
        certificates.record("admin", 5000, 0);
        assert_eq!(users(), ["admin", "node-999"]);
        assert_eq!(certificates.table().len(), MAX_ENTRIES);
        certificates.record("node-998", 9000 - 998, 60);
        certificates.forget_unused(RETENTION);
        assert_eq!(users(), ["node-998"]);
    }
}
