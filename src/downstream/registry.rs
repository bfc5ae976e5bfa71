//! The client connections of all workers: how busy each is, where it is at home, and a way to retire it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use prometheus::IntGauge;
use slab::Slab;
use tokio::sync::Notify;

use crate::balance::BackendId;
use crate::cluster::Backend;
use crate::config::GoawayClients;

/// The lock is taken when a client connects or leaves, and once a second.
pub struct Homes {
    residents: Mutex<Slab<Arc<Resident>>>,
    count: IntGauge,
    /// What a connection is taken to weigh before it has shown otherwise.
    mean_weight: AtomicU64,
}

/// One connection's entry, removed on drop.
pub struct Presence {
    homes: Arc<Homes>,
    key: usize,
    resident: Arc<Resident>,
}

#[derive(Default)]
struct Resident {
    /// Since the last tick.
    requests: AtomicU64,
    /// A moving average, in thousandths of a request a second.
    weight: AtomicU64,
    /// The censuses that it has been in.
    age: AtomicU64,
    /// A `BackendId`, or zero.
    home: AtomicU64,
    /// Whether it is an HTTP/2 client other than Go's, which may fail its open requests on a GOAWAY.
    may_fail_on_goaway: AtomicBool,
    retirement: OnceLock<Retirement>,
    on_retirement: Notify,
}

pub struct Census {
    pub clients: Vec<Counted>,
    /// How many are in it for the first time.
    pub arrivals: usize,
}

pub struct Counted {
    /// In requests a second.
    pub weight: f64,
    pub home: BackendId,
    resident: Arc<Resident>,
}

/// Why a client is told to reconnect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retirement {
    Chance,
    Overload,
    Replicas,
    Certificate,
    Idle,
    Drain,
}

impl Homes {
    pub fn new(count: IntGauge) -> Arc<Self> {
        Arc::new(Self { residents: Mutex::default(), count, mean_weight: AtomicU64::new(1000) })
    }

    pub fn enter(self: &Arc<Self>) -> Presence {
        let resident = Arc::<Resident>::default();
        self.count.inc();
        Presence { homes: self.clone(), key: self.residents().insert(resident.clone()), resident }
    }

    pub fn retire_all(&self, reason: Retirement) {
        self.residents().iter().for_each(|(_, resident)| resident.retire(reason));
    }

    /// To be taken once a second. It leaves out connections that are retired or have made no request.
    pub fn census(&self) -> Census {
        let (mut clients, mut arrivals) = (Vec::new(), 0);
        for (_, resident) in
            self.residents().iter().filter(|(_, resident)| resident.retirement.get().is_none())
        {
            let (requests, age) = (resident.requests.swap(0, Relaxed), resident.age.load(Relaxed));
            if requests == 0 && age == 0 {
                continue;
            }
            // The mean stands in for one sample, so that a young connection soon shows its own weight.
            let (before, span) =
                (if age == 0 { &self.mean_weight } else { &resident.weight }, SMOOTHING.min(age + 2));
            let weight = (before.load(Relaxed) * (span - 1) + requests * 1000 + QUIET_WEIGHT) / span;
            resident.weight.store(weight, Relaxed);
            resident.age.store(age + 1, Relaxed);
            arrivals += usize::from(age == 0);
            clients.push(Counted {
                weight: weight as f64 / 1000.0,
                home: BackendId(resident.home.load(Relaxed)),
                resident: resident.clone(),
            });
        }
        if !clients.is_empty() {
            let mean = clients.iter().map(|client| client.weight).sum::<f64>() / clients.len() as f64;
            self.mean_weight.store((mean * 1000.0) as u64, Relaxed);
        }
        Census { clients, arrivals }
    }

    fn residents(&self) -> MutexGuard<'_, Slab<Arc<Resident>>> {
        self.residents.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Presence {
    pub fn count_request(&self) {
        self.resident.requests.fetch_add(1, Relaxed);
    }

    pub fn set_may_fail_on_goaway(&self) {
        self.resident.may_fail_on_goaway.store(true, Relaxed);
    }

    pub fn is_among(&self, clients: GoawayClients) -> bool {
        self.resident.is_among(clients)
    }

    pub fn home(&self) -> BackendId {
        BackendId(self.resident.home.load(Relaxed))
    }

    pub fn settle_on(&self, backend: &Backend) {
        if self.resident.home.swap(backend.id.0, Relaxed) == 0 {
            self.resident.weight.store(self.homes.mean_weight.load(Relaxed), Relaxed);
        }
        backend.homed_load.fetch_add(self.resident.weight.load(Relaxed), Relaxed);
    }

    /// Only the first reason counts.
    pub fn retire(&self, reason: Retirement) {
        self.resident.retire(reason);
    }

    pub fn retirement(&self) -> Option<Retirement> {
        self.resident.retirement.get().copied()
    }

    /// For the connection's own task to wait on.
    pub async fn retired(&self) -> Retirement {
        loop {
            match self.retirement() {
                Some(reason) => return reason,
                None => self.resident.on_retirement.notified().await,
            }
        }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.homes.residents().remove(self.key);
        self.homes.count.dec();
    }
}

impl Counted {
    pub fn is_among(&self, clients: GoawayClients) -> bool {
        self.resident.is_among(clients)
    }

    pub fn retire(&self, reason: Retirement) {
        self.resident.retire(reason);
    }
}

impl Resident {
    fn is_among(&self, clients: GoawayClients) -> bool {
        clients == GoawayClients::All || !self.may_fail_on_goaway.load(Relaxed)
    }

    fn retire(&self, reason: Retirement) {
        if self.retirement.set(reason).is_ok() {
            self.on_retirement.notify_one();
        }
    }
}

impl Retirement {
    /// The metric label.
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

/// A client that only watches counts as a request every five seconds.
const QUIET_WEIGHT: u64 = 200;
/// The average spans about this many ticks.
const SMOOTHING: u64 = 10;
