//! Owns the probes of all backends, and turns what they find into rosters.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::watch;
use tokio::task::JoinSet;

use super::health::{self, Condition};
use super::{Backend, BackendId, Member, Roster};
use crate::config::Config;
use crate::telemetry::Metrics;
use crate::tls::Pki;

/// It lives on the control thread, so that busy workers cannot delay a probe.
pub struct Cluster {
    board: Rc<Board>,
    probes: HashMap<BackendId, JoinSet<()>>,
    metrics: Arc<Metrics>,
}

/// Where probes write their findings.
pub(super) struct Board {
    draft: RefCell<Roster>,
    published: watch::Sender<Arc<Roster>>,
    /// Probes of all backends fall on one grid from here, so that a common fault shows on all at once.
    pub epoch: Instant,
}

impl Cluster {
    pub fn start(config: Arc<Config>, pki: Arc<Pki>, metrics: Arc<Metrics>) -> Self {
        let draft =
            Roster { config: config.clone(), pki: pki.clone(), members: Vec::new(), joins: 0, outages: 0 };
        let published = watch::Sender::new(Arc::new(draft.clone()));
        let board = Rc::new(Board { draft: RefCell::new(draft), published, epoch: Instant::now() });
        let mut cluster = Self { board, probes: HashMap::new(), metrics };
        cluster.reconfigure(config, pki);
        cluster
    }

    pub fn roster(&self) -> watch::Receiver<Arc<Roster>> {
        self.board.published.subscribe()
    }

    /// Backends that stay keep their state and their connections.
    pub fn reconfigure(&mut self, config: Arc<Config>, pki: Arc<Pki>) {
        let mut draft = self.board.draft.borrow_mut();
        let (now, at_start) = (Instant::now(), draft.members.is_empty());
        for gone in draft.members.extract_if(.., |member| !config.backends.contains(&member.backend.config)) {
            tracing::info!(backend = &*gone.backend.name, "backend removed");
            self.probes.remove(&gone.backend.id);
            self.metrics.forget_backend(&gone.backend.name);
        }
        for wanted in &config.backends {
            match draft.members.iter().find(|member| member.backend.config == *wanted) {
                Some(member) => member.backend.vet_now.notify_one(),
                None => {
                    let backend = Arc::new(Backend::new(wanted.clone(), &self.metrics));
                    let tasks = self.probes.entry(backend.id).or_default();
                    tasks.spawn_local(health::keep_probing(self.board.clone(), backend.clone()));
                    tasks.spawn_local(health::keep_vetting(self.board.clone(), backend.clone()));
                    draft
                        .members
                        .push(Member { joined: (!at_start).then_some(now), ..Member::new(backend, now) });
                }
            }
        }
        for expiry in &pki.expiries {
            self.metrics.certificate_expiry.with_label_values(&[expiry.role]).set(expiry.not_after);
        }
        (draft.config, draft.pki) = (config, pki);
        drop(draft);
        self.board.publish();
    }
}

impl Board {
    pub fn settings(&self) -> (Arc<Config>, Arc<Pki>) {
        let draft = self.draft.borrow();
        (draft.config.clone(), draft.pki.clone())
    }

    pub fn member(&self, backend: &Backend) -> Option<Member> {
        self.amend(backend, |member| member.clone())
    }

    /// Workers see the change after the next `publish`.
    pub fn amend<T>(&self, backend: &Backend, change: impl FnOnce(&mut Member) -> T) -> Option<T> {
        self.draft.borrow_mut().members.iter_mut().find(|member| member.backend.id == backend.id).map(change)
    }

    /// Does nothing if nothing has changed, because a new roster wakes every watch.
    pub fn publish(&self) {
        let before = self.published.borrow().clone();
        let mut draft = self.draft.borrow_mut();
        draft.settle(&before, Instant::now());
        if is_same(&draft, &before) {
            return;
        }
        for member in &draft.members {
            member.backend.metrics.ready.set((member.condition == Condition::Ready).into());
            member.backend.metrics.front_proxy.set(member.pass.is_ok().into());
        }
        let failing_open =
            |roster: &Roster| roster.members.iter().any(|m| m.usable && m.condition != Condition::Ready);
        if failing_open(&draft) && !failing_open(&before) {
            tracing::warn!("no backend is ready; serving from those that still answer");
        }
        self.published.send_replace(Arc::new(draft.clone()));
    }
}

fn is_same(a: &Roster, b: &Roster) -> bool {
    let same_member = |(a, b): (&Member, &Member)| {
        (a.backend.id, &a.condition, a.usable, a.marks_flow_control)
            == (b.backend.id, &b.condition, b.usable, b.marks_flow_control)
            && a.pass.as_ref().map(Arc::as_ptr) == b.pass.as_ref().map(Arc::as_ptr)
    };
    Arc::ptr_eq(&a.config, &b.config)
        && Arc::ptr_eq(&a.pki, &b.pki)
        && a.members.len() == b.members.len()
        && a.members.iter().zip(&b.members).all(same_member)
}
