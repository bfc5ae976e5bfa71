//! Counts requests and watches against their backends, for the balancing.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use super::backend_handle::Target;

/// Counts a request or a watch against a backend for as long as it lives.
pub struct Load {
    pub target: Rc<Target>,
    share: Share,
}

enum Share {
    Request,
    Watch,
    Nothing,
}

impl Load {
    pub fn request(target: Rc<Target>) -> Self {
        target.in_flight.update(|count| count + 1);
        target.backend.requests.fetch_add(1, Relaxed);
        Self::new(target, Share::Request)
    }

    pub fn watch(target: Rc<Target>) -> Self {
        target.backend.metrics.watches.inc();
        Self::new(target, Share::Watch)
    }

    /// For a call of the gateway's own, which must not sway the balancing.
    pub fn weightless(target: Rc<Target>) -> Self {
        Self::new(target, Share::Nothing)
    }

    fn new(target: Rc<Target>, share: Share) -> Self {
        target.backend.metrics.open_requests.inc();
        Self { target, share }
    }

    /// Stops weighing on the balancing. A followed log says nothing about how busy its backend is.
    pub fn lift(&mut self) {
        match std::mem::replace(&mut self.share, Share::Nothing) {
            Share::Request => self.target.in_flight.update(|count| count - 1),
            Share::Watch => self.target.backend.metrics.watches.dec(),
            Share::Nothing => {}
        }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.lift();
        self.target.backend.metrics.open_requests.dec();
    }
}
