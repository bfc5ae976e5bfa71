//! The signs that a backend is alive.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

/// The signs of life of one backend, which all threads share.
#[derive(Debug, Default)]
pub struct Heartbeat {
    pongs: AtomicU64,
    /// Whether any connection has received bytes since the control thread last looked.
    received: AtomicBool,
}

impl Heartbeat {
    /// Returns how many pings the backend has answered on the control thread's connection.
    pub fn pongs(&self) -> u64 {
        self.pongs.load(Relaxed)
    }

    pub fn note_pong(&self) {
        self.pongs.fetch_add(1, Relaxed);
        self.note_received();
    }

    /// Whether any connection has received bytes since the last call.
    pub fn take_received(&self) -> bool {
        self.received.swap(false, Relaxed)
    }

    pub fn note_received(&self) {
        // Workers call this for every read. Loading first avoids most stores, which would take the cache line away from
        // the other cores.
        if !self.received.load(Relaxed) {
            self.received.store(true, Relaxed);
        }
    }
}

/// A silent backend or connection is blamed only if another one has answered this many pings during the silence. Fewer
/// answers could be luck under overload, or could come from the first to recover from a pause that affected all.
pub const MIN_PONGS_TO_BLAME: u64 = 4;
