//! Tracks which other replicas are alive.
//!
//! A Lease is judged by whether this replica has seen it change, never by the time written in it, so
//! clocks need not agree.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::lease::{LEASE_DURATION, PeerLease, RENEW_INTERVAL};

#[derive(Default)]
pub struct Peers {
    known: BTreeMap<String, Peer>,
    last_list: Option<Instant>,
}

struct Peer {
    lease: PeerLease,
    /// How long the Lease has gone without a renewal. Time in which the API did not answer is not counted,
    /// because nobody could renew then.
    unchanged_for: Duration,
    /// Whether a renewal has been observed. A Lease that is seen for the first time may have been abandoned long ago.
    has_renewed: bool,
}

impl Peers {
    pub fn observe(&mut self, leases: impl Iterator<Item = PeerLease>, now: Instant) {
        let elapsed = self
            .last_list
            .replace(now)
            .map_or(Duration::ZERO, |last| (now - last).min(RENEW_INTERVAL * 5 / 4));
        let peer = |lease: PeerLease| {
            let (unchanged_for, has_renewed) = match self.known.get(&lease.name) {
                None => (Duration::ZERO, false),
                Some(old) if old.lease.version == lease.version => {
                    (old.unchanged_for + elapsed, old.has_renewed)
                }
                Some(_) => (Duration::ZERO, true),
            };
            (lease.name.clone(), Peer { lease, unchanged_for, has_renewed })
        };
        self.known = leases.map(peer).collect();
    }

    /// Records that a round has failed. The peers' loads are then ignored until each peer is seen to renew again.
    pub fn record_failed_round(&mut self) {
        self.last_list = None;
        self.known.values_mut().for_each(|peer| peer.has_renewed = false);
    }

    pub fn loads(&self) -> Vec<(String, f64)> {
        let sharing = self.alive().filter(|peer| peer.has_renewed);
        sharing.filter_map(|peer| Some((peer.lease.name.clone(), peer.lease.report.load?))).collect()
    }

    /// Returns the addresses of the peers that are not known to be dead.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.alive().filter_map(|peer| peer.lease.report.address).collect()
    }

    /// Returns the name and version of a Lease that expired long ago and can be deleted.
    pub fn expired_lease(&self) -> Option<(String, String)> {
        let dead = self.known.values().find(|peer| peer.unchanged_for >= 4 * LEASE_DURATION)?;
        Some((dead.lease.name.clone(), dead.lease.version.clone()))
    }

    fn alive(&self) -> impl Iterator<Item = &Peer> {
        self.known.values().filter(|peer| peer.unchanged_for < LEASE_DURATION)
    }
}

#[cfg(test)]
mod tests {
    use super::super::lease::Report;
    use super::*;

    /// Observes one peer's Lease at each `(second, version)`. Returns whether its load and its address then count.
    fn after(looks: &[(u64, u32)]) -> (bool, bool) {
        let (mut peers, start) = (Peers::default(), Instant::now());
        for (second, version) in looks {
            let report = Report { load: Some(1.0), address: "10.0.0.1:1".parse().ok() };
            let lease = PeerLease { name: "a".into(), version: version.to_string(), report };
            peers.observe([lease].into_iter(), start + Duration::from_secs(*second));
        }
        (!peers.loads().is_empty(), !peers.addresses().is_empty())
    }

    #[test]
    fn a_peer_counts_from_its_first_renewal_until_it_misses_four() {
        assert_eq!(after(&[(0, 1), (2, 1)]), (false, true));
        assert_eq!(after(&[(0, 1), (2, 2), (4, 2), (6, 2), (8, 2)]), (true, true));
        assert_eq!(after(&[(0, 1), (2, 2), (4, 2), (6, 2), (8, 2), (10, 2)]), (false, false));
    }

    #[test]
    fn an_outage_of_the_api_kills_nobody() {
        assert_eq!(after(&[(0, 1), (2, 2), (600, 2), (602, 2)]), (true, true));
    }
}
