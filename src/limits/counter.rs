//! Counts what is open, with guards, so that a cancelled future cannot leave a count behind.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Debug, Default)]
pub struct Counter(Arc<AtomicUsize>);

/// Adds one to its counter until it is dropped.
#[derive(Debug)]
pub struct CountGuard(Counter);

impl Counter {
    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn increment(&self) -> CountGuard {
        self.0.fetch_add(1, Relaxed);
        CountGuard(self.clone())
    }
}

impl Drop for CountGuard {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}
