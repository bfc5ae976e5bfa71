//! Decides when the backends are compared: after a round whose answers differ, on a worker's hint, and while a fault lasts.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, sleep, timeout};

use super::questions::Answerer;
use super::reader::Read;
use super::runner::ComparisonRunner;
use super::schedule::{Schedule, Turn, WatchActivity};
use super::verdict::{Outcome, SLOW_MARGIN};
use crate::balance::BackendId;
use crate::cluster::backend_state::NoTrust;
use crate::cluster::fault::Comparison;
use crate::cluster::hints::{Hint, HintReceivers, Question};
use crate::cluster::publisher::SnapshotPublisher;
use crate::cluster::snapshot::until_idleness_is;
use crate::kube::api_resource::ApiResource;
use crate::limits::TokenBucket;

struct Detector {
    shared: Rc<Shared>,
    tasks: JoinSet<()>,
    next_round_at: Instant,
    /// The apiserver processes that took part at the last tick. Each is known by its backend and its count of restarts.
    processes: Vec<(BackendId, u64)>,
    /// Limits the comparisons of seats that waiting requests cause, because those may wait for anything.
    seat_check_limiter: TokenBucket,
    /// Limits the discovery requests for resources that only a failed request has named, and that may not exist.
    lookup_limiter: TokenBucket,
}

/// What the detector's tasks work with.
struct Shared {
    runner: ComparisonRunner,
    answerer: Answerer,
    schedule: RefCell<Schedule>,
}

pub async fn keep_detecting_outliers(publisher: Rc<SnapshotPublisher>, mut receivers: HintReceivers) {
    let (snapshots, mut is_idle) = (publisher.published.subscribe(), false);
    let (mut detector, mut ticks) = (Detector::new(publisher, Instant::now()), tokio::time::interval(TICK));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            // One tick runs after the cluster has become idle, and drops the findings and the connections.
            due = ticks.tick(), if !is_idle => {
                is_idle = snapshots.borrow().is_idle;
                detector.tick(due);
            }
            () = until_idleness_is(false, &snapshots), if is_idle => {
                is_idle = false;
                ticks.reset_immediately();
            }
            () = receivers.requests_wait.notified() => detector.suspect_seats(Instant::now()),
            Some((hint, resource)) = receivers.hints.recv() => detector.take_hint(hint, resource, Instant::now()),
            Some((question, reply)) = receivers.questions.recv() => detector.spawn(async |shared| shared.answer(question, reply).await),
            Some(_) = detector.tasks.join_next() => {}
        }
    }
}

impl Detector {
    fn new(publisher: Rc<SnapshotPublisher>, now: Instant) -> Self {
        let shared = Shared {
            runner: ComparisonRunner::new(publisher),
            answerer: Answerer::default(),
            schedule: RefCell::new(Schedule::new(now)),
        };
        Self {
            shared: Rc::new(shared),
            tasks: JoinSet::new(),
            next_round_at: now,
            processes: Vec::new(),
            seat_check_limiter: TokenBucket::new(1, SEAT_CHECKS_PER_SECOND, now),
            lookup_limiter: TokenBucket::new(BUILT_IN_API_VERSIONS, LOOKUPS_PER_SECOND, now),
        }
    }

    fn tick(&mut self, now: Instant) {
        let participants = self.shared.runner.participants();
        let processes: Vec<_> =
            participants.iter().map(|participant| (participant.backend.id, participant.restarts)).collect();
        let has_newcomer = processes.iter().any(|process| !self.processes.contains(process));
        self.processes = processes;
        self.shared.runner.reader.close_unused(&participants, now);
        self.shared.answerer.forget_old(now);
        self.shared.drop_stale_findings(has_newcomer, now);
        self.shared.observe_watches(Instant::now());
        if has_newcomer {
            // It gets no connections until it has been measured.
            self.shared.schedule.borrow_mut().measure_next();
        }
        if !participants.is_empty() && (now >= self.next_round_at || has_newcomer) {
            self.next_round_at = now + ROUND;
            self.start_round();
        }
    }

    fn start_round(&mut self) {
        let snapshot = self.shared.runner.publisher.published.borrow().clone();
        for fault in snapshot.backends.iter().flat_map(|state| state.faults.iter()) {
            let comparison = fault.comparison.clone();
            self.spawn(async |shared| shared.runner.run(comparison).await);
        }
        let turn = self.shared.schedule.borrow_mut().next(Instant::now());
        if let Some(turn) = turn {
            self.spawn(async |shared| shared.round(turn).await);
        }
    }

    fn suspect_seats(&mut self, now: Instant) {
        if self.seat_check_limiter.take(now) {
            self.spawn(async |shared| shared.runner.run(Comparison::Seats).await);
        }
    }

    fn take_hint(&mut self, hint: Hint, resource: ApiResource, now: Instant) {
        let is_known = self.shared.runner.catalog.known(&resource).is_some();
        match hint {
            Hint::CachedRead => self.shared.schedule.borrow_mut().note_use(&resource, now),
            Hint::Written => self.shared.schedule.borrow_mut().note_write(&resource, now),
            Hint::ServedElsewhere => {
                self.spawn(async move |shared| shared.compare(Comparison::Reads, &resource).await)
            }
            Hint::Failed | Hint::Delayed if is_known => {
                self.shared.schedule.borrow_mut().note_trouble(&resource, now)
            }
            // Any other group may be an aggregated API, whose server is not to get the gateway's own requests.
            Hint::Failed | Hint::Delayed if resource.is_built_in() && self.lookup_limiter.take(now) => {
                self.spawn(async move |shared| {
                    if shared.runner.find(&resource).await.is_some() {
                        shared.schedule.borrow_mut().note_trouble(&resource, Instant::now());
                    }
                });
            }
            Hint::Failed | Hint::Delayed => {}
        }
    }

    /// Work beyond the limit is dropped, and a request that has asked a question is then forwarded without the answer.
    fn spawn(&mut self, work: impl AsyncFnOnce(&Shared) + 'static) {
        if self.tasks.len() < MAX_TASKS {
            let shared = self.shared.clone();
            self.tasks.spawn_local(async move { work(&shared).await });
        }
    }
}

impl Shared {
    /// Drops the faults that no comparison would end. A new process may follow a restore of etcd, after which the versions
    /// of earlier events mean nothing, so those are dropped then.
    fn drop_stale_findings(&self, has_newcomer: bool, now: Instant) {
        let publisher = &self.runner.publisher;
        let is_comparing = publisher.draft.borrow().compares_backends();
        for state in &mut publisher.draft.borrow_mut().backends {
            if state.drained || matches!(state.trust, Err(NoTrust::Refused(_))) || !is_comparing {
                state.faults.clear(now);
            }
            if has_newcomer {
                state.caches.forget_events();
            }
        }
        self.runner.publish_timings();
        publisher.publish();
    }

    fn observe_watches(&self, now: Instant) {
        let mut watched: HashMap<_, Vec<_>> = HashMap::new();
        for state in &self.runner.publisher.draft.borrow().backends {
            for (resource, cache) in state.caches.watched() {
                let activity = WatchActivity {
                    backend: state.backend.id,
                    has_watchers: cache.has_watchers(),
                    newest_event: cache.newest_event(),
                };
                watched.entry(resource).or_default().push(activity);
            }
        }
        for (resource, backends) in watched {
            self.schedule.borrow_mut().observe(&resource, &backends, now);
        }
    }

    /// Makes one read on each backend, and starts a comparison if one does worse than the first that has served it.
    async fn round(&self, turn: Turn) {
        let Some(collection) = self.runner.find(&turn.resource).await else {
            return self.schedule.borrow_mut().remove(&turn.resource);
        };
        let (participants, first_served, outcomes) =
            (self.runner.participants(), Notify::new(), RefCell::new(Vec::new()));
        let read = async |from| {
            let read = turn.event.map_or(Read::Consistent, Read::NotOlderThan);
            let answer = self.runner.reader.read(from, &collection, read, ROUND_TIMEOUT).await;
            if turn.event.is_none() {
                self.runner.record_consistent_read(from, &collection, answer);
            }
            if answer.outcome.is_served() {
                first_served.notify_waiters();
            }
            outcomes.borrow_mut().push(answer.outcome);
        };
        let is_anyone_waiting = || outcomes.borrow().len() < participants.len();
        let has_anyone_failed =
            || outcomes.borrow().iter().any(|outcome| matches!(outcome, Outcome::Failed | Outcome::Busy));
        let after_first =
            |delay| timeout(ROUND_TIMEOUT, first_served.notified().then(move |()| sleep(delay)));
        let (reads_are_due, caches_are_due) = (after_first(SLOW_MARGIN), after_first(CACHE_SUSPICION));
        let compare_reads = async {
            if reads_are_due.await.is_ok() && (is_anyone_waiting() || has_anyone_failed()) {
                self.compare(Comparison::Reads, &turn.resource).await;
            }
        };
        let compare_caches = async {
            if caches_are_due.await.is_ok() && is_anyone_waiting() {
                self.compare(Comparison::Caches, &turn.resource).await;
            }
        };
        tokio::join!(join_all(participants.iter().map(read)), compare_reads, compare_caches);
    }

    /// A custom resource cannot take a backend out, so a built-in one is compared too, in case the fault is in all.
    async fn compare(&self, comparison: fn(ApiResource) -> Comparison, resource: &ApiResource) {
        let built_in = (!resource.is_built_in()).then(ApiResource::namespaces);
        join_all(
            [resource.clone()]
                .into_iter()
                .chain(built_in)
                .map(|resource| self.runner.run(comparison(resource))),
        )
        .await;
    }

    /// Dropping `reply` says that the question cannot be answered.
    async fn answer(&self, question: Question, reply: oneshot::Sender<bool>) {
        let Some(answer) = self.answerer.answer(&self.runner, &question).await else { return };
        if let (Question::HasReached { resource, .. }, false) = (&question, answer) {
            self.schedule.borrow_mut().note_trouble(resource, Instant::now());
        }
        // The client may have gone.
        let _ = reply.send(answer);
    }
}

const TICK: Duration = Duration::from_millis(500);
/// With the readiness probe and the front-proxy check, a backend gets 1.8 requests a second from the gateway.
const ROUND: Duration = Duration::from_secs(2);
const ROUND_TIMEOUT: Duration = Duration::from_secs(4);
/// A list that is this much later than another backend's may be waiting for its cache.
const CACHE_SUSPICION: Duration = Duration::from_millis(750);
/// Three comparisons of seats fit into the 15 s for which a request is queued.
const SEAT_CHECKS_PER_SECOND: f64 = 0.2;
/// A real fault needs one lookup for each of about this many versions. Any further ones are for made-up names.
const BUILT_IN_API_VERSIONS: u32 = 24;
const LOOKUPS_PER_SECOND: f64 = 0.1;
/// When a backend dies, each of its clients may have a question at the same moment.
const MAX_TASKS: usize = 16_384;
