//! The client connections of all workers: how busy each is, where it is at home, and a way to retire it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use prometheus::IntGauge;
use slab::Slab;
use tokio::sync::Notify;

use crate::backend::{Backend, BackendId};
use crate::balance::shed::{Shedder, Tenant};

/// The lock is taken when a client connects or leaves, and once a second.
pub struct Homes {
    residents: Mutex<Slab<Arc<Resident>>>,
    count: IntGauge,
    /// Connections that have found a home since the last tick.
    arrivals: AtomicU64,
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
    /// A `BackendId`, or zero.
    home: AtomicU64,
    retirement: OnceLock<Retirement>,
    on_retirement: Notify,
}

/// Why a client is told to reconnect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retirement {
    Chance,
    Overload,
    Certificate,
    Idle,
    Drain,
}

impl Homes {
    pub fn new(count: IntGauge) -> Arc<Self> {
        let (arrivals, mean_weight) = (AtomicU64::new(0), AtomicU64::new(1000));
        Arc::new(Self { residents: Mutex::default(), count, arrivals, mean_weight })
    }

    pub fn enter(self: &Arc<Self>) -> Presence {
        let resident = Arc::<Resident>::default();
        self.count.inc();
        Presence { homes: self.clone(), key: self.residents().insert(resident.clone()), resident }
    }

    pub fn retire_all(&self, reason: Retirement) {
        self.residents().iter().for_each(|(_, resident)| resident.retire(reason));
    }

    /// Runs once a second in `connection` mode: brings each backend's load up to date, and with a
    /// `shedder` retires clients of those that have too much.
    pub fn tick(&self, backends: &[&Backend], shedder: Option<&mut Shedder>) {
        let residents = self.residents();
        let mut loads = vec![0.0; backends.len()];
        let (mut tenants, mut handles) = (Vec::new(), Vec::new());
        for (_, resident) in residents.iter().filter(|(_, resident)| resident.retirement.get().is_none()) {
            let sample = resident.requests.swap(0, Relaxed) * 1000 + QUIET_WEIGHT;
            let Some(place) = backends.iter().position(|b| b.id.0 == resident.home.load(Relaxed)) else {
                continue;
            };
            let weight = (resident.weight.load(Relaxed) * (SMOOTHING - 1) + sample) / SMOOTHING;
            resident.weight.store(weight, Relaxed);
            loads[place] += weight as f64;
            tenants.push(Tenant { place, weight: weight as f64 });
            handles.push(resident);
        }
        if !tenants.is_empty() {
            self.mean_weight.store((loads.iter().sum::<f64>() / tenants.len() as f64) as u64, Relaxed);
        }
        let arrivals = self.arrivals.swap(0, Relaxed) as usize;
        let leaving =
            shedder.map(|shedder| shedder.tick(&loads, &tenants, arrivals, &mut fastrand::Rng::new()));
        for index in leaving.unwrap_or_default() {
            loads[tenants[index].place] -= tenants[index].weight;
            handles[index].retire(Retirement::Overload);
        }
        backends.iter().zip(loads).for_each(|(backend, load)| backend.homed_load.store(load as u64, Relaxed));
    }

    fn residents(&self) -> MutexGuard<'_, Slab<Arc<Resident>>> {
        self.residents.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Presence {
    pub fn count_request(&self) {
        self.resident.requests.fetch_add(1, Relaxed);
    }

    pub fn home(&self) -> BackendId {
        BackendId(self.resident.home.load(Relaxed))
    }

    pub fn settle_on(&self, backend: &Backend) {
        if self.resident.home.swap(backend.id.0, Relaxed) == 0 {
            self.resident.weight.store(self.homes.mean_weight.load(Relaxed), Relaxed);
            self.homes.arrivals.fetch_add(1, Relaxed);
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

impl Resident {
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
