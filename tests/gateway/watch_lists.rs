//! Watch-lists, which are how client-go lists from 1.35.

use std::io::Write;
use std::sync::{Arc, Mutex};

use flate2::Compression;
use flate2::write::GzEncoder;
use lab::control_plane::ControlPlane;
use lab::sim::{self, Seen};
use serde_json::json;

use crate::rig::{CONFIG_MAPS, Scripted, gateway_for, named, object};

const WATCH_LIST: &str =
    "watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";

fn end_of_initial_events(version: u64) -> serde_json::Value {
    let mut bookmark = object("", version);
    bookmark["metadata"]["annotations"] = json!({"k8s.io/initial-events-end": "true"});
    bookmark
}

#[tokio::test]
async fn a_rule_about_lists_covers_a_watch_list_until_its_initial_events_are_over() {
    let plane = ControlPlane::start_with(1, &["--feature-gates=WatchList=true"]).await;
    plane.direct().create(CONFIG_MAPS, &named("a")).await;
    let rules = "rules:
  - {name: no-secrets, match: {verbs: [list], unpaginated: true, resources: [secrets]}, deny: true}
  - {name: no-pods, match: {watchList: true, resources: [pods]}, deny: true}
  - {name: heavy-lists, match: {verbs: [list], unpaginated: true}, limit: {inFlight: 1}}";
    let gateway = gateway_for(&plane).config(rules).start().await;
    let client = gateway.client();
    for (resource, query, status) in [
        ("secrets", WATCH_LIST, 403),
        ("secrets", "watch=1", 200),
        ("pods", WATCH_LIST, 403),
        ("pods", "watch=1", 200),
        ("pods", "", 200),
    ] {
        let response = client.call("GET", &format!("/api/v1/{resource}?{query}")).send().await.unwrap();
        assert_eq!(response.status(), status, "{resource} {query}");
    }
    lab::until("the list has left its seat", async || client.get(CONFIG_MAPS).await.status == 200).await;

    let mut open = Vec::new();
    for _ in 0..3 {
        let mut watch = client.call("GET", &format!("{CONFIG_MAPS}?{WATCH_LIST}")).watch().await;
        assert_eq!(watch.change().await.name, "a");
        assert!(watch.next().await.unwrap().unwrap().ends_initial_events);
        open.push(watch);
    }
}

#[tokio::test]
async fn a_watch_list_counts_as_in_flight_during_its_initial_events() {
    let rig = Scripted::new(1, async |_, _| {
        let (answer, feed) = sim::feed("application/json");
        tokio::spawn(async move {
            feed.event("ADDED", &object("a", 3)).await;
            feed.closed().await;
        });
        answer
    });
    let rules =
        "rules: [{name: heavy-lists, match: {verbs: [list], unpaginated: true}, limit: {inFlight: 1}}]";
    let gateway = rig.launch().config(rules).start().await;
    let (client, target) = (gateway.client(), format!("{CONFIG_MAPS}?{WATCH_LIST}"));
    let mut first = client.call("GET", &target).watch().await;
    assert_eq!(first.change().await.name, "a");
    assert_eq!(client.call("GET", &target).send().await.unwrap().status(), 429);
}

#[tokio::test]
async fn initial_events_never_share_a_connection_with_other_watches_live_events() {
    let connections = Arc::new(Mutex::new(Vec::new()));
    let log = connections.clone();
    let rig = Scripted::new(1, move |_, seen: Seen| {
        log.lock().unwrap().push(seen.connection.clone());
        let (answer, feed) = sim::feed("application/json");
        tokio::spawn(async move {
            if seen.query("sendInitialEvents").is_some() {
                feed.event("ADDED", &object("listed", 3)).await;
                feed.event("BOOKMARK", &end_of_initial_events(5)).await;
            } else if seen.query("resourceVersion") == Some("5") {
                feed.event("ADDED", &object("live", 6)).await;
            }
            feed.closed().await;
        });
        std::future::ready(answer)
    });
    let gateway = rig.gateway().await;
    let client = gateway.client();
    let _plain = client.call("GET", "/api/v1/nodes?watch=1&resourceVersion=2").watch().await;
    let mut watch = client.call("GET", &format!("/api/v1/pods?{WATCH_LIST}")).watch().await;
    assert_eq!(watch.change().await.name, "listed");
    assert!(connections.lock().unwrap().windows(2).next().is_some_and(|pair| pair[0] != pair[1]));

    // Afterwards its own live events do not wait behind lists either.
    assert_eq!(watch.change().await.name, "live");
    assert!(matches!(&connections.lock().unwrap()[..], [plain, _, live] if plain == live));
    assert_eq!(gateway.metric("watch_moves_total", &[]).await, 0.0);
}

#[tokio::test]
async fn a_compressed_watch_list_reaches_kubectl_compressed_and_survives_a_kill() {
    // As in 1.37, a watch-list is compressed with one gzip member for each flush, and other watches are not.
    let mut rig = Scripted::new(2, async |index, seen: Seen| {
        let (mut answer, feed) = sim::feed("application/json");
        if seen.query("resourceVersion") == Some("1") {
            return sim::expired(2);
        } else if seen.query("sendInitialEvents").is_some() {
            assert_eq!(seen.header("accept-encoding"), Some("gzip"));
            answer.headers_mut().insert("content-encoding", "gzip".parse().unwrap());
        }
        tokio::spawn(async move {
            if seen.query("sendInitialEvents").is_some() {
                for (kind, object) in [("ADDED", object("listed", 3)), ("BOOKMARK", end_of_initial_events(5))]
                {
                    let mut member = GzEncoder::new(Vec::new(), Compression::fast());
                    writeln!(member, "{}", json!({"type": kind, "object": object})).unwrap();
                    feed.send(member.finish().unwrap()).await;
                }
            } else if index == 1 {
                feed.event("ADDED", &object("after-the-kill", 6)).await;
            }
            feed.closed().await;
        });
        answer
    });
    let gateway = rig.start_with_first_server().await;
    let target = format!("/api/v1/pods?{WATCH_LIST}");
    let response =
        gateway.client().call("GET", &target).header("accept-encoding", "gzip").send().await.unwrap();
    assert_eq!(response.headers()["content-encoding"], "gzip");
    assert!(response.into_body().chunk().await.unwrap().unwrap().starts_with(b"\x1f\x8b"));

    let mut command = rig.sandbox.command(lab::parts::program("kubernetes", "kubectl"));
    command.arg("--kubeconfig").arg(rig.sandbox.write("kubeconfig", gateway.admin_dial().kubeconfig()));
    let kubectl = rig.sandbox.spawn("kubectl", command.args(["get", "--raw", &target]));
    kubectl.logs("initial-events-end").await;
    rig.sims[1].listen();
    gateway.until_usable(2).await;
    rig.sims[0].kill().await;
    kubectl.logs("after-the-kill").await;
    assert_eq!(kubectl.log().lines().count(), 3, "{}", kubectl.log());
}
