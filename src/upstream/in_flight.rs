//! Counts requests and watches against their backends, for the balancing.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use super::backend_handle::BackendHandle;

/// Counts a request or a watch against a backend for as long as it lives.
pub struct InFlightGuard {
    pub target: Rc<BackendHandle>,
    weight: Weight,
}

enum Weight {
    Request,
    Watch,
    Nothing,
}

impl InFlightGuard {
    pub fn request(target: Rc<BackendHandle>) -> Self {
        target.in_flight.update(|count| count + 1);
        target.backend.requests.fetch_add(1, Relaxed);
        Self::new(target, Weight::Request)
    }

    pub fn watch(target: Rc<BackendHandle>) -> Self {
        target.backend.metrics.watches.inc();
        Self::new(target, Weight::Watch)
    }

    /// For a call of the gateway's own, which must not sway the balancing.
    pub fn uncounted(target: Rc<BackendHandle>) -> Self {
        Self::new(target, Weight::Nothing)
    }

    fn new(target: Rc<BackendHandle>, weight: Weight) -> Self {
        target.backend.metrics.open_requests.inc();
        Self { target, weight }
    }

    /// Stops weighing on the balancing. A followed log says nothing about how busy its backend is.
    pub fn stop_counting(&mut self) {
        match std::mem::replace(&mut self.weight, Weight::Nothing) {
            Weight::Request => self.target.in_flight.update(|count| count - 1),
            Weight::Watch => self.target.backend.metrics.watches.dec(),
            Weight::Nothing => {}
        }
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        self.stop_counting();
        self.target.backend.metrics.open_requests.dec();
    }
}
