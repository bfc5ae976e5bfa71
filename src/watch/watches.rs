//! What the watches of one worker share.

use std::rc::Rc;
use std::sync::Arc;

use super::registry::Registry;
use crate::cluster::ClusterSnapshot;
use crate::routing::{Router, Sender};
use crate::upstream::CurrentView;

pub struct Watches {
    pub registry: Registry,
    pub(super) view: Rc<CurrentView>,
    pub(super) router: Rc<Router>,
    pub(super) sender: Rc<Sender>,
}

impl Watches {
    pub fn new(view: Rc<CurrentView>, router: Rc<Router>, sender: Rc<Sender>) -> Rc<Self> {
        Rc::new(Self { registry: Registry::default(), view, router, sender })
    }

    /// When a backend fails, the watches on the others have nothing to do, and are not woken.
    pub fn cluster_changed(&self, before: &ClusterSnapshot) {
        let snapshot = self.view.snapshot();
        let concerns_all = snapshot.joins != before.joins || !Arc::ptr_eq(&snapshot.config, &before.config);
        self.registry
            .nudge(|backend| concerns_all || !snapshot.state_of(backend).is_some_and(|state| state.usable));
    }
}
