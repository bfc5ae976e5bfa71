//! Runs a comparison on the backends that can take part, and records its verdicts in their states.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use super::catalog::Catalog;
use super::comparisons::Comparer;
use super::reader::{Collection, Participant, Reader};
use super::timings::Timings;
use super::verdict::{self, Answer, CACHE_WAIT, ReadSample, Verdict};
use crate::balance::BackendId;
use crate::cluster::backend_state::BackendState;
use crate::cluster::fault::{Comparison, FaultKind, Severity};
use crate::cluster::publisher::SnapshotPublisher;
use crate::kube::api_resource::ApiResource;
use crate::kube::version::ResourceVersion;
use crate::limits::WeakMap;

pub struct ComparisonRunner {
    pub publisher: Rc<SnapshotPublisher>,
    pub reader: Reader,
    pub catalog: Catalog,
    timings: RefCell<Timings>,
    /// Each lock is held while its comparison is under way. It holds the time of the last verdict for as long as someone waits.
    running: WeakMap<Comparison, Mutex<Option<Instant>>>,
    /// Every 429 asks for the comparison of seats, so that one's entry in `running` is kept for good.
    _seats: Rc<Mutex<Option<Instant>>>,
}

impl ComparisonRunner {
    pub fn new(publisher: Rc<SnapshotPublisher>) -> Self {
        let running = WeakMap::default();
        Self {
            reader: Reader::new(publisher.published.subscribe()),
            publisher,
            catalog: Catalog::new(Instant::now()),
            timings: RefCell::default(),
            _seats: running.get_or_insert_with(Comparison::Seats, Mutex::default),
            running,
        }
    }

    /// Runs the comparison, unless it is under way.
    pub async fn run(&self, comparison: Comparison) {
        if let Ok(mut ended_at) =
            self.running.get_or_insert_with(comparison.clone(), Mutex::default).try_lock()
        {
            self.run_unless_recent(&comparison, &mut ended_at).await;
        }
    }

    /// Returns when the comparison has a recent verdict. All who wait at the same time share one run.
    pub async fn wait_for(&self, comparison: Comparison) {
        let running = self.running.get_or_insert_with(comparison.clone(), Mutex::default);
        self.run_unless_recent(&comparison, &mut *running.lock().await).await;
    }

    pub fn participants(&self) -> Vec<Participant> {
        let draft = self.publisher.draft.borrow();
        draft.backends.iter().filter(|_| draft.compares_backends()).filter_map(Participant::of).collect()
    }

    pub async fn find(&self, resource: &ApiResource) -> Option<Collection> {
        self.catalog.find(resource, &self.reader, &self.participants()).await
    }

    /// This compares nothing, so it works with `health.compare` off too.
    pub async fn is_stored(&self, resource: &ApiResource) -> bool {
        let ready: Vec<_> =
            self.publisher.draft.borrow().backends.iter().filter_map(Participant::of).collect();
        self.catalog.confirms(resource, &self.reader, &ready).await
    }

    pub fn record_consistent_read(&self, from: &Participant, collection: &Collection, answer: Answer) {
        // A tenant's custom resource must not be able to put a backend out of step.
        if collection.resource.is_built_in() {
            self.timings.borrow_mut().record(from, answer);
            self.publish_timings();
        }
    }

    pub fn publish_timings(&self) {
        let draft = self.publisher.draft.borrow();
        self.timings.borrow_mut().publish(&draft.backends, draft.compares_backends(), Instant::now());
    }

    async fn run_unless_recent(&self, comparison: &Comparison, ended_at: &mut Option<Instant>) {
        if ended_at.is_some_and(|at| at.elapsed() < VERDICT_LIFE) {
            return;
        }
        let (participants, read_times, began) = (self.participants(), RefCell::default(), Instant::now());
        let verdicts = self.compare(comparison, &participants, &read_times).await;
        for (participant, verdict) in participants.iter().zip(verdicts) {
            let read_time = read_times.borrow().get(&participant.backend.id).copied();
            self.publisher.update_backend(&participant.backend, |state| {
                if state.restarts == participant.restarts {
                    // A pass may be as old as its comparison, and must not end a probation that was still running then.
                    let at = if verdict == Verdict::Sound { began } else { Instant::now() };
                    record_verdict(state, comparison, verdict, read_time.unwrap_or(CACHE_WAIT), at);
                }
            });
        }
        *ended_at = Some(Instant::now());
        self.publish_timings();
        self.publisher.publish();
    }

    /// A comparison of reads notes in `read_times` each backend's latest `Answer::read_time` for a direct read.
    async fn compare(
        &self,
        comparison: &Comparison,
        participants: &[Participant],
        read_times: &RefCell<HashMap<BackendId, Duration>>,
    ) -> Vec<Verdict> {
        let known_fault = |participant: &Participant| {
            self.publisher
                .update_backend(&participant.backend, |state| Some(state.faults.get(comparison)?.kind))?
        };
        let known: Vec<_> = participants.iter().map(known_fault).collect();
        if participants.len() < 2 && known.iter().all(Option::is_none) {
            return Vec::new();
        }
        let comparer = Comparer { reader: &self.reader, participants, known: &known };
        let Some(resource) = comparison.resource() else {
            return comparer.seats(self.find(&ApiResource::namespaces()).await.as_ref()).await;
        };
        match (comparison, self.find(resource).await) {
            // The resource's definition has been deleted, and its faults go with it.
            (_, None) => vec![Verdict::Sound; participants.len()],
            (Comparison::Caches(_), Some(collection)) => {
                comparer.caches(&collection, self.newest_event(resource)).await
            }
            (_, Some(collection)) => {
                let record = |from: &Participant, ReadSample { direct, consistent }| {
                    if let Some(read_time) = direct.read_time() {
                        read_times.borrow_mut().insert(from.backend.id, read_time);
                    }
                    self.record_consistent_read(from, &collection, consistent);
                };
                comparer.reads(&collection, record).await
            }
        }
    }

    fn newest_event(&self, resource: &ApiResource) -> Option<ResourceVersion> {
        let draft = self.publisher.draft.borrow();
        draft
            .backends
            .iter()
            .filter_map(|state| state.caches.get(&resource.as_resource())?.newest_event())
            .max()
    }
}

fn record_verdict(
    state: &mut BackendState,
    comparison: &Comparison,
    verdict: Verdict,
    read_time: Duration,
    now: Instant,
) {
    let busiest_client = state.backend.timing.figures().busiest_client;
    let is_excused =
        |kind| busiest_client.is_some_and(|client| verdict::may_be_caused_by(client, kind, read_time));
    // Each fault costs a comparison every round. A backend that is out needs no other, unless that does more for its watches.
    let is_redundant = |kind: FaultKind| {
        let helps_watches =
            kind == FaultKind::StalledCache || kind.may_silence_watches() && state.keeps_its_watches();
        !state.usable && state.faults.severity() >= Severity::Degraded && !helps_watches
    };
    match verdict {
        Verdict::Faulty(kind)
            if state.faults.get(comparison).is_none() && (is_excused(kind) || is_redundant(kind)) => {}
        Verdict::Faulty(kind) => state.faults.record_failure(comparison, kind, now),
        Verdict::Sound => state.faults.record_pass(comparison, now),
        Verdict::Unknown => {}
    }
}

const VERDICT_LIFE: Duration = Duration::from_secs(1);
