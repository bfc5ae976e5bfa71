//! Maintains the list of backends, and starts the probe tasks whose results become each `ClusterSnapshot`.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::backend::Backend;
use super::backend_state::{BackendState, NoTrust};
use super::hints::Hints;
use super::outliers::keep_detecting_outliers;
use super::probes;
use super::publisher::SnapshotPublisher;
use super::snapshot::ClusterSnapshot;
use crate::config::{BackendConfig, ClusterConfig, Endpoint, MAX_BACKENDS};
use crate::policy::{Blocks, Policy};
use crate::telemetry::Metrics;
use crate::tls::Pki;

/// The set of backends and their probes. It lives on the control thread, so that busy workers cannot delay a probe.
pub struct Cluster {
    publisher: Rc<SnapshotPublisher>,
    discovered: RefCell<Vec<BackendConfig>>,
    /// The drained backends. They are stored by address, so a backend that leaves the list while it is down is still
    /// drained when it returns.
    drained: watch::Sender<Vec<Endpoint>>,
    _outlier_detection: JoinSet<()>,
}

#[derive(Debug, thiserror::Error)]
pub enum DrainError {
    #[error("{0} is not a backend; the backends are {1}")]
    Unknown(Endpoint, String),
    #[error("{0} is the last backend that can serve, and every client would fail; --force drains it anyway")]
    Last(Endpoint),
}

impl Cluster {
    pub fn start(config: Arc<ClusterConfig>, pki: Arc<Pki>, metrics: Arc<Metrics>) -> Self {
        let (hints, hint_receivers) = Hints::channel();
        let draft = ClusterSnapshot {
            config: config.clone(),
            pki: pki.clone(),
            policy: Arc::new(Policy::new(&config.rules, &Policy::default())),
            blocks: Arc::default(),
            backends: Vec::new(),
            hints,
            is_idle: config.name.is_some(),
            joins: 0,
            outages: 0,
            all_failing_at: None,
        };
        let published = watch::Sender::new(Arc::new(draft.clone()));
        let publisher = Rc::new(SnapshotPublisher {
            draft: RefCell::new(draft),
            published,
            probes: RefCell::default(),
            metrics,
            epoch: Instant::now(),
            idle_phase: config.health.idle_interval.mul_f64(fastrand::f64()),
        });
        let mut outlier_detection = JoinSet::new();
        outlier_detection.spawn_local(keep_detecting_outliers(publisher.clone(), hint_receivers));
        let cluster = Self {
            publisher,
            _outlier_detection: outlier_detection,
            discovered: RefCell::default(),
            drained: watch::Sender::default(),
        };
        cluster.reconfigure(config, pki);
        cluster
    }

    pub fn snapshot(&self) -> watch::Receiver<Arc<ClusterSnapshot>> {
        self.publisher.published.subscribe()
    }

    /// Sets the discovered backends. Call it after every change of health too, even with the same list, because health
    /// decides whether the static backends are used.
    pub fn set_discovered(&self, backends: Vec<BackendConfig>) {
        *self.discovered.borrow_mut() = backends;
        let (config, pki) = self.publisher.settings();
        self.reconfigure(config, pki);
    }

    /// A cluster that gets a client is probed and checked at once.
    pub fn set_idle(&self, is_idle: bool) {
        let mut draft = self.publisher.draft.borrow_mut();
        draft.is_idle = is_idle;
        for state in &mut draft.backends {
            // An idle cluster's backends are not pinged, so nothing would end a silence that has been noted.
            state.evidence.silent_since = None;
            if !is_idle {
                state.backend.probe_now.notify_one();
                state.backend.check_front_proxy_now.notify_one();
            }
        }
        drop(draft);
        self.publisher.publish();
    }

    pub fn set_blocks(&self, blocks: Blocks) {
        self.publisher.draft.borrow_mut().blocks = Arc::new(blocks);
        self.publisher.publish();
    }

    pub fn drain(&self, endpoint: &Endpoint, force: bool) -> Result<(), DrainError> {
        let snapshot = self.publisher.published.borrow().clone();
        let (own, others): (Vec<_>, Vec<_>) =
            snapshot.backends.iter().partition(|state| state.backend.config.endpoint == *endpoint);
        let relieves = |other: &&BackendState| {
            other.accepts_all_callers() && other.is_ready() && other.removed.is_none()
        };
        if own.is_empty() {
            return Err(self.unknown(endpoint));
        } else if own.iter().any(|state| state.usable) && !others.iter().any(relieves) && !force {
            return Err(DrainError::Last(endpoint.clone()));
        }
        self.set_drained(endpoint, true);
        Ok(())
    }

    pub fn undrain(&self, endpoint: &Endpoint) -> Result<(), DrainError> {
        let is_named = |state: &BackendState| state.backend.config.endpoint == *endpoint;
        if !self.drained.borrow().contains(endpoint)
            && !self.publisher.draft.borrow().backends.iter().any(is_named)
        {
            return Err(self.unknown(endpoint));
        }
        self.set_drained(endpoint, false);
        Ok(())
    }

    pub fn drains(&self) -> watch::Receiver<Vec<Endpoint>> {
        self.drained.subscribe()
    }

    /// Replaces the drains with those of an earlier process.
    pub fn restore_drains(&self, mut drained: Vec<Endpoint>) {
        let (config, pki) = self.publisher.settings();
        let may_return = |endpoint: &Endpoint| {
            config.discovery.is_some() || config.backends.iter().any(|backend| backend.endpoint == *endpoint)
        };
        drained.retain(may_return);
        drained.sort();
        drained.dedup();
        for endpoint in drained.iter().filter(|endpoint| !self.drained.borrow().contains(endpoint)) {
            tracing::warn!(cluster = self.publisher.metrics.cluster(), backend = %endpoint, "backend stays drained, as it was before this process started");
        }
        self.drained.send_replace(drained);
        self.reconfigure(config, pki);
    }

    fn set_drained(&self, endpoint: &Endpoint, drained: bool) {
        self.drained.send_modify(|list| {
            list.retain(|other| other != endpoint);
            list.extend(drained.then(|| endpoint.clone()));
        });
        tracing::info!(cluster = self.publisher.metrics.cluster(), backend = %endpoint, drained, "an operator has drained or undrained a backend");
        let (config, pki) = self.publisher.settings();
        self.reconfigure(config, pki);
    }

    fn unknown(&self, endpoint: &Endpoint) -> DrainError {
        let draft = self.publisher.draft.borrow();
        let names: Vec<_> = draft.backends.iter().map(|state| &*state.backend.name).collect();
        DrainError::Unknown(endpoint.clone(), names.join(", "))
    }

    /// Applies a config and a set of keys. Backends that remain in the list keep their state and their connections.
    pub fn reconfigure(&self, config: Arc<ClusterConfig>, pki: Arc<Pki>) {
        let publisher = &self.publisher;
        let mut draft = publisher.draft.borrow_mut();
        // The static backends are used for bootstrapping, and as a fallback when no discovered backend is healthy.
        let mut backends = self.discovered.borrow().clone();
        // A static address may lead to any apiserver, including a drained one, so a drain alone must not trigger the
        // fallback.
        let is_well = |state: &BackendState| state.is_serving() || (state.drained && state.is_ready());
        if !draft.backends.iter().any(|state| is_well(state) && backends.contains(&state.backend.config)) {
            let unlisted =
                |fixed: &&BackendConfig| backends.iter().all(|found| found.endpoint != fixed.endpoint);
            backends = config.backends.iter().filter(unlisted).chain(&backends).cloned().collect();
        }
        backends.truncate(MAX_BACKENDS);
        let is_new = !Arc::ptr_eq(&config, &draft.config) || !Arc::ptr_eq(&pki, &draft.pki);
        let (now, at_start) = (Instant::now(), draft.backends.is_empty());
        for state in &mut draft.backends {
            let stays = backends.contains(&state.backend.config);
            state.removed = if stays { None } else { state.removed.or(Some(now)) };
            if is_new {
                state.backend.check_front_proxy_now.notify_one();
            }
        }
        for wanted in &backends {
            if draft.backends.iter().all(|state| state.backend.config != *wanted) {
                let backend = Arc::new(Backend::new(wanted.clone(), &publisher.metrics));
                let mut tasks = JoinSet::new();
                tasks.spawn_local(probes::keep_checking_readiness(publisher.clone(), backend.clone()));
                tasks.spawn_local(probes::keep_checking_liveness(publisher.clone(), backend.clone()));
                tasks.spawn_local(probes::keep_resolving(publisher.clone(), backend.clone()));
                let trust = if pki.assertion_method.is_some() {
                    tasks.spawn_local(probes::keep_checking_front_proxy(publisher.clone(), backend.clone()));
                    NoTrust::Pending
                } else {
                    tasks.spawn_local(probes::keep_reading_release(publisher.clone(), backend.clone()));
                    NoTrust::NoCredential
                };
                publisher.probes.borrow_mut().insert(backend.id, tasks);
                draft.backends.push(BackendState {
                    joined: (!at_start).then_some(now),
                    trust: Err(trust),
                    ..BackendState::new(backend, now)
                });
            }
        }
        for state in &mut draft.backends {
            state.drained = self.drained.borrow().contains(&state.backend.config.endpoint);
            // Setting `joined` gives a drained backend a slow start when it returns.
            state.joined = state.joined.or(state.drained.then_some(now));
        }
        // If there are too many backends, those that are being removed are dropped first.
        draft.backends.sort_by_key(|state| state.removed.is_some());
        draft.backends.truncate(MAX_BACKENDS);
        for gone in
            draft.pki.expiries.iter().filter(|old| pki.expiries.iter().all(|new| new.role != old.role))
        {
            // This fails only if the series does not exist.
            let _ = publisher.metrics.certificate_expiry.remove_label_values(&[gone.role]);
        }
        for expiry in &pki.expiries {
            publisher.metrics.certificate_expiry.with_label_values(&[expiry.role]).set(expiry.not_after);
        }
        if !Arc::ptr_eq(&config, &draft.config) {
            draft.policy = Arc::new(Policy::new(&config.rules, &draft.policy));
        }
        draft.config = config;
        draft.pki = pki;
        drop(draft);
        publisher.publish();
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.publisher.probes.take();
    }
}
