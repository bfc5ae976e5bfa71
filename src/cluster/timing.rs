//! How fast one backend is, and how hard its busiest client presses it. All threads share this.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::balance::pressure::BusiestClient;

#[derive(Debug, Default)]
pub struct Timing {
    /// It is kept apart from the rest, because the request path reads it.
    is_in_step: AtomicBool,
    figures: Mutex<Figures>,
}

/// A figure is `None` while it has not been measured.
#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    /// The round trip of the last HTTP/2 PING.
    pub ping: Duration,
    /// How long the last `/readyz` took, until the guard takes that as a sample.
    pub new_probe: Option<Duration>,
    /// How long the gateway's own consistent list takes.
    pub latency: Option<Duration>,
    /// How far the backend's watch caches are behind etcd, at most.
    pub lag: Option<Duration>,
    pub busiest_client: Option<BusiestClient>,
}

impl Timing {
    /// Whether the backend's caches are known to be about as fresh as the best backend's.
    pub fn is_in_step(&self) -> bool {
        self.is_in_step.load(Relaxed)
    }

    /// Whether the backend has been measured, and is not in step.
    pub fn is_lagging(&self) -> bool {
        !self.is_in_step() && self.figures().lag.is_some()
    }

    pub fn set_in_step(&self, is_in_step: bool) {
        self.is_in_step.store(is_in_step, Relaxed);
    }

    pub fn figures(&self) -> MutexGuard<'_, Figures> {
        self.figures.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
