//! Decides which backend is asked next to carry a watch on, and when to stop asking.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use tokio::time::Instant;

use super::action::{Attempt, MoveReason, OpenFrom};
use super::cluster::Cluster;
use super::input::AttemptError;
use super::object::WatchedObject;
use crate::balance::BackendId;

#[derive(Debug)]
pub struct Search {
    pub reason: MoveReason,
    /// The attempt that is under way, with the count of outages when it began.
    pub attempt: Option<(Attempt, u64)>,
    first_choice: Option<BackendId>,
    may_ask_others: bool,
    /// Whether to go round the backends again for as long as one of them might yet say yes.
    is_persistent: bool,
    give_up_at: Instant,
    /// The start position for which `asked`, `excluded` and `lack_history` hold.
    asked_from: Option<OpenFrom>,
    /// These backends have been asked in this round.
    asked: Vec<BackendId>,
    /// These have refused for good.
    excluded: Vec<BackendId>,
    /// These have answered 410, and can still show that the watched object is unchanged.
    lack_history: Vec<BackendId>,
    /// These have sent `Retry-After`.
    busy_until: Vec<(BackendId, Instant)>,
    /// Whether a failure in this round may be temporary.
    has_transient_failure: bool,
    /// An attempt at `OpenFrom::CurrentObject` has not shown the object unchanged, so later attempts need the history.
    has_object_check_failed: bool,
    /// Whether some backend has answered 410, or the object check has failed. A search that then runs out of backends ends
    /// as `Expired`, and not as `Refused`.
    is_history_missing: bool,
    expired_event: Option<Bytes>,
    pause: Duration,
    next_round_at: Option<Instant>,
}

/// What a search has to know of its watch.
pub struct SearchContext {
    /// Where a new stream starts on a backend that has the history.
    pub from: OpenFrom,
    /// It is `Uncheckable` whenever the watch must not resume from its one object's current version.
    pub object: WatchedObject,
    /// The backend that the watch would go back to later.
    pub origin: Option<BackendId>,
    pub checks_for_restore: bool,
    /// A factor between 0.5 and 1.5.
    pub jitter: f32,
}

pub enum Next {
    Open(Attempt),
    Wait,
    GiveUp(SearchError),
}

pub enum SearchError {
    /// No backend has the history. This holds the `ERROR` event of one that has said so.
    Expired(Option<Bytes>),
    /// The caller is no longer allowed, or the resource is gone.
    Refused,
    /// No backend is there to ask, or those that are cannot answer now.
    Unavailable,
}

impl Search {
    /// The search asks each eligible backend once, and `first_choice` first.
    pub fn new(reason: MoveReason, first_choice: Option<BackendId>, give_up_at: Instant) -> Box<Self> {
        Box::new(Self {
            reason,
            attempt: None,
            first_choice,
            may_ask_others: true,
            is_persistent: false,
            give_up_at,
            asked_from: None,
            asked: Vec::new(),
            excluded: Vec::new(),
            lack_history: Vec::new(),
            busy_until: Vec::new(),
            has_transient_failure: false,
            has_object_check_failed: false,
            is_history_missing: false,
            expired_event: None,
            pause: FIRST_PAUSE,
            next_round_at: None,
        })
    }

    /// The search asks `backend` and no other.
    pub fn only(reason: MoveReason, backend: BackendId, give_up_at: Instant) -> Box<Self> {
        let mut search = Self::new(reason, Some(backend), give_up_at);
        search.may_ask_others = false;
        search
    }

    /// Keeps the search going round the backends, for a watch that has no stream to fall back on.
    pub fn persist_until(&mut self, give_up_at: Instant) {
        self.is_persistent = true;
        self.may_ask_others = true;
        self.give_up_at = give_up_at;
    }

    pub fn alarm(&self) -> Instant {
        self.next_round_at.map_or(self.give_up_at, |at| at.min(self.give_up_at))
    }

    /// The time before which some backend has asked not to be called again.
    pub fn retry_after(&self) -> Option<Instant> {
        self.busy_until.iter().map(|(_, until)| *until).max()
    }

    /// A backend may have joined, so the pause between two rounds ends.
    pub fn cluster_changed(&mut self) {
        self.next_round_at = None;
    }

    pub fn next(&mut self, context: &SearchContext, cluster: &impl Cluster, now: Instant) -> Next {
        if now >= self.give_up_at {
            return Next::GiveUp(SearchError::Unavailable);
        }
        if self.attempt.is_some() || self.next_round_at.is_some_and(|at| now < at) {
            return Next::Wait;
        }
        self.next_round_at = None;
        self.busy_until.retain(|(_, until)| now < *until);
        if *self.asked_from.get_or_insert(context.from) != context.from && self.is_persistent {
            self.forget_answers_for_older_cursor(context.from);
        }
        let Some(backend) = self.choose(context, cluster) else {
            return self.end_round(context, cluster, now);
        };
        let from = match self.may_resume_from_object(context) && !self.has_history(backend, context, cluster)
        {
            true => OpenFrom::CurrentObject,
            false => context.from,
        };
        let attempt = Attempt { backend, from, checks_for_restore: context.checks_for_restore };
        self.asked.push(backend);
        self.attempt = Some((attempt, cluster.outages()));
        Next::Open(attempt)
    }

    pub fn failed(&mut self, attempt: Attempt, error: AttemptError, context: &SearchContext, now: Instant) {
        let backend = attempt.backend;
        match error {
            AttemptError::NoAnswer => self.has_transient_failure = true,
            AttemptError::Status { code: StatusCode::GONE, event, .. } => {
                self.is_history_missing = true;
                self.expired_event = event.or(self.expired_event.take());
                if self.may_resume_from_object(context) && attempt.from != OpenFrom::CurrentObject {
                    self.lack_history.push(backend);
                    self.asked.retain(|asked| *asked != backend);
                    self.first_choice = Some(backend).filter(|_| !self.may_ask_others);
                } else {
                    self.excluded.push(backend);
                }
            }
            // An apiserver whose etcd cannot report its progress refuses initial events with bookmarks in this way.
            AttemptError::Status { code: StatusCode::INTERNAL_SERVER_ERROR, event: Some(_), .. }
                if attempt.from == OpenFrom::CurrentObject =>
            {
                self.object_check_failed(backend)
            }
            AttemptError::Status { code, retry_after, .. }
                if code == StatusCode::TOO_MANY_REQUESTS || code.is_server_error() =>
            {
                self.has_transient_failure = true;
                self.busy_until.extend(retry_after.map(|wait| (backend, now + wait.min(MAX_RETRY_AFTER))));
            }
            AttemptError::Status { .. } | AttemptError::Incompatible => self.excluded.push(backend),
        }
    }

    /// The object has changed or is absent, or the backend cannot show it. Every other backend would answer the same.
    pub fn object_check_failed(&mut self, backend: BackendId) {
        self.has_object_check_failed = true;
        self.is_history_missing = true;
        self.excluded.push(backend);
    }

    /// The cursor moves on during a planned move, so a backend that lacked the history may have it by the time that the
    /// old stream is lost. From then on the cursor stands still, so the search still comes to an end.
    fn forget_answers_for_older_cursor(&mut self, from: OpenFrom) {
        self.asked_from = Some(from);
        self.asked.clear();
        self.excluded.clear();
        self.lack_history.clear();
        self.has_object_check_failed = false;
        self.is_history_missing = false;
        self.expired_event = None;
    }

    fn choose(&mut self, context: &SearchContext, cluster: &impl Cluster) -> Option<BackendId> {
        let busy = self.busy_until.iter().map(|(backend, _)| backend);
        let skipped: Vec<_> = self.asked.iter().chain(&self.excluded).chain(busy).copied().collect();
        let may_ask =
            |backend: &BackendId| !skipped.contains(backend) && cluster.status(*backend).is_eligible;
        if let Some(backend) = self.first_choice.take().filter(may_ask) {
            return Some(backend);
        }
        if !self.may_ask_others {
            return None;
        }
        let needs_history =
            !(context.object == WatchedObject::Present && self.may_resume_from_object(context));
        let cursor = if let OpenFrom::After(cursor) = context.from { Some(cursor) } else { None };
        let picked = cluster.pick(&skipped, cursor.filter(|_| needs_history))?;
        // Going straight to the origin saves the move back. A watch of one object tries it even if it lacks the history.
        // If the object turns out to be absent, that attempt fails, and the search goes on to a backend with the history.
        let is_as_good = |origin: &BackendId| {
            self.may_resume_from_object(context)
                || self.has_history(*origin, context, cluster)
                || !self.has_history(picked, context, cluster)
        };
        let origin = context.origin.filter(|origin| may_ask(origin) && cluster.status(*origin).is_preferred);
        Some(origin.filter(is_as_good).unwrap_or(picked))
    }

    fn end_round(&mut self, context: &SearchContext, cluster: &impl Cluster, now: Instant) -> Next {
        let has_hope =
            self.has_transient_failure || !self.busy_until.is_empty() || !cluster.has_eligible_backend();
        if !has_hope {
            return Next::GiveUp(match self.is_history_missing {
                true => SearchError::Expired(self.expired_event.take()),
                false => SearchError::Refused,
            });
        }
        if !self.is_persistent {
            return Next::GiveUp(SearchError::Unavailable);
        }
        let after_pause = now + self.pause.mul_f32(context.jitter);
        self.next_round_at =
            Some(self.busy_until.iter().map(|(_, until)| *until).fold(after_pause, Instant::min));
        self.pause = (self.pause * 2).min(MAX_PAUSE);
        self.has_transient_failure = false;
        self.asked.clear();
        Next::Wait
    }

    /// A backend whose floor is unknown is taken to have the history.
    fn has_history(&self, backend: BackendId, context: &SearchContext, cluster: &impl Cluster) -> bool {
        let OpenFrom::After(cursor) = context.from else { return true };
        !self.lack_history.contains(&backend) && cluster.floor(backend).is_none_or(|floor| floor <= cursor)
    }

    fn may_resume_from_object(&self, context: &SearchContext) -> bool {
        context.object.may_be_present() && !self.has_object_check_failed
    }
}

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const MAX_PAUSE: Duration = Duration::from_secs(2);
/// Priority and Fairness asks for 32 s at most.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
