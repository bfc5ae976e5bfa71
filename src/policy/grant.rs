//! What the rules and the guard have granted one request.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::limiter::Permit;
use super::rules::Rule;
use crate::config::Matcher;
use crate::guard;

#[derive(Default)]
pub struct Grant {
    /// The rule that matched, if it names backends.
    pub route: Option<Arc<Rule>>,
    /// The permits that the request holds until it ends.
    permits: Vec<Permit>,
    /// The permits from rules that limit lists. A watch-list holds them only during its initial events.
    list_permits: RefCell<Vec<Permit>>,
    guard_permit: Cell<Option<guard::Permit>>,
    when_listed: Cell<Option<Box<ListedCallback>>>,
}

type ListedCallback = dyn FnOnce(Listed);

/// How a list, or a watch's initial events, have ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct Listed {
    /// Their uncompressed size.
    pub bytes: u64,
    /// Whether they were answered with 200, and read to their end.
    pub is_whole: bool,
}

impl Grant {
    /// Whether the rules have left nothing for the request to keep.
    pub fn is_empty(&self) -> bool {
        self.route.is_none() && self.permits.is_empty() && self.list_permits.borrow().is_empty()
    }

    pub fn add_permit(&mut self, permit: Permit, matcher: &Matcher) {
        match matcher.unpaginated == Some(true) || matcher.watch_list == Some(true) {
            true => self.list_permits.get_mut().push(permit),
            false => self.permits.push(permit),
        }
    }

    pub fn hold_guard_permit(&mut self, permit: Option<guard::Permit>) {
        self.guard_permit.set(permit);
    }

    /// `callback` is dropped uncalled if the request ends before its response has begun.
    pub fn when_listed(&mut self, callback: impl FnOnce(Listed) + 'static) {
        self.when_listed.set(Some(Box::new(callback)));
    }

    /// Returns a grant for a further request that has to go to the same backends.
    pub fn with_route_only(&self) -> Self {
        Self { route: self.route.clone(), ..Self::default() }
    }

    pub fn listing_done(&self, listed: Listed) {
        self.list_permits.take();
        if let Some(mut permit) = self.guard_permit.take() {
            permit.bytes = listed.bytes;
        }
        if let Some(callback) = self.when_listed.take() {
            callback(listed);
        }
    }
}
