//! What the rules and the guard have granted one request.

use std::cell::RefCell;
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
    pub guard_permit: RefCell<Option<guard::Permit>>,
    /// Whether the guard has made the request wait, or would have if it were on.
    pub was_held: bool,
}

impl Grant {
    pub fn add_permit(&mut self, permit: Permit, matcher: &Matcher) {
        match matcher.unpaginated == Some(true) || matcher.watch_list == Some(true) {
            true => self.list_permits.get_mut().push(permit),
            false => self.permits.push(permit),
        }
    }

    /// The apiserver has finished a list, or a watch's initial events. `bytes` is their uncompressed size.
    pub fn listing_done(&self, bytes: u64) {
        self.list_permits.take();
        if let Some(mut permit) = self.guard_permit.take() {
            permit.bytes = bytes;
        }
    }
}
