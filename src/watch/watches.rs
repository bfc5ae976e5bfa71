//! What the watches of one worker share.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use super::queues::BackendQueues;
use super::registry::Registry;
use crate::balance::BackendId;
use crate::cluster::ClusterSnapshot;
use crate::routing::{Router, Sender};
use crate::upstream::CurrentView;

pub struct Watches {
    pub registry: Registry,
    pub(super) view: Rc<CurrentView>,
    pub(super) router: Rc<Router>,
    pub(super) sender: Rc<Sender>,
    queues: RefCell<HashMap<BackendId, Rc<BackendQueues>>>,
}

impl Watches {
    pub fn new(view: Rc<CurrentView>, router: Rc<Router>, sender: Rc<Sender>) -> Rc<Self> {
        Rc::new(Self { registry: Registry::default(), view, router, sender, queues: RefCell::default() })
    }

    pub(super) fn queues(&self, backend: BackendId) -> Rc<BackendQueues> {
        self.queues.borrow_mut().entry(backend).or_default().clone()
    }

    /// This worker's share of a rate that holds for the whole gateway.
    pub(super) fn share_of(&self, per_second: u32) -> f64 {
        f64::from(per_second) / self.view.snapshot().config.process.workers as f64
    }

    /// When a backend fails, the watches on the others have nothing to do, and are not woken.
    pub fn cluster_changed(&self, before: &ClusterSnapshot) {
        let snapshot = self.view.snapshot();
        self.queues.borrow_mut().retain(|backend, _| snapshot.state_of(*backend).is_some());
        let concerns_all = snapshot.joins != before.joins
            || !Arc::ptr_eq(&snapshot.config, &before.config)
            || !snapshot.blocks.is_same(&before.blocks);
        let is_well =
            |backend| snapshot.state_of(backend).is_some_and(|state| state.usable && state.faults.is_empty());
        self.registry.notify(|backend| concerns_all || !is_well(backend));
    }
}
