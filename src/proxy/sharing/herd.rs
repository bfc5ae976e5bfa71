//! Decides, for the requests that have one key, which of them waits, which fetches, and which goes on by itself.
//!
//! Requests and fetches are numbered from one counter. A fetch serves only the requests with lower numbers, so nobody gets
//! an answer that was asked for before it arrived.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::policy::Listed;

#[derive(Debug, Default)]
pub struct Herd {
    last_id: u64,
    waiters: BTreeSet<Id>,
    fetches: Vec<Fetch>,
    size: Size,
    /// The last fetches that have failed, with the newest at the back.
    failures: VecDeque<FailedFetch>,
    /// How long the last shared fetch took to give its first bytes.
    last_latency: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(u64);

/// A request that waits for a fetch.
#[derive(Clone, Debug)]
pub struct Waiter {
    pub id: Id,
    user: Arc<str>,
    arrived: Instant,
}

#[derive(Debug)]
struct Fetch {
    id: Id,
    began: Instant,
    kind: FetchKind,
}

#[derive(Debug)]
enum FetchKind {
    /// The response goes to one client, at that client's pace.
    Lone,
    /// The gateway reads the response, which was asked for in `user`'s name.
    Shared { user: Arc<str>, last_data: Option<Instant> },
}

/// What is known of the answer's size.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Size {
    #[default]
    Unknown,
    Small,
    Large,
    OverBudget {
        at: Instant,
    },
}

#[derive(Debug)]
struct FailedFetch {
    id: Id,
    user: Arc<str>,
    is_refusal: bool,
}

#[derive(Debug)]
pub enum Arrival {
    Wait(Waiter),
    Direct(Direct),
}

/// The request is sent as it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Direct {
    pub why: Unshared,
    /// A lone request counts as a fetch in flight, under this number.
    pub fetch: Option<Id>,
}

/// What a waiting request does next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Next<T> {
    Go(T),
    /// The request asks again at this time, or when the herd changes.
    Wait(Instant),
    Direct(Unshared),
}

/// Why a request that could have been shared is sent as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unshared {
    Alone,
    Small,
    OverBudget,
    /// The resource is not known to be one that the apiservers store themselves.
    Aggregated,
    CheckFailed,
    FetchFailed,
    /// The fetch was answered by another release or another cache than the request's own would have been.
    Mismatch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FetchFailure {
    /// The caller in whose name it was made is not authenticated, or not authorised.
    Refused,
    Error,
    OverBudget,
    /// Nobody was waiting for it any more.
    Unwanted,
}

impl Herd {
    pub fn arrive(&mut self, user: Arc<str>, now: Instant) -> Arrival {
        if let Some(why) = self.rules_out_sharing(now) {
            return Arrival::Direct(self.go_direct(why, now));
        }
        if self.waiters.is_empty() && self.in_flight(now).next().is_none() {
            return Arrival::Direct(self.go_direct(Unshared::Alone, now));
        }
        let id = self.new_id();
        self.waiters.insert(id);
        Arrival::Wait(Waiter { id, user, arrived: now })
    }

    /// Decides whether the answer is large enough for a check of the caller to pay. A lone request soon shows that.
    pub fn before_check(&self, waiter: &Waiter, now: Instant) -> Next<()> {
        if let Some(why) = self.reason_to_leave(waiter, now) {
            return Next::Direct(why);
        }
        let lone = self.in_flight(now).filter(|fetch| matches!(fetch.kind, FetchKind::Lone));
        match lone.map(|fetch| fetch.began + MAX_WAIT_FOR_LONE).max() {
            Some(until) if now < until && self.size == Size::Unknown => Next::Wait(until),
            _ => Next::Go(()),
        }
    }

    /// Decides whether the request starts the next fetch. It does so once no other is in flight, or all have stalled.
    pub fn before_fetch(&mut self, waiter: &Waiter, now: Instant) -> Next<Id> {
        if let Some(why) = self.reason_to_leave(waiter, now) {
            return Next::Direct(why);
        }
        match self.stalls_at(&waiter.user, now) {
            Some(at) if now < at => Next::Wait(at.min(waiter.arrived + FETCH_TIMEOUT)),
            None if self.waiters.len() == 1 => Next::Direct(Unshared::Alone),
            _ => Next::Go(self.begin(FetchKind::Shared { user: waiter.user.clone(), last_data: None }, now)),
        }
    }

    /// Returns why a request should stop waiting. One that a fetch has served has no reason to.
    pub fn reason_to_leave(&self, waiter: &Waiter, now: Instant) -> Option<Unshared> {
        let has_failed = now >= waiter.arrived + FETCH_TIMEOUT || self.has_failed_too_often(waiter);
        let reason = self.rules_out_sharing(now).or(has_failed.then_some(Unshared::FetchFailed));
        reason.filter(|_| self.waiters.contains(&waiter.id))
    }

    pub fn go_direct(&mut self, why: Unshared, now: Instant) -> Direct {
        Direct { why, fetch: (why == Unshared::Alone).then(|| self.begin(FetchKind::Lone, now)) }
    }

    /// Returns whether that leaves a fetch for which nobody waits.
    pub fn leave(&mut self, waiter: Id) -> bool {
        let is_unwanted = |herd: &Self, fetch: &Fetch| {
            matches!(fetch.kind, FetchKind::Shared { .. }) && waiter < fetch.id && !herd.is_wanted(fetch.id)
        };
        self.waiters.remove(&waiter) && self.fetches.iter().any(|fetch| is_unwanted(self, fetch))
    }

    pub fn is_wanted(&self, fetch: Id) -> bool {
        self.waiters.first().is_some_and(|first| *first < fetch)
    }

    pub fn note_data(&mut self, id: Id, now: Instant) {
        if let Some(Fetch { began, kind: FetchKind::Shared { last_data, .. }, .. }) =
            self.fetches.iter_mut().find(|fetch| fetch.id == id)
            && last_data.replace(now).is_none()
        {
            self.last_latency = now - *began;
        }
    }

    /// Ends a shared fetch, and returns the requests that it serves.
    pub fn fetch_succeeded(&mut self, fetch: Id, bytes: u64) -> BTreeSet<Id> {
        self.direct_ended(Some(fetch), Listed { bytes, is_whole: true });
        let later = self.waiters.split_off(&fetch);
        std::mem::replace(&mut self.waiters, later)
    }

    pub fn fetch_failed(&mut self, id: Id, failure: FetchFailure, now: Instant) {
        let fetch = self.fetches.extract_if(.., |fetch| fetch.id == id).next();
        match (failure, fetch.map(|fetch| fetch.kind)) {
            (FetchFailure::Refused | FetchFailure::Error, Some(FetchKind::Shared { user, .. })) => {
                if self.failures.len() == REMEMBERED_FAILURES {
                    self.failures.pop_front();
                }
                self.failures.push_back(FailedFetch {
                    id,
                    user,
                    is_refusal: failure == FetchFailure::Refused,
                });
            }
            (FetchFailure::OverBudget, _) => self.size = Size::OverBudget { at: now },
            _ => {}
        }
    }

    /// Learns the answer's size from a request that was sent as it is. Returns whether that matters to those who wait.
    pub fn direct_ended(&mut self, fetch: Option<Id>, listed: Listed) -> bool {
        self.fetches.retain(|other| Some(other.id) != fetch);
        let before = self.size;
        self.size = match before {
            _ if listed.is_whole && listed.bytes < MIN_SIZE => Size::Small,
            Size::Unknown | Size::Small if listed.bytes >= MIN_SIZE => Size::Large,
            _ => before,
        };
        fetch.is_some() || self.size != before
    }

    fn rules_out_sharing(&self, now: Instant) -> Option<Unshared> {
        match self.size {
            Size::Small => Some(Unshared::Small),
            Size::OverBudget { at } if now < at + OVER_BUDGET_PAUSE => Some(Unshared::OverBudget),
            Size::OverBudget { .. } | Size::Unknown | Size::Large => None,
        }
    }

    /// One user's failures may be that user's own, so they send no other user away. Errors of several users are everyone's.
    fn has_failed_too_often(&self, waiter: &Waiter) -> bool {
        let failures = || self.failures.iter().filter(|failure| failure.id > waiter.id);
        let own = |is_refusal| {
            failures()
                .filter(|failure| failure.user == waiter.user && failure.is_refusal == is_refusal)
                .count()
        };
        let errors = failures().filter(|failure| !failure.is_refusal);
        let users_with_errors: BTreeSet<_> = errors.map(|failure| &failure.user).collect();
        own(true) >= MAX_REFUSALS || own(false).max(users_with_errors.len()) >= MAX_ERRORS
    }

    /// Returns when `user` stops waiting for the fetches in flight. Each of them may be queued behind its own caller's other
    /// requests, and must not hold up others for long. The timeout doubles with each further user whose fetch is silent, because
    /// that shows a slow apiserver. It also doubles with each fetch of `user`, because another would join the same queue.
    fn stalls_at(&self, user: &str, now: Instant) -> Option<Instant> {
        let users = self.in_flight(now).filter_map(|fetch| match &fetch.kind {
            FetchKind::Shared { user, .. } => Some(&**user),
            FetchKind::Lone => None,
        });
        let users: Vec<_> = users.collect();
        let own = users.iter().filter(|other| **other == user).count();
        let further_users = users.iter().collect::<BTreeSet<_>>().len().saturating_sub(1);
        let double = |timeout: Duration, times: usize| timeout * (1 << times.min(MAX_DOUBLINGS));
        let for_anyone = double(MIN_STALL_TIMEOUT, further_users).max(2 * self.last_latency);
        let timeout = double(for_anyone.min(MAX_STALL_TIMEOUT), own);
        let stalls_at = |fetch: &Fetch| match fetch.kind {
            FetchKind::Lone => fetch.began + MAX_WAIT_FOR_LONE,
            FetchKind::Shared { last_data, .. } => last_data.unwrap_or(fetch.began) + timeout,
        };
        self.in_flight(now).map(stalls_at).max()
    }

    fn in_flight(&self, now: Instant) -> impl Iterator<Item = &Fetch> {
        self.fetches.iter().filter(move |fetch| now < fetch.began + FETCH_TIMEOUT)
    }

    fn begin(&mut self, kind: FetchKind, now: Instant) -> Id {
        let id = self.new_id();
        self.fetches.push(Fetch { id, began: now, kind });
        id
    }

    fn new_id(&mut self) -> Id {
        self.last_id += 1;
        Id(self.last_id)
    }
}

impl Unshared {
    /// The metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Alone => "alone",
            Self::Small => "small",
            Self::OverBudget => "over_budget",
            Self::Aggregated => "aggregated",
            Self::CheckFailed => "check_failed",
            Self::FetchFailed => "fetch_failed",
            Self::Mismatch => "mismatch",
        }
    }
}

impl FetchFailure {
    /// The metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Refused => "refused",
            Self::Error => "error",
            Self::OverBudget => "over_budget",
            Self::Unwanted => "unwanted",
        }
    }
}

/// A smaller answer costs an apiserver little more than a check does.
const MIN_SIZE: u64 = 64 * 1024;
/// A lone request goes at its client's pace, so others wait for it only this long.
const MAX_WAIT_FOR_LONE: Duration = Duration::from_millis(250);
const MIN_STALL_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_STALL_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DOUBLINGS: usize = 5;
/// An apiserver gives a list this long. It also bounds a request's wait for others' fetches.
pub const FETCH_TIMEOUT: Duration = Duration::from_secs(60);
/// An error that every fetch gets, such as an expired `continue` token, would otherwise reach the callers one at a time.
const MAX_ERRORS: usize = 3;
/// A refusal is quick, and all tokens whose user is not known yet count as one user.
const MAX_REFUSALS: usize = 10;
const REMEMBERED_FAILURES: usize = 64;
/// Finding out that an answer is over the budget wastes part of a fetch.
const OVER_BUDGET_PAUSE: Duration = Duration::from_secs(30);

#[cfg(test)]
mod tests {
    use super::*;

    const LARGE: u64 = 1 << 20;

    fn millis(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    fn lone(herd: &mut Herd, now: Instant) -> Option<Id> {
        let Arrival::Direct(Direct { why: Unshared::Alone, fetch }) = herd.arrive("a".into(), now) else {
            panic!()
        };
        fetch
    }

    fn waiter(herd: &mut Herd, user: &str, now: Instant) -> Waiter {
        let Arrival::Wait(waiter) = herd.arrive(user.into(), now) else { panic!() };
        waiter
    }

    fn lead(herd: &mut Herd, waiter: &Waiter, now: Instant) -> Id {
        let Next::Go(fetch) = herd.before_fetch(waiter, now) else { panic!() };
        fetch
    }

    /// Returns a herd with a large answer, no fetch in flight, and one waiting request for each user.
    fn waiting<const N: usize>(users: [&str; N], now: Instant) -> (Herd, [Waiter; N]) {
        let mut herd = Herd::default();
        let first = lone(&mut herd, now);
        let waiters = users.map(|user| waiter(&mut herd, user, now));
        herd.direct_ended(first, Listed { bytes: LARGE, is_whole: true });
        (herd, waiters)
    }

    #[test]
    fn the_lone_requests_answer_decides_whether_the_others_are_checked() {
        let now = Instant::now();
        for (ending, after, expected) in [
            (None, 249, Next::Wait(now + MAX_WAIT_FOR_LONE)),
            (None, 250, Next::Go(())),
            (Some((MIN_SIZE, true)), 0, Next::Go(())),
            (Some((MIN_SIZE - 1, true)), 0, Next::Direct(Unshared::Small)),
            // A refusal, or a list that its client has cut short, says nothing about the size.
            (Some((100, false)), 0, Next::Go(())),
        ] {
            let mut herd = Herd::default();
            let (first, second) = (lone(&mut herd, now), waiter(&mut herd, "b", now));
            if let Some((bytes, is_whole)) = ending {
                herd.direct_ended(first, Listed { bytes, is_whole });
            }
            assert_eq!(herd.before_check(&second, now + millis(after)), expected, "{ending:?} {after}");
        }
    }

    #[test]
    fn a_fetch_serves_only_those_who_came_before_it() {
        let now = Instant::now();
        let (mut herd, [a, b]) = waiting(["a", "b"], now);
        let fetch = lead(&mut herd, &b, now);
        let late = waiter(&mut herd, "c", now);
        assert_eq!(herd.before_fetch(&late, now), Next::Wait(now + MIN_STALL_TIMEOUT));
        assert_eq!(herd.fetch_succeeded(fetch, LARGE), [a.id, b.id].into());
        assert_eq!(herd.before_fetch(&late, now), Next::Direct(Unshared::Alone));
    }

    #[test]
    fn a_stalled_fetch_holds_up_another_user_for_a_second_and_one_that_delivers_is_waited_for() {
        let start = Instant::now();
        for (user, data_at, expected) in
            [("b", None, 1000), ("a", None, 2000), ("b", Some(400), 1400), ("b", Some(900), 2700)]
        {
            let (mut herd, [first, second]) = waiting(["a", user], start);
            let fetch = lead(&mut herd, &first, start);
            if let Some(at) = data_at {
                herd.note_data(fetch, start + millis(at));
            }
            assert_eq!(
                herd.before_fetch(&second, start),
                Next::Wait(start + millis(expected)),
                "{user} {data_at:?}"
            );
            let hedge = lead(&mut herd, &second, start + millis(expected));
            assert_eq!(herd.fetch_succeeded(hedge, LARGE).len(), 2);
            assert!(!herd.is_wanted(fetch));
        }
    }

    #[test]
    fn the_others_fetch_again_until_too_many_fetches_have_failed() {
        let now = Instant::now();
        for (failure, count, why) in [
            (FetchFailure::Error, MAX_ERRORS, Unshared::FetchFailed),
            (FetchFailure::Refused, MAX_REFUSALS, Unshared::FetchFailed),
            (FetchFailure::OverBudget, 1, Unshared::OverBudget),
        ] {
            let (mut herd, [a, b, other]) = waiting(["a", "a", "other"], now);
            for _ in 0..count {
                let fetch = lead(&mut herd, &a, now);
                herd.fetch_failed(fetch, failure, now);
            }
            assert_eq!(herd.before_fetch(&b, now), Next::Direct(why));
            assert_eq!(herd.reason_to_leave(&other, now).is_some(), failure == FetchFailure::OverBudget);
            let later = now + OVER_BUDGET_PAUSE;
            let newcomer = waiter(&mut herd, "c", later);
            lead(&mut herd, &newcomer, later);
        }
    }

    #[test]
    fn errors_of_three_users_send_everyone_direct_and_their_refusals_do_not() {
        let now = Instant::now();
        for (failure, expected) in
            [(FetchFailure::Error, Some(Unshared::FetchFailed)), (FetchFailure::Refused, None)]
        {
            let (mut herd, [last, others @ ..]) = waiting(["d", "a", "b", "c"], now);
            for waiter in others {
                let fetch = lead(&mut herd, &waiter, now);
                herd.fetch_failed(fetch, failure, now);
            }
            assert_eq!(herd.reason_to_leave(&last, now), expected);
        }
    }

    #[test]
    fn many_users_on_a_silent_apiserver_start_few_fetches_and_wait_a_minute_at_most() {
        let start = Instant::now();
        let (mut herd, waiters) = waiting(["a", "b", "c", "d", "e", "f"], start);
        let began = waiters.each_ref().map(|waiter| {
            let at = herd.stalls_at(&waiter.user, start).unwrap_or(start);
            lead(&mut herd, waiter, at);
            (at - start).as_secs()
        });
        assert_eq!(began, [0, 1, 3, 7, 12, 17]);
        assert_eq!(
            herd.before_fetch(&waiters[0], start + FETCH_TIMEOUT),
            Next::Direct(Unshared::FetchFailed)
        );
    }

    #[test]
    fn a_fetch_is_wanted_until_the_last_of_its_requests_has_left() {
        let now = Instant::now();
        let (mut herd, [a, b]) = waiting(["a", "b"], now);
        lead(&mut herd, &a, now);
        let late = waiter(&mut herd, "c", now);
        assert_eq!([a.id, b.id, late.id].map(|id| herd.leave(id)), [false, true, false]);
    }

    #[test]
    fn a_small_list_that_grows_is_shared_again() {
        let (mut herd, now) = (Herd::default(), Instant::now());
        herd.direct_ended(None, Listed { bytes: 10, is_whole: true });
        assert!(matches!(herd.arrive("a".into(), now), Arrival::Direct(Direct { why: Unshared::Small, .. })));
        herd.direct_ended(None, Listed { bytes: LARGE, is_whole: true });
        lone(&mut herd, now);
        waiter(&mut herd, "b", now);
    }
}
