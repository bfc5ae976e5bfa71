//! Counts each backend's open requests and watches, for load balancing.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use super::backend_handle::BackendHandle;

/// Counts a request or a watch against a backend for as long as it lives.
pub struct InFlightGuard {
    pub handle: Rc<BackendHandle>,
    weight: Weight,
}

enum Weight {
    Request,
    Watch,
    Nothing,
}

impl InFlightGuard {
    pub fn request(handle: Rc<BackendHandle>) -> Self {
        handle.in_flight.update(|count| count + 1);
        handle.backend.requests.fetch_add(1, Relaxed);
        Self::new(handle, Weight::Request)
    }

    pub fn watch(handle: Rc<BackendHandle>) -> Self {
        handle.backend.watches.fetch_add(1, Relaxed);
        handle.backend.metrics.watches.inc();
        Self::new(handle, Weight::Watch)
    }

    /// Creates a guard for one of the gateway's own calls, which must not affect load balancing.
    pub fn uncounted(handle: Rc<BackendHandle>) -> Self {
        Self::new(handle, Weight::Nothing)
    }

    fn new(handle: Rc<BackendHandle>, weight: Weight) -> Self {
        handle.backend.metrics.open_requests.inc();
        Self { handle, weight }
    }

    /// Stops counting the request for load balancing. A followed log, for example, says nothing about how busy its
    /// backend is.
    pub fn stop_counting(&mut self) {
        match std::mem::replace(&mut self.weight, Weight::Nothing) {
            Weight::Request => self.handle.in_flight.update(|count| count - 1),
            Weight::Watch => {
                self.handle.backend.watches.fetch_sub(1, Relaxed);
                self.handle.backend.metrics.watches.dec();
            }
            Weight::Nothing => {}
        }
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        self.stop_counting();
        self.handle.backend.metrics.open_requests.dec();
    }
}
