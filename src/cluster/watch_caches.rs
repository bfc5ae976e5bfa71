//! What is known about the watch caches of one run of an apiserver.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use crate::kube::request_info::Resource;
use crate::kube::version::ResourceVersion;

#[derive(Debug, Default)]
pub struct WatchCaches(Mutex<HashMap<String, Arc<WatchCache>>>);

/// One resource's cache.
#[derive(Debug, Default)]
pub struct WatchCache {
    /// It is 0 while unknown, and `UNCACHED` for a resource that is served from etcd.
    floor: AtomicU64,
    /// The version of the latest consistent list, or 0.
    listed: AtomicU64,
}

impl WatchCaches {
    pub fn floor(&self, resource: &Resource<'_>) -> Option<ResourceVersion> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(&key(resource))?.floor()
    }

    /// Adds the entry if it is missing. Call it only for a resource that a backend has served, so that clients cannot
    /// fill the map with made-up ones.
    pub fn of(&self, resource: &Resource<'_>) -> Arc<WatchCache> {
        let mut caches = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if caches.len() >= MAX_RESOURCES {
            return caches.get(&key(resource)).cloned().unwrap_or_default();
        }
        caches.entry(key(resource)).or_default().clone()
    }
}

impl WatchCache {
    /// The lowest cursor that the cache is known to serve.
    pub fn floor(&self) -> Option<ResourceVersion> {
        Some(ResourceVersion(self.floor.load(Relaxed))).filter(|floor| !matches!(floor.0, 0 | UNCACHED))
    }

    /// Whether the floor is known, or known not to exist.
    pub fn is_probed(&self) -> bool {
        self.floor.load(Relaxed) != 0
    }

    pub fn is_uncached(&self) -> bool {
        self.floor.load(Relaxed) == UNCACHED
    }

    /// A cache's 410 names its floor.
    pub fn set_floor(&self, floor: ResourceVersion) {
        self.floor.store(floor.0, Relaxed);
    }

    pub fn set_uncached(&self) {
        self.floor.store(UNCACHED, Relaxed);
    }

    pub fn listed(&self) -> Option<ResourceVersion> {
        Some(ResourceVersion(self.listed.load(Relaxed))).filter(|listed| listed.0 > 0)
    }

    pub fn note_listed(&self, version: ResourceVersion) {
        self.listed.store(version.0, Relaxed);
    }
}

/// Each version of a custom resource has a cache of its own.
fn key(resource: &Resource<'_>) -> String {
    [resource.group, resource.version, resource.plural].join("/")
}

const MAX_RESOURCES: usize = 4096;
const UNCACHED: u64 = u64::MAX;
