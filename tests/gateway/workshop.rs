//! Tests the `lab` crate itself: that it cleans up, and that its fleet of clients notices failures.

use std::path::Path;

use lab::client::{Dial, Protocol};
use lab::fleet::{Fleet, Format, Plan};
use lab::sandbox::Sandbox;
use lab::sim::SimCluster;

#[test]
fn a_panic_leaves_no_process_and_no_file() {
    let (report, seen) = std::sync::mpsc::channel();
    let outcome = std::thread::spawn(move || {
        let sandbox = Sandbox::new();
        let child = sandbox.spawn("sleep", sandbox.command("sleep").arg("1000"));
        report.send((sandbox.path(""), child.id())).unwrap();
        panic!("on purpose");
    })
    .join();
    let (dir, process) = seen.recv().unwrap();
    assert!(outcome.is_err() && !dir.exists() && !Path::new(&format!("/proc/{process}")).exists());
}

#[tokio::test]
async fn without_a_gateway_the_fleet_counts_a_restarts_harm() {
    let mut cluster = SimCluster::start(2);
    let plan = Plan {
        clients: 4,
        reads_per_second: 50.0,
        kinds: vec![(Protocol::Http2, Format::Json)],
        ..Plan::default()
    };
    let dial = Dial::to(cluster.addresses()[0], &cluster.pki);
    let mut fleet = Fleet::start(plan, dial, cluster.direct().split_off(1)).await;
    fleet.assert_unharmed().await;

    let version = cluster.store.version();
    cluster.servers[0].kill().await;
    lab::until("history moves on", async || {
        cluster.store.version() > version + 1 && fleet.tally().harm.failed_reads > 0
    })
    .await;
    cluster.revive(0);
    fleet.catch_up().await;
    let harm = fleet.tally().harm;
    assert!(harm.relists == 8 && harm.ended_watches >= 8, "{harm:?}");
}
