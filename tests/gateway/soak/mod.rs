//! Clients under random faults, several at a time. Each apiserver runs on a host of its own, so that it can be cut off.

mod churn;
mod clients;
mod faults;
mod herd;
mod history;

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use lab::control_plane::{Apiserver, ControlPlane, FaultInjector, KmsPlugin};
use lab::fleet::{Fleet, Plan};
use lab::gateway::{Gateway, Launch};
use lab::host::Host;
use tokio::time::{Instant, sleep};

use self::churn::Churn;
use self::clients::Clients;
use self::faults::{Saboteur, Surroundings};
use self::herd::Herd;
use self::history::{History, Kind, Operation, Outcome};
use crate::rig::{BINARY, CONFIG_MAPS};

#[derive(Debug)]
struct Footprint {
    tasks: f64,
    files: f64,
    mebibytes: f64,
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes a quarter of an hour; scripts/soak runs it"]
async fn nothing_is_lost_repeated_refused_or_leaked() {
    if lab::namespace::enter().is_none() {
        return;
    }
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse::<u64>().unwrap());
    let (seed, seconds) =
        (number("EVENKEEL_SEED", fastrand::u64(..1000)), number("EVENKEEL_SOAK_SECONDS", 600));
    println!("seed {seed}, {seconds} s");

    // The control plane keeps one apiserver that the gateway does not know, which gives the right answers.
    let mut spared = ControlPlane::prepare(4, &[]).await;
    let (mut servers, kms, mut injectors) =
        (spared.servers.split_off(1), KmsPlugin::start(&spared.sandbox), Vec::new());
    for (index, server) in servers.iter_mut().enumerate() {
        server.move_to(Host::start(&spared.sandbox, index as u8).await);
        server.flags.push(kms.flag());
        injectors.push(FaultInjector::attach(server, index, &spared.pki));
    }
    tokio::join!(spared.start_servers(), join_all(servers.iter_mut().map(Apiserver::start)));
    let config = spared.sandbox.write("evenkeel.yaml", "apiVersion: evenkeel/v1\n");
    let (pki, addresses) = (
        spared.pki.copy_to(spared.sandbox.path("own")),
        injectors.iter().map(FaultInjector::address).collect::<Vec<_>>(),
    );
    let launch = Launch::new(BINARY, &spared.sandbox, &pki, &addresses).args(&[
        "--config",
        config.to_str().unwrap(),
        "--share-lists",
        "--workers",
        "2",
    ]);
    let mut gateway = launch.start().await;

    let idle = footprint(&gateway).await;
    let plan = Plan { clients: 30, ..Plan::mixed() };
    let mut fleet = Fleet::start(plan, gateway.admin_dial(), vec![spared.direct()]).await;
    let churn = Churn::start(&gateway, &spared.servers[0], seed).await;
    let clients = Clients::start(&gateway, &spared).await;
    let herd = Herd::start(&gateway, &spared).await;
    fleet.reads(1200).await;
    let (loaded, began) = (footprint(&gateway).await, Instant::now());

    let saboteur = Saboteur::new(&mut servers, &mut injectors);
    let surroundings = Surroundings { gateway: &mut gateway, config, kms: &kms, spared: &spared };
    saboteur.run(surroundings, seed, Duration::from_secs(seconds)).await;

    let (operations, episodes) = (clients.finish().await, saboteur.episodes.into_inner().unwrap());
    let (herd, shared) = (herd.finish().await, crate::sharing::count(&gateway, "shared").await);
    println!("the herd: {herd:?}, with {shared} answers shared");
    let mut created: HashMap<String, u32> = HashMap::new();
    for object in spared.direct().get(CONFIG_MAPS).await.ok()["items"].as_array().unwrap() {
        *created.entry(object["metadata"]["generateName"].as_str().unwrap().into()).or_default() += 1;
    }
    let history = History { clients: &operations, episodes: &episodes, created: &created };
    report(&history, began);
    if !history.violations().is_empty() {
        let began = humantime::format_rfc3339_millis(SystemTime::now() - began.elapsed());
        println!("The faults began at {began}. The gateway has logged:\n{}", gateway.process.log());
    }
    for name in ["backend_ejections_total", "connection_moves_total", "watch_moves_total", "replays_total"] {
        println!("{name}: {}", gateway.metric(name, &[]).await);
    }
    fleet.catch_up().await;
    let (tally, still_loaded) = (fleet.tally(), footprint(&gateway).await);
    drop(fleet);
    println!("the reflectors got {} events: {:?}\n{:#?}", tally.events, tally.harm, tally.notes);
    println!("{} events were compared with a direct watch", churn.assert_same_as_direct().await);

    // Each fault costs a comparison in every round, on connections of its own, until its probation of up to 320 s is over.
    let probation_ends = Instant::now() + Duration::from_secs(400);
    println!("before the last probation ends: {:?}", footprint(&gateway).await);
    while gateway.metric("backend_fault", &[]).await > 0.0 {
        assert!(Instant::now() < probation_ends, "a fault has outlasted its cause");
        sleep(Duration::from_secs(1)).await;
    }
    // An idle backend connection is kept for up to a minute.
    sleep(Duration::from_secs(65)).await;
    let idle_again = footprint(&gateway).await;
    println!("idle: {idle:?}, then {idle_again:?}\nloaded: {loaded:?}, then {still_loaded:?}");
    assert_eq!(history.violations().len(), 0);
    assert!((herd.stale, herd.leaked) == (0, 0) && herd.failed * 10 < herd.fresh && shared * 4 > herd.fresh);
    assert_eq!(gateway.metric("buffer_bytes", &[("buffer", "shared_list")]).await, 0.0);
    assert_eq!((tally.harm.missed_events, tally.harm.repeated_events), (0, 0));
    // Each worker keeps one task for the cluster from its first connection on.
    assert!(idle_again.tasks <= idle.tasks + 2.0);
    // Each backend may have a front-proxy check under way, and two more connections for a comparison.
    assert!(idle_again.files <= idle.files + 9.0);
    // The allocator keeps some of what it has once needed, so the measure is the load at the start.
    assert!(still_loaded.mebibytes.max(idle_again.mebibytes) <= loaded.mebibytes * 1.25);
}

fn report(history: &History<'_>, began: Instant) {
    let mut faults: BTreeMap<String, u32> = BTreeMap::new();
    for episode in history.episodes {
        *faults.entry(format!("{:?}", episode.fault)).or_default() += 1;
    }
    println!("{} faults: {faults:?}", history.episodes.len());
    let is_write: fn(&Kind) -> bool = |kind| matches!(kind, Kind::Write(_));
    for (name, is_of_kind) in [
        ("writes", is_write),
        ("reads", |kind| *kind == Kind::Read),
        ("cached reads", |kind| *kind == Kind::CachedRead),
    ] {
        let all: Vec<_> =
            history.clients.iter().flatten().filter(|operation| is_of_kind(&operation.kind)).collect();
        let failed =
            all.iter().filter(|operation| matches!(operation.outcome, Outcome::Failed { .. })).count();
        let slowest = all.iter().map(|operation| operation.end - operation.start).max().unwrap();
        println!("{} {name}, of which {failed} failed; the slowest took {slowest:.1?}", all.len());
        assert!(failed * 10 < all.len(), "too few {name} succeeded to show anything");
    }
    let in_other_mode = |operation: &Operation| history.is_in_other_mode(operation);
    println!(
        "{} cached reads went back in adaptive mode",
        history
            .setbacks()
            .filter(|(earlier, later)| !in_other_mode(earlier) && !in_other_mode(later))
            .count()
    );
    for (violation, Operation { client, kind, start, end, server, outcome }) in
        history.violations().into_iter().take(100)
    {
        let (when, took) = (*start - began, *end - *start);
        let result = match outcome {
            Outcome::Served(version) => format!("version {version}"),
            Outcome::Failed { why, .. } => why.clone(),
        };
        println!(
            "{violation:?} at {when:.1?} after {took:.1?}: client {client}, {kind:?} on {server:?}: {result}"
        );
    }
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
