//! Counts each user's lists, and lets those that are held through in a fair order.
//!
//! The control plane goes first, but leaves every fourth turn to others. Among other users, the one that has had the least of the apiservers' time goes next.
//! One user's resources take turns, so a webhook's list does not wait behind a loop of the same service account.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::callers::Role;
use crate::kube::api_resource::ResourceKey;

/// A list that asks to be sent.
#[derive(Clone, Debug)]
pub struct Ticket {
    pub user: Arc<str>,
    pub role: Role,
    pub resource: ResourceKey,
    /// A later page goes before its user's new lists, because its `continue` token expires.
    pub is_later_page: bool,
}

/// Whose lists are limited, and to how many at a time in all.
#[derive(Clone, Debug, PartialEq)]
pub struct Hold {
    pub scope: Scope,
    /// With a fraction, each list is followed by a pause. At 0.5, one list is in flight for half of the time.
    pub limit: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Scope {
    Users(BTreeSet<Arc<str>>),
    Everyone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ListId(u64);

/// What one user asks of the apiservers, averaged over the last seconds.
#[derive(Clone, Debug)]
pub struct Demand {
    pub user: Arc<str>,
    /// Its lists that are in flight or waiting.
    pub lists: f64,
    pub bytes_per_second: f64,
}

pub struct Queue {
    users: HashMap<Arc<str>, User>,
    lists: HashMap<ListId, List>,
    /// The users that have a waiting list, in the order of their turns.
    turns: BTreeSet<Turn>,
    hold: Option<Hold>,
    /// The lists that count against the hold's limit.
    counted: usize,
    waiting: usize,
    /// The `service` of the user that was served last. One that has been idle starts from here, with no credit.
    virtual_time: Duration,
    /// How many turns in a row the control plane has had.
    priority_streak: u8,
    paused_until: Instant,
    next_id: u64,
    aged_at: Instant,
}

/// Whether the user is outside the control plane, the time that it has had, and its name.
type Turn = (bool, Duration, Arc<str>);
/// A user's lists of one resource. Its later pages are all in `None`.
type Lane = Option<ResourceKey>;

#[derive(Default)]
struct User {
    is_control_plane: bool,
    /// Its lists that are in flight or waiting.
    open: usize,
    /// Its waiting lists, with the times at which they came.
    waiting: BTreeMap<Lane, BTreeMap<ListId, Instant>>,
    last_lane: Lane,
    service: Duration,
    last_duration: Duration,
    new_bytes: u64,
    mean_open: f64,
    bytes_per_second: f64,
}

struct List {
    user: Arc<str>,
    phase: Phase,
}

#[derive(Clone, Copy)]
enum Phase {
    Waiting(Lane),
    Sent { at: Instant, is_counted: bool },
}

impl Scope {
    pub fn covers(&self, user: &str) -> bool {
        match self {
            Self::Users(users) => users.contains(user),
            Self::Everyone => true,
        }
    }
}

impl Queue {
    pub fn new(now: Instant) -> Self {
        Self {
            users: HashMap::new(),
            lists: HashMap::new(),
            turns: BTreeSet::new(),
            hold: None,
            counted: 0,
            waiting: 0,
            virtual_time: Duration::ZERO,
            priority_streak: 0,
            paused_until: now,
            next_id: 0,
            aged_at: now,
        }
    }

    /// Adds a list, and returns whether it has to wait until `next` names it.
    pub fn arrive(&mut self, ticket: &Ticket, now: Instant) -> (ListId, bool) {
        self.next_id += 1;
        let (id, must_wait) = (ListId(self.next_id), self.holds(&ticket.user));
        let user = self.users.entry(ticket.user.clone()).or_insert_with(|| User {
            is_control_plane: ticket.role == Role::ControlPlane,
            last_duration: ASSUMED_DURATION,
            ..User::default()
        });
        user.open += 1;
        let mut phase = Phase::Sent { at: now, is_counted: false };
        if must_wait {
            if user.waiting.is_empty() {
                user.service = user.service.max(self.virtual_time);
                self.turns.insert(user.turn(&ticket.user));
            }
            let lane = (!ticket.is_later_page).then_some(ticket.resource);
            user.waiting.entry(lane).or_default().insert(id, now);
            self.waiting += 1;
            phase = Phase::Waiting(lane);
        }
        self.lists.insert(id, List { user: ticket.user.clone(), phase });
        (id, must_wait)
    }

    /// Returns a waiting list that may go, and when. Call it until it gives `None` after every other change.
    pub fn next(&mut self, now: Instant) -> Option<(ListId, Instant)> {
        if self.hold.as_ref().is_some_and(|hold| self.counted as f64 >= hold.limit) {
            return None;
        }
        let first_of_others = self.turns.range((true, Duration::ZERO, Arc::default())..).next();
        let turn = first_of_others
            .filter(|_| self.priority_streak >= MAX_PRIORITY_STREAK)
            .or(self.turns.first())?
            .clone();
        let (is_other, service, name) = self.turns.take(&turn)?;
        self.priority_streak = if is_other { 0 } else { self.priority_streak.saturating_add(1) };
        let user = self.users.get_mut(&name)?;
        let id = user.take_next(now)?;
        user.service += user.last_duration;
        if !user.waiting.is_empty() {
            self.turns.insert(user.turn(&name));
        }
        self.virtual_time = self.virtual_time.max(service);
        let is_counted = self.holds(&name);
        let at = if is_counted { now.max(self.paused_until) } else { now };
        self.lists.get_mut(&id)?.phase = Phase::Sent { at, is_counted };
        self.counted += usize::from(is_counted);
        self.waiting -= 1;
        Some((id, at))
    }

    /// Removes a list that has ended, or has given up waiting. `bytes` is its uncompressed size.
    pub fn finish(&mut self, id: ListId, bytes: u64, now: Instant) {
        let Some(List { user: name, phase }) = self.lists.remove(&id) else { return };
        let Some(user) = self.users.get_mut(&name) else { return };
        user.open -= 1;
        user.new_bytes += bytes;
        match phase {
            Phase::Waiting(lane) => {
                self.waiting -= 1;
                user.remove(lane, id);
                if user.waiting.is_empty() {
                    self.turns.remove(&user.turn(&name));
                }
            }
            Phase::Sent { at, is_counted } => {
                let duration = now.saturating_duration_since(at);
                user.last_duration = duration.clamp(Duration::from_millis(1), MAX_COUNTED_TIME);
                if let (true, Some(hold)) = (is_counted, &self.hold) {
                    self.counted -= 1;
                    self.paused_until = self.paused_until.max(now + pause_after(duration, hold.limit));
                }
            }
        }
    }

    /// Sets the hold, and stops counting lists that have taken very long. Call it at every tick.
    pub fn set_hold(&mut self, hold: Option<Hold>, now: Instant) {
        self.hold = hold;
        self.counted = 0;
        for List { user, phase } in self.lists.values_mut() {
            if let Phase::Sent { at, is_counted } = phase {
                *is_counted = self.hold.as_ref().is_some_and(|hold| hold.scope.covers(user))
                    && now.saturating_duration_since(*at) < MAX_COUNTED_TIME;
                self.counted += usize::from(*is_counted);
            }
        }
    }

    /// Returns the waiting lists whose users the hold no longer covers. They may go at once.
    pub fn release_uncovered(&mut self, now: Instant) -> Vec<ListId> {
        let hold = &self.hold;
        let uncovered =
            self.turns.extract_if(.., |turn| hold.as_ref().is_none_or(|hold| !hold.scope.covers(&turn.2)));
        let waiting =
            uncovered.filter_map(|turn| Some(std::mem::take(&mut self.users.get_mut(&turn.2)?.waiting)));
        let released: Vec<_> =
            waiting.flat_map(BTreeMap::into_values).flat_map(BTreeMap::into_keys).collect();
        for id in &released {
            self.lists.entry(*id).and_modify(|list| list.phase = Phase::Sent { at: now, is_counted: false });
        }
        self.waiting -= released.len();
        released
    }

    /// Brings each user's averages up to date, forgets idle users, and returns the others.
    pub fn demands(&mut self, now: Instant) -> Vec<Demand> {
        let elapsed = (now - std::mem::replace(&mut self.aged_at, now)).as_secs_f64().max(0.001);
        let weight = |time: Duration| 1.0 - (-elapsed / time.as_secs_f64()).exp();
        self.users.retain(|_, user| {
            let rate = std::mem::take(&mut user.new_bytes) as f64 / elapsed;
            user.mean_open += weight(LISTS_AVERAGING) * (user.open as f64 - user.mean_open);
            user.bytes_per_second += weight(BYTES_AVERAGING) * (rate - user.bytes_per_second);
            user.open > 0 || user.mean_open > 0.01 || user.bytes_per_second > 1000.0
        });
        let demand = |(name, user): (&Arc<str>, &User)| Demand {
            user: name.clone(),
            lists: user.mean_open,
            bytes_per_second: user.bytes_per_second,
        };
        self.users.iter().map(demand).collect()
    }

    pub fn holds(&self, user: &str) -> bool {
        self.hold.as_ref().is_some_and(|hold| hold.scope.covers(user))
    }

    /// Returns how many of a user's lists are in flight or waiting.
    pub fn open_of(&self, user: &str) -> usize {
        self.users.get(user).map_or(0, |user| user.open)
    }

    pub fn counted(&self) -> usize {
        self.counted
    }

    pub fn waiting(&self) -> usize {
        self.waiting
    }
}

impl User {
    /// It stays the same for as long as the user is in `Queue::turns`.
    fn turn(&self, name: &Arc<str>) -> Turn {
        (!self.is_control_plane, self.service, name.clone())
    }

    /// Once a lane's oldest list has waited long, the newest goes first. Otherwise each would be sent just as its client
    /// gives up, and none would finish.
    fn take_next(&mut self, now: Instant) -> Option<ListId> {
        let next_lane = self.waiting.range((Bound::Excluded(self.last_lane), Bound::Unbounded)).next();
        let (&lane, lists) =
            self.waiting.get_key_value(&None).or(next_lane).or(self.waiting.first_key_value())?;
        let (oldest, came_at) = lists.first_key_value()?;
        let id = *if now - *came_at < MAX_FIFO_WAIT { oldest } else { lists.last_key_value()?.0 };
        self.last_lane = lane.or(self.last_lane);
        self.remove(lane, id);
        Some(id)
    }

    fn remove(&mut self, lane: Lane, id: ListId) {
        if self.waiting.get_mut(&lane).is_some_and(|lists| lists.remove(&id).is_some() && lists.is_empty()) {
            self.waiting.remove(&lane);
        }
    }
}

/// Returns the pause that brings whole lists in flight down to a fractional limit.
fn pause_after(duration: Duration, limit: f64) -> Duration {
    duration.mul_f64(limit.ceil() / limit - 1.0).min(MAX_CYCLE.saturating_sub(duration))
}

/// A list and its pause take no longer than this, so that a held caller gets more than a list a second.
const MAX_CYCLE: Duration = Duration::from_millis(600);
/// A list whose client does not read, or whose aggregated server hangs, takes no place after this time.
const MAX_COUNTED_TIME: Duration = Duration::from_secs(10);
/// Many clients give up after 30 s.
const MAX_FIFO_WAIT: Duration = Duration::from_secs(15);
const MAX_PRIORITY_STREAK: u8 = 3;
const ASSUMED_DURATION: Duration = Duration::from_millis(50);
const LISTS_AVERAGING: Duration = Duration::from_millis(1500);
const BYTES_AVERAGING: Duration = Duration::from_secs(4);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kube::request_info::Resource;

    /// Each list is written as its user and its resource. A `+` marks a later page, and the user `c` is the control plane.
    fn order_of(lists: &str) -> String {
        let mut now = Instant::now();
        let mut queue = Queue::new(now);
        queue.set_hold(Some(Hold { scope: Scope::Everyone, limit: 1.0 }), now);
        let arrive = |list| (queue.arrive(&ticket(list), now).0, list);
        let names: HashMap<_, _> = lists.split(' ').map(arrive).collect();
        let mut order = Vec::new();
        while let Some((id, _)) = queue.next(now) {
            assert!(queue.next(now).is_none(), "the limit is one list");
            now += if names[&id].starts_with('s') { 3 * ASSUMED_DURATION } else { ASSUMED_DURATION };
            queue.finish(id, 0, now);
            order.push(names[&id]);
        }
        order.join(" ")
    }

    fn ticket(list: &str) -> Ticket {
        Ticket {
            user: list[..1].into(),
            role: if list.starts_with('c') { Role::ControlPlane } else { Role::Other },
            resource: ResourceKey::of(&Resource { plural: &list[1..2], ..Resource::default() }),
            is_later_page: list.ends_with('+'),
        }
    }

    #[test]
    fn lists_go_by_role_then_by_their_users_share_of_time_then_by_resource() {
        for (lists, order) in [
            ("a1 a1 a1 b1", "a1 b1 a1 a1"),
            ("a1 b1 c1 c1", "c1 c1 a1 b1"),
            ("a1 c1 c1 c1 c1 c1", "c1 c1 c1 a1 c1 c1"),
            ("a1 a1 a1+", "a1+ a1 a1"),
            ("s1 s1 s1 t1 t1 t1 t1 t1", "s1 t1 s1 t1 t1 t1 s1 t1"),
        ] {
            assert_eq!(order_of(lists), order, "{lists}");
        }
        assert!(order_of("a1 a1 a1 a1 a2").ends_with("a1 a1 a1"));
    }

    #[test]
    fn the_newest_list_goes_first_once_the_oldest_has_waited_long() {
        let now = Instant::now();
        let mut queue = Queue::new(now);
        queue.set_hold(Some(Hold { scope: Scope::Everyone, limit: 2.0 }), now);
        let ids = ["a1"; 3].map(|list| queue.arrive(&ticket(list), now).0);
        assert_eq!([now, now + MAX_FIFO_WAIT].map(|at| queue.next(at).unwrap().0), [ids[0], ids[2]]);
    }

    #[test]
    fn a_list_that_hangs_gives_its_place_up_and_an_ended_hold_frees_everyone() {
        let now = Instant::now();
        let (mut queue, hold) =
            (Queue::new(now), Hold { scope: Scope::Users(["a".into()].into()), limit: 1.0 });
        queue.set_hold(Some(hold.clone()), now);
        let ids = ["a1"; 4].map(|list| queue.arrive(&ticket(list), now).0);
        assert!(!queue.arrive(&ticket("b1"), now).1);
        assert_eq!([queue.next(now), queue.next(now)], [Some((ids[0], now)), None]);
        queue.finish(ids[1], 0, now);

        let later = now + MAX_COUNTED_TIME;
        queue.set_hold(Some(hold), later);
        assert_eq!([queue.next(later), queue.next(later)], [Some((ids[2], later)), None]);
        queue.set_hold(None, later);
        assert_eq!((queue.release_uncovered(later), queue.waiting()), (vec![ids[3]], 0));
    }
}
