//! A map whose entries last only while someone holds them. It suits per-user locks and queues.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::hash::Hash;
use std::rc::{Rc, Weak};

pub struct WeakMap<K, V> {
    entries: RefCell<HashMap<K, Weak<V>>>,
    /// The size at which dead entries are next removed.
    sweep_at: Cell<usize>,
}

impl<K: Eq + Hash, V> WeakMap<K, V> {
    pub fn get_or_insert_with(&self, key: K, make: impl FnOnce() -> V) -> Rc<V> {
        let mut entries = self.entries.borrow_mut();
        if let Some(value) = entries.get(&key).and_then(Weak::upgrade) {
            return value;
        }
        if entries.len() >= self.sweep_at.get() {
            entries.retain(|_, value| value.upgrade().is_some());
            self.sweep_at.set(2 * entries.len() + 16);
            entries.shrink_to(self.sweep_at.get());
        }
        let value = Rc::new(make());
        entries.insert(key, Rc::downgrade(&value));
        value
    }
}

impl<K, V> Default for WeakMap<K, V> {
    fn default() -> Self {
        Self { entries: RefCell::default(), sweep_at: Cell::new(0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_shared_while_it_is_held_and_forgotten_afterwards() {
        let map = WeakMap::default();
        let held = map.get_or_insert_with(0, || "first");
        for key in 1..1000 {
            map.get_or_insert_with(key, || "brief");
        }
        assert!(Rc::ptr_eq(&held, &map.get_or_insert_with(0, || "second")));
        assert!(map.entries.borrow().len() < 20);
    }
}
