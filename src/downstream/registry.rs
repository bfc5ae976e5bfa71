//! The client connections of all workers: how busy each is, which backend it is pinned to, and a way to retire it,
//! which means telling its client to reconnect.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use prometheus::IntGauge;
use slab::Slab;
use tokio::sync::Notify;

use crate::balance::BackendId;
use crate::cluster::Backend;
use crate::config::GoawayClients;

/// All open client connections. The lock is taken when a client connects or leaves, and once a second.
pub struct ConnectionRegistry {
    entries: Mutex<Slab<Arc<ConnectionEntry>>>,
    count: IntGauge,
    /// The mean weight of all connections, which is assumed for a new connection until its own has been measured.
    mean_weight: AtomicU64,
}

/// One connection's entry, removed on drop.
pub struct ConnectionHandle {
    connections: Arc<ConnectionRegistry>,
    key: usize,
    entry: Arc<ConnectionEntry>,
}

#[derive(Default)]
struct ConnectionEntry {
    /// The number of requests since the last `LoadSnapshot`.
    requests: AtomicU64,
    /// A moving average of the request rate, in thousandths of a request per second.
    weight: AtomicU64,
    /// The number of load snapshots that have included this connection.
    age: AtomicU64,
    /// The `BackendId` of the backend that the connection is pinned to, or zero if it is not pinned.
    pinned_to: AtomicU64,
    /// Whether the client uses an HTTP/2 library other than Go's, and so may fail its open requests on a GOAWAY.
    may_fail_on_goaway: AtomicBool,
    goaway_reason: OnceLock<GoawayReason>,
    on_goaway: Notify,
}

pub struct LoadSnapshot {
    pub clients: Vec<ConnectionLoad>,
    /// The number of connections that appear in a snapshot for the first time.
    pub arrivals: usize,
}

pub struct ConnectionLoad {
    /// The connection's load, in requests per second.
    pub weight: f64,
    pub pinned_to: BackendId,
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
        Arc::new(Self { entries: Mutex::default(), count, mean_weight: AtomicU64::new(1000) })
    }

    pub fn register(self: &Arc<Self>) -> ConnectionHandle {
        let entry = Arc::<ConnectionEntry>::default();
        self.count.inc();
        ConnectionHandle { connections: self.clone(), key: self.entries().insert(entry.clone()), entry }
    }

    pub fn retire_all(&self, reason: GoawayReason) {
        self.entries().iter().for_each(|(_, entry)| entry.retire(reason));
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
            clients.push(ConnectionLoad {
                weight: weight as f64 / 1000.0,
                pinned_to: BackendId(entry.pinned_to.load(Relaxed)),
                entry: entry.clone(),
            });
        }
        if !clients.is_empty() {
            let mean = clients.iter().map(|client| client.weight).sum::<f64>() / clients.len() as f64;
            self.mean_weight.store((mean * 1000.0) as u64, Relaxed);
        }
        LoadSnapshot { clients, arrivals }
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

    pub fn pinned_to(&self) -> BackendId {
        BackendId(self.entry.pinned_to.load(Relaxed))
    }

    pub fn pin_to(&self, backend: &Backend) {
        if self.entry.pinned_to.swap(backend.id.0, Relaxed) == 0 {
            self.entry.weight.store(self.connections.mean_weight.load(Relaxed), Relaxed);
        }
        backend.pinned_load.fetch_add(self.entry.weight.load(Relaxed), Relaxed);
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
    pub fn is_goaway_eligible(&self, clients: GoawayClients) -> bool {
        self.entry.is_goaway_eligible(clients)
    }

    pub fn retire(&self, reason: GoawayReason) {
        self.entry.retire(reason);
    }
}

impl ConnectionEntry {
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
