//! One backend in a snapshot.

use std::sync::Arc;

use tokio::time::Instant;

use super::backend::Backend;
use super::condition::Condition;
use super::eligibility::{Abandon, BackendHealth, Evidence};
use super::front_proxy_trust::FrontProxyTrust;
use super::watch_caches::WatchCaches;
use crate::kube::version::Release;

#[derive(Clone)]
pub struct BackendState {
    pub backend: Arc<Backend>,
    pub condition: Condition,
    pub since: Instant,
    pub evidence: Evidence,
    /// Whether requests go here.
    pub usable: bool,
    pub abandon: Abandon,
    /// When it became usable, unless it has been since the gateway started.
    pub joined: Option<Instant>,
    /// When it was taken out of the config. It serves on until another backend can.
    pub removed: Option<Instant>,
    /// Whether an operator has taken it out of use.
    pub drained: bool,
    /// Goes up whenever another process may have taken the backend's place.
    pub restarts: u64,
    /// Whether its answers show that they passed Priority and Fairness.
    pub marks_flow_control: bool,
    /// The key to the front-proxy lane, or why that lane is closed.
    pub trust: Result<Arc<FrontProxyTrust>, NoTrust>,
    pub caches: Arc<WatchCaches>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoTrust {
    /// The check has had no answer yet, and requests wait for it.
    #[error("it has yet to show that it accepts the gateway's front-proxy certificate")]
    Pending,
    #[error("{0}")]
    Refused(Arc<str>),
}

impl BackendState {
    pub fn new(backend: Arc<Backend>, now: Instant) -> Self {
        Self {
            backend,
            condition: Condition::Unknown,
            since: now,
            evidence: Evidence::default(),
            usable: false,
            abandon: Abandon::Nothing,
            joined: None,
            removed: None,
            drained: false,
            restarts: 0,
            marks_flow_control: false,
            trust: Err(NoTrust::Pending),
            caches: Arc::default(),
        }
    }

    pub fn accepts_all_callers(&self) -> bool {
        self.usable && self.trust.is_ok()
    }

    /// Whether it is in use for any caller, and not just waited for.
    pub fn is_serving(&self) -> bool {
        self.accepts_all_callers() && !self.is_silent()
    }

    pub fn is_ready(&self) -> bool {
        self.condition == Condition::Ready && !self.is_silent()
    }

    /// Whether it is in use and its last answer to a probe was good, however late.
    pub(super) fn passes(&self) -> bool {
        let answered_since = self.evidence.passed_at.is_some_and(|sent| self.since < sent);
        self.usable
            && (self.is_ready() || (self.condition == Condition::Slow && !self.is_silent() && answered_since))
    }

    /// Whether it takes connections, and nothing has come from it for `health.timeout`.
    pub fn is_silent(&self) -> bool {
        self.evidence.silent_since.is_some() && !matches!(self.condition, Condition::Down(_))
    }

    /// A backend that is only slow gets no new requests, but moving its watches would add to the load.
    pub fn keeps_its_watches(&self) -> bool {
        let is_only_slow = self.condition == Condition::Slow && self.abandon == Abandon::Nothing;
        self.usable || (is_only_slow && !self.drained && self.removed.is_none())
    }

    /// Its health, as a sentence for an operator.
    pub fn describe(&self) -> String {
        if self.is_silent() { "it does not answer".into() } else { self.condition.to_string() }
    }

    pub fn release(&self) -> Option<Release> {
        self.trust.as_ref().ok()?.check.release
    }

    pub fn enter(&mut self, condition: Condition, now: Instant) {
        if condition.may_hide_a_restart() {
            // The next process may have other flags, and its caches will hold no history.
            self.restarts += 1;
            self.trust = Err(NoTrust::Pending);
            self.caches = Arc::default();
            self.evidence.passed_at = None;
        }
        if std::mem::discriminant(&condition) != std::mem::discriminant(&self.condition) {
            self.since = now;
        }
        self.condition = condition;
    }

    pub(super) fn health(&self) -> BackendHealth<'_> {
        BackendHealth {
            condition: &self.condition,
            since: self.since,
            evidence: self.evidence,
            drained: self.drained,
            accepts_front_proxy: self.trust.is_ok(),
            was_usable: self.usable,
        }
    }
}
