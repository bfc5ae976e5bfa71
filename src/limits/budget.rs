//! Bounds the memory for large request heads, for bodies that are kept for a replay, for incomplete watch events, and for
//! shared lists.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::counter::{CountGuard, Counter};
use super::share::Share;

/// The limit for one purpose, of the whole gateway or of one cluster. It counts bytes, or connections.
#[derive(Debug, Default)]
pub struct Budget {
    limit: AtomicUsize,
    used: AtomicUsize,
    parts: Counter,
    /// The number of parts that hold anything.
    holders: AtomicUsize,
    /// The gateway's budget, if this is a cluster's part of it.
    whole: Option<(Arc<Budget>, CountGuard)>,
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
    pub fn new_part(self: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self { whole: Some((self.clone(), self.parts.increment())), ..Self::default() })
    }

    /// Returns the number of parts among which the whole is divided at present. Those that hold nothing count as one, so
    /// that hundreds of idle clusters do not shrink the part of a busy one.
    pub fn sharers(&self) -> usize {
        let Some((whole, _)) = &self.whole else { return 1 };
        let with_this = whole.holders.load(Relaxed).saturating_add(usize::from(self.used() == 0));
        whole.parts.get().min(with_this.saturating_add(1))
    }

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
        let allowance = self.whole.as_ref().map_or(self.limit(), |(whole, _)| {
            let (used_by_others, clusters) = (whole.used().saturating_sub(self.used()), self.sharers());
            Share { own_limit: self.limit(), total_limit: whole.limit(), used_by_others, clusters }
                .allowance()
        });
        let add = |used: usize| Some(used + amount).filter(|total| *total <= allowance);
        let whole = self.whole.as_ref().map(|(whole, _)| whole);
        if whole.is_some_and(|whole| !whole.take(amount)) {
            return false;
        }
        let before = self.used.fetch_update(Relaxed, Relaxed, add);
        match (whole, before) {
            (Some(whole), Ok(0)) if amount > 0 => drop(whole.holders.fetch_add(1, Relaxed)),
            (Some(whole), Err(_)) => whole.give_back(amount),
            _ => {}
        }
        before.is_ok()
    }

    fn give_back(&self, amount: usize) {
        let before = self.used.fetch_sub(amount, Relaxed);
        if let Some((whole, _)) = &self.whole {
            whole.give_back(amount);
            if amount > 0 && before == amount {
                whole.holders.fetch_sub(1, Relaxed);
            }
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.give_back(self.size);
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
            self.quota.budget.give_back(charged);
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

    #[test]
    fn a_part_that_takes_all_it_can_leaves_room_for_another() {
        let whole = Arc::<Budget>::default();
        let parts = [whole.new_part(), whole.new_part()];
        for budget in parts.iter().chain([&whole]) {
            budget.set_limit(100);
        }
        let charges = parts.each_ref().map(|part| Vec::from_iter(std::iter::from_fn(|| part.charge(1))));
        assert_eq!(charges.each_ref().map(Vec::len), [75, 25]);
        drop(charges);
        assert_eq!([whole.used(), parts[0].used(), parts[1].used()], [0; 3]);
    }

    #[test]
    fn idle_parts_do_not_shrink_what_a_flood_leaves_to_a_busy_one() {
        let whole = Arc::<Budget>::default();
        let parts: Vec<_> = (0..500).map(|_| whole.new_part()).collect();
        parts.iter().chain([&whole]).for_each(|budget| budget.set_limit(1000));
        let fill = |part: &Arc<Budget>| Vec::from_iter(std::iter::from_fn(|| part.charge(1)));
        for _ in 0..2 {
            let (flood, busy) = (fill(&parts[0]), fill(&parts[1]));
            assert_eq!([flood.len(), busy.len(), whole.used()], [750, 250, 1000]);
        }
        assert_eq!([whole.used(), whole.holders.load(Relaxed)], [0, 0]);
    }
}
