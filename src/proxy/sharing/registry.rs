//! The herds of all workers, and the guards with which a request takes part in one.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout_at};

use super::herd::{Arrival, Direct, FetchFailure, Herd, Id, Next, Unshared, Waiter};
use super::key::ListKey;
use super::snapshot::Snapshot;
use crate::policy::Listed;

/// A herd lasts for as long as one of its requests or fetches does.
#[derive(Default)]
pub struct Herds(Mutex<HashMap<Arc<ListKey>, Weak<Entry>>>);

struct Entry {
    key: Arc<ListKey>,
    herds: Arc<Herds>,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    herd: Herd,
    /// A snapshot goes straight to its requests and is kept nowhere else, so it cannot outlive them.
    mailboxes: HashMap<Id, oneshot::Sender<Arc<Snapshot>>>,
    last_check_passed: Option<Instant>,
}

/// A request that waits for a fetch. It leaves its herd when it is dropped.
pub struct WaitingRequest {
    entry: Arc<Entry>,
    waiter: Waiter,
    mailbox: oneshot::Receiver<Arc<Snapshot>>,
}

/// A request that is sent as it is. It tells the herd how large its answer was.
pub struct DirectRequest {
    entry: Arc<Entry>,
    direct: Direct,
    listed: Listed,
}

/// A shared fetch. One that is dropped unfinished counts as unwanted.
pub struct SharedFetch {
    entry: Arc<Entry>,
    id: Id,
    failure: Option<FetchFailure>,
}

pub enum NextStep {
    Served(Arc<Snapshot>),
    Fetch(SharedFetch),
}

impl Herds {
    pub fn arrive(self: &Arc<Self>, key: ListKey, user: Arc<str>) -> Result<WaitingRequest, DirectRequest> {
        let entry = self.entry(key);
        let mut state = entry.state();
        match state.herd.arrive(user, Instant::now()) {
            Arrival::Direct(direct) => Err(DirectRequest::new(&entry, direct)),
            Arrival::Wait(waiter) => {
                let (sender, mailbox) = oneshot::channel();
                state.mailboxes.insert(waiter.id, sender);
                Ok(WaitingRequest { entry: entry.clone(), waiter, mailbox })
            }
        }
    }

    fn entry(self: &Arc<Self>, key: ListKey) -> Arc<Entry> {
        let mut entries = self.entries();
        entries.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (key, herds) = (Arc::new(key), self.clone());
            let entry = Arc::new(Entry { key, herds, state: Mutex::default(), changed: Notify::new() });
            entries.insert(entry.key.clone(), Arc::downgrade(&entry));
            entry
        })
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<Arc<ListKey>, Weak<Entry>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Entry {
    /// Asks `decide` until it gives something other than a wait.
    async fn until<T>(&self, mut decide: impl FnMut(&mut Herd, Instant) -> Next<T>) -> Result<T, Unshared> {
        loop {
            let changed = self.changed.notified();
            let next = decide(&mut self.state().herd, Instant::now());
            match next {
                Next::Go(value) => return Ok(value),
                Next::Direct(why) => return Err(why),
                Next::Wait(until) => drop(timeout_at(until, changed).await),
            }
        }
    }

    /// This has no deadline, because it is always raced with a request, or with a turn behind requests, which end by themselves.
    async fn until_some<T>(&self, find: impl Fn(&Herd) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = find(&self.state().herd) {
                return found;
            }
            changed.await;
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        // A new herd may have taken the key already.
        let mut entries = self.herds.entries();
        if entries.get(&self.key).is_some_and(|entry| std::ptr::eq(entry.as_ptr(), self)) {
            entries.remove(&self.key);
        }
    }
}

impl WaitingRequest {
    pub fn key(&self) -> &Arc<ListKey> {
        &self.entry.key
    }

    /// Waits until it is known that a check of the caller is worth its cost.
    pub async fn until_worth_checking(&self) -> Result<(), Unshared> {
        self.entry.until(|herd, now| herd.before_check(&self.waiter, now)).await
    }

    pub async fn until_reason_to_leave(&self) -> Unshared {
        self.entry.until_some(|herd| herd.reason_to_leave(&self.waiter, Instant::now())).await
    }

    /// Waits for a snapshot, or for the turn to fetch one.
    pub async fn next_step(&mut self) -> Result<NextStep, Unshared> {
        let Self { entry, waiter, mailbox } = self;
        // The mailbox is filled under the herd's lock, so a request that has been served never starts a fetch.
        let decide = |herd: &mut Herd, now| match mailbox.try_recv() {
            Ok(snapshot) => Next::Go(NextStep::Served(snapshot)),
            Err(_) => match herd.before_fetch(waiter, now) {
                Next::Go(id) => Next::Go(NextStep::Fetch(SharedFetch {
                    entry: entry.clone(),
                    id,
                    failure: Some(FetchFailure::Unwanted),
                })),
                Next::Wait(until) => Next::Wait(until),
                Next::Direct(why) => Next::Direct(why),
            },
        };
        entry.until(decide).await
    }

    /// Returns the snapshot of any fetch that serves this request. After that the request must not wait again.
    pub async fn until_served(&mut self) -> Option<Arc<Snapshot>> {
        (&mut self.mailbox).await.ok()
    }

    pub fn note_check_passed(&self) {
        self.entry.state().last_check_passed = Some(Instant::now());
    }

    pub fn last_check_passed(&self) -> Option<Instant> {
        self.entry.state().last_check_passed
    }

    pub fn go_direct(self, why: Unshared) -> DirectRequest {
        let direct = self.entry.state().herd.go_direct(why, Instant::now());
        DirectRequest::new(&self.entry, direct)
    }
}

impl Drop for WaitingRequest {
    fn drop(&mut self) {
        let mut state = self.entry.state();
        state.mailboxes.remove(&self.waiter.id);
        if state.herd.leave(self.waiter.id) {
            self.entry.changed.notify_waiters();
        }
    }
}

impl DirectRequest {
    fn new(entry: &Arc<Entry>, direct: Direct) -> Self {
        Self { entry: entry.clone(), direct, listed: Listed::default() }
    }

    pub fn why(&self) -> Unshared {
        self.direct.why
    }

    pub fn end(mut self, listed: Listed) {
        self.listed = listed;
    }
}

impl Drop for DirectRequest {
    fn drop(&mut self) {
        if self.entry.state().herd.direct_ended(self.direct.fetch, self.listed) {
            self.entry.changed.notify_waiters();
        }
    }
}

impl SharedFetch {
    pub fn key(&self) -> &Arc<ListKey> {
        &self.entry.key
    }

    pub fn note_data(&self) {
        self.entry.state().herd.note_data(self.id, Instant::now());
    }

    pub async fn until_unwanted(&self) {
        self.entry.until_some(|herd| (!herd.is_wanted(self.id)).then_some(())).await;
    }

    pub fn succeed(mut self, snapshot: Snapshot) {
        let (snapshot, mut state) = (Arc::new(snapshot), self.entry.state());
        for id in state.herd.fetch_succeeded(self.id, snapshot.uncompressed_size) {
            // A request removes its mailbox before it drops the other end.
            let _ = state.mailboxes.remove(&id).map(|mailbox| mailbox.send(snapshot.clone()));
        }
        self.failure = None;
    }

    pub fn fail(mut self, failure: FetchFailure) {
        self.failure = Some(failure);
    }
}

impl Drop for SharedFetch {
    fn drop(&mut self) {
        if let Some(failure) = self.failure {
            self.entry.state().herd.fetch_failed(self.id, failure, Instant::now());
        }
        self.entry.changed.notify_waiters();
    }
}
