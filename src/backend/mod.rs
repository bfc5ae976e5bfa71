//! The apiservers: whether each is fit to serve, and the connections to it.
//!
//! The control thread probes them and publishes a [`Roster`]. Each worker reads that, and reaches a
//! backend through a [`Target`] of its own.

mod address;
mod caches;
mod cluster;
mod dial;
mod health;
mod lanes;
mod roster;
mod target;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::{Notify, watch};

pub use caches::Listing;
pub use cluster::{Cluster, DrainError};
pub use dial::DialError;
pub use health::{Abandon, Condition, Failed, Line, NAMES_PATH, PROBE_HEADER, Pass, failed_checks, vet};
pub use lanes::{Answer, Download, Failure, Outbound, Traffic, holding_briefly};
pub use roster::{Member, NoPass, Roster};
pub use target::{Load, Target};

use crate::balance::pick;
use crate::config::BackendConfig;
use crate::telemetry::{BackendMetrics, Metrics};

/// What all threads share about one apiserver for as long as it is configured.
#[derive(Debug)]
pub struct Backend {
    pub id: BackendId,
    /// `host:port`, as in logs and metrics.
    pub name: Box<str>,
    pub name_hash: u64,
    pub config: BackendConfig,
    pub metrics: BackendMetrics,
    /// In `connection` mode, the load of the clients at home here, in thousandths of a request a second.
    pub homed_load: AtomicU64,
    /// The requests other than watches that have been sent here.
    pub requests: AtomicU64,
    addresses: address::Addresses,
    heartbeat: health::Heartbeat,
    probe_now: Notify,
    vet_now: Notify,
    /// Whether the last check of the front-proxy lane left it open.
    vetted: watch::Sender<bool>,
}

/// Never zero and never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BackendId(pub u64);

impl Backend {
    pub fn new(config: BackendConfig, metrics: &Metrics) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let name: Box<str> = config.endpoint.to_string().into();
        Self {
            id: BackendId(NEXT_ID.fetch_add(1, Relaxed)),
            name_hash: pick::hash_name(&name),
            metrics: metrics.backend(&name),
            name,
            config,
            homed_load: AtomicU64::new(0),
            requests: AtomicU64::new(0),
            addresses: address::Addresses::default(),
            heartbeat: health::Heartbeat::default(),
            probe_now: Notify::new(),
            vet_now: Notify::new(),
            vetted: watch::Sender::new(false),
        }
    }

    /// The watches that all workers have here.
    pub fn watches(&self) -> usize {
        self.metrics.watches.get().max(0) as usize
    }

    /// Has the front-proxy lane checked at once. The receiver gets the result.
    pub fn vet_again(&self) -> watch::Receiver<bool> {
        self.vet_now.notify_one();
        self.vetted.subscribe()
    }
}
