//! Gives an instrumented gateway the usual work of a cluster, for profile-guided optimisation. The amounts are fixed, so a
//! machine's speed hardly changes the profile.

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use futures_util::future::join_all;
use lab::gateway::Launch;
use lab::load::{Encoding, Node, Nodes, StandIn, now_version};
use lab::pki::Pki;
use lab::sandbox::{Sandbox, Signal};
use tokio::runtime::Builder;

const NODES: usize = 200;

#[derive(Parser)]
struct Args {
    /// The instrumented gateway. It writes its profile when it exits
    gateway: PathBuf,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (binary, sandbox) = (Args::parse().gateway.canonicalize().unwrap(), Sandbox::new());
    let pki = Pki::generate(sandbox.path("pki"));
    // The backends have a thread of their own, so that busy clients do not make them miss a probe.
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let mut backends: Vec<_> = {
        let _entered = runtime.enter();
        (0..3).map(|_| StandIn::start(&pki, Duration::ZERO)).collect()
    };
    let addresses: Vec<_> = backends.iter().map(StandIn::address).collect();
    // The profile's counters are not atomic, so there is one worker. The nodes would not follow a GOAWAY.
    let launch = Launch::new(binary, &sandbox, &pki, &addresses);
    let mut gateway = launch.args(&["--workers", "1", "--goaway-chance", "0"]).start().await;

    let identities = Nodes::new(&pki, NODES);
    let connect = || join_all((0..NODES).map(|index| identities.connect(index, gateway.address())));
    for _ in 0..10 {
        repeat(connect().await.iter(), 1, Node::get).await;
    }
    let nodes = connect().await;
    repeat(nodes.iter(), 400, Node::get).await;
    repeat(nodes[..8].iter().cycle().take(128), 300, Node::get).await;
    repeat(nodes.iter(), 200, Node::put).await;
    repeat(nodes[..4].iter(), 10, async |node| node.list(8 << 20).await).await;
    for encoding in [Encoding::Json, Encoding::Protobuf] {
        let watches = || nodes.iter().cycle().take(10 * NODES);
        repeat(watches(), 2, async |node| follow(node, encoding, now_version(), 300, 20).await).await;
        // Events from the past arrive in a burst, as a watch-list's initial events do.
        repeat(nodes[..4].iter(), 3, async |node| {
            follow(node, encoding, now_version() - 3000, 1, 3000).await
        })
        .await;
    }
    let lose_a_backend = async {
        tokio::time::sleep(Duration::from_secs(2)).await;
        backends.pop();
    };
    let watch = async |node: &Node| follow(node, Encoding::Protobuf, now_version(), 1000, 5).await;
    tokio::join!(repeat(nodes.iter().cycle().take(20 * NODES), 1, watch), lose_a_backend);

    drop(nodes);
    gateway.process.signal(Signal::TERM);
    assert!(gateway.process.exit().await.success(), "the gateway has failed");
    runtime.shutdown_background();
}

/// Has all the nodes work at once.
async fn repeat<'a>(nodes: impl Iterator<Item = &'a Node>, times: usize, work: impl AsyncFn(&'a Node)) {
    let each = async |node| {
        for _ in 0..times {
            work(node).await;
        }
    };
    join_all(nodes.map(each)).await;
}

/// Reads `count` events, one for every `period` milliseconds after the version `start`.
async fn follow(node: &Node, encoding: Encoding, start: u64, period: u64, count: usize) {
    let mut watch = node.watch(encoding, start + fastrand::u64(..period), period).await;
    for _ in 0..count {
        watch.event().await;
    }
}
