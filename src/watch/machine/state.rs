//! The state of one watch, and its transitions.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use tokio::time::Instant;

use super::action::{Action, Actions, Attempt, EndReason, Ending, Finish, Lookup, MoveReason, OpenFrom};
use super::cluster::{BackendStatus, Cluster};
use super::cursor::{Cursor, Disposition, Resume, StreamStart, Unresumable};
use super::input::{AttemptError, Finding, FirstItem, Input, LookupError, WatchSpec};
use super::object::WatchedObject;
use super::refresh::Refresher;
use super::search::{Next, Search, SearchContext, SearchError};
use super::upstream::{Phase, SILENCE, StreamKind, UpstreamState};
use crate::balance::BackendId;
use crate::kube::version::ResourceVersion;
use crate::kube::watch::{Event, EventKind};

#[derive(Debug)]
pub struct Machine {
    cursor: Cursor,
    stream: UpstreamState,
    /// It is present while the watch looks for its next stream, with or without the old one.
    search: Option<Box<Search>>,
    lookup: Option<Lookup>,
    refresher: Refresher,
    object: WatchedObject,
    /// The backend that the watch started on, or that the rebalancer has given it.
    origin: BackendId,
    deadline: Instant,
    gateway_drain: Option<Box<GatewayDrain>>,
    /// When to look again at a move that had to wait, or at a stream that is `Ending`.
    review_at: Option<Instant>,
    /// The low bits of the join count at the last review. Another value means that a backend has joined since.
    joins: u16,
    /// How many streams in a row have ended soon after they were opened.
    short_streams: u8,
    /// Whether the client holds part of an event, after which nothing else can be sent.
    is_mid_event: bool,
    options: WatchOptions,
}

/// The gateway is draining.
#[derive(Debug)]
struct GatewayDrain {
    /// When this watch is to end.
    at: Instant,
    /// How often that has been put off to wait for the stream to fall silent.
    waits: u8,
}

/// The parts of the `WatchSpec` that stay of use.
#[derive(Debug)]
struct WatchOptions {
    is_of_events: bool,
    is_built_in: bool,
    is_encoding_known: bool,
    wants_bookmarks: bool,
    adds_bookmarks: bool,
    starts_on_bulk_lane: bool,
    has_timeout: bool,
    jitter: u8,
}

/// What one step works with.
struct Step<'a, C> {
    cluster: &'a C,
    now: Instant,
    actions: Actions,
}

/// An error ends the watch.
type Flow = Result<(), Ending>;

impl Machine {
    /// The first input should be `ClusterChanged`, for whatever has happened while the watch was being opened.
    pub fn new(spec: WatchSpec, cluster: &impl Cluster, now: Instant) -> Self {
        let mut cursor = Cursor::new(spec.start, spec.is_of_events);
        if let Some(why) = spec.unresumable {
            cursor.mark_unresumable(why);
        }
        let is_on_bulk_lane = spec.starts_on_bulk_lane && !spec.has_shared_events;
        let mut stream =
            UpstreamState::new(spec.backend, StreamKind::First, is_on_bulk_lane, cluster.outages(), now);
        stream.has_shared_events = spec.has_shared_events;
        Self {
            cursor,
            stream,
            search: None,
            lookup: None,
            refresher: Refresher::default(),
            object: if spec.is_of_events {
                WatchedObject::Uncheckable
            } else {
                WatchedObject::new(spec.scope)
            },
            origin: spec.backend,
            deadline: spec.deadline,
            gateway_drain: None,
            review_at: None,
            joins: cluster.joins() as u16,
            short_streams: 0,
            is_mid_event: false,
            options: WatchOptions {
                is_of_events: spec.is_of_events,
                is_built_in: spec.is_built_in,
                is_encoding_known: spec.unresumable != Some(Unresumable::Unparsed),
                wants_bookmarks: spec.wants_bookmarks,
                adds_bookmarks: spec.adds_bookmarks,
                starts_on_bulk_lane: spec.starts_on_bulk_lane,
                has_timeout: spec.has_timeout,
                jitter: spec.jitter,
            },
        }
    }

    pub fn step(&mut self, input: Input<'_>, cluster: &impl Cluster, now: Instant) -> Actions {
        let mut step = Step { cluster, now, actions: Actions::new() };
        if let Err(ending) = self.handle(input, &mut step) {
            step.actions.push(Action::End(ending));
        }
        step.actions
    }

    /// When the machine wants `Input::Alarm`. Any step can change it.
    pub fn alarm(&self) -> Option<Instant> {
        let search = self.search.as_ref().map(|search| search.alarm());
        let drain = self.gateway_drain.as_ref().map(|drain| drain.at);
        [self.time_limit(), drain, self.review_at, search].into_iter().flatten().min()
    }

    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// The version after which a new stream would start.
    pub fn cursor(&self) -> Option<ResourceVersion> {
        self.cursor.resume_version()
    }

    fn handle(&mut self, input: Input<'_>, step: &mut Step<'_, impl Cluster>) -> Flow {
        match input {
            Input::Event { event, frame } => return self.on_event(&event, frame, step),
            Input::Fragment { is_last } => return self.on_unread_bytes(is_last, step),
            Input::Unreadable { is_whole_event } => {
                self.on_unread_bytes(is_whole_event, step)?;
                self.cursor.mark_unresumable(Unresumable::Unparsed);
            }
            Input::StreamEnded => self.on_stream_ended(step)?,
            Input::StreamBroken => self.fail_over(MoveReason::Broken, step)?,
            Input::ClientUnblocked { waited } => {
                self.stream.record_client_unblocked(waited, step.now);
                return Ok(());
            }
            Input::ClientLeft => return Err(Ending { reason: EndReason::Client, finish: Finish::Nothing }),
            Input::Blocked => return Err(self.forced_end(EndReason::Blocked)),
            Input::Alarm => {}
            Input::ClusterChanged => {
                if let Some(search) = &mut self.search {
                    search.cluster_changed();
                }
            }
            Input::GatewayDraining(at) => {
                self.gateway_drain.get_or_insert_with(|| Box::new(GatewayDrain { at, waits: 0 }));
            }
            Input::GatewayExiting => {
                self.gateway_drain = Some(Box::new(GatewayDrain { at: step.now, waits: MAX_DRAIN_WAITS }));
            }
            Input::Rebalance => self.on_rebalance(step),
            Input::AttemptOpened(first) => self.on_attempt_opened(&first, step),
            Input::AttemptFailed(error) => self.on_attempt_failed(error, step),
            Input::LookupDone(result) => self.on_lookup_done(result, step),
        }
        self.review(step)
    }

    fn on_event(&mut self, event: &Event<'_>, frame: &Bytes, step: &mut Step<'_, impl Cluster>) -> Flow {
        let is_first = !self.stream.had_event;
        self.stream.record_data(step.now);
        if event.kind == EventKind::Error && is_first && self.cursor.resume().is_ok() {
            match event.status().map(|status| status.code) {
                Some(StatusCode::GONE) => return self.on_expired(frame, step),
                // An apiserver whose etcd cannot report its progress refuses initial events with bookmarks in this way.
                Some(StatusCode::INTERNAL_SERVER_ERROR)
                    if self.options.adds_bookmarks && self.cursor.awaits_end_of_initial_events() =>
                {
                    self.options.adds_bookmarks = false;
                    self.fail_over(MoveReason::Ended, step)?;
                    return self.review(step);
                }
                _ => {}
            }
        }
        let (was_in_initial_events, before) =
            (self.cursor.awaits_end_of_initial_events(), self.lookup_triggers());
        let is_hidden = event.kind == EventKind::Bookmark
            && (!self.options.wants_bookmarks
                || self.stream.kind == StreamKind::ResumedFromObject && event.ends_initial_events());
        match self.cursor.advance(event) {
            Disposition::Rewound => return Err(self.forced_end(EndReason::Rewound)),
            Disposition::Drop => {}
            Disposition::Forward if is_hidden => {}
            Disposition::Forward => {
                self.object.observe(event);
                step.actions.push(Action::Forward);
            }
        }
        if was_in_initial_events && !self.cursor.awaits_end_of_initial_events() {
            self.on_initial_events_end(step);
        }
        // A review is too costly for every event. A bookmark may be what a failback is waiting for.
        if event.kind == EventKind::Bookmark || self.lookup_triggers() != before {
            return self.review(step);
        }
        Ok(())
    }

    /// The facts about the cursor whose change can start or cancel a lookup.
    fn lookup_triggers(&self) -> (bool, bool, WatchedObject) {
        let cursor = self.cursor.resume_version();
        let has_reached_floor =
            matches!(self.lookup, Some(Lookup::Refresh { floor, .. }) if cursor >= Some(floor));
        (cursor.is_some(), has_reached_floor, self.object)
    }

    fn on_initial_events_end(&mut self, step: &mut Step<'_, impl Cluster>) {
        if self.object == (WatchedObject::Unknown { has_namespace: true }) {
            self.object = WatchedObject::Absent;
        }
        step.actions.push(Action::InitialEventsDone);
        if self.stream.has_shared_events {
            // The backend's own first event is still to come, and is a 410 if its cache does not reach back to the cursor.
            self.stream.had_event = false;
        }
        if self.stream.is_on_bulk_lane {
            // A client that wanted only the list has left by then.
            self.review_at = Some(step.now + LANE_CHANGE_DELAY.mul_f32(self.jitter()));
        }
    }

    /// These bytes are forwarded without being parsed, so the cursor is unknown until the next event.
    fn on_unread_bytes(&mut self, ends_event: bool, step: &mut Step<'_, impl Cluster>) -> Flow {
        if self.cursor.expects_repeats() {
            return Err(self.forced_end(EndReason::Unresumable(Unresumable::NoCursor)));
        }
        self.stream.record_data(step.now);
        self.cursor.skip();
        self.object = WatchedObject::Uncheckable;
        self.is_mid_event = !ends_event;
        step.actions.push(Action::Forward);
        self.review(step)
    }

    /// A version that has truly expired gets its 410 after one look at each other backend.
    fn on_expired(&mut self, frame: &Bytes, step: &mut Step<'_, impl Cluster>) -> Flow {
        // However late its 410 has come, this stream has delivered nothing.
        if self.record_failed_stream(Duration::ZERO) {
            return Err(self.expired(Some(frame.clone())));
        }
        self.close_stream(step);
        self.cancel_search(step);
        let mut search = Search::new(MoveReason::Expired, None, step.now);
        search.persist_until(step.now + PLANNED_MOVE_TIMEOUT);
        let context = self.search_context(MoveReason::Expired, step.cluster);
        let own = Attempt { backend: self.stream.backend, from: context.from, checks_for_restore: false };
        let error =
            AttemptError::Status { code: StatusCode::GONE, retry_after: None, event: Some(frame.clone()) };
        // A 410 for a version older than the cursor says nothing about the history after the cursor.
        if !self.cursor.is_ahead_of_stream() {
            search.failed(own, error, &context, step.now);
        }
        self.search = Some(search);
        self.review(step)
    }

    /// An apiserver ends a watch at its timeout, when it stops, when its cache is reset, and when the reader is slow.
    fn on_stream_ended(&mut self, step: &mut Step<'_, impl Cluster>) -> Flow {
        let resume = self.cursor.resume();
        if resume == Err(Unresumable::Errored) {
            return Err(natural_end(EndReason::Unresumable(Unresumable::Errored)));
        }
        let age = step.now - self.stream.opened_at;
        let is_clean_end_safe = !self.cursor.clean_end_may_lose_events()
            || self.has_stream_sent_all(step.now)
            || age >= MAX_INITIAL_EVENTS_TIME && !self.options.is_of_events;
        if self.options.has_timeout && step.now >= self.deadline {
            return Err(if is_clean_end_safe {
                natural_end(EndReason::Timeout)
            } else {
                self.forced_end(EndReason::Timeout)
            });
        }
        if self.stream.is_end_due_to_client(step.now) {
            return Err(self.forced_end(EndReason::SlowClient));
        }
        // Without `timeoutSeconds` the apiserver picks a random timeout, which the gateway cannot know. So a clean end
        // from a healthy backend counts as that timeout.
        let reason = match resume {
            _ if is_clean_end_safe && !self.options.has_timeout && age >= MIN_SERVER_TIMEOUT => {
                EndReason::Timeout
            }
            Err(Unresumable::Aggregated) => EndReason::Backend,
            Err(_) if is_clean_end_safe && !self.options.is_built_in => EndReason::Backend,
            _ => return self.fail_over(MoveReason::Ended, step),
        };
        if self.search.as_ref().is_some_and(|search| search.reason == MoveReason::Evacuated) {
            return self.fail_over(MoveReason::Ended, step);
        }
        self.close_stream(step);
        self.cancel_search(step);
        self.stream.phase = Phase::Ending(reason);
        self.review_at = Some(step.now + SHUTDOWN_NOTICE);
        Ok(())
    }

    fn on_rebalance(&mut self, step: &mut Step<'_, impl Cluster>) {
        if let (Phase::Open, None, Some(cursor)) =
            (self.stream.phase, &self.search, self.cursor.resume_version())
            && self.review_at.is_none_or(|at| step.now >= at)
            && let Some(backend) = step.cluster.pick_for_rebalance(self.stream.backend, cursor)
        {
            self.search = Some(Search::only(MoveReason::Rebalance, backend, step.now + PLANNED_MOVE_TIMEOUT));
        }
    }

    /// The old stream has been read all the while, so the cursor may have passed the new stream's start.
    fn on_attempt_opened(&mut self, first: &FirstItem<'_>, step: &mut Step<'_, impl Cluster>) {
        let Some(search) = &mut self.search else { return };
        let Some((attempt, outages)) = search.attempt else { return };
        let (start, kind) = match (attempt.from, self.cursor.resume()) {
            (OpenFrom::Start { .. }, Ok(Resume::Afresh)) => (StreamStart::Original, StreamKind::Resumed),
            (OpenFrom::After(from), Ok(Resume::After(cursor))) if cursor == from => {
                (StreamStart::After(from), StreamKind::Resumed)
            }
            (OpenFrom::After(_), Ok(Resume::After(cursor))) => {
                (StreamStart::Repeating(cursor), StreamKind::Resumed)
            }
            (OpenFrom::CurrentObject, Ok(Resume::After(cursor)))
                if self.object != WatchedObject::Uncheckable =>
            {
                if !self.object.is_unchanged(first, cursor) {
                    search.attempt = None;
                    return search.object_check_failed(attempt.backend);
                }
                (StreamStart::Repeating(cursor), StreamKind::ResumedFromObject)
            }
            _ => return self.on_attempt_failed(AttemptError::NoAnswer, step),
        };
        step.actions.push(Action::Switch(search.reason));
        if search.reason == MoveReason::Rebalance {
            self.origin = attempt.backend;
        }
        let is_on_bulk_lane = self.options.starts_on_bulk_lane && start == StreamStart::Original;
        self.stream = UpstreamState::new(attempt.backend, kind, is_on_bulk_lane, outages, step.now);
        self.cursor.switch_stream(start);
        self.refresher = Refresher::default();
        self.search = None;
        self.review_at = None;
    }

    fn on_attempt_failed(&mut self, error: AttemptError, step: &mut Step<'_, impl Cluster>) {
        let Some(mut search) = self.search.take() else { return };
        if let Some((attempt, _)) = search.attempt.take() {
            if let (
                OpenFrom::Start { .. },
                AttemptError::Status { code: StatusCode::INTERNAL_SERVER_ERROR, event: Some(_), .. },
            ) = (attempt.from, &error)
            {
                self.options.adds_bookmarks = false;
            }
            search.failed(attempt, error, &self.search_context(search.reason, step.cluster), step.now);
        }
        self.search = Some(search);
    }

    fn on_lookup_done(&mut self, result: Result<Finding, LookupError>, step: &mut Step<'_, impl Cluster>) {
        let Some(lookup) = self.lookup.take() else { return };
        if let Lookup::FailbackTurn(origin) = lookup {
            self.search = Some(Search::only(MoveReason::Failback, origin, step.now + PLANNED_MOVE_TIMEOUT));
            return;
        }
        // The span may come from another watch. An event between the cursor and its start may still be on its way.
        if let Ok(Finding::NoEvents(span)) = result
            && self.cursor.resume_version().is_some_and(|cursor| span.from <= cursor)
        {
            self.cursor.adopt(span.to);
        }
        self.refresher.finished(lookup, result.err());
    }

    /// Works out what the watch should be doing now. It runs after every input that can change that.
    fn review(&mut self, step: &mut Step<'_, impl Cluster>) -> Flow {
        self.check_time_limit(step)?;
        self.check_gateway_drain(step)?;
        if self.joins != step.cluster.joins() as u16 {
            self.joins = step.cluster.joins() as u16;
            self.refresher = Refresher::default();
            self.stream.failed_optional_moves = 0;
        }
        self.review_at.take_if(|at| step.now >= *at);
        let own = step.cluster.status(self.stream.backend);
        match self.stream.phase {
            Phase::Ending(_) if !own.keeps_watches => self.fail_over(MoveReason::Ended, step)?,
            Phase::Ending(reason) if self.review_at.is_none() => return Err(natural_end(reason)),
            Phase::Ending(_) | Phase::Closed => {}
            Phase::Open if !own.keeps_watches => self.evacuate(own, step)?,
            Phase::Open => {
                self.stream.failed_evacuations = 0;
                self.change_lane(step);
            }
        }
        self.continue_search(step)?;
        self.plan_lookup(own, step);
        Ok(())
    }

    /// The apiserver times out the first stream. After a move, the gateway enforces the original deadline.
    fn time_limit(&self) -> Option<Instant> {
        match (self.stream.kind, self.stream.phase) {
            (StreamKind::First, Phase::Open | Phase::Ending(_)) => {
                self.options.has_timeout.then(|| self.deadline + TIMEOUT_GRACE)
            }
            _ => Some(self.deadline),
        }
    }

    fn check_time_limit(&self, step: &Step<'_, impl Cluster>) -> Flow {
        match self.time_limit() {
            Some(limit)
                if step.now >= limit && self.stream.phase == Phase::Open && self.may_end_cleanly(step) =>
            {
                Err(self.clean_end(EndReason::Timeout, false))
            }
            Some(limit) if step.now >= limit => Err(self.forced_end(EndReason::Timeout)),
            _ => Ok(()),
        }
    }

    fn check_gateway_drain(&mut self, step: &Step<'_, impl Cluster>) -> Flow {
        let Some(mut drain) = self.gateway_drain.take_if(|drain| step.now >= drain.at) else { return Ok(()) };
        if self.may_end_cleanly(step) {
            return Err(self.clean_end(EndReason::GatewayDrain, true));
        }
        if drain.waits == MAX_DRAIN_WAITS {
            return Err(self.forced_end(EndReason::GatewayDrain));
        }
        *drain = GatewayDrain { at: step.now + SILENCE, waits: drain.waits + 1 };
        self.gateway_drain = Some(drain);
        Ok(())
    }

    /// If initial events or a batch may be incomplete, a clean end is safe only after `SILENCE` from a healthy backend.
    fn may_end_cleanly(&self, step: &Step<'_, impl Cluster>) -> bool {
        !self.cursor.clean_end_may_lose_events()
            || self.stream.phase == Phase::Open
                && self.has_stream_sent_all(step.now)
                && !step.cluster.may_have_unread_data()
                && step.cluster.status(self.stream.backend).keeps_watches
    }

    /// Silence shows that a batch is complete only on a stream that has reached it. A lagging backend is silent too.
    fn has_stream_sent_all(&self, now: Instant) -> bool {
        self.stream.is_silent(now) && !self.cursor.awaits_batch_replay()
    }

    /// The watch's backend is out of use, and its stream may still deliver.
    fn evacuate(&mut self, own: BackendStatus, step: &mut Step<'_, impl Cluster>) -> Flow {
        // A stopping apiserver and an operator's drain both wait for the watch, so it leaves even with nowhere to go.
        if !own.is_exiting && !own.is_drained && !step.cluster.has_eligible_backend() {
            return Ok(());
        }
        // Shared events need no backend, and once they have been sent the watch has a cursor to move with.
        if self.stream.has_shared_events && self.cursor.awaits_end_of_initial_events() && !own.is_drained {
            return Ok(());
        }
        let is_overdue = own.ends_stuck_watches
            && self.stream.failed_evacuations >= MAX_FAILED_EVACUATIONS
            && self.review_at.is_none();
        if own.is_exiting || own.is_abandoned || is_overdue {
            return self.fail_over(MoveReason::ForcedOff, step);
        }
        if self.search.is_none() && (self.stream.failed_evacuations == 0 || self.review_at.is_none()) {
            self.search = Some(Search::new(MoveReason::Evacuated, None, step.now + PLANNED_MOVE_TIMEOUT));
        }
        Ok(())
    }

    /// Gives the stream up, and looks for another for as long as `watches.resumeWindow` allows.
    fn fail_over(&mut self, reason: MoveReason, step: &mut Step<'_, impl Cluster>) -> Flow {
        if self.record_failed_stream(step.now - self.stream.opened_at) {
            return Err(self.forced_end(EndReason::Unstable));
        }
        match self.cursor.resume() {
            Err(Unresumable::Errored) => {
                return Err(natural_end(EndReason::Unresumable(Unresumable::Errored)));
            }
            Err(why) => return Err(self.forced_end(EndReason::Unresumable(why))),
            Ok(_) => self.close_stream(step),
        }
        // A planned move to another backend is as good as a new search, and is further along.
        let own = self.stream.backend;
        if self
            .search
            .as_ref()
            .is_some_and(|search| search.attempt.is_none_or(|(attempt, _)| attempt.backend == own))
        {
            self.cancel_search(step);
        }
        // Only the connection may have failed, and then the watch stays where it was.
        let search = self.search.get_or_insert_with(|| Search::new(reason, Some(own), step.now));
        if search.reason != MoveReason::Evacuated {
            search.reason = reason;
        }
        search.persist_until(step.now + step.cluster.settings().resume_window);
        Ok(())
    }

    /// Counts a stream that has failed. Returns whether too many in a row have failed as soon as they were opened.
    fn record_failed_stream(&mut self, worked_for: Duration) -> bool {
        self.short_streams = if worked_for < SHORT_STREAM { self.short_streams + 1 } else { 0 };
        self.short_streams > MAX_SHORT_STREAMS
    }

    /// On the connections for lists, a watch's events would wait behind other clients' lists.
    fn change_lane(&mut self, step: &Step<'_, impl Cluster>) {
        if self.stream.is_on_bulk_lane && self.search.is_none() && self.may_fail_back_or_change_lane() {
            self.search = Some(Search::only(
                MoveReason::LaneChange,
                self.stream.backend,
                step.now + PLANNED_MOVE_TIMEOUT,
            ));
        }
    }

    fn may_fail_back_or_change_lane(&self) -> bool {
        self.cursor.resume_version().is_some()
            && self.review_at.is_none()
            && self.gateway_drain.is_none()
            && self.stream.failed_optional_moves < MAX_FAILED_OPTIONAL_MOVES
    }

    fn continue_search(&mut self, step: &mut Step<'_, impl Cluster>) -> Flow {
        let Some(reason) = self.search.as_ref().map(|search| search.reason) else { return Ok(()) };
        self.cancel_lookup(step);
        let context = self.cursor.resume().is_ok().then(|| self.search_context(reason, step.cluster));
        let next = match (&mut self.search, context) {
            (Some(search), Some(context)) => search.next(&context, step.cluster, step.now),
            _ => Next::GiveUp(SearchError::Unavailable),
        };
        match next {
            Next::Wait => {}
            Next::Open(attempt) => step.actions.push(Action::Open(attempt)),
            Next::GiveUp(error) if self.stream.phase == Phase::Open => self.abort_move(reason, &error, step),
            Next::GiveUp(SearchError::Expired(event)) => return Err(self.expired(event)),
            Next::GiveUp(SearchError::Refused) => return Err(self.forced_end(EndReason::Refused)),
            Next::GiveUp(SearchError::Unavailable) => return Err(self.forced_end(EndReason::NoBackend)),
        }
        Ok(())
    }

    /// A planned move has failed. The old stream still delivers, so there is time for the initial events to end or for a
    /// cursor to be refreshed.
    fn abort_move(&mut self, reason: MoveReason, error: &SearchError, step: &mut Step<'_, impl Cluster>) {
        let failures = match reason {
            MoveReason::Evacuated => &mut self.stream.failed_evacuations,
            _ => &mut self.stream.failed_optional_moves,
        };
        *failures = failures.saturating_add(1);
        let pause = match error {
            _ if *failures > MAX_FAILED_EVACUATIONS => LONG_RETRY_PAUSE,
            SearchError::Expired(_) if step.cluster.settings().refresh => PAUSE_FOR_REFRESH,
            SearchError::Expired(_) | SearchError::Refused | SearchError::Unavailable => RETRY_PAUSE,
        };
        let retry_after = self.search.as_ref().and_then(|search| search.retry_after());
        self.review_at = Some(step.now + pause).max(retry_after);
        self.cancel_search(step);
    }

    fn search_context(&self, reason: MoveReason, cluster: &impl Cluster) -> SearchContext {
        let cursor = self.cursor.resume_version();
        // A client whose own version is too old gets the 410 that it would get direct.
        let is_clients_version = reason == MoveReason::Expired && self.stream.kind == StreamKind::First;
        let may_resume_from_object = cursor.is_some() && !is_clients_version;
        SearchContext {
            from: cursor
                .map_or(OpenFrom::Start { adds_bookmarks: self.options.adds_bookmarks }, OpenFrom::After),
            object: if may_resume_from_object {
                self.checkable_object(cluster)
            } else {
                WatchedObject::Uncheckable
            },
            origin: cluster.settings().failback.then_some(self.origin),
            checks_for_restore: self.may_etcd_be_restored(cluster),
            jitter: self.jitter(),
        }
    }

    fn may_etcd_be_restored(&self, cluster: &impl Cluster) -> bool {
        cluster.outages() as u16 != self.stream.outages
    }

    /// After a restore an object can have an old version again, so its version proves nothing.
    fn checkable_object(&self, cluster: &impl Cluster) -> WatchedObject {
        if self.may_etcd_be_restored(cluster) { WatchedObject::Uncheckable } else { self.object }
    }

    /// Starts the lookup that is wanted now, and cancels one that no longer is.
    fn plan_lookup(&mut self, own: BackendStatus, step: &mut Step<'_, impl Cluster>) {
        let is_settled = self.stream.phase == Phase::Open && self.search.is_none();
        let Some(cursor) = self.cursor.resume_version().filter(|_| is_settled) else {
            return self.cancel_lookup(step);
        };
        // Events are served from etcd, where an old version works until the next compaction.
        let refresh = match step.cluster.settings().refresh && !self.options.is_of_events {
            true => self.refresher.wanted(cursor, self.checkable_object(step.cluster), || {
                step.cluster.other_floors(self.stream.backend)
            }),
            false => None,
        };
        let wanted = match refresh {
            None | Some(Lookup::Refresh { is_speculative: true, .. }) if own.keeps_watches => {
                self.failback(cursor, step).or(refresh)
            }
            _ => refresh,
        };
        match wanted {
            _ if wanted == self.lookup => {}
            None => self.cancel_lookup(step),
            Some(lookup) => {
                let delay = if wanted == refresh { self.refresher.delay() } else { Duration::ZERO };
                step.actions.push(Action::StartLookup { lookup, cursor, delay });
                self.lookup = wanted;
            }
        }
    }

    /// A watch goes back to its origin once that has finished its slow start, and could serve it.
    fn failback(&mut self, cursor: ResourceVersion, step: &Step<'_, impl Cluster>) -> Option<Lookup> {
        if self.origin == self.stream.backend
            || !step.cluster.settings().failback
            || !self.may_fail_back_or_change_lane()
        {
            return None;
        }
        let origin = Some(step.cluster.status(self.origin)).filter(|origin| origin.is_preferred)?;
        if origin.slow_start_ends.is_some_and(|end| step.now < end) {
            self.review_at = origin.slow_start_ends;
            return None;
        }
        let has_history = step.cluster.floor(self.origin).is_none_or(|floor| floor <= cursor);
        (has_history || self.checkable_object(step.cluster).may_be_present())
            .then_some(Lookup::FailbackTurn(self.origin))
    }

    fn close_stream(&mut self, step: &mut Step<'_, impl Cluster>) {
        if self.stream.phase == Phase::Open {
            step.actions.push(Action::CloseStream);
        }
        self.stream.phase = Phase::Closed;
        self.review_at = None;
    }

    fn cancel_search(&mut self, step: &mut Step<'_, impl Cluster>) {
        if self.search.take().is_some_and(|search| search.attempt.is_some()) {
            step.actions.push(Action::CancelTask);
        }
    }

    fn cancel_lookup(&mut self, step: &mut Step<'_, impl Cluster>) {
        if self.lookup.take().is_some() {
            step.actions.push(Action::CancelTask);
        }
    }

    /// A reflector relists after a reset and not after a clean end. So the end is clean unless a client that watched
    /// again from the last version that it saw might miss something.
    fn forced_end(&self, reason: EndReason) -> Ending {
        match self.cursor.clean_end_may_lose_events() {
            false => self.clean_end(reason, true),
            true if self.is_mid_event || !self.options.is_encoding_known => {
                Ending { reason, finish: Finish::Reset }
            }
            true => Ending { reason, finish: Finish::Gone(None) },
        }
    }

    /// The last bookmark tells the client the cursor, which may be newer than anything that it has seen.
    fn clean_end(&self, reason: EndReason, is_early: bool) -> Ending {
        let bookmark = self.cursor.bookmark().filter(|_| self.options.wants_bookmarks && !self.is_mid_event);
        Ending { reason, finish: Finish::Clean { bookmark, is_early } }
    }

    fn expired(&self, event: Option<Bytes>) -> Ending {
        Ending { reason: EndReason::Expired, finish: Finish::Gone(event) }
    }

    fn jitter(&self) -> f32 {
        0.5 + f32::from(self.options.jitter) / 256.0
    }
}

/// The backend has ended the watch as it would on a direct connection, and the gateway adds nothing.
fn natural_end(reason: EndReason) -> Ending {
    Ending { reason, finish: Finish::Clean { bookmark: None, is_early: false } }
}

/// An apiserver may end a watch this long after its timeout, because Priority and Fairness may have queued it.
const TIMEOUT_GRACE: Duration = Duration::from_secs(20);
/// `--min-request-timeout` is a second at least, and the apiserver starts its clock a little before the gateway.
const MIN_SERVER_TIMEOUT: Duration = Duration::from_millis(750);
/// An apiserver that has ended a watch because it is stopping fails its probe within this time.
const SHUTDOWN_NOTICE: Duration = Duration::from_millis(250);
/// An apiserver gives a list this long, so an older stream is taken to have sent all of its initial events.
const MAX_INITIAL_EVENTS_TIME: Duration = Duration::from_secs(60);
const MAX_DRAIN_WAITS: u8 = 3;
/// The time limit for a move while the old stream still works, and for trying other backends after a 410.
const PLANNED_MOVE_TIMEOUT: Duration = Duration::from_secs(5);
const LANE_CHANGE_DELAY: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A search cancels a refresh, which needs more than a second.
const PAUSE_FOR_REFRESH: Duration = Duration::from_secs(3);
/// The pause once planned moves have failed more than `MAX_FAILED_EVACUATIONS` times, as for a watch that cannot leave a
/// removed backend.
const LONG_RETRY_PAUSE: Duration = Duration::from_secs(30);
const MAX_FAILED_EVACUATIONS: u8 = 5;
const MAX_FAILED_OPTIONAL_MOVES: u8 = 3;
const SHORT_STREAM: Duration = Duration::from_secs(2);
const MAX_SHORT_STREAMS: u8 = 8;
