//! Chooses a backend for a call.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use crate::auth::{Caller, TokenCache, TokenStatus};
use crate::balance::BackendId;
use crate::balance::pick::{self, Candidate};
use crate::config::{Fallback, Mode, Rule};
use crate::downstream::Call;
use crate::kube::request_info::RequestKind;
use crate::kube::version::ResourceVersion;
use crate::upstream::{BackendHandle, ClusterView, CurrentView, InFlightGuard};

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
}

/// A subset of a view's backends.
#[derive(Clone, Copy)]
struct Candidates<'a> {
    view: &'a ClusterView,
    /// A bit set in which bit n stands for `view.handles[n]`.
    backends: u64,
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
        let mut candidates = eligible.filter(|handle| !constraints.excluded.contains(&handle.backend.id));
        if let Some(rule) = call.routing_rule() {
            candidates = candidates.prefer(|handle| is_named(handle, rule));
        }
        if let Caller::Token(token) = call.caller {
            let tokens = self.tokens.borrow();
            candidates = candidates
                .prefer(|handle| tokens.status(token, handle.backend.id, now) != TokenStatus::Rejected);
        }
        if let (Some(cursor), Some(resource)) = (constraints.cursor, call.info.resource()) {
            candidates = candidates
                .prefer(|handle| handle.state().caches.floor(&resource).is_none_or(|floor| floor <= cursor));
        }
        let index = match view.snapshot.config.balance.mode {
            Mode::Source => pick::by_source(
                call.client.address.ip(),
                candidates.iter().map(|(index, handle)| (index, handle.backend.name_hash)),
            )?,
            // A call with a routing rule bypasses pinning. Otherwise the rule's backends would attract all the
            // connection's other requests.
            Mode::Connection if !constraints.rebalancing && call.routing_rule().is_none() => {
                self.pinned(call, eligible, candidates, now)?
            }
            Mode::Request | Mode::Connection => self.least_busy(call, candidates, now)?,
        };
        Some(view.handles[index].clone())
    }

    /// Returns the backends that could take this call now.
    pub fn eligible(&self, call: &Call) -> Vec<Rc<BackendHandle>> {
        let view = self.view.get();
        Candidates::eligible(&view, call).iter().map(|(index, _)| view.handles[index].clone()).collect()
    }

    /// Returns whether the backend is eligible, and the call's routing rule names no other that is.
    pub fn is_preferred(&self, backend: &BackendHandle, call: &Call) -> bool {
        let view = self.view.get();
        Candidates::eligible(&view, call)
            .prefer(|handle| call.routing_rule().is_none_or(|rule| is_named(handle, rule)))
            .iter()
            .any(|(_, handle)| handle.backend.id == backend.backend.id)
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
            .filter(|handle| handle.state().usable && handle.state().release() == pinned)
            .backends
            == 0
        {
            call.client.release.set(release);
        }
        Some(index)
    }

    /// A connection stays pinned to its backend for as long as that backend is in `eligible`, even if one call has to
    /// go elsewhere.
    fn pinned(
        &self,
        call: &Call,
        eligible: Candidates<'_>,
        candidates: Candidates<'_>,
        now: Instant,
    ) -> Option<usize> {
        let connection = &call.client.handle;
        let is_pinned = |handle: &BackendHandle| handle.backend.id == connection.pinned_to();
        if eligible.filter(is_pinned).backends == 0 {
            let index =
                self.least_loaded(candidates, |handle| handle.backend.pinned_load.load(Relaxed), false, now)?;
            connection.pin_to(&candidates.view.handles[index].backend);
        }
        candidates
            .filter(is_pinned)
            .iter()
            .map(|(index, _)| index)
            .next()
            .or_else(|| self.least_busy(call, candidates, now))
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

fn is_named(handle: &BackendHandle, rule: &Rule) -> bool {
    rule.backends.contains(&handle.backend.config.endpoint)
}

/// Whether a backend can take the call, and the call's rule does not forbid it.
pub fn is_eligible(handle: &BackendHandle, call: &Call) -> bool {
    let can_take = match call.caller {
        Caller::Certificate(_) => handle.state().accepts_all_callers(),
        Caller::Token(_) | Caller::Anonymous => handle.state().usable,
    };
    can_take
        && call.routing_rule().is_none_or(|rule| rule.fallback != Fallback::Refuse || is_named(handle, rule))
}

impl<'a> Candidates<'a> {
    fn all(view: &'a ClusterView) -> Self {
        Self { view, backends: u64::MAX }
    }

    fn eligible(view: &'a ClusterView, call: &Call) -> Self {
        Self::all(view).filter(|handle| is_eligible(handle, call))
    }

    fn iter(self) -> impl Iterator<Item = (usize, &'a BackendHandle)> + Clone {
        let handles = self.view.handles.iter().map(Rc::as_ref).enumerate();
        handles.filter(move |(index, _)| self.backends >> index & 1 == 1)
    }

    fn filter(self, keep: impl Fn(&BackendHandle) -> bool) -> Self {
        Self {
            backends: self.iter().filter(|(_, handle)| keep(handle)).map(|(index, _)| 1 << index).sum(),
            ..self
        }
    }

    /// Narrows the set, unless that would leave nothing.
    fn prefer(self, keep: impl Fn(&BackendHandle) -> bool) -> Self {
        Some(self.filter(keep)).filter(|narrowed| narrowed.backends != 0).unwrap_or(self)
    }
}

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
