//! What the reports of all clusters say about the process.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use tokio::sync::Semaphore;

/// What the last reload could not take up, by the name of its cluster. `None` is for the config file as a whole, and for
/// the one cluster that has no name.
pub type Unapplied = BTreeMap<Option<String>, Vec<String>>;

pub struct ProcessState {
    pub draining: Cell<bool>,
    pub unapplied: RefCell<Unapplied>,
    /// The clusters' ledgers take turns on a few threads. Each thread has a heap of its own, and the runtime would start one
    /// for every ledger that is due.
    pub(super) ledger_threads: Semaphore,
}

impl Default for ProcessState {
    fn default() -> Self {
        Self { draining: Cell::default(), unapplied: RefCell::default(), ledger_threads: Semaphore::new(2) }
    }
}

impl ProcessState {
    pub(super) fn unreadiness(&self) -> Option<String> {
        self.draining.get().then(|| "shutting down".into())
    }

    pub(super) fn problems_of(&self, cluster: Option<&str>) -> Vec<String> {
        self.unapplied.borrow().get(&cluster.map(str::to_owned)).cloned().unwrap_or_default()
    }

    pub fn broken_clusters(&self) -> Vec<String> {
        self.unapplied.borrow().keys().flatten().cloned().collect()
    }
}
