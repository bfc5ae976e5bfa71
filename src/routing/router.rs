//! Chooses a backend for a call.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use crate::auth::{Caller, TokenStatus};
use crate::balance::BackendId;
use crate::balance::pick::{self, Candidate};
use crate::config::{Fallback, Mode, Rule};
use crate::kube::request_info::RequestKind;
use crate::kube::version::ResourceVersion;
use crate::proxy::{Call, ClusterView, Proxy};
use crate::upstream::{BackendHandle, InFlightGuard};

/// What a choice has to respect beyond the call itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct PickConstraints<'a> {
    /// Backends that have had their chance.
    pub not: &'a [BackendId],
    /// Where a watch is to start.
    pub cursor: Option<ResourceVersion>,
    /// Whether a watch is moving only to even the load, for which its client's home does not count.
    pub rebalancing: bool,
}

/// Indexes into a view's targets.
#[derive(Clone, Copy)]
struct Candidates<'a> {
    view: &'a ClusterView,
    backends: u64,
}

impl Proxy {
    /// The load counts from now, so that calls that arrive together spread out.
    pub fn route(&self, call: &Call, wish: PickConstraints<'_>) -> Option<InFlightGuard> {
        let (view, now) = (self.view(), Instant::now());
        let able = Candidates::able(&view, call);
        let mut set = able.filter(|target| !wish.not.contains(&target.backend.id));
        if let Some(rule) = call.routing_rule() {
            set = set.prefer(|target| is_named(target, rule));
        }
        if let Caller::Token(token) = call.caller {
            let tokens = self.tokens.borrow();
            set =
                set.prefer(|target| tokens.standing(token, target.backend.id, now) != TokenStatus::Rejected);
        }
        if let (Some(cursor), Some(resource)) = (wish.cursor, call.info.resource()) {
            set = set
                .prefer(|target| target.state().caches.floor(&resource).is_none_or(|floor| floor <= cursor));
        }
        let index = match view.snapshot.config.balance.mode {
            Mode::Source => {
                pick::by_source(call.client.address.ip(), set.iter().map(|(i, t)| (i, t.backend.name_hash)))?
            }
            // A rule's backends must not become the home of all the client's other requests.
            Mode::Connection if !wish.rebalancing && call.routing_rule().is_none() => {
                self.home(call, able, set, now)?
            }
            Mode::Request | Mode::Connection => self.least_busy(call, set, now)?,
        };
        let target = view.targets[index].clone();
        Some(if call.info.kind == RequestKind::Watch {
            InFlightGuard::watch(target)
        } else {
            InFlightGuard::request(target)
        })
    }

    /// The backends that could take this call now.
    pub fn able_targets(&self, call: &Call) -> Vec<Rc<BackendHandle>> {
        let view = self.view();
        Candidates::able(&view, call).iter().map(|(index, _)| view.targets[index].clone()).collect()
    }

    fn least_busy(&self, call: &Call, set: Candidates<'_>, now: Instant) -> Option<usize> {
        // Two releases differ in discovery and in fields, and a client should not see them by turns.
        let pinned = call.client.release.get();
        let set = set.prefer(|target| pinned.is_none() || target.state().release() == pinned);
        let load = |target: &BackendHandle| match call.info.kind {
            RequestKind::Watch => target.backend.watches() as u64,
            _ => target.in_flight(),
        };
        let index = self.least_loaded(set, load, call.info.kind != RequestKind::Watch, now)?;
        let release = set.view.targets[index].state().release();
        if Candidates::all(set.view).filter(|t| t.state().usable && t.state().release() == pinned).backends
            == 0
        {
            call.client.release.set(release);
        }
        Some(index)
    }

    /// A client keeps its home for as long as that is `able`, even if one call has to go elsewhere.
    fn home(&self, call: &Call, able: Candidates<'_>, set: Candidates<'_>, now: Instant) -> Option<usize> {
        let handle = &call.client.handle;
        let is_home = |target: &BackendHandle| target.backend.id == handle.home();
        if able.filter(is_home).backends == 0 {
            let index =
                self.least_loaded(set, |target| target.backend.pinned_load.load(Relaxed), false, now)?;
            handle.pin_to(&set.view.targets[index].backend);
        }
        set.filter(is_home).iter().map(|(index, _)| index).next().or_else(|| self.least_busy(call, set, now))
    }

    fn least_loaded(
        &self,
        set: Candidates<'_>,
        load: impl Fn(&BackendHandle) -> u64,
        takes_turn: bool,
        now: Instant,
    ) -> Option<usize> {
        let period = set.view.snapshot.config.balance.slow_start;
        let candidates = set.iter().map(|(index, target)| Candidate {
            index,
            load: load(target),
            last_turn: target.last_turn.get(),
            weight: target.state().joined.map_or(1.0, |joined| pick::slow_start(now - joined, period)),
        });
        let choice = pick::least_loaded(candidates, fastrand::f32())?;
        // Watches and homes are evened by their counts, and must not disturb the rotation of requests.
        for index in choice.passed_over.into_iter().chain([choice.chosen]).filter(|_| takes_turn) {
            self.turn.update(|turn| turn + 1);
            set.view.targets[index].last_turn.set(self.turn.get());
        }
        Some(choice.chosen)
    }
}

impl Call {
    fn routing_rule(&self) -> Option<&Rule> {
        Some(&self.grant.as_ref()?.route.as_ref()?.config)
    }
}

fn is_named(target: &BackendHandle, rule: &Rule) -> bool {
    rule.backends.contains(&target.backend.config.endpoint)
}

fn can_take(target: &BackendHandle, call: &Call) -> bool {
    match call.caller {
        Caller::Certificate(_) => target.state().accepts_all_callers(),
        Caller::Token(_) | Caller::Anonymous => target.state().usable,
    }
}

impl<'a> Candidates<'a> {
    fn all(view: &'a ClusterView) -> Self {
        Self { view, backends: u64::MAX }
    }

    /// The backends that can take the call, and that its rule does not forbid.
    fn able(view: &'a ClusterView, call: &Call) -> Self {
        let strict = call.routing_rule().filter(|rule| rule.fallback == Fallback::Refuse);
        Self::all(view)
            .filter(|target| can_take(target, call) && strict.is_none_or(|rule| is_named(target, rule)))
    }

    fn iter(self) -> impl Iterator<Item = (usize, &'a BackendHandle)> + Clone {
        let targets = self.view.targets.iter().map(Rc::as_ref).enumerate();
        targets.filter(move |(index, _)| self.backends >> index & 1 == 1)
    }

    fn filter(self, keep: impl Fn(&BackendHandle) -> bool) -> Self {
        Self {
            backends: self.iter().filter(|(_, target)| keep(target)).map(|(index, _)| 1 << index).sum(),
            ..self
        }
    }

    /// Narrows the set, unless that would leave nothing.
    fn prefer(self, keep: impl Fn(&BackendHandle) -> bool) -> Self {
        Some(self.filter(keep)).filter(|narrowed| narrowed.backends != 0).unwrap_or(self)
    }
}
