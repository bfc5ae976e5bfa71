//! The kinds of work, and how the cost of each is measured.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use lab::load::{Encoding, Node, Nodes, now_version};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::contenders::Running;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Work {
    GetWide,
    GetDeep,
    List,
    Write,
    EventJson,
    EventProtobuf,
    Handshake,
    Memory,
    MemoryInTurn,
}

pub const MOST_CLIENTS: usize = 1000;
/// A watch's period. If the load falls this far behind, its events come as a flood, which is cheaper to relay.
const LATE_MS: u64 = 100;
const LIST_MIB: u64 = 8;
const WARM_UP: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Progress {
    done: AtomicU64,
    late: AtomicU64,
    stop: AtomicBool,
}

impl Work {
    /// With its unit, and the ratio to the better L7 peer that evenkeel has to stay within.
    pub fn describe(self) -> (&'static str, &'static str, f64) {
        match self {
            Self::GetWide => ("GET, 200 connections × 1 stream", "µs", 0.70),
            Self::GetDeep => ("GET, 8 connections × 16 streams", "µs", 0.60),
            Self::List => ("MiB of a list", "µs", 0.75),
            Self::Write => ("2 KiB write", "µs", 0.75),
            Self::EventJson => ("Watch event, JSON", "µs", 0.85),
            Self::EventProtobuf => ("Watch event, protobuf", "µs", 0.85),
            Self::Handshake => ("Full mTLS handshake", "µs", 1.0),
            Self::Memory => ("Client, 10 watches opened at once", "KiB", 0.80),
            Self::MemoryInTurn => ("Client, 10 watches opened in turn", "KiB", 0.80),
        }
    }

    /// The proxy has to be a fresh process. `None` if more than one event in a hundred came late.
    pub async fn cost(self, proxy: &Running, nodes: &Nodes, window: Duration) -> Option<f64> {
        let (connections, streams) = match self {
            Self::Memory => return Some(memory(proxy, nodes, 10).await),
            Self::MemoryInTurn => return Some(memory(proxy, nodes, 1).await),
            Self::GetWide | Self::Write => (200, 1),
            Self::GetDeep => (8, 16),
            Self::List => (4, 1),
            Self::EventJson | Self::EventProtobuf => (200, 10),
            Self::Handshake => (8, 1),
        };
        let mut clients = Vec::new();
        for index in 0..connections {
            clients.push(nodes.connect(index, proxy.address).await);
            clients[index].get().await;
        }
        let (progress, mut tasks) = (Arc::<Progress>::default(), JoinSet::new());
        for (index, client) in clients.iter().enumerate().cycle().take(connections * streams) {
            let (client, progress, nodes, address) =
                (client.clone(), progress.clone(), nodes.clone(), proxy.address);
            let mut watch = match self {
                Self::EventJson => Some(steady_watch(&client, Encoding::Json).await),
                Self::EventProtobuf => Some(steady_watch(&client, Encoding::Protobuf).await),
                _ => None,
            };
            tasks.spawn(async move {
                while !progress.stop.load(Relaxed) {
                    match (self, &mut watch) {
                        (_, Some(watch)) => {
                            watch.event().await;
                            progress
                                .late
                                .fetch_add((now_version() - watch.version >= LATE_MS).into(), Relaxed);
                        }
                        (Self::List, _) => client.list((LIST_MIB << 20) as usize).await,
                        (Self::Write, _) => client.put().await,
                        // The request shows that the handshake has given the right user.
                        (Self::Handshake, _) => nodes.connect(index, address).await.get().await,
                        _ => client.get().await,
                    }
                    progress.done.fetch_add(if self == Self::List { LIST_MIB } else { 1 }, Relaxed);
                }
            });
        }
        sleep(WARM_UP).await;
        progress.late.store(0, Relaxed);
        let before = (proxy.process.cpu_time(), progress.done.load(Relaxed));
        sleep(window).await;
        let (time, done) = (proxy.process.cpu_time() - before.0, progress.done.load(Relaxed) - before.1);
        progress.stop.store(true, Relaxed);
        lab::promptly("the clients to stop", tasks.join_all()).await;
        assert!(done > 0, "nothing got through");
        (progress.late.load(Relaxed) * 100 <= done).then(|| time.as_secs_f64() * 1e6 / done as f64)
    }
}

/// Ten events a second, at a millisecond of its own drawing.
async fn steady_watch(client: &Node, encoding: Encoding) -> lab::load::Subscription {
    client.watch(encoding, now_version() + 100 + fastrand::u64(..100), 100).await
}

/// So many clients join at once, and each opens so many of its watches at once.
async fn memory(proxy: &Running, nodes: &Nodes, at_once: usize) -> f64 {
    // What any first request costs does not grow with the clients.
    nodes.connect(0, proxy.address).await.get().await;
    sleep(WARM_UP).await;
    let (before, mut clients) = (proxy.process.memory("VmRSS"), Vec::new());
    for batch in (0..MOST_CLIENTS).collect::<Vec<_>>().chunks(at_once) {
        let join = async |index: &usize| {
            let client = nodes.connect(*index, proxy.address).await;
            let watch = async |_| {
                let mut watch = client.watch(Encoding::Json, now_version() - 1, 3_600_000).await;
                watch.event().await;
                watch
            };
            let mut watches = Vec::new();
            while watches.len() < 10 {
                watches.extend(join_all((0..at_once).map(watch)).await);
            }
            (watches, client)
        };
        clients.extend(lab::promptly("the watches", join_all(batch.iter().map(join))).await);
    }
    sleep(Duration::from_secs(3)).await;
    (proxy.process.memory("VmRSS") - before) as f64 / 1024.0 / MOST_CLIENTS as f64
}
