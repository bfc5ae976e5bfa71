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
    /// The pings that the backend has answered on the control thread's connection.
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
        // Workers call this for every read, and a load leaves the cache line shared.
        if !self.received.load(Relaxed) {
            self.received.store(true, Relaxed);
        }
    }
}

/// A silence is blamed on a backend, or on one connection, only if another has made this many round trips
/// during it. Fewer could be luck under overload, or the first to wake from a pause that all have shared.
pub const CONVINCING_PONGS: u64 = 4;
