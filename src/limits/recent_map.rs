//! A map that forgets what has not been written lately, so that clients cannot make it grow without bound.

use std::collections::HashMap;
use std::hash::Hash;

/// The map keeps two generations of at most `MAX` entries each.
pub struct RecentMap<K, V, const MAX: usize> {
    newer: HashMap<K, V>,
    older: HashMap<K, V>,
}

impl<K: Eq + Hash, V, const MAX: usize> RecentMap<K, V, MAX> {
    pub fn get(&self, key: &K) -> Option<&V> {
        self.newer.get(key).or_else(|| self.older.get(key))
    }

    pub fn insert(&mut self, key: K, value: V) {
        if self.is_full() {
            self.rotate();
        }
        self.newer.insert(key, value);
    }

    /// Whether the next insertion would drop the older generation.
    pub fn is_full(&self) -> bool {
        self.newer.len() >= MAX
    }

    /// Drops the older generation.
    pub fn rotate(&mut self) {
        self.older = std::mem::take(&mut self.newer);
    }
}

impl<K, V, const MAX: usize> Default for RecentMap<K, V, MAX> {
    fn default() -> Self {
        Self { newer: HashMap::new(), older: HashMap::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_leaves_only_the_last_two_generations() {
        let mut recent = RecentMap::<_, _, 3>::default();
        (0..11).for_each(|key| recent.insert(key, ()));
        assert!((0..11).filter(|key| recent.get(key).is_some()).eq(6..11));
    }
}
