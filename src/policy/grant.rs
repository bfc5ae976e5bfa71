//! What the rules have granted one request.

use std::cell::RefCell;
use std::sync::Arc;

use super::limiter::Permit;
use super::rules::Rule;
use crate::config::Matcher;

#[derive(Default)]
pub struct Grant {
    /// The rule that matched, if it names backends.
    pub route: Option<Arc<Rule>>,
    /// The permits that the request holds until it ends.
    permits: Vec<Permit>,
    /// The permits from rules that limit lists. A watch-list holds them only during its initial events.
    list_permits: RefCell<Vec<Permit>>,
}

impl Grant {
    pub fn add_permit(&mut self, permit: Permit, matcher: &Matcher) {
        match matcher.unpaginated == Some(true) || matcher.watch_list == Some(true) {
            true => self.list_permits.get_mut().push(permit),
            false => self.permits.push(permit),
        }
    }

    pub fn initial_events_done(&self) {
        self.list_permits.take();
    }
}
