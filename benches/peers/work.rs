//! The kinds of work, and how the cost of each is measured.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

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
    WatchList,
    Handshake,
    Memory,
    MemoryInTurn,
}

pub const MAX_CLIENTS: usize = 1000;
/// The time between two events of one watch. Events that fall far behind this schedule arrive in a burst,
/// which is cheaper to relay and would distort the result.
const PERIOD_MS: u64 = 100;
/// The time that all the watches get to open before their first events.
const OPENING_MS: u64 = 350;
const LIST_MIB: u64 = 8;
/// After this time, a proxy has freed the memory that it needed only to start.
const WARM_UP: Duration = Duration::from_secs(3);

/// The collection that the real apiserver's watch-lists are of, and the number of its objects.
pub const WATCH_LISTED: (&str, usize) = ("/api/v1/namespaces/kube-public/configmaps", 2000);

/// What one turn has cost, in microseconds or KiB, and how many units of work it has done.
#[derive(Clone, Copy)]
pub struct Sample {
    pub cost: f64,
    pub units: f64,
}

#[derive(Default)]
struct Progress {
    opened: AtomicU64,
    done: AtomicU64,
    late: AtomicU64,
    stop: AtomicBool,
}

impl Work {
    /// Returns the work's label, its unit, and the ratio to the better L7 peer that evenkeel has to stay within.
    pub fn describe(self) -> (&'static str, &'static str, f64) {
        match self {
            Self::GetWide => ("GET, 200 connections × 1 stream", "µs", 0.65),
            Self::GetDeep => ("GET, 8 connections × 16 streams", "µs", 0.60),
            Self::List => ("MiB of a list", "µs", 0.75),
            Self::Write => ("2 KiB write", "µs", 0.75),
            Self::EventJson => ("Watch event, JSON", "µs", 0.70),
            Self::EventProtobuf => ("Watch event, protobuf", "µs", 0.70),
            Self::WatchList => ("Initial event from a real apiserver", "µs", 0.60),
            Self::Handshake => ("Full mTLS handshake", "µs", 1.0),
            Self::Memory => ("Client, 10 watches opened at once", "KiB", 0.80),
            Self::MemoryInTurn => ("Client, 10 watches opened in turn", "KiB", 0.80),
        }
    }

    /// Returns how many clients join at once, which is also how many watches each opens at once. Returns
    /// `None` unless this work measures memory.
    pub fn at_once(self) -> Option<usize> {
        match self {
            Self::Memory => Some(10),
            Self::MemoryInTurn => Some(1),
            _ => None,
        }
    }

    /// Returns the number of connections, and the number of streams on each.
    fn shape(self) -> (usize, usize) {
        match self {
            Self::GetWide | Self::Write => (200, 1),
            Self::GetDeep => (8, 16),
            Self::List | Self::WatchList => (4, 1),
            Self::EventJson | Self::EventProtobuf => (200, 10),
            Self::Handshake => (8, 1),
            Self::Memory | Self::MemoryInTurn => (0, 0),
        }
    }
}

/// One proxy's clients for one kind of work.
pub struct Workload<'a> {
    work: Work,
    proxy: &'a Running,
    nodes: &'a Nodes,
    clients: Vec<Node>,
    /// The proxy's CPU time at the end of its last turn.
    rested_at: Cell<Option<Duration>>,
}

impl<'a> Workload<'a> {
    pub async fn new(work: Work, proxy: &'a Running, nodes: &'a Nodes) -> Self {
        let mut clients = Vec::new();
        for index in 0..work.shape().0 {
            clients.push(nodes.connect(index, proxy.address).await);
            if work != Work::WatchList {
                clients[index].get().await;
            }
        }
        Self { work, proxy, nodes, clients, rested_at: Cell::default() }
    }

    /// Runs the work unmeasured, so that no turn pays for the growth of a proxy's pools and buffers.
    pub async fn warm_up(&self) {
        if self.work.at_once().is_none() {
            self.work(Duration::from_millis(500)).await;
        }
    }

    /// Runs the work for `window`. The turn is also charged all the CPU time that the proxy has used since its last one, so
    /// that work which is periodic or put off cannot escape.
    pub async fn take_turn(&self, window: Duration) -> Sample {
        let at_rest = self.rested_at.get().map(|at| self.proxy.process.cpu_time() - at).unwrap_or_default();
        let turn = self.work(window).await;
        self.rested_at.set(Some(self.proxy.process.cpu_time()));
        Sample { cost: turn.cost + at_rest.as_secs_f64() * 1e6, ..turn }
    }

    async fn work(&self, window: Duration) -> Sample {
        let encoding = match self.work {
            Work::EventJson => Encoding::Json,
            Work::EventProtobuf => Encoding::Protobuf,
            _ => return self.requests(window).await,
        };
        for _ in 0..10 {
            if let Some(cost) = self.events(encoding, window).await {
                return cost;
            }
            eprintln!(
                "A turn of {} is taken again, because the load fell behind",
                self.proxy.contender.name()
            );
        }
        panic!("this machine cannot keep up with the events");
    }

    fn streams(&self) -> impl Iterator<Item = (usize, Node)> {
        let (connections, streams) = self.work.shape();
        self.clients.iter().cloned().enumerate().cycle().take(connections * streams)
    }

    async fn requests(&self, window: Duration) -> Sample {
        let (work, address, end) = (self.work, self.proxy.address, Instant::now() + window);
        let before = self.proxy.process.cpu_time();
        let tasks = self.streams().map(|(index, client)| {
            let (nodes, mut done) = (self.nodes.clone(), 0);
            async move {
                while Instant::now() < end {
                    match work {
                        Work::List => client.list((LIST_MIB << 20) as usize).await,
                        Work::WatchList => {
                            assert_eq!(client.watch_list(WATCH_LISTED.0).await, WATCH_LISTED.1)
                        }
                        Work::Write => client.put().await,
                        // The request shows that the handshake has given the right user.
                        Work::Handshake => nodes.connect(index, address).await.get().await,
                        _ => client.get().await,
                    }
                    done += match work {
                        Work::List => LIST_MIB,
                        Work::WatchList => WATCH_LISTED.1 as u64,
                        _ => 1,
                    };
                }
                done
            }
        });
        let done = lab::promptly("the clients", tasks.collect::<JoinSet<u64>>().join_all()).await;
        self.cost_since(before, done.iter().sum())
    }

    /// The opening and the closing of the watches are left out. Returns `None` if a watch was still opening, or if more than
    /// one event in a hundred came late.
    async fn events(&self, encoding: Encoding, window: Duration) -> Option<Sample> {
        let (progress, first) = (Arc::<Progress>::default(), now_version() + OPENING_MS);
        let tasks = self.streams().map(|(_, client)| {
            let progress = progress.clone();
            async move {
                let mut watch = client.watch(encoding, first + fastrand::u64(..PERIOD_MS), PERIOD_MS).await;
                progress.opened.fetch_add(1, Relaxed);
                while !progress.stop.load(Relaxed) {
                    watch.event().await;
                    progress.done.fetch_add(1, Relaxed);
                    progress.late.fetch_add((now_version() - watch.version >= PERIOD_MS / 2).into(), Relaxed);
                }
                watch
            }
        });
        let tasks: JoinSet<_> = tasks.collect();
        sleep(Duration::from_millis(OPENING_MS + PERIOD_MS / 2)).await;
        let (before, all_open) =
            (self.proxy.process.cpu_time(), progress.opened.load(Relaxed) == tasks.len() as u64);
        progress.done.store(0, Relaxed);
        sleep(window).await;
        let (done, late) = (progress.done.load(Relaxed), progress.late.load(Relaxed));
        let cost = (all_open && done > 0 && late * 100 <= done).then(|| self.cost_since(before, done));
        progress.stop.store(true, Relaxed);
        drop(lab::promptly("the watches", tasks.join_all()).await);
        // These requests wait until the proxy has closed the watches, so that it does not do so during the next turn.
        join_all(self.clients.iter().map(Node::get)).await;
        cost
    }

    fn cost_since(&self, before: Duration, done: u64) -> Sample {
        assert!(done > 0, "nothing got through");
        Sample { cost: (self.proxy.process.cpu_time() - before).as_secs_f64() * 1e6, units: done as f64 }
    }
}

/// Measures the proxy's memory for `MAX_CLIENTS` clients. The proxy has to be a fresh process.
pub async fn memory(proxy: &Running, nodes: &Nodes, at_once: usize) -> Sample {
    // The first request has a one-time cost that does not grow with the clients, so it is made before measuring.
    nodes.connect(0, proxy.address).await.get().await;
    sleep(WARM_UP).await;
    let (before, mut clients) = (proxy.process.memory("VmRSS"), Vec::new());
    for batch in (0..MAX_CLIENTS).collect::<Vec<_>>().chunks(at_once) {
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
    Sample { cost: (proxy.process.memory("VmRSS") - before) as f64 / 1024.0, units: MAX_CLIENTS as f64 }
}
