//! Collects what the probes find, and publishes it to the workers as snapshots.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::backend::Backend;
use super::backend_state::BackendState;
use super::fault::FaultKind;
use super::snapshot::ClusterSnapshot;
use crate::balance::BackendId;
use crate::config::ClusterConfig;
use crate::telemetry::Metrics;
use crate::tls::Pki;

/// Holds the draft snapshot that the probes update, and the channel on which it is published.
pub struct SnapshotPublisher {
    pub(super) draft: RefCell<ClusterSnapshot>,
    pub(super) published: watch::Sender<Arc<ClusterSnapshot>>,
    pub(super) probes: RefCell<HashMap<BackendId, JoinSet<()>>>,
    pub(super) metrics: Arc<Metrics>,
    /// The origin of the probe schedule. All backends are probed at the same moments, so that a shared fault appears on
    /// all of them at once.
    pub epoch: Instant,
    /// A random shift of the schedule while the cluster is idle, so that hundreds of clusters are not probed at once.
    pub idle_phase: Duration,
}

impl SnapshotPublisher {
    pub fn settings(&self) -> (Arc<ClusterConfig>, Arc<Pki>) {
        let draft = self.draft.borrow();
        (draft.config.clone(), draft.pki.clone())
    }

    pub fn state_of(&self, backend: &Backend) -> Option<BackendState> {
        self.update_backend(backend, |state| state.clone())
    }

    pub fn probe_others(&self, backend: &Backend) {
        for other in self.draft.borrow().backends.iter().filter(|other| other.backend.id != backend.id) {
            other.backend.probe_now.notify_one();
        }
    }

    /// Applies `change` to the backend's state in the draft. Workers see the change after the next `publish`.
    pub fn update_backend<T>(
        &self,
        backend: &Backend,
        change: impl FnOnce(&mut BackendState) -> T,
    ) -> Option<T> {
        self.draft.borrow_mut().backends.iter_mut().find(|state| state.backend.id == backend.id).map(change)
    }

    /// Publishes the draft, unless nothing has changed, because a new snapshot can wake every watch.
    pub fn publish(&self) {
        let before = self.published.borrow().clone();
        let mut draft = self.draft.borrow_mut();
        draft.update_eligibility(&before, Instant::now());
        if is_same(&draft, &before) {
            return;
        }
        for gone in
            before.backends.iter().map(|state| &state.backend).filter(|b| draft.state_of(b.id).is_none())
        {
            tracing::info!(cluster = self.metrics.cluster(), backend = &*gone.name, "backend removed");
            self.probes.borrow_mut().remove(&gone.id);
            // A backend that was replaced only to change its `serverName` keeps its metric series.
            if draft.backends.iter().all(|state| state.backend.name != gone.name) {
                self.metrics.forget_backend(&gone.name, &FaultKind::ALL.map(FaultKind::as_str));
            }
        }
        for state in &draft.backends {
            if let Some(earlier) = before.state_of(state.backend.id) {
                report_change(earlier, state);
            }
            state.backend.metrics.ready.set(state.is_ready().into());
            state.backend.metrics.drained.set(state.drained.into());
            state.backend.metrics.front_proxy.set(state.has_needed_trust().into());
            for kind in FaultKind::ALL {
                let has_fault = state.faults.iter().any(|fault| fault.kind == kind);
                self.metrics
                    .backend_fault
                    .with_label_values(&[&*state.backend.name, kind.as_str()])
                    .set(has_fault.into());
            }
        }
        if draft.is_failing_open() && !before.is_failing_open() {
            tracing::warn!(
                cluster = self.metrics.cluster(),
                "no backend is ready; serving from those that still answer"
            );
        }
        self.published.send_replace(Arc::new(draft.clone()));
    }
}

fn report_change(before: &BackendState, after: &BackendState) {
    let (cluster, backend) = (after.backend.cluster(), &*after.backend.name);
    if after.is_silent() && !before.is_silent() {
        tracing::warn!(cluster, backend, "backend does not answer");
    }
    for fault in after.faults.iter().filter(|fault| before.faults.get(&fault.comparison).is_none()) {
        tracing::warn!(
            cluster,
            backend,
            reason = fault.to_string().as_str(),
            "backend is worse than the others"
        );
    }
    if after.faults.is_empty() && !before.faults.is_empty() && after.is_ready() {
        tracing::info!(cluster, backend, "backend is as good as the others again");
    }
    if before.usable && !after.usable && !after.drained {
        after.backend.metrics.ejections.inc();
        tracing::warn!(cluster, backend, reason = after.describe().as_str(), "backend is out of use");
    }
}

fn is_same(a: &ClusterSnapshot, b: &ClusterSnapshot) -> bool {
    let same_state = |(a, b): (&BackendState, &BackendState)| {
        (a.backend.id, &a.condition, a.usable, a.drained, a.marks_flow_control)
            == (b.backend.id, &b.condition, b.usable, b.drained, b.marks_flow_control)
            && (a.abandon, a.is_silent(), &a.faults) == (b.abandon, b.is_silent(), &b.faults)
            && (a.public_release, a.hides_readiness) == (b.public_release, b.hides_readiness)
            && a.trust.as_ref().map(Arc::as_ptr) == b.trust.as_ref().map(Arc::as_ptr)
    };
    Arc::ptr_eq(&a.config, &b.config)
        && Arc::ptr_eq(&a.pki, &b.pki)
        && a.is_idle == b.is_idle
        && a.blocks.is_same(&b.blocks)
        && a.backends.len() == b.backends.len()
        && a.backends.iter().zip(&b.backends).all(same_state)
}
