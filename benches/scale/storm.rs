//! More nodes connect at once than the gateway can sign for within client-go's timeout, so many give up and dial again.

use std::time::{Duration, Instant};

use lab::gateway::{Gateway, Launch};
use lab::load::{self, StandIn, quantile};
use tokio::runtime::Builder;
use tokio::task::JoinSet;

use crate::cluster::Cluster;
use crate::{Stage, WATCH_START, mib};

pub const NODES: usize = 15_000;
/// This many of the nodes are connected before the storm.
const CONNECTED_BEFORE: usize = 500;
const ARRIVING: usize = NODES - CONNECTED_BEFORE;
/// A miss of a target is reported. Past a maximum, the benchmark fails.
const TARGET_SLOWDOWN: f64 = 1.5;
const MAX_SLOWDOWN: f64 = 3.0;
pub const TARGET_MIB: f64 = 1536.0;
pub const MAX_MIB: f64 = 2048.0;
const MAX_RENEWAL_MS: f64 = 1000.0;
/// A client can give up between its signature and the answer's arrival, which the gateway cannot foresee.
const MAX_WASTED_SIGNATURES: f64 = 0.01 * NODES as f64;

/// The gateway has a core to itself, so that the time can be compared with its CPU time. All else shares the other.
pub async fn run(stage: &Stage) {
    let cores = load::two_cores();
    load::pin_to(&cores[1..]);
    // The connected nodes have a thread of their own, so that their renewals do not wait for the other nodes to dial.
    let [for_backends, for_connected] =
        [(); 2].map(|()| Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());
    let backends = {
        let _entered = for_backends.enter();
        [(); 3].map(|()| StandIn::start(&stage.pki, WATCH_START))
    };
    let launch =
        Launch::new(&stage.gateway, &stage.sandbox, &stage.pki, &backends.each_ref().map(StandIn::address));
    load::pin_to(&cores[..1]);
    let gateway = launch.args(&["--workers", "1", "--goaway-chance", "0"]).start().await;
    load::pin_to(&cores[1..]);
    let alone = handshake_cost(stage, &gateway).await * ARRIVING as u32;
    let mut connected = {
        let _entered = for_connected.enter();
        Cluster::start(&stage.nodes, CONNECTED_BEFORE, gateway.address(), Duration::from_secs(2))
    };
    connected.until_all_watch().await;
    connected.take_renewals();

    let start = Instant::now();
    let mut arriving = Cluster::start(&stage.nodes, ARRIVING, gateway.address(), Duration::ZERO);
    arriving.until_all_connect().await;
    let slowdown = start.elapsed().div_duration_f64(alone);
    println!(
        "\n{ARRIVING} nodes connect at once: all are in after {:.1?}, {slowdown:.2} times the {alone:.1?} of CPU that their \
         handshakes cost alone; {} dials failed",
        start.elapsed(),
        arriving.failed_dials(),
    );
    arriving.until_all_watch().await;
    let until_watching = start.elapsed();
    let [of_connected, of_arriving] =
        [&connected, &arriving].map(|nodes| quantile(&nodes.take_renewals(), 0.99));
    println!(
        "All are watching after {until_watching:.1?}. Lease renewals meanwhile, p99: {of_connected:.0} ms for the \
         {CONNECTED_BEFORE} that were connected, and {of_arriving:.0} ms for those that have got in",
    );
    // The series does not exist if no client has given up.
    let spared = gateway.try_metric("tls_failures_total", &[("reason", "abandoned")]).await.unwrap_or(0.0);
    let wasted = arriving.failed_dials() as f64 - spared;
    println!(
        "Clients that had left before their turn: {spared}. Clients that left after their signature: {wasted}"
    );
    tokio::join!(connected.catch_up(), arriving.catch_up());
    let peak = mib(&gateway, "VmHWM");
    println!("No event was lost or repeated. Peak memory: {peak:.0} MiB");
    for (figure, measured, target) in [
        ("time to get in", slowdown, TARGET_SLOWDOWN),
        ("wasted signatures", wasted, 0.0),
        ("memory", peak, TARGET_MIB),
    ] {
        if measured > target {
            println!("Short of its target: {figure}");
        }
    }
    let failed_renewals = connected.failed_renewals() + arriving.failed_renewals();
    // The gateway ejects the backends as soon as they stop.
    let ejections = gateway.metric("backend_ejections_total", &[]).await;
    for_backends.shutdown_background();
    for_connected.shutdown_background();
    load::pin_to(&cores);

    assert_eq!((ejections, failed_renewals), (0.0, 0));
    assert!(of_connected.max(of_arriving) < MAX_RENEWAL_MS);
    assert!(slowdown <= MAX_SLOWDOWN && wasted <= MAX_WASTED_SIGNATURES && peak < MAX_MIB);
}

/// Returns the gateway's CPU time for one handshake. The connections stay open, so that their closing is not counted.
async fn handshake_cost(stage: &Stage, gateway: &Gateway) -> Duration {
    const COUNT: usize = 3000;
    let (address, before) = (gateway.address(), gateway.process.cpu_time());
    let dial = |index| {
        let nodes = stage.nodes.clone();
        async move { nodes.connect(index, address).await }
    };
    let _open = (0..COUNT).map(dial).collect::<JoinSet<_>>().join_all().await;
    lab::until("all have arrived", async || gateway.metric("client_connections", &[]).await == COUNT as f64)
        .await;
    (gateway.process.cpu_time() - before) / COUNT as u32
}
