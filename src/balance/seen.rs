//! Remembers which backend has shown a client connection each resource, so that no other shows it an older state.

use std::time::Duration;

use tokio::time::Instant;

use super::backend_id::BackendId;
use crate::kube::api_resource::ResourceKey;

/// The resources that one connection has lately read from a cache, or written.
#[derive(Clone, Debug, Default)]
pub struct SeenResources(Vec<Entry>);

#[derive(Clone, Copy, Debug)]
struct Entry {
    resource: ResourceKey,
    /// The backend that has sent the last response, and when that arrived.
    last: (BackendId, Instant),
    /// When another backend had last sent one, unless the cache of `last` is known to have passed that moment.
    before_last: Option<Instant>,
    /// The backend that has answered the last cached read, and when.
    last_read: Option<(BackendId, Instant)>,
}

impl SeenResources {
    /// Returns the moment that `backend`'s cache must have reached before it may answer a cached read. Returns `None` if
    /// it may answer at once.
    pub fn must_reach(&self, resource: ResourceKey, backend: BackendId, now: Instant) -> Option<Instant> {
        self.get(resource)?.last_from_other_than(backend).filter(|moment| now < *moment + MEMORY)
    }

    /// Returns the backend that has last answered a cached read or a write of the resource.
    pub fn last_backend(&self, resource: ResourceKey) -> Option<BackendId> {
        Some(self.get(resource)?.last.0)
    }

    pub fn last_read_from(&self, resource: ResourceKey) -> Option<BackendId> {
        Some(self.get(resource)?.last_read?.0)
    }

    pub fn has_read_since(&self, resource: ResourceKey, since: Instant) -> bool {
        self.get(resource).and_then(|entry| entry.last_read).is_some_and(|(_, at)| at >= since)
    }

    /// Records a cached read. `backend` had reached all that the client had seen at `started`.
    pub fn record_read(&mut self, resource: ResourceKey, backend: BackendId, started: Instant, now: Instant) {
        let entry = self.record(resource, backend, now);
        entry.before_last = entry.before_last.filter(|moment| *moment > started);
        entry.last_read = Some((backend, now));
    }

    /// A write goes straight to etcd, so it does not show that `backend`'s cache has caught up with another's.
    pub fn record_write(&mut self, resource: ResourceKey, backend: BackendId, now: Instant) {
        self.record(resource, backend, now);
    }

    fn get(&self, resource: ResourceKey) -> Option<&Entry> {
        self.0.iter().find(|entry| entry.resource == resource)
    }

    /// Updates or adds the resource's entry. A new entry replaces the oldest if that has expired or there is no room.
    fn record(&mut self, resource: ResourceKey, backend: BackendId, now: Instant) -> &mut Entry {
        let index = self.0.iter().position(|entry| entry.resource == resource).unwrap_or_else(|| {
            let oldest = self.0.iter().map(|entry| entry.last.1).enumerate().min_by_key(|(_, at)| *at);
            if let Some((index, at)) = oldest
                && (self.0.len() == MAX_RESOURCES || now >= at + MEMORY)
            {
                self.0.swap_remove(index);
            }
            self.0.push(Entry { resource, last: (backend, now), before_last: None, last_read: None });
            self.0.len() - 1
        });
        let entry = &mut self.0[index];
        entry.before_last = entry.last_from_other_than(backend);
        entry.last = (backend, now);
        entry
    }
}

impl Entry {
    fn last_from_other_than(&self, backend: BackendId) -> Option<Instant> {
        if self.last.0 == backend { self.before_last } else { Some(self.last.1) }
    }
}

/// A cache that is further behind than this is left to the comparison of backends.
const MEMORY: Duration = Duration::from_secs(60);
/// A controller-manager uses about 60 resources, and a kubelet ten.
const MAX_RESOURCES: usize = 128;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kube::request_info::Resource;

    fn key(plural: &str) -> ResourceKey {
        ResourceKey::of(&Resource { plural, ..Resource::default() })
    }

    /// A step is `read BACKEND STARTED ENDED` or `write BACKEND ENDED`, in seconds. The result is the second that each of
    /// the backends 1 and 2 has to reach at second 50.
    #[test]
    fn only_the_backend_that_showed_the_newest_state_may_answer_at_once() {
        let start = Instant::now();
        let at = |second: u64| start + Duration::from_secs(second);
        for (steps, expected) in [
            (&[][..], [None, None]),
            (&["read 1 0 1"], [None, Some(1)]),
            (&["write 1 1"], [None, Some(1)]),
            (&["read 1 0 1", "write 1 2"], [None, Some(2)]),
            (&["read 1 0 1", "read 2 2 3"], [Some(3), None]),
            (&["read 1 0 1", "write 2 2"], [Some(2), Some(1)]),
            (&["read 1 0 1", "write 2 2", "read 2 3 4"], [Some(4), None]),
            // The two reads overlap, so either may have shown the newer state.
            (&["read 1 0 2", "read 2 1 3"], [Some(3), Some(2)]),
            // Reads that overlap on one backend do not keep it waiting.
            (&["read 1 0 2", "read 2 1 4", "read 2 3 5"], [Some(5), None]),
        ] {
            let mut seen = SeenResources::default();
            for step in steps {
                let numbers: Vec<u64> = step.split(' ').skip(1).map(|word| word.parse().unwrap()).collect();
                match numbers[..] {
                    [backend, started, ended] => {
                        seen.record_read(key("pods"), BackendId(backend), at(started), at(ended))
                    }
                    [backend, ended] => seen.record_write(key("pods"), BackendId(backend), at(ended)),
                    _ => unreachable!(),
                }
            }
            let must_reach =
                |plural, second| [1, 2].map(|id| seen.must_reach(key(plural), BackendId(id), at(second)));
            assert_eq!(must_reach("pods", 50), expected.map(|second| second.map(at)), "{steps:?}");
            assert_eq!([must_reach("nodes", 50), must_reach("pods", 70)], [[None; 2]; 2], "{steps:?}");
        }
    }

    #[test]
    fn a_flood_of_resources_replaces_the_oldest() {
        let (mut seen, start) = (SeenResources::default(), Instant::now());
        for number in 0..1000 {
            seen.record_write(key(&number.to_string()), BackendId(1), start + Duration::from_millis(number));
        }
        let remembered = (0..1000).filter(|number: &usize| seen.get(key(&number.to_string())).is_some());
        assert!(remembered.eq(1000 - MAX_RESOURCES..1000));
    }
}
