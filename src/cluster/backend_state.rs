//! The state of one backend in a `ClusterSnapshot`.

use std::sync::Arc;

use tokio::time::Instant;

use super::backend::Backend;
use super::condition::Condition;
use super::eligibility::{Abandon, BackendHealth, Evidence};
use super::fault::{Faults, Severity};
use super::front_proxy_trust::FrontProxyTrust;
use super::watch_caches::WatchCaches;
use crate::kube::version::Release;

#[derive(Clone)]
pub struct BackendState {
    pub backend: Arc<Backend>,
    pub condition: Condition,
    pub since: Instant,
    pub evidence: Evidence,
    pub faults: Faults,
    /// Whether new requests may be sent to this backend.
    pub usable: bool,
    pub abandon: Abandon,
    /// The time at which the backend became usable, which begins its slow start. It is `None` if the backend has been
    /// usable since the gateway started. While the backend is unusable, a value only marks that a slow start is due.
    pub joined: Option<Instant>,
    /// The time at which the backend was removed from the config. It keeps serving until another backend can take over,
    /// or for `MAX_HANDOVER` at most.
    pub removed: Option<Instant>,
    /// Whether an operator has drained the backend.
    pub drained: bool,
    /// A counter that increases whenever the apiserver process may have been replaced.
    pub restarts: u64,
    /// Whether the backend's responses have headers that show that the request passed Priority and Fairness.
    pub marks_flow_control: bool,
    /// The proof that the backend accepts the front-proxy certificate, or the reason why there is none. Requests from
    /// certificate users need this proof.
    pub trust: Result<Arc<FrontProxyTrust>, NoTrust>,
    /// The release that the backend shows to anonymous callers. It is asked for only in `tokens-only` mode.
    pub public_release: Option<Release>,
    /// Whether the backend refuses `/readyz` to a gateway that has no credential. It then counts as ready if it answers.
    pub hides_readiness: bool,
    pub caches: Arc<WatchCaches>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoTrust {
    /// The front-proxy check has no result yet, and requests wait for one.
    #[error("it has yet to show that it accepts the gateway's credential")]
    Pending,
    #[error("{0}")]
    Refused(Arc<str>),
    /// The gateway is in `tokens-only` mode, so no caller needs the proof.
    #[error("the gateway has no credential")]
    NoCredential,
}

impl BackendState {
    pub fn new(backend: Arc<Backend>, now: Instant) -> Self {
        Self {
            backend,
            condition: Condition::Unknown,
            since: now,
            evidence: Evidence::default(),
            faults: Faults::default(),
            usable: false,
            abandon: Abandon::Nothing,
            joined: None,
            removed: None,
            drained: false,
            restarts: 0,
            marks_flow_control: false,
            trust: Err(NoTrust::Pending),
            public_release: None,
            hides_readiness: false,
            caches: Arc::default(),
        }
    }

    pub fn accepts_all_callers(&self) -> bool {
        self.usable && self.has_needed_trust()
    }

    /// Whether the backend has passed the front-proxy check, or needs none.
    pub fn has_needed_trust(&self) -> bool {
        matches!(self.trust, Ok(_) | Err(NoTrust::NoCredential))
    }

    /// Whether the backend accepts all callers and is responding. A silent backend can stay usable as a last resort,
    /// but it is not serving.
    pub fn is_serving(&self) -> bool {
        self.accepts_all_callers() && !self.is_silent()
    }

    pub fn is_ready(&self) -> bool {
        self.condition == Condition::Ready && !self.is_silent()
    }

    /// Whether the backend is usable and its last readiness probe succeeded, even if the response was late.
    pub(super) fn passes_probes(&self) -> bool {
        let answered_since = self.evidence.passed_at.is_some_and(|sent| self.since < sent);
        self.usable
            && (self.is_ready() || (self.condition == Condition::Slow && !self.is_silent() && answered_since))
    }

    /// Whether the backend has sent nothing for `health.timeout`, although it is not known to be down.
    pub fn is_silent(&self) -> bool {
        self.evidence.silent_since.is_some() && !matches!(self.condition, Condition::Down(_))
    }

    /// Whether the backend would be usable but for its faults. It can still take a request that all others have failed.
    pub fn is_out_for_faults(&self) -> bool {
        !self.usable && self.is_ready() && !self.drained && self.removed.is_none()
    }

    /// Whether open watches stay on this backend. One that is only slow or short of seats gets no new requests,
    /// but keeps its watches, because moving them would add to the load.
    pub fn keeps_its_watches(&self) -> bool {
        let is_only_slow = self.condition == Condition::Slow && self.abandon == Abandon::Nothing;
        let caches_work = || {
            !self
                .faults
                .iter()
                .any(|fault| fault.kind.may_silence_watches() && fault.severity() != Severity::None)
        };
        self.usable
            || (is_only_slow && !self.drained && self.removed.is_none() || self.is_out_for_faults())
                && caches_work()
    }

    /// Describes the backend's health in a sentence for an operator.
    pub fn describe(&self) -> String {
        match self.faults.worst() {
            _ if self.is_silent() => "it does not answer".into(),
            Some(fault) if self.is_ready() => fault.to_string(),
            _ if self.is_ready() && self.hides_readiness => "it answers".into(),
            _ => self.condition.to_string(),
        }
    }

    pub fn release(&self) -> Option<Release> {
        self.trust.as_ref().map_or(self.public_release, |trust| trust.check.release)
    }

    pub fn enter(&mut self, condition: Condition, now: Instant) {
        if condition.may_have_restarted() {
            // A restarted apiserver may have different flags, and its watch caches will hold no history.
            self.restarts += 1;
            if !matches!(self.trust, Err(NoTrust::NoCredential)) {
                self.trust = Err(NoTrust::Pending);
            }
            self.public_release = None;
            self.caches = Arc::default();
            self.faults.clear(now);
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
            severity: self.faults.severity(),
            drained: self.drained,
            accepts_front_proxy: self.has_needed_trust(),
            was_usable: self.usable,
        }
    }
}
