//! Decides what a quiet watch has to do so that every other backend would accept its cursor.
//!
//! An apiserver answers 410 to any version from before its cache started, even if nothing has changed since. A quiet
//! watch's cursor is as old as its last bookmark. So after one server restarts, such a watch could not move there when
//! the next one does.

use std::time::Duration;

use super::action::Lookup;
use super::cluster::Floors;
use super::input::LookupError;
use super::object::WatchedObject;
use crate::kube::version::ResourceVersion;

/// A refresh never ends a watch. A cursor that stays stale costs a relist at worst, and only after a failure.
#[derive(Clone, Copy, Debug, Default)]
pub struct Refresher {
    /// The lookups that have finished since the last join or move.
    rounds: u8,
    have_floors_failed: bool,
}

impl Refresher {
    pub fn wanted(
        &self,
        cursor: ResourceVersion,
        object: WatchedObject,
        floors: impl FnOnce() -> Floors,
    ) -> Option<Lookup> {
        if self.rounds >= MAX_ROUNDS || object == WatchedObject::Present {
            return None;
        }
        let floors = floors();
        let is_stale = cursor < floors.highest;
        // One backend that does not tell its floor must not hold up the refresh that the others call for.
        if !(floors.are_all_known || is_stale && self.have_floors_failed) {
            return Some(Lookup::Floors);
        }
        // An object that a client watches nearly always exists, and then its watch needs no refresh.
        is_stale.then_some(Lookup::Refresh { floor: floors.highest, is_urgent: !object.may_be_present() })
    }

    /// Later rounds wait longer, which gives a failing call about 20 s to come right.
    pub fn delay(&self) -> Duration {
        Duration::from_millis(100) * u32::from(self.rounds.saturating_sub(1)).pow(2)
    }

    pub fn finished(&mut self, lookup: Lookup, error: Option<LookupError>) {
        self.have_floors_failed |= lookup == Lookup::Floors && error.is_some();
        self.rounds = if error == Some(LookupError::Permanent) { MAX_ROUNDS } else { self.rounds + 1 };
    }
}

const MAX_ROUNDS: u8 = 10;
