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
    /// Whether a lookup of floors has failed in a way that may pass. A stale cursor is then refreshed without those floors.
    have_floors_failed: bool,
    /// Whether a backend has refused to tell this user its floor, so that asking again is of no use.
    are_floors_refused: bool,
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
        if !(floors.are_all_known || self.are_floors_refused || is_stale && self.have_floors_failed) {
            return Some(Lookup::Floors);
        }
        // An object that a client watches nearly always exists, and then its watch needs no refresh.
        is_stale.then_some(Lookup::Refresh { floor: floors.highest, is_speculative: object.may_be_present() })
    }

    /// Later rounds wait longer, which gives a failing call about 20 s to come right.
    pub fn delay(&self) -> Duration {
        Duration::from_millis(100) * u32::from(self.rounds.saturating_sub(1)).pow(2)
    }

    pub fn finished(&mut self, lookup: Lookup, error: Option<LookupError>) {
        self.rounds += 1;
        match (lookup, error) {
            (Lookup::Floors, Some(LookupError::Permanent)) => self.are_floors_refused = true,
            (Lookup::Floors, Some(_)) => self.have_floors_failed = true,
            (_, Some(LookupError::Permanent)) => self.rounds = MAX_ROUNDS,
            _ => {}
        }
    }
}

const MAX_ROUNDS: u8 = 10;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_floor_that_cannot_be_learned_does_not_stop_the_refresh_that_another_calls_for() {
        let floor = ResourceVersion(10);
        let refresh = Some(Lookup::Refresh { floor, is_speculative: false });
        for (error, cursor, expected) in [
            (LookupError::Transient, 5, refresh),
            (LookupError::Transient, 10, Some(Lookup::Floors)),
            (LookupError::Permanent, 5, refresh),
            (LookupError::Permanent, 10, None),
        ] {
            let mut refresher = Refresher::default();
            refresher.finished(Lookup::Floors, Some(error));
            let floors = || Floors { highest: floor, are_all_known: false };
            assert_eq!(
                refresher.wanted(ResourceVersion(cursor), WatchedObject::Uncheckable, floors),
                expected,
                "{error:?} {cursor}"
            );
        }
    }
}
