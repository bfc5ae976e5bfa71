//! Simulates nodes that watch and renew their Leases, as kubelets do.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use lab::load::{Encoding, Node, Nodes, now_version};
use tokio::task::JoinSet;

pub const WATCHES_EACH: usize = 20;
/// The time between two events of one watch, in milliseconds.
pub const EVENT_PERIOD: u64 = 30_000;
/// client-go gives a TLS handshake this long.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_WAIT: Duration = Duration::from_secs(120);
const RENEWAL_PERIOD: Duration = Duration::from_secs(10);

/// A set of running nodes. Dropping it closes all their connections at once.
pub struct Cluster {
    stats: Arc<SharedStats>,
    tasks: JoinSet<()>,
}

#[derive(Default)]
struct SharedStats {
    /// The resource version of each watch's last event.
    versions: Vec<AtomicU64>,
    watching: AtomicUsize,
    connected: AtomicUsize,
    failed_dials: AtomicUsize,
    failed_renewals: AtomicUsize,
    /// The longest time that a node has taken to connect, retries included, in milliseconds.
    longest_handshake: AtomicU64,
    /// The duration of each Lease renewal, in milliseconds.
    renewals: Mutex<Vec<f64>>,
}

impl Cluster {
    /// Starts `count` nodes, spread over the time `ramp`. Returns when all their watches are open.
    pub async fn join(nodes: &Nodes, count: usize, address: SocketAddr, ramp: Duration) -> Self {
        let mut cluster = Self::start(nodes, count, address, ramp);
        cluster.until_all_watch().await;
        cluster
    }

    /// Works like `join`, and returns at once.
    pub fn start(nodes: &Nodes, count: usize, address: SocketAddr, ramp: Duration) -> Self {
        let versions = (0..count * WATCHES_EACH).map(|_| AtomicU64::new(0)).collect();
        let stats = Arc::new(SharedStats { versions, ..SharedStats::default() });
        let tasks = (0..count).map(|index| {
            let (nodes, stats) = (nodes.clone(), stats.clone());
            async move {
                tokio::time::sleep(ramp.mul_f64(index as f64 / count as f64)).await;
                let start = Instant::now();
                let node = connect(&nodes, index, address, &stats).await;
                stats.connected.fetch_add(1, Relaxed);
                stats.longest_handshake.fetch_max(start.elapsed().as_millis() as u64, Relaxed);
                let watches =
                    (0..WATCHES_EACH).map(|watch| keep_watching(&node, &stats, index * WATCHES_EACH + watch));
                tokio::join!(join_all(watches), keep_renewing(&node, &stats));
            }
        });
        Self { tasks: tasks.collect(), stats }
    }

    pub async fn until_all_connect(&mut self) {
        self.until("every node is connected", |stats| {
            stats.connected.load(Relaxed) * WATCHES_EACH == stats.versions.len()
        })
        .await;
    }

    pub async fn until_all_watch(&mut self) {
        self.until("every watch is open", |stats| stats.watching.load(Relaxed) == stats.versions.len()).await;
    }

    pub fn failed_dials(&self) -> usize {
        self.stats.failed_dials.load(Relaxed)
    }

    /// Waits until every watch has received an event that is newer than this call. By then it has received
    /// every earlier event exactly once.
    pub async fn catch_up(&mut self) {
        let now = now_version();
        self.until("every watch has caught up", |stats| {
            stats.versions.iter().all(|version| version.load(Relaxed) > now)
        })
        .await;
    }

    /// Returns the duration of each Lease renewal since the last call, in milliseconds.
    pub fn take_renewals(&self) -> Vec<f64> {
        std::mem::take(&mut self.stats.renewals.lock().unwrap())
    }

    pub fn failed_renewals(&self) -> usize {
        self.stats.failed_renewals.load(Relaxed)
    }

    pub fn longest_handshake(&self) -> Duration {
        Duration::from_millis(self.stats.longest_handshake.load(Relaxed))
    }

    async fn until(&mut self, what: &str, done: impl Fn(&SharedStats) -> bool) {
        let deadline = Instant::now() + MAX_WAIT;
        while !done(&self.stats) {
            assert!(self.tasks.try_join_next().is_none(), "a node has failed");
            assert!(
                Instant::now() < deadline,
                "gave up waiting until {what}; {} are connected",
                self.stats.connected.load(Relaxed)
            );
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    }
}

/// Dials until a handshake succeeds, with the pauses of client-go's reflectors: 0.8 s, doubled each time up to 30 s, and
/// as much again at random.
async fn connect(nodes: &Nodes, index: usize, address: SocketAddr, stats: &SharedStats) -> Node {
    let mut pause = Duration::from_millis(800);
    loop {
        if let Ok(node) = Box::pin(nodes.connect_within(HANDSHAKE_TIMEOUT, index, address)).await {
            return node;
        }
        stats.failed_dials.fetch_add(1, Relaxed);
        tokio::time::sleep(pause.mul_f64(1.0 + fastrand::f64())).await;
        pause = (2 * pause).min(Duration::from_secs(30));
    }
}

async fn keep_watching(node: &Node, stats: &SharedStats, slot: usize) {
    let encoding = if slot.is_multiple_of(4) { Encoding::Json } else { Encoding::Protobuf };
    let mut watch =
        Box::pin(node.watch(encoding, now_version() + fastrand::u64(1..EVENT_PERIOD), EVENT_PERIOD)).await;
    stats.watching.fetch_add(1, Relaxed);
    loop {
        watch.event().await;
        stats.versions[slot].store(watch.version, Relaxed);
    }
}

async fn keep_renewing(node: &Node, stats: &SharedStats) {
    let first = tokio::time::Instant::now() + RENEWAL_PERIOD.mul_f64(fastrand::f64());
    let mut ticks = tokio::time::interval_at(first, RENEWAL_PERIOD);
    loop {
        ticks.tick().await;
        let start = Instant::now();
        if !node.try_put().await {
            stats.failed_renewals.fetch_add(1, Relaxed);
        }
        stats.renewals.lock().unwrap().push(start.elapsed().as_secs_f64() * 1e3);
    }
}
