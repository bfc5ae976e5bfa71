//! Keeps one request from showing its client an older state than the client has seen, in `adaptive` mode.

use std::time::Duration;

use http::{StatusCode, response};
use tokio::time::Instant;

use crate::auth::Caller;
use crate::balance::BackendId;
use crate::balance::affinity::CallerKey;
use crate::cluster::{Backend, Hints, Question};
use crate::downstream::Call;
use crate::kube::api_resource::{ApiResource, ResourceKey};
use crate::kube::cache_use::CacheUse;
use crate::kube::responses;
use crate::kube::watch::WatchRequest;
use crate::limits::CountGuard;
use crate::routing::PickConstraints;

/// What one request has to do with its connection's view of the cluster.
pub struct OneView {
    cache_use: CacheUse,
    resource: Option<ResourceKey>,
    may_spread: bool,
    /// It keeps the connection at home while a change of policy, or discovery after one, is under way.
    policy_request: Option<CountGuard>,
    keeps_watch_at_home: bool,
    has_asked_home: bool,
    last_source: Option<BackendId>,
    preferred: Option<BackendId>,
    /// The backends that this request has waited for in vain.
    behind: Vec<BackendId>,
    waits: u8,
}

pub enum OnForbidden {
    PassOn,
    AskHome,
    KeepEarlierAnswer,
}

impl OneView {
    /// Counts the request towards its connection's load.
    pub fn begin(call: &Call, cache_use: CacheUse, now: Instant) -> Self {
        let resource = cache_use.resource(&call.info).map(|resource| ResourceKey::of(&resource));
        let mut affinity = call.client.handle.affinity();
        // A request that a rule routes has nothing to do with the connection's home.
        let is_unrouted = call.routing_rule().is_none();
        Self {
            cache_use,
            resource,
            policy_request: is_unrouted.then(|| affinity.begin_policy_request(cache_use, now)).flatten(),
            may_spread: is_unrouted && affinity.admit(caller_key(call), cache_use, resource, now),
            // A watch-list may leave too, because every release that serves one lets the gateway wait for its cache.
            keeps_watch_at_home: cache_use.is_read() && !WatchRequest::is_watch_list(&call.head.uri),
            has_asked_home: false,
            last_source: resource
                .filter(|_| cache_use.is_read())
                .and_then(|resource| affinity.seen.last_read_from(resource)),
            preferred: affinity.discovery_source(now).filter(|_| cache_use == CacheUse::Discovery),
            behind: Vec::new(),
            waits: 0,
        }
    }

    pub fn constrain<'a>(&'a self, constraints: PickConstraints<'a>) -> PickConstraints<'a> {
        PickConstraints {
            may_spread: self.may_spread,
            keeps_watch_at_home: self.keeps_watch_at_home,
            last_source: self.last_source,
            preferred: self.preferred,
            behind: &self.behind,
            ..constraints
        }
    }

    /// Returns the moment that the backend's cache has to reach before it gets the request. Returns `None` if it may get
    /// the request at once, which it also may if no better backend has been found.
    pub fn must_reach(&self, call: &Call, backend: BackendId, now: Instant) -> Option<Instant> {
        let is_worth_waiting =
            self.cache_use.is_read() && self.waits < MAX_WAITS && !self.behind.contains(&backend);
        let resource = self.resource.filter(|_| is_worth_waiting)?;
        call.client.handle.affinity().seen.must_reach(resource, backend, now)
    }

    /// Waits for the backend's cache. Returns false if the request should look for another backend. If the gateway cannot
    /// find out, the request goes ahead.
    pub async fn wait_for(
        &mut self,
        call: &Call,
        hints: &Hints,
        backend: BackendId,
        moment: Instant,
    ) -> bool {
        let Some(resource) = self.cache_use.resource(&call.info).as_ref().and_then(ApiResource::of) else {
            return true;
        };
        let is_behind =
            hints.ask(Question::HasReached { backend, resource, moment }, MAX_WAIT).await == Some(false);
        if is_behind {
            self.behind.push(backend);
            self.waits += 1;
        }
        if self.waits == MAX_WAITS {
            // The backend that answered the client's last read is the best that is left, because its cache only moves on.
            self.behind.retain(|behind| Some(*behind) != self.last_source);
        }
        !is_behind
    }

    /// Decides what becomes of a 403 from a backend other than the home, which may not have seen a change of policy that
    /// the home has. `is_first_answer` is false if the request is here because another backend has turned it away.
    pub fn on_forbidden(
        &mut self,
        call: &Call,
        backend: BackendId,
        is_first_answer: bool,
        now: Instant,
    ) -> OnForbidden {
        let affinity = call.client.handle.affinity();
        if affinity.home() == Some(backend) || call.routing_rule().is_some() {
            OnForbidden::PassOn
        } else if is_first_answer && call.info.is_read() && !self.has_asked_home {
            self.has_asked_home = true;
            self.may_spread = false;
            self.preferred = None;
            self.keeps_watch_at_home = true;
            OnForbidden::AskHome
        } else if !is_first_answer && affinity.has_written_policy(now) {
            OnForbidden::KeepEarlierAnswer
        } else {
            OnForbidden::PassOn
        }
    }

    /// Records what the response shows the client. `started` is when the backend was picked.
    pub fn end(&self, call: &Call, backend: &Backend, head: &response::Parts, started: Instant) {
        let is_forbidden = head.status == StatusCode::FORBIDDEN;
        // A cached read also shows that an object is absent.
        let shows_state =
            head.status.is_success() || head.status == StatusCode::NOT_FOUND && self.cache_use.is_read();
        let resource =
            self.resource.filter(|_| shows_state && !responses::is_aggregated(&call.info, &head.headers));
        if resource.is_none() && !is_forbidden && self.policy_request.is_none() {
            return;
        }
        let (mut affinity, now) = (call.client.handle.affinity(), Instant::now());
        match resource {
            Some(resource) if self.cache_use.is_read() => {
                affinity.seen.record_read(resource, backend.id, started, now)
            }
            Some(resource) => affinity.seen.record_write(resource, backend.id, now),
            None => {}
        }
        if self.cache_use == CacheUse::Discovery && resource.is_some() && call.routing_rule().is_none() {
            affinity.record_discovery(backend.id, now);
        }
        let has_written_policy = self.cache_use == CacheUse::PolicyWrite && resource.is_some();
        if has_written_policy || self.policy_request.is_some() {
            affinity.record_policy_write(now);
        }
        if is_forbidden {
            affinity.record_forbidden(caller_key(call), now);
        }
        // The backend that took a change of policy is the first to act on it, and one that is behind would keep each
        // further read waiting.
        let is_home_behind = affinity.home().is_some_and(|home| self.behind.contains(&home));
        if (has_written_policy || is_home_behind)
            && affinity.home() != Some(backend.id)
            && call.routing_rule().is_none()
        {
            affinity.set_home(backend.id);
            call.client.metrics().connection_moves.with_label_values(&["failover"]).inc();
        }
    }
}

/// A connection has one certificate at most, so only tokens need telling apart.
fn caller_key(call: &Call) -> CallerKey {
    CallerKey(if let Caller::Token(token) = call.caller { token.as_u64() } else { 0 })
}

/// A cache that is in step answers within a few milliseconds, or a tenth of a second at most.
const MAX_WAIT: Duration = Duration::from_secs(1);
/// When etcd is away, no cache can show that it has caught up, and a cached read must still be served.
const MAX_WAITS: u8 = 2;
