//! Runs the load of the largest cluster that Kubernetes supports, and of three times that, against stand-in backends. The benchmark
//! reports each target in `docs/performance.md` that is missed, and fails at the maxima stated there.

mod cluster;
mod storm;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use futures_util::future::join_all;
use lab::control_plane::kubeadm;
use lab::gateway::{Gateway, Launch};
use lab::load::{self, Encoding, Nodes, StandIn, now_version, quantile};
use lab::pki::Pki;
use lab::sandbox::Sandbox;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;
use tokio::time::sleep;

use self::cluster::{Cluster, EVENT_PERIOD, HANDSHAKE_TIMEOUT, WATCHES_EACH};

const NODES: usize = 5000;
/// The most watches that may be starting on one backend at once. Each of the two workers allows 32.
const MAX_STARTING: usize = 64;
/// Only the renewals that are in flight on a backend when it dies may fail. A backend gets this many renewals
/// in a third of a second.
const MAX_IN_FLIGHT: usize = 55;
const MAX_MIB: f64 = 750.0;
/// A connection's buffers grow with its first requests, so the nodes have to be of the same age at every size.
const GROWTH_RAMP: Duration = Duration::from_secs(45);
/// The time between two events of a quiet watch, in milliseconds.
const QUIET_PERIOD: u64 = 3_600_000;
/// The time that a stand-in takes to start a watch. A real apiserver first authorises the watch and gives it
/// a Priority and Fairness seat.
const WATCH_START: Duration = Duration::from_millis(5);

#[derive(Parser)]
struct Args {
    /// [default: all]
    parts: Vec<Part>,
    /// The path of the gateway binary to measure
    #[arg(long)]
    gateway: Option<PathBuf>,
    /// `cargo bench` passes this flag to every benchmark
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Growth,
    Age,
    Failures,
    LostMaster,
    Storm,
    List,
    Workers,
}

struct Stage {
    sandbox: Arc<Sandbox>,
    pki: Pki,
    nodes: Nodes,
    gateway: PathBuf,
    /// The backends have a thread of their own, so that busy clients do not make them miss a probe.
    backends: Runtime,
}

fn main() {
    let args = Args::parse();
    // The gateway is built again, because the binary that cargo builds for a benchmark has the extra features
    // that the tests enable in its dependencies.
    let gateway = args.gateway.unwrap_or_else(|| lab::parts::build_gateway(true));
    load::allow_open_files(20_000);
    load::pin_to(&load::two_cores());
    let (runtime, sandbox) = (Builder::new_current_thread().enable_all().build().unwrap(), Sandbox::new());
    let pki = runtime.block_on(kubeadm::make_pki(&sandbox));
    let backends = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let stage = Stage { nodes: Nodes::new(&pki, storm::NODES), sandbox, pki, gateway, backends };
    for part in if args.parts.is_empty() { Part::value_variants() } else { &args.parts } {
        match part {
            Part::Growth => runtime.block_on(growth(&stage)),
            Part::Age => runtime.block_on(age(&stage)),
            Part::Failures => runtime.block_on(failures(&stage)),
            Part::LostMaster => runtime.block_on(lost_master(&stage)),
            Part::Storm => runtime.block_on(storm::run(&stage)),
            Part::List => runtime.block_on(long_list(&stage)),
            Part::Workers => runtime.block_on(second_worker(&stage)),
        }
    }
}

impl Stage {
    /// Starts three backends and a gateway. Random GOAWAYs are turned off, because the nodes never reconnect.
    async fn start(&self, workers: usize) -> (Gateway, Vec<StandIn>) {
        let backends: Vec<_> = {
            let _entered = self.backends.enter();
            (0..3).map(|_| StandIn::start(&self.pki, WATCH_START)).collect()
        };
        let addresses: Vec<_> = backends.iter().map(StandIn::address).collect();
        let launch = Launch::new(&self.gateway, &self.sandbox, &self.pki, &addresses);
        (launch.args(&["--workers", &workers.to_string(), "--goaway-chance", "0"]).start().await, backends)
    }

    async fn join(&self, gateway: &Gateway, count: usize) -> Cluster {
        Cluster::join(&self.nodes, count, gateway.address(), Duration::from_millis(3) * count as u32).await
    }
}

async fn growth(stage: &Stage) {
    println!("| Nodes | Watches | CPU, % of a core | Memory, MiB | Lease renewal |\n|---|---|---|---|---|");
    let mut figures = Vec::new();
    for count in [NODES / 10, NODES, storm::NODES] {
        let (gateway, _backends) = stage.start(2).await;
        let mut cluster = Cluster::join(&stage.nodes, count, gateway.address(), GROWTH_RAMP).await;
        cluster.take_renewals();
        let (start, before) = (Instant::now(), gateway.process.cpu_time());
        tokio::join!(cluster.catch_up(), sleep(Duration::from_millis(EVENT_PERIOD)));
        let cpu = 100.0 * (gateway.process.cpu_time() - before).div_duration_f64(start.elapsed());
        let memory = mib(&gateway, "VmRSS");
        println!("| {count} | {} | {cpu:.1} | {memory:.0} | {} |", count * WATCHES_EACH, latencies(&cluster));
        figures.push([count as f64, cpu, memory]);
        assert_eq!(cluster.failed_renewals(), 0);
        assert!(memory < storm::MAX_MIB);
    }
    if figures.iter().any(|[_, _, memory]| *memory > storm::TARGET_MIB) {
        println!("Short of its target: memory");
    }
    // Comparing slopes, not totals, leaves out the fixed cost of an idle gateway. The largest cluster keeps both cores busy,
    // which lets h2's queues grow by a few KiB for each node. So a miss of a target is reported, and a maximum fails.
    for (figure, name, target, maximum) in [(1, "CPU", 1.05, 1.25), (2, "memory", 1.05, 1.15)] {
        let [early, late] = [0, 1].map(|at| {
            (figures[at + 1][figure] - figures[at][figure]) / (figures[at + 1][0] - figures[at][0])
        });
        println!(
            "A further node costs {:.2} times as much {name} in the second step as in the first",
            late / early
        );
        if late > early * target {
            println!("Short of its target: growth of {name}");
        }
        assert!(late <= early * maximum, "{name} grows faster than the load");
    }
}

/// The other parts see only a node's first minute. Here it goes on to renew its Lease once a second, as many times as a
/// kubelet does in a quarter of an hour. The callers' history grows meanwhile, and so would a connection that collected what
/// differs between responses.
async fn age(stage: &Stage) {
    const COUNT: usize = 1000;
    const MAX_GROWTH_KIB: f64 = 12.0;
    let (gateway, _backends) = stage.start(2).await;
    let mut nodes = Vec::new();
    for index in 0..COUNT {
        let node = stage.nodes.connect(index, gateway.address()).await;
        let watch = |_| node.watch(Encoding::Protobuf, now_version() + QUIET_PERIOD - 1, QUIET_PERIOD);
        let watches = join_all((0..WATCHES_EACH).map(watch)).await;
        nodes.push((node, watches));
    }
    let kib_after_renewals = async |count: usize| {
        let mut seconds = tokio::time::interval(Duration::from_secs(1));
        for _ in 0..count {
            seconds.tick().await;
            for (node, _) in &nodes {
                node.put().await;
            }
        }
        // The gateway returns free pages every 2 s.
        sleep(Duration::from_secs(5)).await;
        mib(&gateway, "VmRSS") * 1024.0 / COUNT as f64
    };
    let young = kib_after_renewals(5).await;
    let growth = kib_after_renewals(85).await - young;
    println!("\nFrom its 5th renewal to its 90th, a node's memory grows by {growth:.1} KiB");
    assert!(growth < MAX_GROWTH_KIB);
}

async fn failures(stage: &Stage) {
    let (gateway, mut backends) = stage.start(2).await;
    let cluster = stage.join(&gateway, NODES).await;
    sleep(Duration::from_secs(5)).await;

    drop(cluster);
    let start = Instant::now();
    let mut cluster = Cluster::join(&stage.nodes, NODES, gateway.address(), Duration::ZERO).await;
    let (took, ejections) = (start.elapsed(), gateway.metric("backend_ejections_total", &[]).await);
    println!(
        "\nAll reconnect at once: all watching after {took:.1?}, {ejections} ejections, peak {:.0} MiB",
        mib(&gateway, "VmHWM")
    );
    println!(
        "Longest handshake: {:.1?}. Lease renewals meanwhile: {}",
        cluster.longest_handshake(),
        latencies(&cluster)
    );
    assert_eq!((ejections, cluster.failed_renewals()), (0.0, 0));
    assert!(cluster.longest_handshake() < HANDSHAKE_TIMEOUT);
    sleep(Duration::from_secs(10)).await;

    let victim = backends.pop().unwrap();
    let stranded = gateway.watches(&[victim.address()]).await[0];
    cluster.take_renewals();
    backends.iter().for_each(|backend| _ = backend.take_peak_starting());
    drop(victim);
    let start = Instant::now();
    until_moved(&gateway, stranded).await;
    let most = backends.iter().map(StandIn::take_peak_starting).max().unwrap();
    println!(
        "One backend is killed: {stranded} watches resumed after {:.1?}, at most {most} starting on a backend at once",
        start.elapsed()
    );
    println!("Lease renewals meanwhile: {}; {} failed", latencies(&cluster), cluster.failed_renewals());
    assert!(cluster.failed_renewals() <= MAX_IN_FLIGHT);
    assert!(most <= MAX_STARTING && stranded > 0.3 * (NODES * WATCHES_EACH) as f64);
    cluster.catch_up().await;
    assert_eq!(gateway.metric("backend_ejections_total", &[]).await, 1.0);
    println!("No event was lost or repeated. Peak memory: {:.0} MiB", mib(&gateway, "VmHWM"));
    assert!(mib(&gateway, "VmHWM") < MAX_MIB);
}

/// Simulates the loss of a master that ran an apiserver and another gateway. The apiserver's watches fail
/// over while the lost gateway's clients all reconnect.
async fn lost_master(stage: &Stage) {
    let (gateway, mut backends) = stage.start(2).await;
    let mut own = stage.join(&gateway, NODES / 2).await;
    let victim = backends.pop().unwrap();
    let (stranded, start) = (gateway.watches(&[victim.address()]).await[0], Instant::now());
    own.take_renewals();
    drop(victim);
    let moved = async {
        until_moved(&gateway, stranded).await;
        start.elapsed()
    };
    let (mut others, took) =
        tokio::join!(Cluster::join(&stage.nodes, NODES / 2, gateway.address(), Duration::ZERO), moved);
    println!(
        "\nA master is lost: {stranded} watches resumed after {took:.1?}, all watching after {:.1?}, longest handshake {:.1?}",
        start.elapsed(),
        others.longest_handshake(),
    );
    println!("Lease renewals meanwhile: {}; {} failed", latencies(&own), own.failed_renewals());
    tokio::join!(own.catch_up(), others.catch_up());
    println!("No event was lost or repeated. Peak memory: {:.0} MiB", mib(&gateway, "VmHWM"));
    assert_eq!(gateway.metric("backend_ejections_total", &[]).await, 1.0);
    assert!(own.failed_renewals() + others.failed_renewals() <= MAX_IN_FLIGHT);
    assert!(others.longest_handshake() < HANDSHAKE_TIMEOUT && mib(&gateway, "VmHWM") < MAX_MIB);
}

async fn until_moved(gateway: &Gateway, watches: f64) {
    lab::until("the watches have moved", async || {
        sleep(Duration::from_millis(100)).await;
        gateway.metric("watch_moves_total", &[]).await >= watches
    })
    .await;
}

async fn long_list(stage: &Stage) {
    let (gateway, _backends) = stage.start(2).await;
    let (node, mut peaks) = (stage.nodes.connect(0, gateway.address()).await, Vec::new());
    for size in [64 << 20, 1 << 30] {
        // Each backend gets one list, so that neither size alone bears the cost of opening a backend connection.
        for _ in 0..3 {
            node.list(size).await;
        }
        peaks.push(mib(&gateway, "VmHWM"));
    }
    println!(
        "\nPeak memory: {:.1} MiB after lists of 64 MiB, {:.1} MiB after lists of 1 GiB",
        peaks[0], peaks[1]
    );
    assert!(peaks[1] < peaks[0] * 1.25);
}

/// Compares the throughput of one worker and of two. The clients and the backends share the gateway's two
/// cores, so only work that costs them less than it costs the gateway can get faster.
async fn second_worker(stage: &Stage) {
    println!("\n| A second | 1 worker | 2 workers | Ratio |\n|---|---|---|---|");
    for (name, reconnects) in [("Handshakes", true), ("GETs", false)] {
        let mut rates = [Vec::new(), Vec::new()];
        for workers in [1, 2].into_iter().cycle().take(10) {
            let (gateway, _backends) = stage.start(workers).await;
            let (address, period) = (gateway.address(), Duration::from_secs(2));
            let end = Instant::now() + period;
            let client = |index| {
                let nodes = stage.nodes.clone();
                async move {
                    let (mut node, mut count) = (nodes.connect(index, address).await, 0.0);
                    while Instant::now() < end {
                        node = if reconnects { nodes.connect(index, address).await } else { node };
                        node.get().await;
                        count += 1.0;
                    }
                    count
                }
            };
            let counts = (0..64).map(client).collect::<JoinSet<f64>>().join_all().await;
            rates[workers - 1].push(counts.iter().sum::<f64>() / period.as_secs_f64());
        }
        let [one, two] = rates.map(|rates| quantile(&rates, 0.5));
        println!("| {name} | {one:.0} | {two:.0} | {:.2} |", two / one);
        assert!(two > 1.1 * one || !reconnects, "the second worker adds nothing");
    }
}

fn mib(gateway: &Gateway, figure: &str) -> f64 {
    gateway.process.memory(figure) as f64 / f64::from(1 << 20)
}

fn latencies(cluster: &Cluster) -> String {
    let renewals = cluster.take_renewals();
    let [median, tail, most] = [0.5, 0.99, 1.0].map(|share| quantile(&renewals, share));
    format!("p50 {median:.1} ms, p99 {tail:.1} ms, longest {most:.0} ms")
}
