//! The fleet under random restarts, kills, freezes, reloads and rotations.

mod churn;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use lab::client::Client;
use lab::control_plane::{Apiserver, ControlPlane};
use lab::fleet::{Fleet, Plan};
use lab::gateway::Gateway;
use lab::pki::Template;
use lab::sandbox::Signal;
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::sleep;

use self::churn::Churn;
use crate::rig::{CONFIG_MAPS, gateway_for};

#[derive(Debug)]
struct Footprint {
    tasks: f64,
    files: f64,
    mebibytes: f64,
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes a quarter of an hour; scripts/soak runs it"]
async fn nothing_is_lost_repeated_or_leaked() {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse::<u64>().unwrap());
    let (seed, seconds) =
        (number("EVENKEEL_SEED", fastrand::u64(..1000)), number("EVENKEEL_SOAK_SECONDS", 600));
    println!("seed {seed}, {seconds} s");
    let mut plane = ControlPlane::start_with(4, &[]).await;
    let oracle = plane.servers.pop().unwrap();
    let config = plane.sandbox.write("evenkeel.yaml", "apiVersion: evenkeel/v1\n");
    let mut launch = gateway_for(&plane).args(&["--config", config.to_str().unwrap()]);
    launch.pki = plane.pki.copy_to(plane.sandbox.path("own"));
    let mut gateway = launch.start().await;
    let direct = || plane.servers.iter().map(Apiserver::client).collect::<Vec<_>>();

    let idle = footprint(&gateway).await;
    let mut fleet = Fleet::start(Plan::mixed(), gateway.admin_dial(), direct()).await;
    let churn = Churn::start(&gateway, &oracle, seed).await;
    let (stop, mut writers) = (tokio::sync::watch::Sender::new(false), JoinSet::new());
    for writer in 0..4 {
        writers.spawn(write(gateway.client(), writer, stop.subscribe()));
    }
    fleet.reads(2400).await;
    let (loaded, mut random, began) =
        (footprint(&gateway).await, fastrand::Rng::with_seed(seed), Instant::now());

    let mut counts: HashMap<&str, u32> = HashMap::new();
    while began.elapsed().as_secs() < seconds {
        let (server, event) = (
            &mut plane.servers[random.usize(..3)],
            random.choice(["restart", "kill", "freeze", "reload", "rotation"]).unwrap(),
        );
        *counts.entry(event).or_default() += 1;
        match event {
            "restart" => server.restart().await,
            "kill" => {
                server.kill();
                server.start().await;
            }
            "freeze" => {
                server.freeze();
                sleep(Duration::from_millis(random.u64(500..8000))).await;
                server.thaw();
            }
            "reload" => {
                let mode = random.choice(["request", "connection", "source"]).unwrap();
                let settings = format!(
                    "apiVersion: evenkeel/v1\nbalance: {{mode: {mode}}}\nwatches: {{rebalance: {}}}\n",
                    random.bool()
                );
                lab::pki::replace(&config, &settings);
                gateway.process.signal(Signal::HUP);
            }
            _ => {
                let pki = &gateway.launch.pki;
                pki.ca.issue(&Template::apiserver()).save(&pki.dir, "apiserver");
                pki.front_proxy_ca
                    .issue(&Template::user("front-proxy-client", &[]))
                    .save(&pki.dir, "front-proxy-client");
            }
        }
        gateway.until_usable(3).await;
        sleep(Duration::from_millis(random.u64(4000..7000))).await;
    }

    stop.send_replace(true);
    let attempts: HashMap<String, bool> = writers.join_all().await.into_iter().flatten().collect();
    fleet.catch_up().await;
    let (tally, still_loaded) = (fleet.tally(), footprint(&gateway).await);
    drop(fleet);
    println!("{} events were compared with a direct watch", churn.assert_same_as_direct().await);
    let mut applied: HashMap<String, u32> = HashMap::new();
    for object in plane.direct().get(CONFIG_MAPS).await.ok()["items"].as_array().unwrap() {
        *applied.entry(object["metadata"]["generateName"].as_str().unwrap().into()).or_default() += 1;
    }
    let unanswered = attempts.values().filter(|succeeded| !**succeeded).count();
    println!(
        "{counts:?}\n{} reads, {} events, {} writes of which {unanswered} failed",
        tally.reads,
        tally.events,
        attempts.len()
    );
    println!("{:?}\n{:#?}", tally.harm, tally.notes);

    // An idle backend connection is kept for up to a minute.
    sleep(Duration::from_secs(65)).await;
    let idle_again = footprint(&gateway).await;
    println!("idle: {idle:?}, then {idle_again:?}\nloaded: {loaded:?}, then {still_loaded:?}");
    assert_eq!((tally.harm.missed_events, tally.harm.repeated_events), (0, 0));
    assert!(unanswered * 20 < attempts.len(), "too few writes succeeded to show anything");
    assert!(applied.values().all(|count| *count == 1), "a write was applied twice");
    assert!(
        attempts.iter().all(|(name, succeeded)| !succeeded || applied.contains_key(name)),
        "a write was lost"
    );
    // A check of a front-proxy lane, which has a connection of its own, may be under way on each backend.
    assert!(idle_again.tasks <= idle.tasks && idle_again.files <= idle.files + 3.0);
    // The allocator keeps some of what it has once needed, so the measure is the load at the start.
    assert!(still_loaded.mebibytes.max(idle_again.mebibytes) <= loaded.mebibytes * 1.25);
}

/// Each write has a generated name, so one that ran twice leaves two objects. Gives whether each succeeded.
async fn write(client: Client, writer: u32, stop: tokio::sync::watch::Receiver<bool>) -> Vec<(String, bool)> {
    let mut attempts = Vec::new();
    while !*stop.borrow() {
        let name = format!("w{writer}-{}-", attempts.len());
        let reply = client.post(CONFIG_MAPS, &json!({"metadata": {"generateName": name}})).await;
        // As client-go does. If the gateway invites a retry wrongly, that shows as a write applied twice.
        if reply.header("retry-after").is_none() {
            attempts.push((name, reply.status == 201));
        }
        sleep(Duration::from_millis(100)).await;
    }
    attempts
}

async fn footprint(gateway: &Gateway) -> Footprint {
    let metrics = gateway.metrics().await;
    let mebibytes = (metrics.sum("process_resident_memory_bytes", &[]) / f64::from(1 << 20)).round();
    Footprint {
        tasks: metrics.sum("evenkeel_tasks", &[]),
        files: metrics.sum("process_open_fds", &[]),
        mebibytes,
    }
}
