//! Owns the probes of all backends, and turns what they find into rosters.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::backend::Backend;
use super::backend_state::Member;
use super::probes;
use super::publisher::Board;
use super::snapshot::Roster;
use crate::config::{BackendConfig, Config, Endpoint, MOST_BACKENDS};
use crate::telemetry::Metrics;
use crate::tls::Pki;

/// It lives on the control thread, so that busy workers cannot delay a probe.
pub struct Cluster {
    board: Rc<Board>,
    discovered: RefCell<Vec<BackendConfig>>,
    /// By address, so that a backend which leaves the list while it is down comes back drained.
    drained: RefCell<Vec<Endpoint>>,
}

#[derive(Debug, thiserror::Error)]
pub enum DrainError {
    #[error("{0} is not a backend; the backends are {1}")]
    Unknown(Endpoint, String),
    #[error("{0} is the last backend that can serve, and every client would fail; --force drains it anyway")]
    Last(Endpoint),
}

impl Cluster {
    pub fn start(config: Arc<Config>, pki: Arc<Pki>, metrics: Arc<Metrics>) -> Self {
        let draft = Roster {
            config: config.clone(),
            pki: pki.clone(),
            members: Vec::new(),
            joins: 0,
            outages: 0,
            all_failing: None,
        };
        let published = watch::Sender::new(Arc::new(draft.clone()));
        let board = Board {
            draft: RefCell::new(draft),
            published,
            probes: RefCell::default(),
            metrics,
            epoch: Instant::now(),
        };
        let cluster =
            Self { board: Rc::new(board), discovered: RefCell::default(), drained: RefCell::default() };
        cluster.reconfigure(config, pki);
        cluster
    }

    pub fn roster(&self) -> watch::Receiver<Arc<Roster>> {
        self.board.published.subscribe()
    }

    /// To be called after every change of health too, even with the same list.
    pub fn set_discovered(&self, backends: Vec<BackendConfig>) {
        *self.discovered.borrow_mut() = backends;
        let (config, pki) = self.board.settings();
        self.reconfigure(config, pki);
    }

    pub fn drain(&self, endpoint: &Endpoint, force: bool) -> Result<(), DrainError> {
        let roster = self.board.published.borrow().clone();
        let (own, others): (Vec<_>, Vec<_>) =
            roster.members.iter().partition(|member| member.backend.config.endpoint == *endpoint);
        let relieves = |other: &&Member| other.takes_anyone() && other.is_ready() && other.removed.is_none();
        if own.is_empty() {
            return Err(self.unknown(endpoint));
        } else if own.iter().any(|member| member.usable) && !others.iter().any(relieves) && !force {
            return Err(DrainError::Last(endpoint.clone()));
        }
        self.set_drained(endpoint, true);
        Ok(())
    }

    pub fn undrain(&self, endpoint: &Endpoint) -> Result<(), DrainError> {
        let is_named = |member: &Member| member.backend.config.endpoint == *endpoint;
        if !self.drained.borrow().contains(endpoint)
            && !self.board.draft.borrow().members.iter().any(is_named)
        {
            return Err(self.unknown(endpoint));
        }
        self.set_drained(endpoint, false);
        Ok(())
    }

    fn set_drained(&self, endpoint: &Endpoint, drained: bool) {
        self.drained.borrow_mut().retain(|other| other != endpoint);
        self.drained.borrow_mut().extend(drained.then(|| endpoint.clone()));
        tracing::info!(backend = %endpoint, drained, "an operator has changed a backend's drain");
        let (config, pki) = self.board.settings();
        self.reconfigure(config, pki);
    }

    fn unknown(&self, endpoint: &Endpoint) -> DrainError {
        let draft = self.board.draft.borrow();
        let names: Vec<_> = draft.members.iter().map(|member| &*member.backend.name).collect();
        DrainError::Unknown(endpoint.clone(), names.join(", "))
    }

    /// Backends that stay keep their state and their connections.
    pub fn reconfigure(&self, config: Arc<Config>, pki: Arc<Pki>) {
        let board = &self.board;
        let mut draft = board.draft.borrow_mut();
        // The static list is the way to boot, and the way back if all that was discovered has gone.
        let mut backends = self.discovered.borrow().clone();
        // It may lead to any apiserver, so a drain alone must not bring it back.
        let is_well = |member: &Member| member.is_serving() || (member.drained && member.is_ready());
        if !draft.members.iter().any(|member| is_well(member) && backends.contains(&member.backend.config)) {
            let unlisted =
                |fixed: &&BackendConfig| backends.iter().all(|found| found.endpoint != fixed.endpoint);
            backends = config.backends.iter().filter(unlisted).chain(&backends).cloned().collect();
        }
        backends.truncate(MOST_BACKENDS);
        let is_new = !Arc::ptr_eq(&config, &draft.config) || !Arc::ptr_eq(&pki, &draft.pki);
        let (now, at_start) = (Instant::now(), draft.members.is_empty());
        for member in &mut draft.members {
            let stays = backends.contains(&member.backend.config);
            member.removed = if stays { None } else { member.removed.or(Some(now)) };
            if is_new {
                member.backend.vet_now.notify_one();
            }
        }
        for wanted in &backends {
            if draft.members.iter().all(|member| member.backend.config != *wanted) {
                let backend = Arc::new(Backend::new(wanted.clone(), &board.metrics));
                let mut tasks = JoinSet::new();
                tasks.spawn_local(probes::keep_probing(board.clone(), backend.clone()));
                tasks.spawn_local(probes::keep_checking_liveness(board.clone(), backend.clone()));
                tasks.spawn_local(probes::keep_resolving(board.clone(), backend.clone()));
                tasks.spawn_local(probes::keep_vetting(board.clone(), backend.clone()));
                board.probes.borrow_mut().insert(backend.id, tasks);
                draft
                    .members
                    .push(Member { joined: (!at_start).then_some(now), ..Member::new(backend, now) });
            }
        }
        for member in &mut draft.members {
            member.drained = self.drained.borrow().contains(&member.backend.config.endpoint);
            // So that it comes back with a slow start.
            member.joined = member.joined.or(member.drained.then_some(now));
        }
        // Those that are on their way out give way if there are too many.
        draft.members.sort_by_key(|member| member.removed.is_some());
        draft.members.truncate(MOST_BACKENDS);
        if pki.expiries.iter().all(|expiry| expiry.role != "sni") {
            // The only error is that there was no such series.
            let _ = board.metrics.certificate_expiry.remove_label_values(&["sni"]);
        }
        for expiry in &pki.expiries {
            board.metrics.certificate_expiry.with_label_values(&[expiry.role]).set(expiry.not_after);
        }
        (draft.config, draft.pki) = (config, pki);
        drop(draft);
        board.publish();
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.board.probes.take();
    }
}
