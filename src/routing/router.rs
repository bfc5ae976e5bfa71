//! Chooses a backend for a call.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use super::candidates::{Candidates, is_eligible};
use crate::auth::{Caller, TokenCache, TokenStatus};
use crate::balance::BackendId;
use crate::balance::pick::{self, Candidate};
use crate::config::Mode;
use crate::downstream::Call;
use crate::kube::cache_use::is_policy;
use crate::kube::request_info::RequestKind;
use crate::kube::version::ResourceVersion;
use crate::upstream::{BackendHandle, CurrentView, InFlightGuard};

/// One worker's router.
pub struct Router {
    view: Rc<CurrentView>,
    tokens: Rc<RefCell<TokenCache>>,
    /// Counts the requests routed, so that backends with equal loads take turns.
    turn: Cell<u64>,
}

/// Constraints on the choice of a backend, beyond those that follow from the call itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct PickConstraints<'a> {
    /// Backends that must not be chosen, because they have been tried.
    pub excluded: &'a [BackendId],
    /// The version after which a watch is to start. Backends whose caches reach back to it are preferred.
    pub cursor: Option<ResourceVersion>,
    /// Whether a watch is moving only to balance the load. If so, the pinning of its client's connection is ignored.
    pub rebalancing: bool,
    /// Whether a faulty backend may be chosen once all the others have been tried.
    pub may_use_faulty: bool,
    /// Whether the call is a flexible request of a connection that is too heavy for one backend.
    pub may_spread: bool,
    /// Whether a watch goes to its connection's home even if the connection has very many.
    pub keeps_watch_at_home: bool,
    /// For a cached read, the backend that has last shown the client this resource.
    pub last_source: Option<BackendId>,
    /// A backend that is preferred even to the connection's home.
    pub preferred: Option<BackendId>,
    /// Backends whose caches have not reached what the client has seen. The others are preferred.
    pub behind: &'a [BackendId],
}

impl Router {
    pub fn new(view: Rc<CurrentView>, tokens: Rc<RefCell<TokenCache>>) -> Rc<Self> {
        Rc::new(Self { view, tokens, turn: Cell::new(0) })
    }

    /// Picks a backend and counts the call against it immediately, so that calls that arrive together are spread out.
    pub fn route(
        &self,
        call: &Call,
        constraints: PickConstraints<'_>,
        now: Instant,
    ) -> Option<InFlightGuard> {
        let handle = self.pick(call, constraints, now)?;
        Some(match call.info.kind {
            RequestKind::Watch => InFlightGuard::watch(handle),
            _ => InFlightGuard::request(handle),
        })
    }

    pub fn pick(
        &self,
        call: &Call,
        constraints: PickConstraints<'_>,
        now: Instant,
    ) -> Option<Rc<BackendHandle>> {
        let view = self.view.get();
        let eligible = Candidates::eligible(&view, call);
        let candidates = self.candidates(call, eligible, constraints, now);
        // A call with a routing rule bypasses pinning. Otherwise the rule's backends would attract all the connection's
        // other requests.
        let is_pinned = !constraints.rebalancing && call.routing_rule().is_none();
        let index = match view.snapshot.config.balance.mode {
            Mode::Source => pick::by_source(
                call.client.address.ip(),
                candidates.iter().map(|(index, handle)| (index, handle.backend.name_hash)),
            )?,
            Mode::Adaptive if is_pinned => self.adaptive(call, eligible, candidates, constraints, now)?,
            Mode::Adaptive => self.away_from_home(call, candidates, constraints, now)?,
            Mode::Connection if is_pinned => {
                let home = self.home(call, eligible, candidates, now)?;
                candidates
                    .find(|handle| handle.backend.id == home)
                    .or_else(|| self.least_busy(call, candidates, now))?
            }
            Mode::Request | Mode::Connection => self.least_busy(call, candidates, now)?,
        };
        Some(view.handles[index].clone())
    }

    /// Returns the backends that could take this call now.
    pub fn eligible(&self, call: &Call) -> Vec<Rc<BackendHandle>> {
        let view = self.view.get();
        Candidates::eligible(&view, call)
            .sound_for(call)
            .iter()
            .map(|(index, _)| view.handles[index].clone())
            .collect()
    }

    /// Returns whether the backend is eligible, and neither the call's routing rule nor a fault speaks for another.
    pub fn is_preferred(&self, backend: &BackendHandle, call: &Call) -> bool {
        let view = self.view.get();
        let preferred = Candidates::eligible(&view, call).sound_for(call).named_for(call);
        preferred.find(|handle| handle.backend.id == backend.backend.id).is_some()
    }

    /// Returns whether the backend has a fault with the call's resource that some eligible backend does not have.
    pub fn is_avoided(&self, backend: &BackendHandle, call: &Call) -> bool {
        let view = self.view.get();
        !backend.state().faults.is_empty() && {
            let id = backend.backend.id;
            let rivals =
                Candidates::all(&view).filter(|handle| handle.backend.id == id || is_eligible(handle, call));
            rivals.sound_for(call).find(|handle| handle.backend.id == id).is_none()
        }
    }

    /// Narrows the eligible backends down to those that suit this attempt best.
    fn candidates<'a>(
        &self,
        call: &Call,
        eligible: Candidates<'a>,
        constraints: PickConstraints<'_>,
        now: Instant,
    ) -> Candidates<'a> {
        let is_untried = |handle: &BackendHandle| !constraints.excluded.contains(&handle.backend.id);
        let mut candidates = eligible.sound_for(call).filter(is_untried);
        if constraints.may_use_faulty && candidates.is_empty() {
            candidates = eligible.filter(is_untried);
            if candidates.is_empty() {
                candidates = Candidates::out_for_faults(eligible.view, call).filter(is_untried);
            }
        }
        candidates = candidates.named_for(call);
        if let Caller::Token(token) = call.caller {
            let tokens = self.tokens.borrow();
            candidates = candidates
                .prefer(|handle| tokens.status(token, handle.backend.id, now) != TokenStatus::Rejected);
        }
        if let (Some(cursor), Some(resource)) = (constraints.cursor, call.info.resource()) {
            candidates = candidates
                .prefer(|handle| handle.state().caches.floor(&resource).is_none_or(|floor| floor <= cursor));
        }
        match constraints.behind {
            [] => candidates,
            behind => candidates.prefer(|handle| !behind.contains(&handle.backend.id)),
        }
    }

    fn adaptive(
        &self,
        call: &Call,
        eligible: Candidates<'_>,
        candidates: Candidates<'_>,
        constraints: PickConstraints<'_>,
        now: Instant,
    ) -> Option<usize> {
        let home = self.home(call, eligible, candidates, now)?;
        if let Some(index) =
            constraints.preferred.and_then(|id| candidates.find(|handle| handle.backend.id == id))
        {
            return Some(index);
        }
        let Some(index) = candidates.find(|handle| handle.backend.id == home) else {
            return self.away_from_home(call, candidates, constraints, now);
        };
        let is_one_of_many_watches = call.info.kind == RequestKind::Watch
            && !constraints.keeps_watch_at_home
            && call.client.open_requests() > MAX_WATCHES_AT_HOME
            && !call.info.resource().is_some_and(|resource| is_policy(&resource));
        if !constraints.may_spread && !is_one_of_many_watches {
            return Some(index);
        }
        let own = &candidates.view.handles[index];
        let alike = candidates.filter(|handle| {
            handle.backend.id == home
                || handle.backend.timing.is_in_step() && handle.state().release() == own.state().release()
        });
        if call.info.kind == RequestKind::Watch {
            let fewest =
                self.least_loaded(alike, |handle| handle.backend.watch_count() as u64, false, now)?;
            let (at_home, there) =
                (own.backend.watch_count(), candidates.view.handles[fewest].backend.watch_count());
            return Some(if at_home > there + there / 20 { fewest } else { index });
        }
        // The requests of all connections count, so a heavy one fills up what the others leave. A backend at which
        // requests pile up gets fewer.
        let load = |handle: &BackendHandle| {
            handle.backend.recent_requests()
                + handle.in_flight().saturating_sub(USUAL_IN_FLIGHT) * PILE_UP_WEIGHT
        };
        self.least_loaded(alike, load, true, now)
    }

    /// Chooses for a call that cannot go to the connection's home. Its calls then keep to one other backend, unless a rule
    /// routes them or they are watches. A cached read keeps to the backend that answered the last one in any case.
    fn away_from_home(
        &self,
        call: &Call,
        candidates: Candidates<'_>,
        constraints: PickConstraints<'_>,
        now: Instant,
    ) -> Option<usize> {
        if let Some(index) = candidates.find(|handle| Some(handle.backend.id) == constraints.last_source) {
            return Some(index);
        }
        let release = call.client.release.get();
        let in_step = candidates
            .prefer(|handle| handle.state().release() == release)
            .prefer(|handle| handle.backend.timing.is_in_step());
        match call.routing_rule().is_some() || call.info.kind == RequestKind::Watch || constraints.may_spread
        {
            true => self.least_busy(call, in_step, now),
            false => pick::by_key(
                call.client.handle.id() as u64,
                in_step.iter().map(|(index, handle)| (index, handle.backend.name_hash)),
            ),
        }
    }

    fn least_busy(&self, call: &Call, candidates: Candidates<'_>, now: Instant) -> Option<usize> {
        // Kubernetes releases differ in API discovery and in object fields, so a client should not alternate between
        // two.
        let pinned = call.client.release.get();
        let candidates = candidates.prefer(|handle| pinned.is_none() || handle.state().release() == pinned);
        let load = |handle: &BackendHandle| match call.info.kind {
            RequestKind::Watch => handle.backend.watch_count() as u64,
            _ => handle.in_flight(),
        };
        let index = self.least_loaded(candidates, load, call.info.kind != RequestKind::Watch, now)?;
        let release = candidates.view.handles[index].state().release();
        if Candidates::all(candidates.view)
            .find(|handle| handle.state().usable && handle.state().release() == pinned)
            .is_none()
        {
            call.client.release.set(release);
        }
        Some(index)
    }

    /// Returns the connection's home. It keeps that for as long as it is in `eligible`, even if one call has to go
    /// elsewhere. Otherwise it gets one of `candidates`.
    fn home(
        &self,
        call: &Call,
        eligible: Candidates<'_>,
        mut candidates: Candidates<'_>,
        now: Instant,
    ) -> Option<BackendId> {
        let (connection, view) = (&call.client.handle, eligible.view);
        let old_home = connection.affinity().home();
        let is_adaptive = view.snapshot.config.balance.mode == Mode::Adaptive;
        if let Some(index) = eligible.find(|handle| Some(handle.backend.id) == old_home) {
            if is_adaptive {
                call.client.release.set(view.handles[index].state().release());
            }
            return old_home;
        }
        if is_adaptive && old_home.is_some() {
            let release = call.client.release.get();
            candidates = candidates
                .prefer(|handle| handle.state().release() == release)
                .prefer(|handle| handle.backend.timing.is_in_step());
        } else if is_adaptive && fastrand::usize(..candidates.iter().count().max(1)) > 0 {
            // No connection is moved to a lagging backend, so it has the least load. It must not get more than its share of
            // the new ones for that.
            candidates = candidates.prefer(|handle| !handle.backend.timing.is_lagging());
        }
        let home = &view.handles
            [self.least_loaded(candidates, |handle| handle.backend.pinned_load.load(Relaxed), false, now)?];
        connection.pin_to(&home.backend);
        if is_adaptive {
            call.client.release.set(home.state().release());
        }
        if old_home.is_some() {
            call.client.metrics().connection_moves.with_label_values(&["failover"]).inc();
        }
        Some(home.backend.id)
    }

    fn least_loaded(
        &self,
        candidates: Candidates<'_>,
        load: impl Fn(&BackendHandle) -> u64,
        takes_turn: bool,
        now: Instant,
    ) -> Option<usize> {
        let period = candidates.view.snapshot.config.balance.slow_start;
        let loads = candidates.iter().map(|(index, handle)| Candidate {
            index,
            load: load(handle),
            last_turn: handle.last_turn.get(),
            weight: handle.state().joined.map_or(1.0, |joined| pick::slow_start(now - joined, period)),
        });
        let choice = pick::least_loaded(loads, fastrand::f32())?;
        // Watches and connections are balanced by their counts, and must not disturb the round-robin order of requests.
        for index in choice.passed_over.into_iter().chain([choice.chosen]).filter(|_| takes_turn) {
            self.turn.update(|turn| turn + 1);
            candidates.view.handles[index].last_turn.set(self.turn.get());
        }
        Some(choice.chosen)
    }
}

/// A connection with more requests open than this has its further watches evened out.
const MAX_WATCHES_AT_HOME: usize = 8;
const USUAL_IN_FLIGHT: u64 = 4;
/// Each request that piles up counts as this many of the current second's.
const PILE_UP_WEIGHT: u64 = 20;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::auth::{TokenHash, User};
    use crate::fixtures::Worker;

    /// Routes six calls that all stay open, and returns the first letters of their backends in order of name.
    fn spread(worker: &Worker, call: &Call, constraints: PickConstraints<'_>) -> String {
        let open: Vec<_> =
            (0..6).filter_map(|_| worker.router.route(call, constraints, Instant::now())).collect();
        let mut letters: Vec<_> = open.iter().map(|guard| &guard.handle.backend.name[..1]).collect();
        letters.sort_unstable();
        letters.concat()
    }

    #[tokio::test]
    async fn calls_spread_over_the_backends_that_are_usable_and_untried() {
        let worker = Worker::new("balance: {mode: request}");
        let call = worker.call(Caller::Anonymous, "/api/v1/pods");
        assert_eq!(spread(&worker, &call, PickConstraints::default()), "aabbcc");
        worker.set_usable(0, false);
        assert_eq!(spread(&worker, &call, PickConstraints::default()), "bbbccc");
        let excluded = &[worker.view.get().handles[1].backend.id];
        assert_eq!(
            spread(&worker, &call, PickConstraints { excluded, ..PickConstraints::default() }),
            "cccccc"
        );
    }

    #[tokio::test]
    async fn a_certificate_user_needs_a_backend_that_has_passed_the_front_proxy_check() {
        let worker = Worker::new("");
        let call = worker.call(Caller::Certificate(Rc::new(User::gateway())), "/api/v1/pods");
        assert_eq!(spread(&worker, &call, PickConstraints::default()), "");
    }

    #[tokio::test]
    async fn a_backend_that_rejects_the_token_or_lacks_the_history_comes_last() {
        let (worker, token) = (Worker::new("balance: {mode: request}"), TokenHash::of("a"));
        let (call, view) = (worker.call(Caller::Token(token), "/api/v1/pods?watch=1"), worker.view.get());
        worker.tokens.borrow_mut().record(
            token,
            view.handles[0].backend.id,
            TokenStatus::Rejected,
            Instant::now(),
        );
        view.handles[1].state().caches.of(&call.info.resource().unwrap()).set_floor(ResourceVersion(10));
        let from =
            |cursor| PickConstraints { cursor: Some(ResourceVersion(cursor)), ..PickConstraints::default() };
        assert_eq!(spread(&worker, &call, from(10)), "bbbccc");
        assert_eq!(spread(&worker, &call, from(9)), "cccccc");
        worker.set_usable(2, false);
        assert_eq!(spread(&worker, &call, from(9)), "bbbbbb");
    }

    #[tokio::test]
    async fn a_pinned_connection_moves_only_when_its_backend_is_out() {
        let worker = Worker::new("balance: {mode: connection}");
        let call = worker.call(Caller::Anonymous, "/api/v1/pods");
        worker.set_usable(0, false);
        worker.set_usable(2, false);
        assert_eq!(spread(&worker, &call, PickConstraints::default()), "bbbbbb");
        worker.set_usable(0, true);
        assert_eq!(spread(&worker, &call, PickConstraints::default()), "bbbbbb");
        worker.set_usable(1, false);
        assert_eq!(spread(&worker, &call, PickConstraints::default()), "aaaaaa");
    }
}
