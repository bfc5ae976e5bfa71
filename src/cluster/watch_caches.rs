//! What is known about the watch caches of one run of an apiserver.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use tokio::time::Instant;

use crate::kube::request_info::Resource;
use crate::kube::version::ResourceVersion;

#[derive(Debug, Default)]
pub struct WatchCaches(Mutex<HashMap<String, Arc<WatchCache>>>);

/// One resource's cache.
#[derive(Debug, Default)]
pub struct WatchCache {
    /// Zero while unknown.
    floor: AtomicU64,
    /// Held during a list, so that many watches share one.
    pub listing: tokio::sync::Mutex<Option<Listing>>,
}

/// The latest consistent list.
#[derive(Clone, Copy, Debug)]
pub struct Listing {
    pub version: ResourceVersion,
    pub asked: Instant,
}

impl WatchCaches {
    pub fn floor(&self, resource: &Resource<'_>) -> Option<ResourceVersion> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(&key(resource))?.floor()
    }

    /// Only for a resource that a backend has served, which keeps made-up ones out.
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
        Some(ResourceVersion(self.floor.load(Relaxed))).filter(|floor| floor.0 > 0)
    }

    /// From a 410, which names the floor.
    pub fn set_floor(&self, floor: ResourceVersion) {
        self.floor.store(floor.0, Relaxed);
    }

    /// A cache that has answered a list began at that version or before.
    pub fn assume_floor(&self, listed: ResourceVersion) -> ResourceVersion {
        ResourceVersion(
            self.floor
                .compare_exchange(0, listed.0, Relaxed, Relaxed)
                .map_or_else(|known| known, |_| listed.0),
        )
    }
}

/// Each version of a custom resource has a cache of its own.
fn key(resource: &Resource<'_>) -> String {
    [resource.group, resource.version, resource.plural].join("/")
}

const MAX_RESOURCES: usize = 4096;
