//! Starts many informers at once on two real apiservers, behind the gateway with `--share-lists` and behind HAProxy.
//!
//! `cargo bench --bench herd [-- WORD]` prints the tables in `docs/shared-lists.md`. `checks` or `memory` gives only that one,
//! and a number only the rows for that many informers. It fails if a target is missed.

mod checks;
mod informer;
mod memory;

use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use lab::client::Dial;
use lab::control_plane::{Apiserver, ControlPlane};
use lab::gateway::Launch;
use lab::haproxy::HaProxy;
use lab::sandbox::Process;
use tokio::task::JoinSet;
use tokio::time::sleep;

use self::informer::{COLLECTION, Format, Informer, Start};

/// Times are in seconds, and peak memory is in MiB.
struct Outcome {
    apiserver_cpu: f64,
    front_cpu: f64,
    synced: f64,
    apiserver_memory: u64,
    front_memory: u64,
}

#[tokio::main]
async fn main() {
    match std::env::args().skip(1).find(|arg| !arg.starts_with('-')).as_deref() {
        None => {
            run_herds(&[100, 1000]).await;
            memory::run(&lab::parts::build_gateway(true)).await;
            checks::run().await;
        }
        Some("checks") => checks::run().await,
        Some("memory") => memory::run(&lab::parts::build_gateway(true)).await,
        Some(count) => {
            run_herds(&[count.parse().expect("name checks, memory or a number of informers")]).await
        }
    }
}

async fn run_herds(counts: &[usize]) {
    let binary = lab::parts::build_gateway(true);
    let mut plane = ControlPlane::start_with(2, &[]).await;
    plane.allow_everything(GROUP).await;
    lab::overload::fill(&plane.direct(), COLLECTION, 2000, 1536).await;

    println!(
        "| Informers | Start with | Apiservers' CPU | Ratio | Ratio with the proxy's CPU | All in sync | Apiservers' peak memory | \
         Proxy's peak memory | Fetches |\n|---|---|---|---|---|---|---|---|---|"
    );
    let mut misses = Vec::new();
    for &count in counts {
        for (start, start_name) in [(Start::List, "a list"), (Start::WatchList, "a watch-list")] {
            for (format, format_name) in [(Format::Json, "JSON"), (Format::Protobuf, "protobuf")] {
                let name = format!("{count} | {start_name}, {format_name}");
                let row_misses = compare(&mut plane, &binary, Informer { start, format }, count, &name).await;
                misses.extend(row_misses.into_iter().map(|miss| format!("{name}: {miss}")));
            }
        }
    }
    assert!(misses.is_empty(), "sharing has missed its targets: {misses:#?}");
}

/// Prints one row, in which each pair of figures is HAProxy's and then the gateway's. Returns the targets that it misses.
async fn compare(
    plane: &mut ControlPlane,
    binary: &Path,
    informer: Informer,
    count: usize,
    name: &str,
) -> Vec<&'static str> {
    restart(plane).await;
    let haproxy = HaProxy::start(&plane.sandbox, &plane.pki, &plane.addresses()).await;
    let plain = measure(plane, haproxy.address(), &haproxy.process, informer, count).await;
    drop(haproxy);

    restart(plane).await;
    let launch = Launch::new(binary, &plane.sandbox, &plane.pki, &plane.addresses());
    let gateway = launch.args(&["--share-lists"]).start().await;
    let shared = measure(plane, gateway.address(), &gateway.process, informer, count).await;
    let fetches = count as f64 - gateway.metric("shared_list_saved_fetches_total", &[]).await;

    let ratio = shared.apiserver_cpu / plain.apiserver_cpu;
    let with_gateway = (shared.apiserver_cpu + shared.front_cpu) / plain.apiserver_cpu;
    println!(
        "| {name} | {:.2} s → {:.2} s | {ratio:.3} | {with_gateway:.3} | {:.1} s → {:.1} s | {} → {} MiB | {} → {} MiB | {fetches} |",
        plain.apiserver_cpu,
        shared.apiserver_cpu,
        plain.synced,
        shared.synced,
        plain.apiserver_memory,
        shared.apiserver_memory,
        plain.front_memory,
        shared.front_memory
    );
    let targets = [
        (ratio <= if count >= 1000 { 0.1 } else { 0.2 }, "the apiservers spend too much"),
        (with_gateway <= 0.35, "the apiservers and the gateway spend too much"),
        (shared.synced <= plain.synced, "the informers are in sync later than behind HAProxy"),
    ];
    targets.into_iter().filter(|(is_met, _)| !is_met).map(|(_, miss)| miss).collect()
}

/// Each run gets new apiservers, so that their peak memory is that run's.
async fn restart(plane: &mut ControlPlane) {
    plane.servers.iter_mut().for_each(Apiserver::kill);
    plane.start_servers().await;
    for server in &plane.servers {
        let (client, target) = (server.client(), format!("{COLLECTION}?resourceVersion=0"));
        lab::until("the cache is filled", async || client.get(&target).await.status == 200).await;
    }
    // An apiserver is busy with its own start for a few seconds after it is ready.
    sleep(Duration::from_secs(5)).await;
}

/// The informers are one ordinary user, each on a connection of its own.
async fn measure(
    plane: &ControlPlane,
    address: SocketAddr,
    front: &Process,
    informer: Informer,
    count: usize,
) -> Outcome {
    let (dial, direct) =
        (Dial::to(address, &plane.pki).credential(plane.pki.user("agent", &[GROUP])), plane.direct());
    let apiserver_cpu = || plane.servers.iter().map(|server| server.process().cpu_time()).sum::<Duration>();
    let (version, states) = (direct.version_of(COLLECTION).await, Arc::new(Mutex::new(HashSet::new())));
    let (apiservers_before, front_before, began) = (apiserver_cpu(), front.cpu_time(), Instant::now());
    let start = |_| {
        let (client, states) = (dial.clone().client(), states.clone());
        async move {
            let synced = informer.sync(&client, version).await;
            states.lock().unwrap().insert(synced.state);
            (client, synced.watch)
        }
    };
    let _watching = (0..count).map(start).collect::<JoinSet<_>>().join_all().await;
    let synced = began.elapsed().as_secs_f64();
    // What the informers have set off, such as garbage collection, counts too.
    sleep(Duration::from_secs(2)).await;
    let outcome = Outcome {
        apiserver_cpu: (apiserver_cpu() - apiservers_before).as_secs_f64(),
        front_cpu: (front.cpu_time() - front_before).as_secs_f64(),
        synced,
        apiserver_memory: plane.servers.iter().map(|server| server.process().memory("VmHWM")).sum::<u64>()
            >> 20,
        front_memory: front.memory("VmHWM") >> 20,
    };
    let states = std::mem::take(&mut *states.lock().unwrap());
    for state in states {
        informer.assert_holds_all(&state, &direct).await;
    }
    outcome
}

const GROUP: &str = "users";
