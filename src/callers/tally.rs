//! What one worker has counted since the ledger last collected from it.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;

use super::principal::Principal;
use super::usage::Usage;
use crate::kube::deprecation::Deprecation;
use crate::kube::request_info::Verb;

/// Only its worker and the ledger take the lock, and the ledger holds it just to swap the contents.
#[derive(Default)]
pub struct Tally(Mutex<Counts>);

/// Where requests come from.
#[derive(Debug)]
pub(super) struct Origin {
    pub principal: Arc<Principal>,
    pub agent: Arc<str>,
    pub source: IpAddr,
}

/// What requests ask for, and who has answered. The names are those of the request metrics, and so are bounded.
#[derive(Debug)]
pub struct Operation {
    pub verb: Verb,
    pub resource: Arc<str>,
    pub backend: Box<str>,
}

#[derive(Default)]
pub(super) struct Counts {
    pub entries: FxHashMap<EntryKey, Entry>,
    pub deprecated_calls: Vec<(Arc<Origin>, Deprecation)>,
}

pub(super) struct Entry {
    pub origin: Arc<Origin>,
    pub operation: Arc<Operation>,
    pub usage: Usage,
    /// The change in the number of open watches, logs and tunnels.
    pub opened: i32,
}

/// The addresses of an origin and an operation, which are much cheaper to hash than their contents. The entry keeps
/// both alive, so no address is reused while it is a key.
pub(super) type EntryKey = (usize, usize);

impl Tally {
    pub(super) fn update(
        &self,
        origin: &Arc<Origin>,
        operation: &Arc<Operation>,
        change: impl FnOnce(&mut Entry),
    ) {
        let new = || Entry {
            origin: origin.clone(),
            operation: operation.clone(),
            usage: Usage::default(),
            opened: 0,
        };
        let key = (Arc::as_ptr(origin).addr(), Arc::as_ptr(operation).addr());
        change(self.counts().entries.entry(key).or_insert_with(new));
    }

    pub(super) fn add_deprecated_call(&self, origin: &Arc<Origin>, deprecation: Deprecation) {
        self.counts().deprecated_calls.push((origin.clone(), deprecation));
    }

    pub(super) fn take(&self) -> Counts {
        std::mem::take(&mut self.counts())
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
