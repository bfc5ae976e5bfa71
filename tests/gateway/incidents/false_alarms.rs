//! What looks like a gray failure and is none. The gateway must take no backend out for it.

use std::time::Duration;

use futures_util::future::join_all;
use lab::client::Client;
use lab::control_plane::{ControlPlane, GrayFault, Webhook, WebhookFault};
use lab::fleet::Collection;
use lab::node::{AGGREGATED, Node};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::readers::Readers;
use super::trio::{self, Trio};
use crate::rig::{CONFIG_MAPS, named};

/// Repeats `work` for longer than any fault takes to be found, and checks that none is.
async fn assert_nobody_is_blamed(trio: &Trio, work: impl AsyncFn()) {
    let ejections = async || trio.gateway.metric("backend_ejections_total", &[]).await;
    let (before, end) = (ejections().await, Instant::now() + OBSERVATION);
    while Instant::now() < end {
        tokio::join!(work(), sleep(Duration::from_millis(200)));
        assert_eq!(trio.gateway.metric("backend_fault", &[]).await, 0.0, "{}", trio.gateway.process.log());
    }
    assert_eq!(ejections().await, before, "{}", trio.gateway.process.log());
    // These figures show that the backends have been compared.
    for index in 0..3 {
        assert!(trio.status_of(index).await["latencySeconds"].is_f64());
    }
}

fn client_of(trio: &Trio, user: &str) -> Client {
    trio.fronts(user)[0].clone().client()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failing_webhook_and_a_failing_aggregated_api() {
    let (mut plane, injectors) = trio::prepare(ControlPlane::prepare(3, &[]).await);
    let mut node = Node::start(&mut plane).await;
    let trio = Trio::in_front_of(plane, injectors).await;
    let _webhook = Webhook::install(&trio.plane, WebhookFault::Down).await;
    // All of this client's requests fail on one backend, and the other backends see no failure.
    let client = client_of(&trio, "unlucky");
    assert_nobody_is_blamed(&trio, async || {
        assert_eq!(client.post(CONFIG_MAPS, &named("a")).await.status, 500);
        assert_eq!(client.get(&format!("{AGGREGATED}/things/a?code=500")).await.status, 500);
    })
    .await;
    node.mirror.kill().await;
    assert_nobody_is_blamed(&trio, async || {
        assert_eq!(client.get(&format!("{AGGREGATED}/things/a")).await.status, 503)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_clients_bad_requests() {
    let trio = Trio::start().await;
    let client = client_of(&trio, "careless");
    assert_nobody_is_blamed(&trio, async || {
        // An apiserver answers a group without a user with 500, and a version from the future with 504 after 3 s.
        let wrong = (0..20).map(|_| client.call("GET", CONFIG_MAPS).header("impersonate-group", "a").reply());
        assert!(join_all(wrong).await.iter().all(|reply| reply.status == 500));
        let future = client.call(
            "GET",
            &format!("{CONFIG_MAPS}?resourceVersion=99999999&resourceVersionMatch=NotOlderThan"),
        );
        drop(tokio::time::timeout(Duration::from_millis(300), future.reply()).await);
    })
    .await;
    assert_eq!(trio.gateway.metric("replays_total", &[]).await, 0.0);
}

/// The client takes every seat of one backend, over two connections. Taking that backend out would only move the client to the next.
#[tokio::test(flavor = "multi_thread")]
async fn one_clients_slow_requests() {
    let trio = Trio::start().await;
    let _webhook = Webhook::install(&trio.plane, WebhookFault::Hangs).await;
    let clients = [trio.client_at(0, "hog").await, trio.client_at(0, "hog").await];
    let creates = join_all(
        clients
            .iter()
            .cycle()
            .take(60)
            .map(|client| client.call("POST", CONFIG_MAPS).json(&named("a")).try_reply()),
    );
    let observe = async {
        trio.until_no_seat_is_free(0).await;
        // The requests that have no seat get their 429 after 15 s, in the second of these.
        assert_nobody_is_blamed(&trio, async || ()).await;
        assert_nobody_is_blamed(&trio, async || ()).await;
        assert!(trio.gateway.metric("requests_total", &[("code", "429")]).await > 0.0);
    };
    tokio::select! {
        replies = creates => panic!("the requests were not slow: {replies:?}"),
        () = observe => {}
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn all_backends_slow_together_and_one_in_a_farther_zone() {
    let mut trio = Trio::start().await;
    trio.injectors[0].inject(GrayFault::AnswersLate(5));
    trio.injectors[0].inject(GrayFault::EtcdIsLate(5));
    let (readers, began) = (Readers::start(&trio, Collection::CONFIG_MAPS).await, Instant::now());
    assert_nobody_is_blamed(&trio, async || ()).await;
    let [reads, _] = readers.reads(began, Instant::now()).await;
    let shares =
        [0, 1, 2].map(|server| reads.iter().filter(|read| read.server == Some(server)).count() as f64);
    assert!(lab::skew(&shares) < 0.1, "{shares:?}");

    // The first backend runs out of seats, and the others nearly do.
    for (injector, millis) in trio.injectors.iter_mut().zip([1400, 500, 600]) {
        injector.inject(GrayFault::EtcdIsLate(millis));
    }
    assert_nobody_is_blamed(&trio, async || ()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_quiet_cluster_which_gets_under_two_requests_a_second() {
    let trio = Trio::start().await;
    let client = client_of(&trio, "idle");
    let watch = async |path: &str| client.call("GET", &format!("{path}?watch=1")).watch().await;
    let _watches =
        join_all([CONFIG_MAPS, "/api/v1/pods", "/api/v1/nodes", "/apis/apps/v1/deployments"].map(watch))
            .await;
    // The first front-proxy check is repeated until the new cluster has published its settings.
    assert_nobody_is_blamed(&trio, async || ()).await;

    let own_requests = || {
        let is_own = |entry: &&serde_json::Value| {
            entry["userAgent"].as_str().is_some_and(|agent| agent.starts_with("evenkeel/"))
        };
        trio.plane
            .servers
            .iter()
            .map(|server| server.audit().iter().filter(is_own).count())
            .collect::<Vec<_>>()
    };
    // On a busy machine all is not always well, and then a comparison adds its reads.
    for windows_left in (0..4).rev() {
        let (before, began) = (own_requests(), Instant::now());
        sleep(Duration::from_secs(20)).await;
        let rate = |(after, before): (&usize, usize)| (after - before) as f64 / began.elapsed().as_secs_f64();
        let rates: Vec<_> = own_requests().iter().zip(before).map(rate).collect();
        println!("the gateway's own requests a second: {rates:.2?}");
        if rates.iter().all(|rate| (1.5..2.0).contains(rate)) {
            break;
        }
        assert!(windows_left > 0, "{rates:?}");
    }
}

/// The apiservers are restarted one by one, so for a while those that are right have the lower versions.
#[tokio::test(flavor = "multi_thread")]
async fn an_etcd_restore() {
    let mut trio = Trio::start().await;
    let backup = trio.plane.etcd.back_up().await;
    let clients = [0, 1, 2].map(|index| client_of(&trio, &format!("watcher-{index}")));
    let target = format!("{CONFIG_MAPS}?watch=1");
    let mut watches = join_all(clients.iter().map(|client| client.call("GET", &target).watch())).await;
    for number in 0..300 {
        trio.direct().create(CONFIG_MAPS, &named(&format!("lost-{number}"))).await;
    }
    for watch in &mut watches {
        while watch.change().await.name != "lost-299" {}
    }

    trio.plane.servers[0].kill();
    trio.plane.etcd.restore(&backup).await;
    trio.plane.servers[0].start().await;
    trio.gateway.until_usable(3).await;
    let (restarted, object) = (trio.plane.direct(), json!({"metadata": {"generateName": "new-"}}));
    let write = async || drop(restarted.create(CONFIG_MAPS, &object).await);
    let newcomers = [0, 1, 2].map(|index| client_of(&trio, &format!("newcomer-{index}")));
    let _watches = join_all(newcomers.iter().map(|client| client.call("GET", &target).watch())).await;
    assert_nobody_is_blamed(&trio, write).await;
}

/// One apiserver starts later than the others, so its quiet caches are ahead of theirs and stay so.
#[tokio::test(flavor = "multi_thread")]
async fn kubernetes_1_29() {
    let mut trio = Trio::start_old().await;
    for number in 0..20 {
        trio.direct().create(CONFIG_MAPS, &named(&format!("c{number}"))).await;
    }
    trio.plane.servers[0].kill();
    trio.plane.servers[0].start().await;
    trio.gateway.until_usable(3).await;
    let cached_version = async |client: Client| {
        client.get("/api/v1/secrets?resourceVersion=0").await.ok()["metadata"]["resourceVersion"].clone()
    };
    assert_ne!(cached_version(trio.plane.direct()).await, cached_version(trio.direct()).await);

    // Each client's selector hides the events that another's watch shows.
    let clients = [0, 1, 2].map(|index| client_of(&trio, &format!("watcher-{index}")));
    let mut watches = Vec::new();
    for (index, client) in clients.iter().enumerate() {
        watches.push(client.call("GET", "/api/v1/secrets?watch=1").watch().await);
        watches.push(
            client
                .call("GET", &format!("{CONFIG_MAPS}?watch=1&fieldSelector=metadata.name=c{index}"))
                .watch()
                .await,
        );
    }
    assert_nobody_is_blamed(&trio, async || {
        let patch = json!({"data": {"n": fastrand::u32(..).to_string()}}).to_string();
        clients[0]
            .call("PATCH", &format!("{CONFIG_MAPS}/c0"))
            .body("application/merge-patch+json", patch)
            .reply()
            .await
            .ok();
    })
    .await;
}

const OBSERVATION: Duration = Duration::from_secs(11);
