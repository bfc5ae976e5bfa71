//! One worker's copy of the cluster's snapshot.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::{Notify, watch};

use super::backend_handle::BackendHandle;
use crate::auth::StripList;
use crate::cluster::ClusterSnapshot;

/// A snapshot, with this worker's handle for each backend in it.
pub struct ClusterView {
    pub snapshot: Arc<ClusterSnapshot>,
    pub handles: Vec<Rc<BackendHandle>>,
    /// The identity headers that are removed from token and anonymous requests.
    pub strip: StripList,
}

/// Holds the worker's latest view. Reading it takes no lock.
pub struct CurrentView {
    snapshots: RefCell<watch::Receiver<Arc<ClusterSnapshot>>>,
    view: RefCell<Rc<ClusterView>>,
    changed: Notify,
}

impl CurrentView {
    pub fn new(mut snapshots: watch::Receiver<Arc<ClusterSnapshot>>) -> Rc<Self> {
        let view = ClusterView::new(snapshots.borrow_and_update().clone(), &[]);
        Rc::new(Self {
            snapshots: RefCell::new(snapshots),
            view: RefCell::new(Rc::new(view)),
            changed: Notify::new(),
        })
    }

    pub fn get(&self) -> Rc<ClusterView> {
        self.view.borrow().clone()
    }

    pub fn snapshot(&self) -> Arc<ClusterSnapshot> {
        self.view.borrow().snapshot.clone()
    }

    /// Switches to the new snapshot, if there is one, and returns the previous snapshot.
    pub fn update(&self) -> Option<Arc<ClusterSnapshot>> {
        if !self.snapshots.borrow().has_changed().unwrap_or(false) {
            return None;
        }
        let (old, snapshot) = (self.get(), self.snapshots.borrow_mut().borrow_and_update().clone());
        for handle in &old.handles {
            handle.update(&snapshot);
        }
        *self.view.borrow_mut() = Rc::new(ClusterView::new(snapshot, &old.handles));
        self.changed.notify_waiters();
        Some(old.snapshot.clone())
    }

    pub async fn changed(&self) {
        self.changed.notified().await;
    }
}

impl ClusterView {
    fn new(snapshot: Arc<ClusterSnapshot>, known: &[Rc<BackendHandle>]) -> Self {
        let handles = snapshot.backends.iter().map(|state| {
            known.iter().find(|handle| handle.backend.id == state.backend.id).cloned().unwrap_or_else(|| {
                let handle = BackendHandle::new(state, &snapshot);
                handle.update(&snapshot);
                handle
            })
        });
        Self {
            handles: handles.collect(),
            strip: StripList::default().with_configured(&snapshot.config.identity),
            snapshot,
        }
    }
}
