//! What quiet watches ask of the apiservers when a backend joins, so that they can move there later.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use lab::client::Dial;
use lab::control_plane::{Apiserver, ControlPlane};
use lab::sim::{self, Seen, SimCluster};
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::rig::{
    CONFIG_MAPS, Scripted, gateway_for, gateway_for_sims, named, object, start_with_first_server,
};

#[tokio::test]
async fn watches_of_single_objects_go_through_a_rolling_restart_with_no_relist() {
    single_objects_through_a_rolling_restart(600).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs both cores for a minute; scripts/soak runs it"]
async fn soak_ten_thousand_watches_of_single_objects() {
    let requests = single_objects_through_a_rolling_restart(10_000).await;
    assert!(requests <= 32_000);
}

/// Each watch has a ConfigMap of its own, as a kubelet's has. Returns the number of audited requests for them.
async fn single_objects_through_a_rolling_restart(count: usize) -> usize {
    let mut plane = ControlPlane::start().await;
    let (gateway, admin) = (gateway_for(&plane).start().await, plane.direct());
    let create = |number| {
        let admin = admin.clone();
        async move { drop(admin.create(CONFIG_MAPS, &named(&format!("c{number}"))).await) }
    };
    stream::iter(0..count).for_each_concurrent(16, create).await;
    let (version, mut watches) = (admin.version_of(CONFIG_MAPS).await, Vec::new());
    for first in (0..count).step_by(50) {
        let client =
            gateway.dial().credential(plane.pki.user(&format!("node-{first}"), &["system:masters"])).client();
        let target = |number| {
            format!(
                "{CONFIG_MAPS}?watch=1&fieldSelector=metadata.name%3Dc{number}&resourceVersion={version}&allowWatchBookmarks=true&timeoutSeconds=900"
            )
        };
        watches.extend(
            join_all((first..first + 50).map(|number| client.call("GET", &target(number)).watch())).await,
        );
    }

    let mut requests = HashSet::new();
    let mut note_requests = |server: &Apiserver| {
        let is_a_nodes = |entry: &serde_json::Value| {
            entry["user"]["username"].as_str().is_some_and(|name| name.starts_with("node-"))
        };
        requests
            .extend(server.audit().into_iter().filter(is_a_nodes).map(|entry| entry["auditID"].to_string()));
    };
    for (index, server) in plane.servers.iter_mut().enumerate() {
        sleep(Duration::from_secs(if index == 0 { 0 } else { 4 })).await;
        server.stop().await;
        note_requests(server);
        server.start().await;
    }
    sleep(Duration::from_secs(20)).await;
    let spread = gateway.watches(&plane.addresses()).await;
    let (metrics, audited) = (gateway.metrics().await, plane.watches("metadata.name"));
    plane.servers.iter().for_each(&mut note_requests);
    let (ended, refreshes) =
        (metrics.sum("evenkeel_watch_ends_total", &[]), metrics.sum("evenkeel_watch_refreshes_total", &[]));
    println!(
        "{count} watches: {} requests, {refreshes} refreshes, {ended} ended, and {audited:?} after 20 s",
        requests.len()
    );
    println!("{:#?}", metrics.series("evenkeel_watch_moves_total").collect::<Vec<_>>());
    assert_eq!(ended, 0.0);
    assert!(lab::skew(&spread) <= 0.15 && lab::skew(&audited) <= 0.15, "{spread:?} {audited:?}");

    // The proofs that the objects were unchanged have not reached the clients.
    assert_eq!(plane.direct().call("DELETE", &format!("{CONFIG_MAPS}/c0")).reply().await.status, 200);
    assert_eq!(watches[0].change().await.kind, "DELETED");
    requests.len()
}

#[tokio::test]
async fn identical_watches_share_one_refresh() {
    let mut cluster = SimCluster::start(2);
    cluster.servers[1].kill().await;
    let gateway = gateway_for_sims(&cluster).args(&["--workers", "1"]).listening().await;
    gateway.until_usable(1).await;
    let (client, mut watches) = (gateway.client(), Vec::new());
    for number in 0..50 {
        cluster.store.create("/elsewhere", named(&number.to_string()));
        let target = format!("{CONFIG_MAPS}?watch=1&resourceVersion={}", cluster.store.version());
        watches.push(client.call("GET", &target).watch().await);
    }
    cluster.store.create("/elsewhere", named("last"));
    cluster.revive(1);
    lab::until("all are fresh", async || {
        gateway.metric("watch_refreshes_total", &[("result", "fresh")]).await == 50.0
    })
    .await;
    let refreshes_from = |version| {
        cluster.servers[0]
            .count(&format!("GET {CONFIG_MAPS}?watch=1&resourceVersion={version}&timeoutSeconds=3&"))
    };
    // The first may have gone out before the lowest cursor was known.
    assert!((1..=2).contains(&(2..=51).map(refreshes_from).sum::<usize>()));

    cluster.servers[0].kill().await;
    cluster.store.create(CONFIG_MAPS, named("a"));
    for watch in &mut watches {
        assert_eq!(watch.change().await.name, "a");
    }
}

#[tokio::test]
async fn a_refresh_that_an_event_has_made_needless_is_not_made() {
    let mut cluster = SimCluster::start(2);
    cluster.servers[1].kill().await;
    let gateway =
        gateway_for_sims(&cluster).config("workers: 1\nwatches: {refreshRate: 2}").listening().await;
    gateway.until_usable(1).await;
    cluster.store.create("/elsewhere", named("first"));
    let client = gateway.client();
    let open = |path: String| client.call("GET", &format!("{path}&resourceVersion=2")).watch();
    let _watches = join_all((0..200).map(|number| open(format!("{CONFIG_MAPS}?watch=1&n={number}")))).await;
    cluster.store.create("/elsewhere", named("second"));
    cluster.revive(1);
    let refreshes = async || gateway.metric("watch_refreshes_total", &[]).await;
    lab::until("refreshes have begun", async || refreshes().await > 0.0).await;

    // This watch's refresh would wait 100 s behind the others', if they were made.
    cluster.store.create(CONFIG_MAPS, named("a"));
    let _late = open("/api/v1/pods?watch=1".into()).await;
    lab::until("the late watch is refreshed", async || {
        cluster.servers[0].count("GET /api/v1/pods?watch=1&resourceVersion=2&timeoutSeconds=3&") > 0
    })
    .await;
    assert!(cluster.servers[0].count(&format!("GET {CONFIG_MAPS}?watch=1&n=")) < 200 + 40);
}

#[tokio::test]
async fn a_watch_that_has_ended_leaves_no_lookup_behind_although_its_client_does_not_read() {
    let (asked, cancelled) = (Arc::new(Notify::new()), Arc::new(AtomicUsize::new(0)));
    let counter = cancelled.clone();
    let mut rig = Scripted::new(2, move |index, _| {
        let (asked, counter) = (asked.clone(), counter.clone());
        let (answer, feed) = sim::feed("application/json");
        tokio::spawn(async move {
            if index == 1 {
                asked.notify_one();
                feed.closed().await;
                counter.fetch_add(1, SeqCst);
                return;
            }
            tokio::join!(asked.notified(), sleep(Duration::from_secs(1)));
            let mut unread = object("a", 6);
            unread["data"] = "x".repeat(8000).into();
            feed.event("ADDED", &unread).await;
        });
        std::future::ready(answer)
    });
    let gateway = rig.start_with_first_server().await;
    let client = Dial { window: 1000, ..gateway.admin_dial() }.client();
    let _unread = client.call("GET", "/api/v1/pods?watch=1&resourceVersion=5").send().await.unwrap();
    rig.sims[1].listen();
    lab::until("the watch has ended", async || {
        gateway.metric("watch_ends_total", &[("reason", "timeout")]).await == 1.0
    })
    .await;
    lab::until("its lookup is cancelled", async || cancelled.load(SeqCst) == 1).await;
}

#[tokio::test]
async fn without_a_watch_cache_nothing_is_refreshed_and_a_watch_still_survives() {
    let mut plane = ControlPlane::prepare(2, &["--watch-cache=false"]).await;
    let gateway = start_with_first_server(&mut plane, "").await;
    let target =
        format!("{CONFIG_MAPS}?watch=1&resourceVersion={}", plane.direct().version_of(CONFIG_MAPS).await);
    let mut watch = gateway.client().call("GET", &target).watch().await;
    plane.direct().create("/api/v1/namespaces", &named("history-moves-on")).await;
    plane.servers[1].start().await;
    let requests = |server: &Apiserver, part: &str| {
        let is_wanted = |entry: &&serde_json::Value| {
            entry["requestURI"].as_str().unwrap().contains(part) && entry["stage"] == "ResponseComplete"
        };
        server.audit().iter().filter(is_wanted).count()
    };
    lab::until("the new server has been asked", async || requests(&plane.servers[1], CONFIG_MAPS) > 0).await;
    // A refresh would begin at once, and end within 3 s.
    sleep(Duration::from_secs(5)).await;
    assert_eq!(requests(&plane.servers[0], "timeoutSeconds=3"), 0);

    plane.servers[0].kill();
    plane.servers[1].client().create(CONFIG_MAPS, &named("a")).await;
    assert_eq!(watch.change().await.name, "a");
}

#[tokio::test]
async fn the_floor_of_a_cache_that_is_still_starting_is_not_taken_from_etcd() {
    // The second server lists from etcd at version 9 while its cache is starting, and that cache then begins at 20.
    let watches_refused = Arc::new(AtomicUsize::new(0));
    let mut rig = Scripted::new(2, move |index, seen: Seen| {
        let from: u64 = seen.query("resourceVersion").map_or(0, |text| text.parse().unwrap());
        let (answer, feed) = sim::feed("application/json");
        let answer = match (index, seen.query("watch")) {
            (_, None) => {
                sim::json(200, &json!({"metadata": {"resourceVersion": if index == 0 { "20" } else { "9" }}}))
            }
            (1, _) if watches_refused.fetch_add(1, SeqCst) < 2 => {
                sim::text(429, "storage is (re)initializing")
            }
            (1, _) if from < 20 => sim::expired(20),
            (0, _) if from == 1 => sim::expired(2),
            _ => answer,
        };
        tokio::spawn(async move {
            match (index, seen.query("timeoutSeconds")) {
                (0, Some("3")) => feed.event("BOOKMARK", &object("", 20)).await,
                (1, _) => feed.event("ADDED", &object("a", 21)).await,
                _ => true,
            };
            feed.closed().await;
        });
        std::future::ready(answer)
    });
    let gateway = rig.start_with_first_server().await;
    let mut watch = gateway.client().call("GET", "/api/v1/pods?watch=1&resourceVersion=10").watch().await;
    rig.sims[1].listen();
    lab::until("the cursor is fresh", async || {
        gateway.metric("watch_refreshes_total", &[("result", "fresh")]).await == 1.0
    })
    .await;
    rig.sims[0].kill().await;
    assert_eq!(watch.change().await.name, "a");
}

#[tokio::test]
async fn a_watch_on_a_server_that_serves_it_from_a_compacted_etcd_is_not_refreshed() {
    let mut rig = Scripted::new(2, async |index, seen: Seen| match (index, seen.query("resourceVersion")) {
        (0, Some("1")) => {
            let compacted = sim::status(410, "The resourceVersion for the provided watch is too old.");
            sim::json(200, &json!({"type": "ERROR", "object": compacted}))
        }
        (0, _) => {
            let (answer, feed) = sim::feed("application/json");
            tokio::spawn(async move { feed.closed().await });
            answer
        }
        _ => sim::expired(20),
    });
    let gateway = rig.start_with_first_server().await;
    let _watch = gateway.client().call("GET", "/api/v1/pods?watch=1&resourceVersion=10").watch().await;
    rig.sims[1].listen();
    lab::until("the gateway has given up", async || {
        gateway.metric("watch_refreshes_total", &[("result", "stale")]).await == 1.0
    })
    .await;
    // One is the watch, and the other asked for the floor.
    assert_eq!(rig.sims[0].count("GET /api/v1/pods"), 2);
}
