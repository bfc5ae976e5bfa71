//! The snapshot of the cluster that the control thread publishes to the workers.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::backend_state::{BackendState, NoTrust};
use super::condition::Condition;
use super::eligibility;
use super::hints::Hints;
use crate::balance::BackendId;
use crate::config::ClusterConfig;
use crate::policy::{Blocks, Policy};
use crate::tls::Pki;

/// The config, the keys and the state of every backend. A published snapshot never changes; a new one replaces it.
#[derive(Clone)]
pub struct ClusterSnapshot {
    pub config: Arc<ClusterConfig>,
    pub pki: Arc<Pki>,
    pub policy: Arc<Policy>,
    pub blocks: Arc<Blocks>,
    pub backends: Vec<BackendState>,
    pub hints: Hints,
    /// Whether this is a named cluster that has had no client for a while. It is then only probed, and seldom.
    pub is_idle: bool,
    /// A counter that increases whenever a backend becomes able to take watches.
    pub joins: u64,
    /// A counter that increases whenever the last usable backend is lost. etcd may have been restored from a backup
    /// during such an outage.
    pub outages: u64,
    /// The last moment at which backends were in use although none passed its probes.
    pub all_failing_at: Option<Instant>,
}

impl ClusterSnapshot {
    pub fn state_of(&self, id: BackendId) -> Option<&BackendState> {
        self.backends.iter().find(|state| state.backend.id == id)
    }

    /// Whether at least one backend can serve every kind of caller.
    pub fn can_serve(&self) -> bool {
        self.backends.iter().any(BackendState::accepts_all_callers)
    }

    /// Like `can_serve`, but also counts a usable backend whose front-proxy check is still pending. A slow backend is
    /// slow for all gateways, so it must not make one of them look unhealthy.
    pub fn can_serve_or_check_is_pending(&self) -> bool {
        self.backends.iter().any(|state| state.usable && !matches!(state.trust, Err(NoTrust::Refused(_))))
    }

    /// Whether every backend has been probed, and every usable one has passed the front-proxy check.
    pub fn is_settled(&self) -> bool {
        !self.backends.is_empty()
            && self.backends.iter().all(|state| {
                state.condition != Condition::Unknown && state.usable == state.accepts_all_callers()
            })
    }

    /// Like `is_settled`, but a check that has failed counts too, and so does a cluster with no backend.
    pub fn is_probed(&self) -> bool {
        let is_pending =
            |state: &BackendState| state.usable && !matches!(state.trust, Ok(_) | Err(NoTrust::Refused(_)));
        self.backends.iter().all(|state| state.condition != Condition::Unknown && !is_pending(state))
    }

    /// Whether the backends are compared. That takes reads as a member of `system:masters`.
    pub fn compares_backends(&self) -> bool {
        self.config.health.compare && self.may_act_as_admin() && !self.is_idle
    }

    fn may_act_as_admin(&self) -> bool {
        let mut checks = self.backends.iter().filter_map(|state| state.trust.as_ref().ok());
        self.pki.assertion_method.is_some() && checks.all(|trust| trust.check.may_act_as_admin)
    }

    /// Describes to an operator each check or feature that the identity mode does not allow.
    pub fn left_out(&self) -> Vec<String> {
        let (has_credential, mut sentences) = (self.pki.assertion_method.is_some(), Vec::new());
        if self.config.health.compare && !self.may_act_as_admin() {
            let why = if has_credential { "may not impersonate system:masters" } else { "has no credential" };
            sentences.push(format!(
                "The backends are not compared, so gray failures are not found, and a client that has moved may read from a cache that lags: the gateway {why}."
            ));
        }
        if !has_credential && self.config.replicas.share {
            sentences.push(
                "Blocks, drains and reports are not shared with other gateways, which takes a credential."
                    .into(),
            );
        }
        let hiding: Vec<_> = self
            .backends
            .iter()
            .filter(|state| state.hides_readiness)
            .map(|state| &*state.backend.name)
            .collect();
        if !hiding.is_empty() {
            sentences.push(format!(
                "The readiness of {} is not checked, because anonymous callers may not ask for /readyz.",
                hiding.join(", ")
            ));
        }
        if self.backends.iter().any(|state| state.hides_readiness && state.release().is_none()) {
            sentences.push(
                "The apiservers' release is unknown, so lists with a selector are not shared, and a client may meet two \
                 releases during an upgrade."
                    .into(),
            );
        }
        sentences
    }

    /// Explains to an operator why no backend can serve a caller.
    pub fn why_unavailable(&self) -> String {
        let reason_of = |state: &BackendState| match &state.trust {
            _ if state.drained => format!("{}: it is drained", state.backend.name),
            Err(reason) if state.usable => format!("{}: {reason}", state.backend.name),
            _ => format!("{}: {}", state.backend.name, state.describe()),
        };
        self.backends
            .iter()
            .filter(|state| !state.accepts_all_callers())
            .map(reason_of)
            .collect::<Vec<_>>()
            .join("; ")
    }

    /// Decides which backends are usable, drops removed backends that are no longer needed, and updates the counters.
    pub fn update_eligibility(&mut self, before: &Self, now: Instant) {
        let has_replacement = self.backends.iter().any(|state| state.removed.is_none() && state.is_serving());
        self.backends
            .retain(|state| state.removed.is_none_or(|at| !has_replacement && now - at < MAX_HANDOVER));
        let recovering = self.all_failing_at.is_some_and(|at| now - at < RECOVERY);
        let health: Vec<_> = self.backends.iter().map(BackendState::health).collect();
        let decisions = eligibility::decide(&health, recovering, now);
        for (state, decision) in self.backends.iter_mut().zip(decisions) {
            if !decision.usable && state.condition != Condition::Unknown {
                // Setting `joined` gives the backend a slow start when it returns.
                state.joined = state.joined.or(Some(now));
            } else if decision.usable && !state.usable && state.joined.is_some() {
                state.joined = Some(now);
            }
            (state.usable, state.abandon) = (decision.usable, decision.abandon);
            let earlier = before.state_of(state.backend.id);
            let served_callers = |state: &BackendState| (state.usable, state.accepts_all_callers());
            let serves_more_callers = served_callers(state) > earlier.map_or((false, false), served_callers);
            let has_fewer_faults =
                earlier.is_some_and(|earlier| earlier.faults.iter().count() > state.faults.iter().count());
            self.joins += u64::from(serves_more_callers || has_fewer_faults && state.usable);
        }
        if self.backends.iter().any(|state| state.usable)
            && !self.backends.iter().any(BackendState::passes_probes)
        {
            self.all_failing_at = Some(now);
        }
        let any_usable = |snapshot: &Self| snapshot.backends.iter().any(|state| state.usable);
        self.outages += u64::from(any_usable(before) && !any_usable(self));
    }

    /// Returns `usual`, or `health.idleInterval` if the cluster is idle and that is longer.
    pub fn pace(&self, usual: Duration) -> Duration {
        if self.is_idle { usual.max(self.config.health.idle_interval) } else { usual }
    }

    /// Whether backends are in use although none of them is ready.
    pub fn is_failing_open(&self) -> bool {
        let mut in_use = self.backends.iter().filter(|state| state.usable);
        in_use.clone().next().is_some() && !in_use.any(BackendState::is_ready)
    }
}

/// Returns when the cluster is idle, or when it is not. It never returns for a cluster that has been removed before that.
pub async fn until_idleness_is(is_idle: bool, snapshots: &watch::Receiver<Arc<ClusterSnapshot>>) {
    if snapshots.clone().wait_for(|snapshot| snapshot.is_idle == is_idle).await.is_err() {
        std::future::pending().await
    }
}

/// Runs `work` while the cluster has clients, and starts it anew each time that it stops being idle.
pub async fn while_active<T>(
    snapshots: &watch::Receiver<Arc<ClusterSnapshot>>,
    mut work: impl AsyncFnMut() -> T,
) -> T {
    loop {
        until_idleness_is(false, snapshots).await;
        tokio::select! {
            done = Box::pin(work()) => return done,
            () = until_idleness_is(true, snapshots) => {}
        }
    }
}

/// After a shared fault, backends may recover up to this long after one another.
const RECOVERY: Duration = Duration::from_secs(4);
const MAX_HANDOVER: Duration = Duration::from_secs(10);
