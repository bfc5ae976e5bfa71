//! The state of one apiserver that all threads share.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use tokio::sync::{Notify, watch};

use super::address::Addresses;
use super::heartbeat::Heartbeat;
use super::timing::Timing;
use crate::balance::{BackendId, pick};
use crate::config::{BackendConfig, ClusterName};
use crate::telemetry::{BackendMetrics, Metrics};

/// The identity, counters and signals of one apiserver. They last for as long as it is configured.
#[derive(Debug)]
pub struct Backend {
    pub id: BackendId,
    cluster: Option<ClusterName>,
    /// The backend's `host:port`, as shown in logs and metrics.
    pub name: Box<str>,
    pub name_hash: u64,
    pub config: BackendConfig,
    pub metrics: BackendMetrics,
    /// The load of the client connections whose home this backend is, in thousandths of a request per second.
    pub pinned_load: AtomicU64,
    /// The total number of requests, other than watches, that have been sent to this backend.
    pub requests: AtomicU64,
    /// The value of `requests` at the start of the current second.
    requests_before: AtomicU64,
    /// How many of `requests` this backend has answered with a 5xx or a 429.
    pub errors: AtomicU64,
    /// The number of watches that are open on this backend, across all workers.
    pub watches: AtomicUsize,
    pub addresses: Addresses,
    pub heartbeat: Heartbeat,
    pub timing: Timing,
    pub probe_now: Notify,
    pub check_front_proxy_now: Notify,
    /// Whether the backend had a `FrontProxyTrust` after the last front-proxy check.
    pub front_proxy_trusted: watch::Sender<bool>,
}

impl Backend {
    pub fn new(config: BackendConfig, metrics: &Metrics) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let name: Box<str> = config.endpoint.to_string().into();
        Self {
            id: BackendId(NEXT_ID.fetch_add(1, Relaxed)),
            cluster: metrics.cluster.clone(),
            name_hash: pick::hash_name(&name),
            metrics: metrics.backend(&name),
            name,
            config,
            pinned_load: AtomicU64::new(0),
            requests: AtomicU64::new(0),
            requests_before: AtomicU64::new(0),
            errors: AtomicU64::new(0),
            watches: AtomicUsize::new(0),
            addresses: Addresses::default(),
            heartbeat: Heartbeat::default(),
            timing: Timing::default(),
            probe_now: Notify::new(),
            check_front_proxy_now: Notify::new(),
            front_proxy_trusted: watch::Sender::new(false),
        }
    }

    pub fn cluster(&self) -> Option<&str> {
        self.cluster.as_ref().map(ClusterName::as_str)
    }

    pub fn watch_count(&self) -> usize {
        self.watches.load(Relaxed)
    }

    /// Returns the number of requests, from all workers, since the last call of `restart_recent_requests`.
    pub fn recent_requests(&self) -> u64 {
        self.requests.load(Relaxed).saturating_sub(self.requests_before.load(Relaxed))
    }

    pub fn restart_recent_requests(&self) {
        self.requests_before.store(self.requests.load(Relaxed), Relaxed);
    }

    /// Triggers a front-proxy check now. The returned receiver gets the result.
    pub fn recheck_front_proxy(&self) -> watch::Receiver<bool> {
        self.check_front_proxy_now.notify_one();
        self.front_proxy_trusted.subscribe()
    }
}
