//! What ties a client connection to one backend, which is called its home.

use std::time::Duration;

use tokio::time::Instant;

use super::backend_id::BackendId;
use super::seen::SeenResources;
use crate::kube::api_resource::ResourceKey;
use crate::kube::cache_use::CacheUse;
use crate::limits::{CountGuard, Counter};

/// `adaptive` mode uses all of this. `connection` mode uses only the home.
#[derive(Clone, Debug, Default)]
pub struct Affinity {
    home: Option<BackendId>,
    /// The home that the connection had to leave. Its watches go back there, so the connection should too.
    former_home: Option<BackendId>,
    /// Whether the connection is too heavy for one backend, so that its flexible requests go to all.
    pub is_spread: bool,
    /// Until then, other backends may not have seen a change of policy that the client relies on.
    stays_home_until: Option<Instant>,
    /// Counts the open changes of policy, and the discovery reads after them. On a slow apiserver one can outlast `POLICY_DELAY`.
    open_policy_requests: Option<Counter>,
    /// The callers that have been forbidden something, and until when their requests stay at home. Each controller of a
    /// controller-manager is a caller of its own, and one that keeps exceeding a quota must not hold the others there.
    forbidden: Vec<(CallerKey, Instant)>,
    /// The backend that has last answered discovery in the home's place, and until when it goes on doing so.
    discovery_source: Option<(BackendId, Instant)>,
    /// When the connection was last moved to even the load.
    rebalanced_at: Option<Instant>,
    pub seen: SeenResources,
    /// The requests since the last sample.
    counts: Rates,
    rates: Rates,
    samples: u32,
}

/// Tells the callers on one connection apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallerKey(pub u64);

/// Requests a second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rates {
    /// These requests have to go to the connection's home.
    pub bound: f64,
    /// Any backend that is in step would answer these alike.
    pub flexible: f64,
}

impl Rates {
    pub fn total(self) -> f64 {
        self.bound + self.flexible
    }

    pub fn at_home(self, is_spread: bool) -> f64 {
        if is_spread { self.bound } else { self.total() }
    }
}

impl Affinity {
    pub fn home(&self) -> Option<BackendId> {
        self.home
    }

    pub fn former_home(&self) -> Option<BackendId> {
        self.former_home
    }

    /// Gives the connection its first home, or another because the last one cannot serve it.
    pub fn set_home(&mut self, backend: BackendId) {
        self.former_home = self.former_home.or(self.home).filter(|former| *former != backend);
        self.home = Some(backend);
    }

    /// Returns a guard for a request that changes policy, or that waits for discovery to show such a change. Discovery follows
    /// a new definition later than the cache does, so no wait for a cache makes a move safe for a client that is polling it.
    pub fn begin_policy_request(&mut self, cache_use: CacheUse, now: Instant) -> Option<CountGuard> {
        if cache_use == CacheUse::PolicyWrite {
            // The home is the first to know what this request defines.
            self.discovery_source = None;
        }
        let awaits_discovery = cache_use == CacheUse::Discovery && self.has_written_policy(now);
        (cache_use == CacheUse::PolicyWrite || awaits_discovery).then(|| {
            self.record_policy_write(now);
            self.open_policy_requests.get_or_insert_default().increment()
        })
    }

    /// Counts a request, and returns whether it may go to a backend other than the home.
    pub fn admit(
        &mut self,
        caller: CallerKey,
        cache_use: CacheUse,
        resource: Option<ResourceKey>,
        now: Instant,
    ) -> bool {
        self.forbidden.retain(|(_, until)| now < *until);
        let is_flexible = !self.has_written_policy(now)
            && self.forbidden.iter().all(|(other, _)| *other != caller)
            && match (cache_use, resource, now.checked_sub(READ_BACK_PERIOD)) {
                (CacheUse::Read | CacheUse::Discovery | CacheUse::PolicyWrite, ..) => false,
                // A client that reads from the cache would wait for its home to catch up after each write elsewhere.
                (CacheUse::Write, Some(resource), Some(since)) => !self.seen.has_read_since(resource, since),
                _ => true,
            };
        *(if is_flexible { &mut self.counts.flexible } else { &mut self.counts.bound }) += 1.0;
        is_flexible && self.is_spread
    }

    /// A backend other than the home may have shown an API that the home lacks. No wait for the home's cache proves that its
    /// discovery has caught up, so discovery stays where it is for as long as the client keeps reading it.
    pub fn record_discovery(&mut self, backend: BackendId, now: Instant) {
        self.discovery_source = (self.home != Some(backend)).then_some((backend, now + POLICY_DELAY));
    }

    pub fn discovery_source(&self, now: Instant) -> Option<BackendId> {
        self.discovery_source.filter(|(_, until)| now < *until).map(|(backend, _)| backend)
    }

    pub fn record_policy_write(&mut self, now: Instant) {
        self.stays_home_until = Some(now + POLICY_DELAY);
    }

    /// The caller may be about to try again, and must not be allowed by one backend and then forbidden by the next.
    pub fn record_forbidden(&mut self, caller: CallerKey, now: Instant) {
        self.forbidden.retain(|(other, _)| *other != caller);
        if self.forbidden.len() == MAX_FORBIDDEN {
            self.forbidden.remove(0);
        }
        self.forbidden.push((caller, now + POLICY_DELAY));
    }

    pub fn has_written_policy(&self, now: Instant) -> bool {
        self.stays_home_until.is_some_and(|until| now < until)
            || self.open_policy_requests.as_ref().is_some_and(|open| open.get() > 0)
    }

    /// Whether another backend might decide a request otherwise than the client expects.
    pub fn must_stay_home(&self, now: Instant) -> bool {
        self.has_written_policy(now) || self.forbidden.iter().any(|(_, until)| now < *until)
    }

    pub fn may_rebalance(&self, now: Instant) -> bool {
        self.is_established()
            && !self.must_stay_home(now)
            && self.rebalanced_at.is_none_or(|at| now >= at + REBALANCE_PAUSE)
    }

    /// Moves the connection to even the load, unless something has happened since `from` was found to be its home.
    /// Returns whether it has moved.
    pub fn rebalance(&mut self, from: BackendId, to: BackendId, now: Instant) -> bool {
        let may_move = self.home == Some(from) && self.may_rebalance(now);
        if may_move {
            self.home = Some(to);
            self.former_home = None;
            self.rebalanced_at = Some(now);
        }
        may_move
    }

    /// Updates the moving averages of the request rates, and returns them. It has to be called once a second.
    pub fn sample(&mut self) -> Rates {
        self.samples = (self.samples + 1).min(SMOOTHING);
        let (counts, samples) = (std::mem::take(&mut self.counts), f64::from(self.samples));
        self.rates.bound += (counts.bound + QUIET_RATE - self.rates.bound) / samples;
        self.rates.flexible += (counts.flexible - self.rates.flexible) / samples;
        self.rates
    }

    /// Returns the requests a second that go to the connection's home, once that is known.
    pub fn home_load(&self) -> Option<f64> {
        self.is_established().then(|| self.rates.at_home(self.is_spread))
    }

    /// Whether the connection has lasted longer than most kubectl commands, so that its rates mean something.
    pub fn is_established(&self) -> bool {
        self.samples >= MIN_SAMPLES
    }
}

/// Every backend that is in step has seen a change of policy after this long, with a wide margin.
const POLICY_DELAY: Duration = Duration::from_secs(3);
/// A client that has read a resource from the cache within this time is expected to do so again.
const READ_BACK_PERIOD: Duration = Duration::from_secs(10);
const REBALANCE_PAUSE: Duration = Duration::from_secs(10);
/// A client that only watches counts as one request every five seconds.
const QUIET_RATE: f64 = 0.2;
/// The moving averages span about this many samples.
const SMOOTHING: u32 = 10;
const MAX_FORBIDDEN: usize = 64;
const MIN_SAMPLES: u32 = 3;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kube::request_info::Resource;

    const A: BackendId = BackendId(1);
    const B: BackendId = BackendId(2);
    const CALLER: CallerKey = CallerKey(1);

    fn established() -> Affinity {
        let mut affinity = Affinity { is_spread: true, samples: MIN_SAMPLES, ..Affinity::default() };
        affinity.set_home(A);
        affinity
    }

    #[test]
    fn a_client_that_polls_discovery_after_a_change_of_policy_stays_home_until_it_stops() {
        let (mut affinity, start) = (Affinity::default(), Instant::now());
        affinity.begin_policy_request(CacheUse::PolicyWrite, start);
        for (delays, stays_home) in [(0.9, true), (1.8, true), (3.0, false)] {
            let now = start + POLICY_DELAY.mul_f64(delays);
            affinity.begin_policy_request(CacheUse::Discovery, now);
            assert_eq!(affinity.must_stay_home(now), stays_home, "{delays}");
        }
    }

    #[test]
    fn discovery_goes_home_again_after_a_pause_or_a_change_of_policy() {
        let start = Instant::now();
        for (backend, next, seconds, expected) in [
            (B, CacheUse::Read, 2, Some(B)),
            (B, CacheUse::Read, 3, None),
            (B, CacheUse::PolicyWrite, 0, None),
            (A, CacheUse::Read, 0, None),
        ] {
            let mut affinity = established();
            affinity.record_discovery(backend, start);
            affinity.begin_policy_request(next, start);
            assert_eq!(
                affinity.discovery_source(start + Duration::from_secs(seconds)),
                expected,
                "{next:?} {seconds}"
            );
        }
    }

    #[test]
    fn a_request_that_outlasts_the_delay_keeps_the_connection_at_home() {
        let (mut affinity, start) = (established(), Instant::now());
        let write = affinity.begin_policy_request(CacheUse::PolicyWrite, start);
        let discovery = affinity.begin_policy_request(CacheUse::Discovery, start + 2 * POLICY_DELAY);
        drop(write);
        assert!(!affinity.may_rebalance(start + 9 * POLICY_DELAY));
        drop(discovery);
        assert!(affinity.may_rebalance(start + 9 * POLICY_DELAY));
    }

    #[test]
    fn a_spread_connection_keeps_at_home_what_depends_on_one_backends_caches() {
        let (start, pods) = (Instant::now() + READ_BACK_PERIOD, ResourceKey::of(&Resource::default()));
        // Each row has an earlier request, the seconds since then, the request, and whether that may leave the home.
        for (earlier, seconds, cache_use, expected) in [
            (CacheUse::None, 0, CacheUse::None, true),
            (CacheUse::None, 0, CacheUse::Write, true),
            (CacheUse::None, 0, CacheUse::Read, false),
            (CacheUse::None, 0, CacheUse::Discovery, false),
            (CacheUse::None, 0, CacheUse::PolicyWrite, false),
            (CacheUse::PolicyWrite, 2, CacheUse::None, false),
            (CacheUse::PolicyWrite, 3, CacheUse::None, true),
            (CacheUse::Read, 0, CacheUse::None, true),
            (CacheUse::Read, 9, CacheUse::Write, false),
            (CacheUse::Read, 11, CacheUse::Write, true),
        ] {
            let mut affinity = established();
            affinity.begin_policy_request(earlier, start);
            affinity.admit(CALLER, earlier, Some(pods), start);
            if earlier == CacheUse::Read {
                affinity.seen.record_read(pods, A, start, start);
            }
            let may_leave =
                affinity.admit(CALLER, cache_use, Some(pods), start + Duration::from_secs(seconds));
            assert_eq!(may_leave, expected, "{cache_use:?} {seconds} s after {earlier:?}");
        }
    }

    #[test]
    fn a_403_keeps_only_its_own_caller_at_home() {
        let (mut affinity, start) = (established(), Instant::now());
        affinity.record_forbidden(CALLER, start);
        assert!(!affinity.may_rebalance(start));
        let may_leave = [(1, 2), (2, 2), (1, 3)].map(|(caller, seconds)| {
            affinity.admit(CallerKey(caller), CacheUse::None, None, start + Duration::from_secs(seconds))
        });
        assert_eq!(may_leave, [false, true, true]);
    }

    #[test]
    fn a_connection_is_not_rebalanced_when_it_is_new_has_written_policy_or_has_just_moved() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        assert!(!Affinity { samples: 1, ..established() }.rebalance(A, B, start));
        let mut affinity = established();
        affinity.begin_policy_request(CacheUse::PolicyWrite, start);
        let moves = [(A, B, 2), (B, A, 3), (A, B, 3), (B, A, 12), (B, A, 13)];
        assert_eq!(
            moves.map(|(from, to, second)| affinity.rebalance(from, to, at(second))),
            [false, false, true, false, true]
        );
    }

    #[test]
    fn the_first_lost_home_is_remembered_until_the_connection_is_back() {
        let mut affinity = established();
        let former_homes = [B, BackendId(3), A].map(|home| {
            affinity.set_home(home);
            affinity.former_home()
        });
        assert_eq!(former_homes, [Some(A), Some(A), None]);
    }
}
