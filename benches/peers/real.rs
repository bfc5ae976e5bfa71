//! Measures each proxy in front of a real apiserver: the time that it adds to a read, and its CPU for a list.

use std::time::Instant;

use lab::control_plane::ControlPlane;
use lab::load::{Node, Nodes, OBJECT_SIZE, quantile};
use serde_json::json;

use crate::contenders::{BenchSetup, Contender, Running};
use crate::work::WATCH_LISTED;

const READS: usize = 5000;
const LISTS: usize = 15;
const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";

/// Starts the apiserver, on which nodes may do anything, and the proxies in front of it.
pub async fn start(setup: &BenchSetup, plane: &mut ControlPlane, contenders: &[Contender]) -> Vec<Running> {
    plane.start_servers().await;
    // After an earlier start, etcd has the binding and the objects already.
    if plane.direct().get(&format!("{}/n-0", WATCH_LISTED.0)).await.status == 404 {
        plane.allow_everything("system:nodes").await;
        lab::overload::fill(&plane.direct(), WATCH_LISTED.0, WATCH_LISTED.1, OBJECT_SIZE).await;
    }
    setup.start_all(contenders, plane.addresses()[0]).await
}

/// Measures and prints the figures. One client connects directly and one through each proxy, and they take
/// turns request by request.
pub async fn report(setup: &BenchSetup, plane: &mut ControlPlane, contenders: &[Contender]) {
    let (proxies, nodes) = (start(setup, plane, contenders).await, Nodes::new(&setup.pki, 1));
    let mut clients = vec![nodes.connect(0, plane.addresses()[0]).await];
    for proxy in &proxies {
        clients.push(nodes.connect(0, proxy.address).await);
    }
    let (times, costs) = (read_times(plane, &clients).await, list_costs(plane, &clients, &proxies).await);
    let [median, tail] = [0.5, 0.99].map(|share| quantile(&times[0], share));
    println!("\n| Before a real apiserver | p50 | p99 | CPU for a MiB of a list |\n|---|---|---|---|");
    println!("| Direct | {median:.0} µs | {tail:.0} µs | |");
    for ((contender, times), costs) in contenders.iter().zip(&times[1..]).zip(costs) {
        let (added, cost) = (
            (quantile(times, 0.5) - median, quantile(times, 0.99) - tail),
            costs.iter().sum::<f64>() / LISTS as f64,
        );
        println!("| {} adds | {:.0} µs | {:.0} µs | {cost:.0} µs |", contender.name(), added.0, added.1);
    }
}

/// Returns the duration of each client's reads, in microseconds.
async fn read_times(plane: &ControlPlane, clients: &[Node]) -> Vec<Vec<f64>> {
    plane.direct().create(CONFIG_MAPS, &config_map("read", 1700)).await;
    let path = format!("{CONFIG_MAPS}/read");
    let expected = clients[0].read(&path).await;
    let (mut times, mut order) = (vec![Vec::new(); clients.len()], Vec::from_iter(0..clients.len()));
    for _ in 0..READS {
        // The apiserver collects garbage at regular intervals. Shuffling keeps that from always hitting one client.
        fastrand::shuffle(&mut order);
        for index in &order {
            let start = Instant::now();
            assert_eq!(clients[*index].read(&path).await, expected);
            times[*index].push(start.elapsed().as_secs_f64() * 1e6);
        }
    }
    times
}

/// Returns each proxy's CPU time for a MiB of each list, in microseconds. A real apiserver sends a list in
/// small frames as it encodes and compresses it, whereas `StandIn` sends as fast as flow control allows.
async fn list_costs(plane: &ControlPlane, clients: &[Node], proxies: &[Running]) -> Vec<Vec<f64>> {
    let admin = plane.direct();
    for index in 0..1000 {
        admin.create(CONFIG_MAPS, &config_map(&format!("listed-{index}"), 8000)).await;
    }
    let version = admin.version_of(CONFIG_MAPS).await;
    let path = format!("{CONFIG_MAPS}?resourceVersion={version}&resourceVersionMatch=Exact");
    let (expected, mut costs) = (clients[0].read(&path).await, vec![Vec::new(); proxies.len()]);
    for _ in 0..LISTS {
        for ((client, proxy), costs) in clients[1..].iter().zip(proxies).zip(&mut costs) {
            let before = proxy.process.cpu_time();
            assert!(client.read(&path).await == expected, "the list differs");
            let mebibytes = expected.len() as f64 / f64::from(1 << 20);
            costs.push((proxy.process.cpu_time() - before).as_secs_f64() * 1e6 / mebibytes);
        }
    }
    costs
}

fn config_map(name: &str, size: usize) -> serde_json::Value {
    let text: String = std::iter::repeat_with(fastrand::alphanumeric).take(size).collect();
    json!({"metadata": {"name": name}, "data": {"text": text}})
}
