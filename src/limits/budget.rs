//! Bounds the memory for large request heads, for bodies that are kept for a replay, for incomplete watch events, and for
//! shared lists.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The whole gateway's memory limit for one purpose, in bytes.
#[derive(Debug, Default)]
pub struct Budget {
    limit: AtomicUsize,
    used: AtomicUsize,
}

/// One client connection's part of a budget: at most a quarter, so that it cannot take it all.
#[derive(Debug)]
pub struct Quota {
    budget: Arc<Budget>,
    used: Cell<usize>,
}

/// The bytes that one buffer has reserved. They are released on drop.
#[derive(Debug)]
pub struct Reservation {
    quota: Rc<Quota>,
    size: usize,
}

/// Bytes that belong to no one connection. They are released on drop, which may happen on any thread.
#[derive(Debug)]
pub struct Charge {
    budget: Arc<Budget>,
    size: usize,
}

impl Budget {
    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub fn charge(self: &Arc<Self>, size: usize) -> Option<Charge> {
        self.take(size).then(|| Charge { budget: self.clone(), size })
    }

    fn take(&self, amount: usize) -> bool {
        let within_limit = |used: usize| Some(used + amount).filter(|total| *total <= self.limit());
        self.used.fetch_update(Relaxed, Relaxed, within_limit).is_ok()
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.size, Relaxed);
    }
}

impl Quota {
    pub fn new(budget: Arc<Budget>) -> Rc<Self> {
        Rc::new(Self { budget, used: Cell::new(0) })
    }

    fn take(&self, amount: usize) -> bool {
        let granted = self.used.get() + amount <= self.budget.limit() / 4 && self.budget.take(amount);
        if granted {
            self.used.update(|used| used + amount);
        }
        granted
    }
}

impl Reservation {
    pub fn new(quota: &Rc<Quota>) -> Self {
        Self { quota: quota.clone(), size: 0 }
    }

    /// Grows by `amount`, unless that would exceed `max`, the client's quota or the budget. Returns whether it has
    /// grown.
    pub fn grow(&mut self, amount: usize, max: usize) -> bool {
        let size = self.size + amount;
        let due = size.saturating_sub(FREE) - self.size.saturating_sub(FREE);
        let granted = size <= max && (due == 0 || self.quota.take(due));
        if granted {
            self.size = size;
        }
        granted
    }

    pub fn release(&mut self) {
        let charged = std::mem::take(&mut self.size).saturating_sub(FREE);
        if charged > 0 {
            self.quota.used.update(|used| used - charged);
            self.quota.budget.used.fetch_sub(charged, Relaxed);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release();
    }
}

/// Each buffer gets this many bytes without being charged. That covers a Lease or a bookmark, so those never depend on
/// what other clients hold. It also means that most requests never touch the shared counter.
const FREE: usize = 16 * 1024;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_client_gets_a_quarter_and_everything_comes_back() {
        let budget = Arc::<Budget>::default();
        budget.set_limit(4000);
        let mut buffers: Vec<_> = (0..5).map(|_| Reservation::new(&Quota::new(budget.clone()))).collect();
        assert!(!buffers[0].grow(FREE + 1001, usize::MAX));
        let granted: Vec<_> = buffers.iter_mut().map(|buffer| buffer.grow(FREE + 1000, usize::MAX)).collect();
        assert_eq!(granted, [true, true, true, true, false]);
        assert!(buffers[4].grow(FREE, usize::MAX), "small buffers do not depend on the budget");
        drop(buffers);
        assert_eq!(budget.used(), 0);
    }
}
