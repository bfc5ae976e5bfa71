//! What becomes of a herd when its fetch, a check or one of its callers fails.

use std::io::Write;
use std::time::Duration;

use flate2::write::GzEncoder;
use futures_util::future::join_all;
use lab::client::{Event, Reply};
use lab::overload::inflate;
use serde_json::json;

use super::scripted::{Stage, large};
use super::{WATCH_LIST, count, initial_events};
use crate::rig::{CONFIG_MAPS, object};

const USERS: [&str; 3] = ["a", "b", "c"];

fn end_of_initial_events(version: u64) -> serde_json::Value {
    json!({"kind": "ConfigMap", "apiVersion": "v1", "metadata": {"resourceVersion": version.to_string(), "annotations": {"k8s.io/initial-events-end": "true"}}})
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fetch_whose_apiserver_dies_is_made_again_and_each_caller_keeps_its_own_headers() {
    let mut stage = Stage::start("").await;
    let _stalled = stage.stall(CONFIG_MAPS).await;
    let lists = USERS.map(|user| stage.get(user, CONFIG_MAPS));
    let fetch = stage.pass_checks(3).await;
    let (server, feed) = (fetch.server, fetch.feed());
    feed.send(large("x")).await;
    lab::until("part is held", async || {
        stage.gateway.metric("buffer_bytes", &[("buffer", "shared_list")]).await > 0.0
    })
    .await;
    stage.scripted.sims[server].kill().await;
    let replies = stage.serve_during(&large("y"), join_all(lists)).await;
    for (user, reply) in USERS.into_iter().zip(replies) {
        let reply = reply.unwrap().unwrap();
        assert!(reply.text() == large("y"));
        assert_eq!(reply.headers.get_all("warning").iter().collect::<Vec<_>>(), [&format!("{user} limit=1")]);
    }
    assert_eq!(stage.gateway.metric("shared_list_saved_fetches_total", &[]).await, 2.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_error_goes_to_its_own_caller_and_a_caller_that_leaves_cancels_nothing_for_the_others() {
    let mut stage = Stage::start("").await;
    let _stalled = stage.stall(CONFIG_MAPS).await;
    let mut lists =
        std::collections::HashMap::from(USERS.map(|user| (user.to_owned(), stage.get(user, CONFIG_MAPS))));
    let fetch = stage.pass_checks(3).await;
    let refused = lists.remove(&fetch.user()).unwrap();
    fetch.answer(403, "no longer");
    assert_eq!(
        refused.await.unwrap().map(|reply| (reply.status, reply.text())),
        Ok((403, "no longer".into()))
    );

    let fetch = stage.next().await;
    let (leaving, feed) = (lists.remove(&fetch.user()).unwrap(), fetch.feed());
    feed.send(large("x")).await;
    leaving.abort();
    lab::until("the caller has left", async || {
        stage.gateway.try_metric("requests_total", &[("code", "499")]).await.is_some()
    })
    .await;
    assert!(feed.send(large("y")).await);
    drop(feed);
    let last = stage
        .serve_during(&(large("x") + &large("y")), lists.into_values().next().unwrap())
        .await
        .unwrap()
        .unwrap();
    assert!(last.text() == large("x") + &large("y"));

    // A fetch for which nobody waits is cancelled.
    let list = stage.get("a", CONFIG_MAPS);
    let feed = stage.pass_checks(1).await.feed();
    list.abort();
    lab::promptly("the end of the fetch", feed.closed()).await;
}

/// The first user's priority level has no free seat.
#[tokio::test(flavor = "multi_thread")]
async fn a_fetch_that_hangs_does_not_hold_the_others_up() {
    let mut stage = Stage::start("").await;
    let _stalled = stage.stall(CONFIG_MAPS).await;
    let lists = ["a", "b"].map(|user| stage.get(user, CONFIG_MAPS));
    let hanging = stage.pass_checks(2).await;
    let second = stage.next().await;
    assert_ne!(second.user(), hanging.user());
    second.answer(200, &large("x"));
    let replies = stage.serve_during(&large("x"), join_all(lists)).await;
    assert!(replies.into_iter().all(|list| list.unwrap().unwrap().text() == large("x")));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_right_that_is_revoked_during_a_long_wait_covers_nothing_that_is_read_later() {
    let mut stage = Stage::start("").await;
    let _stalled = stage.stall(CONFIG_MAPS).await;
    let list = stage.get("a", CONFIG_MAPS);
    let fetch = stage.pass_checks(1).await;
    tokio::time::sleep(Duration::from_millis(1100)).await;
    fetch.answer(200, &large("x"));
    for is_check in [true, false] {
        let request = stage.next().await;
        assert_eq!(request.is_check(), is_check);
        request.answer(403, "revoked");
    }
    assert_eq!(list.await.unwrap().unwrap().text(), "revoked");
}

/// A cached list needs no etcd, but its check does.
#[tokio::test(flavor = "multi_thread")]
async fn a_caller_whose_check_fails_or_hangs_has_its_own_request_sent_as_it_is() {
    let (mut stage, target) = (Stage::start("").await, format!("{CONFIG_MAPS}?limit=500&resourceVersion=0"));
    let _stalled = stage.stall(&target).await;
    for code in [Some(400), Some(504), None] {
        let list = stage.get("a", &target);
        let check = stage.next().await;
        assert_eq!(check.seen.head.uri.query(), Some("limit=1"));
        let _hanging = match code {
            Some(code) => {
                check.answer(code, "failed");
                None
            }
            None => Some(check),
        };
        let own = stage.next().await;
        assert_eq!(own.seen.head.uri.path_and_query().unwrap(), &*target);
        own.answer(200, &large("x"));
        assert!(list.await.unwrap().unwrap().text() == large("x"));
    }
    assert_eq!(count(&stage.gateway, "check_failed").await, 3);
}

/// An aggregated server need not add an `Audit-Id` of its own, and may show each user other objects.
#[tokio::test(flavor = "multi_thread")]
async fn aggregated_apis_secrets_impersonation_and_small_lists_cost_no_further_request() {
    let mut stage = Stage::start("").await;
    for (target, headers) in [
        ("/apis/projects.example/v1/projects", &[][..]),
        ("/api/v1/secrets", &[]),
        (CONFIG_MAPS, &[("impersonate-user", "b")]),
    ] {
        let _stalled = stage.stall(target).await;
        let list = tokio::spawn(stage.client("a").call("GET", target).headers(headers).reply());
        let own = stage.next().await;
        assert!(!own.is_check(), "{target}");
        own.answer(200, "own");
        assert_eq!(list.await.unwrap().text(), "own");
    }
    assert_eq!(count(&stage.gateway, "aggregated").await, 1);

    // The stalled request keeps the herd, and with it what the fetch has shown of the size.
    let _stalled = stage.stall("/api/v1/pods").await;
    let list = stage.get("a", "/api/v1/pods");
    stage.pass_checks(1).await.answer(200, "small");
    stage.serve_during("small", list).await.unwrap().unwrap();
    let list = stage.get("a", "/api/v1/pods");
    let own = stage.next().await;
    assert!(!own.is_check());
    own.answer(200, "small");
    list.await.unwrap().unwrap();
    assert_eq!(count(&stage.gateway, "small").await, 1);
}

/// Apiservers compress watch-lists from 1.37. The watch's own backend has restarted since the snapshot.
#[tokio::test(flavor = "multi_thread")]
async fn a_compressed_watch_list_is_shared_and_goes_on_where_the_history_is() {
    let (mut stage, target) = (Stage::start("").await, format!("{CONFIG_MAPS}?{WATCH_LIST}"));
    let event = |kind: &str, object| format!("{}\n", json!({"type": kind, "object": object}));
    let gzip = |text: String| {
        let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(text.as_bytes()).unwrap();
        encoder.finish().unwrap()
    };
    let watch = |stage: &Stage| {
        tokio::spawn(stage.client("a").call("GET", &target).header("accept-encoding", "gzip").send())
    };
    let _lone = (watch(&stage), stage.next().await);
    let shared = watch(&stage);
    let feed = stage.next().await.feed_with(200, &[("content-encoding", "gzip")]);
    feed.send(gzip(event("ADDED", object("old", 5)) + &event("BOOKMARK", end_of_initial_events(7)))).await;

    let own = stage.next().await;
    assert_eq!(own.seen.head.uri.query(), Some("watch=true&allowWatchBookmarks=true&resourceVersion=7"));
    let restarted = own.server;
    own.answer(200, &event("ERROR", lab::sim::status(410, "too old resource version: 7 (9)")));
    let resumed = stage.next().await;
    assert!(resumed.server != restarted && resumed.seen.query("resourceVersion") == Some("7"));
    // The second event ends the watch, so that the client can read it whole.
    resumed
        .answer(200, &(event("ADDED", object("new", 8)) + &event("ERROR", lab::sim::status(500, "the end"))));
    let reply = Reply::read(shared.await.unwrap().unwrap()).await.unwrap();
    assert_eq!(reply.header("content-encoding"), Some("gzip"));
    let events = Event::parse_all(&inflate(&reply.body), false);
    assert_eq!(events.iter().map(|event| event.version).collect::<Vec<_>>(), [5, 7, 8, 0]);
}

/// A watch-list's check comes after the fetch, so the first to fetch may have no right at all.
#[tokio::test(flavor = "multi_thread")]
async fn a_watch_list_whose_first_caller_is_refused_is_fetched_by_the_next() {
    let (mut stage, target) = (Stage::start("").await, format!("{CONFIG_MAPS}?{WATCH_LIST}"));
    let _lone = (stage.get("lone", &target), stage.next().await);
    let refused = stage.get("nobody", &target);
    let first_fetch = stage.next().await;
    let watch = tokio::spawn(stage.client("a").call("GET", &target).watch());
    first_fetch.answer(403, "forbidden");
    assert_eq!(refused.await.unwrap().unwrap().text(), "forbidden");
    let fetch = stage.next().await;
    assert_eq!(fetch.user(), "a");
    let feed = fetch.feed();
    feed.event("ADDED", &object("a", 5)).await;
    feed.event("BOOKMARK", &end_of_initial_events(7)).await;
    let _own = stage.next().await.feed();
    assert_eq!(initial_events(&mut watch.await.unwrap()).await.len(), 1);
    lab::promptly("the end of the fetch", feed.closed()).await;
}
