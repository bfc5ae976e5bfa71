//! Collects what the probes find, and publishes it to the workers as snapshots.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::backend::Backend;
use super::backend_state::Member;
use super::snapshot::Roster;
use crate::balance::BackendId;
use crate::config::Config;
use crate::telemetry::Metrics;
use crate::tls::Pki;

/// Where probes write their findings.
pub struct Board {
    pub(super) draft: RefCell<Roster>,
    pub(super) published: watch::Sender<Arc<Roster>>,
    pub(super) probes: RefCell<HashMap<BackendId, JoinSet<()>>>,
    pub(super) metrics: Arc<Metrics>,
    /// Probes of all backends fall on one grid from here, so that a common fault shows on all at once.
    pub epoch: Instant,
}

impl Board {
    pub fn settings(&self) -> (Arc<Config>, Arc<Pki>) {
        let draft = self.draft.borrow();
        (draft.config.clone(), draft.pki.clone())
    }

    pub fn member(&self, backend: &Backend) -> Option<Member> {
        self.amend(backend, |member| member.clone())
    }

    pub fn probe_others(&self, backend: &Backend) {
        for other in self.draft.borrow().members.iter().filter(|other| other.backend.id != backend.id) {
            other.backend.probe_now.notify_one();
        }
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
        for gone in
            before.members.iter().map(|member| &member.backend).filter(|b| draft.member(b.id).is_none())
        {
            tracing::info!(backend = &*gone.name, "backend removed");
            self.probes.borrow_mut().remove(&gone.id);
            // A backend that only has a new `serverName` keeps its series.
            if draft.members.iter().all(|member| member.backend.name != gone.name) {
                self.metrics.forget_backend(&gone.name);
            }
        }
        for member in &draft.members {
            if let Some(earlier) = before.member(member.backend.id) {
                report_change(earlier, member);
            }
            member.backend.metrics.ready.set(member.is_ready().into());
            member.backend.metrics.drained.set(member.drained.into());
            member.backend.metrics.front_proxy.set(member.pass.is_ok().into());
        }
        if draft.is_failing_open() && !before.is_failing_open() {
            tracing::warn!("no backend is ready; serving from those that still answer");
        }
        self.published.send_replace(Arc::new(draft.clone()));
    }
}

fn report_change(before: &Member, after: &Member) {
    let backend = &*after.backend.name;
    if after.is_silent() && !before.is_silent() {
        tracing::warn!(backend, "backend does not answer");
    }
    if before.usable && !after.usable && !after.drained {
        after.backend.metrics.ejections.inc();
        tracing::warn!(backend, reason = after.describe().as_str(), "backend is out of use");
    }
}

fn is_same(a: &Roster, b: &Roster) -> bool {
    let same_member = |(a, b): (&Member, &Member)| {
        (a.backend.id, &a.condition, a.usable, a.drained, a.marks_flow_control)
            == (b.backend.id, &b.condition, b.usable, b.drained, b.marks_flow_control)
            && (a.abandon, a.is_silent()) == (b.abandon, b.is_silent())
            && a.pass.as_ref().map(Arc::as_ptr) == b.pass.as_ref().map(Arc::as_ptr)
    };
    Arc::ptr_eq(&a.config, &b.config)
        && Arc::ptr_eq(&a.pki, &b.pki)
        && a.members.len() == b.members.len()
        && a.members.iter().zip(&b.members).all(same_member)
}
