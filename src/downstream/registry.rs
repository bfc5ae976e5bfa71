//! One cluster's client connections, on all workers: how busy each is, which backend is its home, and a way to retire it,
//! which means telling its client to reconnect.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use http::StatusCode;
use prometheus::IntGauge;
use slab::Slab;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::balance::BackendId;
use crate::balance::affinity::Affinity;
use crate::balance::pressure::{ClientKey, OpenRequests};
use crate::cluster::Backend;
use crate::config::GoawayClients;
use crate::limits::Charge;

/// All open client connections. The lock is taken when a client connects or leaves, and once a second.
pub struct ConnectionRegistry {
    entries: Mutex<Slab<Arc<ConnectionEntry>>>,
    count: IntGauge,
    arrived: Notify,
    /// It is set by `retire_all`, and applies to later connections too.
    closing: OnceLock<GoawayReason>,
    /// The mean weight of all connections, which is assumed for a new connection until its own has been measured.
    mean_weight: AtomicU64,
    /// The connections that have got a GOAWAY by chance, oldest first, until their clients reconnect.
    predecessors: Mutex<VecDeque<Predecessor>>,
}

struct Predecessor {
    entry: Arc<ConnectionEntry>,
    retired_at: Instant,
}

/// One connection's entry, removed on drop.
pub struct ConnectionHandle {
    connections: Arc<ConnectionRegistry>,
    key: usize,
    entry: Arc<ConnectionEntry>,
    /// The connection's place among `limits.connections`.
    _charge: Charge,
}

#[derive(Default)]
struct ConnectionEntry {
    /// The number of requests since the last `LoadSnapshot`.
    requests: AtomicU64,
    /// A moving average of the request rate, in thousandths of a request per second.
    weight: AtomicU64,
    /// The number of load snapshots that have included this connection.
    age: AtomicU64,
    /// It is set by the connection's first request.
    client: OnceLock<ClientKey>,
    /// The connection's worker takes these two locks for each request, and the control thread once a second.
    open_requests: Mutex<OpenRequests>,
    affinity: Mutex<Affinity>,
    /// Whether the client uses an HTTP/2 library other than Go's, and so may fail its open requests on a GOAWAY.
    may_fail_on_goaway: AtomicBool,
    goaway_reason: OnceLock<GoawayReason>,
    on_goaway: Notify,
}

/// Keeps a request among its connection's `OpenRequests` for as long as it lives.
pub struct RequestAtBackend {
    entry: Arc<ConnectionEntry>,
    backend: BackendId,
    sent: Instant,
}

pub struct LoadSnapshot {
    pub clients: Vec<ConnectionLoad>,
    /// The number of connections that appear in a snapshot for the first time.
    pub arrivals: usize,
}

pub struct ConnectionLoad {
    /// The connection's load, in requests per second.
    pub weight: f64,
    entry: Arc<ConnectionEntry>,
}

/// Why a client is told to reconnect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GoawayReason {
    /// The request was picked at random, as with `--goaway-chance`.
    Chance,
    /// The backend that the connection is pinned to has more than its share of the load.
    Overload,
    /// This gateway has more than its share of the clients of all gateways.
    Replicas,
    Certificate,
    Idle,
    /// The gateway is stopping.
    Drain,
}

impl ConnectionRegistry {
    pub fn new(count: IntGauge) -> Arc<Self> {
        Arc::new(Self {
            entries: Mutex::default(),
            count,
            arrived: Notify::new(),
            closing: OnceLock::new(),
            mean_weight: AtomicU64::new(1000),
            predecessors: Mutex::default(),
        })
    }

    pub fn register(self: &Arc<Self>, charge: Charge) -> ConnectionHandle {
        let entry = Arc::<ConnectionEntry>::default();
        let key = self.entries().insert(entry.clone());
        self.count.inc();
        self.arrived.notify_one();
        if let Some(reason) = self.closing.get() {
            entry.retire(*reason);
        }
        ConnectionHandle { connections: self.clone(), key, entry, _charge: charge }
    }

    pub fn retire_all(&self, reason: GoawayReason) {
        self.closing.get_or_init(|| reason);
        self.entries().iter().for_each(|(_, entry)| entry.retire(reason));
    }

    pub fn is_empty(&self) -> bool {
        self.entries().is_empty()
    }

    /// Returns once a connection has arrived since the last return. Only one task may wait here.
    pub async fn until_arrival(&self) {
        self.arrived.notified().await;
    }

    /// Measures the load of each connection, and must be called once a second. It leaves out connections that are
    /// retired or have never made a request.
    pub fn load_snapshot(&self) -> LoadSnapshot {
        let (mut clients, mut arrivals) = (Vec::new(), 0);
        for (_, entry) in self.entries().iter().filter(|(_, entry)| entry.goaway_reason.get().is_none()) {
            let (requests, age) = (entry.requests.swap(0, Relaxed), entry.age.load(Relaxed));
            if requests == 0 && age == 0 {
                continue;
            }
            // A new connection starts from the mean, which counts as only one sample, so that its own rate soon
            // dominates.
            let (before, span) =
                (if age == 0 { &self.mean_weight } else { &entry.weight }, SMOOTHING.min(age + 2));
            let weight = (before.load(Relaxed) * (span - 1) + requests * 1000 + QUIET_WEIGHT) / span;
            entry.weight.store(weight, Relaxed);
            entry.age.store(age + 1, Relaxed);
            arrivals += usize::from(age == 0);
            clients.push(ConnectionLoad { weight: weight as f64 / 1000.0, entry: entry.clone() });
        }
        if !clients.is_empty() {
            let mean = clients.iter().map(|client| client.weight).sum::<f64>() / clients.len() as f64;
            self.mean_weight.store((mean * 1000.0) as u64, Relaxed);
        }
        LoadSnapshot { clients, arrivals }
    }

    /// Returns the open requests of all connections, also of those that are retired.
    pub fn open_requests(&self) -> Vec<(ClientKey, OpenRequests)> {
        self.entries()
            .iter()
            .filter_map(|(_, entry)| Some((*entry.client.get()?, entry.open_requests().clone())))
            .collect()
    }

    /// Returns the predecessors that have not expired.
    fn predecessors(&self, now: Instant) -> MutexGuard<'_, VecDeque<Predecessor>> {
        let mut predecessors = self.predecessors.lock().unwrap_or_else(PoisonError::into_inner);
        while predecessors.pop_front_if(|oldest| now >= oldest.retired_at + MAX_RECONNECT_TIME).is_some() {}
        predecessors
    }

    fn entries(&self) -> MutexGuard<'_, Slab<Arc<ConnectionEntry>>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ConnectionHandle {
    /// No other open connection has the same id.
    pub fn id(&self) -> usize {
        self.key
    }

    pub fn count_request(&self) {
        self.entry.requests.fetch_add(1, Relaxed);
    }

    pub fn set_may_fail_on_goaway(&self) {
        self.entry.may_fail_on_goaway.store(true, Relaxed);
    }

    pub fn is_goaway_eligible(&self, clients: GoawayClients) -> bool {
        self.entry.is_goaway_eligible(clients)
    }

    pub fn is_identified(&self) -> bool {
        self.entry.client.get().is_some()
    }

    pub fn identify(&self, client: ClientKey) {
        self.entry.client.get_or_init(|| client);
    }

    pub fn send_to(&self, backend: BackendId, now: Instant) -> RequestAtBackend {
        self.entry.open_requests().open(backend, now);
        RequestAtBackend { entry: self.entry.clone(), backend, sent: now }
    }

    pub fn affinity(&self) -> MutexGuard<'_, Affinity> {
        self.entry.affinity()
    }

    /// Makes `backend` the connection's home, and adds to its load at once, so that connections that arrive together
    /// are spread out.
    pub fn pin_to(&self, backend: &Backend) {
        let mut affinity = self.affinity();
        if affinity.home().is_none() {
            self.entry.weight.store(self.connections.mean_weight.load(Relaxed), Relaxed);
        }
        affinity.set_home(backend.id);
        let load =
            affinity.home_load().map_or(self.entry.weight.load(Relaxed), |rate| (rate * 1000.0) as u64);
        backend.pinned_load.fetch_add(load, Relaxed);
    }

    /// Keeps the connection's `Affinity` for the client's next connection.
    pub fn leave_to_successor(&self, now: Instant) {
        let mut predecessors = self.connections.predecessors(now);
        if predecessors.len() == MAX_PREDECESSORS {
            predecessors.pop_front();
        }
        predecessors.push_back(Predecessor { entry: self.entry.clone(), retired_at: now });
    }

    /// Takes over the `Affinity` that an earlier connection of the client has left, if there is one.
    pub fn inherit(&self, now: Instant) {
        let mut predecessors = self.connections.predecessors(now);
        let index =
            predecessors.iter().rposition(|predecessor| predecessor.entry.client == self.entry.client);
        if let Some(predecessor) = index.and_then(|index| predecessors.remove(index)) {
            let inherited = predecessor.entry.affinity().clone();
            *self.affinity() = inherited;
        }
    }

    /// Tells the client to reconnect. If this is called more than once, the first reason is kept.
    pub fn retire(&self, reason: GoawayReason) {
        self.entry.retire(reason);
    }

    pub fn goaway_reason(&self) -> Option<GoawayReason> {
        self.entry.goaway_reason.get().copied()
    }

    /// Waits until the connection is retired. Only the connection's own task may wait here.
    pub async fn retired(&self) -> GoawayReason {
        loop {
            match self.goaway_reason() {
                Some(reason) => return reason,
                None => self.entry.on_goaway.notified().await,
            }
        }
    }
}

impl Drop for ConnectionHandle {
    fn drop(&mut self) {
        self.connections.entries().remove(self.key);
        self.connections.count.dec();
    }
}

impl ConnectionLoad {
    pub fn affinity(&self) -> MutexGuard<'_, Affinity> {
        self.entry.affinity()
    }

    pub fn is_goaway_eligible(&self, clients: GoawayClients) -> bool {
        self.entry.is_goaway_eligible(clients)
    }

    pub fn retire(&self, reason: GoawayReason) {
        self.entry.retire(reason);
    }
}

impl RequestAtBackend {
    /// Records the response's status. Returns the guard again unless that is a 429, for which the backend does no more.
    pub fn answered(self, status: StatusCode) -> Option<Self> {
        if status == StatusCode::TOO_MANY_REQUESTS {
            self.entry.open_requests().record_rejection(self.backend, self.sent, Instant::now());
            return None;
        }
        self.entry.open_requests().record_answer(self.backend);
        Some(self)
    }
}

impl Drop for RequestAtBackend {
    fn drop(&mut self) {
        self.entry.open_requests().close(self.backend, self.sent);
    }
}

impl ConnectionEntry {
    fn open_requests(&self) -> MutexGuard<'_, OpenRequests> {
        self.open_requests.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn affinity(&self) -> MutexGuard<'_, Affinity> {
        self.affinity.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_goaway_eligible(&self, clients: GoawayClients) -> bool {
        clients == GoawayClients::All || !self.may_fail_on_goaway.load(Relaxed)
    }

    fn retire(&self, reason: GoawayReason) {
        if self.goaway_reason.set(reason).is_ok() {
            self.on_goaway.notify_one();
        }
    }
}

impl GoawayReason {
    /// Returns the metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Chance => "chance",
            Self::Overload => "overload",
            Self::Replicas => "replicas",
            Self::Certificate => "certificate",
            Self::Idle => "idle",
            Self::Drain => "drain",
        }
    }
}

/// This is added to every sample, so that a client that only watches counts as one request every five seconds.
const QUIET_WEIGHT: u64 = 200;
/// The moving average spans about this many snapshots.
const SMOOTHING: u64 = 10;
/// A kubelet's next request, and so its next connection, comes within 10 s.
const MAX_RECONNECT_TIME: Duration = Duration::from_secs(15);
const MAX_PREDECESSORS: usize = 1024;
