//! One of three apiservers passes `/readyz` and serves badly. HAProxy keeps it in use, and the gateway must not.

use std::time::Duration;

use lab::client::Client;
use lab::control_plane::GrayFault::{self, *};
use lab::fleet::Collection;
use lab::scenario::{self, WIDGETS};
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::readers::{CLIENTS, Read, Readers};
use super::trio::Trio;
use crate::rig::evenkeel;

const CONFIG_MAP_KEYS: &str = "/registry/configmaps/";

struct Incident {
    readers: Readers,
    trio: Trio,
    began: Instant,
}

impl Incident {
    /// The fault is in the first apiserver.
    async fn begin(mut trio: Trio, collection: Collection, fault: GrayFault) -> Self {
        let readers = Readers::start(&trio, collection).await;
        trio.injectors[0].inject(fault);
        Self { trio, readers, began: Instant::now() }
    }

    fn second(&self, second: u64) -> Instant {
        self.began + Duration::from_secs(second)
    }

    /// Waits until the backend is in `state`, and checks that an operator is told why. Returns how long that took.
    async fn found(&self, state: &str, label: &str, reason: &str) -> Duration {
        let (gateway, name) = (&self.trio.gateway, self.trio.injectors[0].address().to_string());
        let is_found =
            async || gateway.metric("backend_fault", &[("backend", &name), ("reason", label)]).await == 1.0;
        lab::until(&format!("the fault {label} is found"), is_found).await;
        let took = self.began.elapsed();
        let admin = gateway.admin_address().to_string();
        let table = evenkeel(&self.trio.plane.sandbox, &["status", "--admin-listen", &admin]).await.ok();
        let row = table.lines().find(|row| row.starts_with(&name)).unwrap();
        assert!(row.split_whitespace().nth(1) == Some(state) && row.contains(reason), "{table}");
        assert!(gateway.process.log().contains(reason));
        assert_eq!(self.trio.plane.servers[0].client().get("/readyz").await.status, 200);
        println!("found after {took:.1?}: {row}");
        took
    }

    /// Checks that the silent watches move and lose nothing, and that behind HAProxy they stay silent.
    async fn watches_catch_up(&self) {
        let stalled = self.second(1);
        tokio::time::sleep_until(self.second(3)).await;
        assert_eq!(self.readers.watches_behind(stalled + Duration::from_secs(1))[1], CLIENTS / 3);
        self.readers.until_watches_have_caught_up().await;
        let took = self.began.elapsed();
        println!(
            "the watches caught up after {took:.1?}; behind: {:?}",
            self.readers.watches_behind(self.second(2))
        );
        assert!(took < Duration::from_secs(10), "{took:?}");
    }

    /// Ends the fault, and checks that the backend comes back by itself and that no other was ever blamed.
    async fn heal(mut self) {
        self.trio.injectors[0].heal();
        let healed = Instant::now();
        self.trio.until_state(0, "ready").await;
        let took = healed.elapsed();
        println!("back after {took:.1?}");
        assert!(took < Duration::from_secs(30), "{took:?}");
        self.readers.until_watches_have_caught_up().await;
        let [reads, _] = self.readers.reads(self.began, Instant::now()).await;
        assert!(reads.iter().all(|read| read.status == 200), "{:?}", failures(&reads));
        for injector in &self.trio.injectors[1..] {
            let labels = [("backend", &*injector.address().to_string())];
            assert_eq!(self.trio.gateway.metric("backend_ejections_total", &labels).await, 0.0);
        }
    }
}

/// Keeps twelve cached reads going, which all go to the connection's home.
fn keep_busy(client: &Client, pause: Duration) -> JoinSet<()> {
    let read = |client: Client| async move {
        while client.call("GET", "/api/v1/namespaces?resourceVersion=0").try_reply().await.is_ok() {
            sleep(pause).await;
        }
    };
    (0..12).map(|_| read(client.clone())).collect()
}

fn failures(reads: &[Read]) -> Vec<&Read> {
    reads.iter().filter(|read| read.status != 200).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn one_answers_500_for_a_resource() {
    let incident =
        Incident::begin(Trio::start().await, Collection::CONFIG_MAPS, EtcdCallsFail(CONFIG_MAP_KEYS)).await;
    let took = incident.found("out", "errors", "it fails to read configmaps").await;
    assert!(took < Duration::from_secs(5), "{took:?}");
    let [gateway, haproxy] = incident.readers.reads(incident.began, incident.second(5)).await;
    println!(
        "failed: {} of {}; HAProxy {} of {}",
        failures(&gateway).len(),
        gateway.len(),
        failures(&haproxy).len(),
        haproxy.len()
    );
    assert!(failures(&haproxy).len() > haproxy.len() / 5);
    assert!(incident.trio.status_of(0).await["errorRate"].as_f64().unwrap() > 0.0);
    incident.heal().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_answers_500_just_as_another_freezes() {
    find_errors_beside(|trio| trio.plane.servers[1].freeze()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_answers_500_just_as_another_loses_etcd() {
    find_errors_beside(|trio| trio.injectors[1].etcd_link.set_flowing(false)).await;
}

/// `hang` makes the second apiserver's reads hang.
async fn find_errors_beside(hang: impl FnOnce(&mut Trio)) {
    let trio = Trio::start().await;
    // Before its first comparison the gateway asks one backend for the resources, which could be the one that hangs.
    let is_measured = async || trio.status_of(0).await["latencySeconds"].is_number();
    lab::until("the backends have been compared", is_measured).await;
    let mut incident = Incident::begin(trio, Collection::CONFIG_MAPS, EtcdCallsFail(CONFIG_MAP_KEYS)).await;
    hang(&mut incident.trio);
    let labels = [("backend", &*incident.trio.injectors[0].address().to_string()), ("reason", "errors")];
    let is_found = async || incident.trio.gateway.metric("backend_fault", &labels).await == 1.0;
    lab::until("the fault is found", is_found).await;
    // The hanging apiserver is no longer ready after 3 s. Three samples that each waited for it would take 6 s.
    let took = incident.began.elapsed();
    println!("found after {took:.1?}");
    assert!(took < Duration::from_secs(6), "{took:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn one_has_a_stalled_watch_cache() {
    let incident =
        Incident::begin(Trio::start().await, Collection::CONFIG_MAPS, WatchStalls(CONFIG_MAP_KEYS)).await;
    incident.watches_catch_up().await;
    incident.found("out", "stalled_cache", "its watch cache of configmaps has stalled").await;
    assert!(incident.trio.status_of(0).await["lagSeconds"].as_f64().unwrap() > 2.0);
    incident.heal().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_has_a_stalled_watch_cache_on_kubernetes_1_29() {
    let incident =
        Incident::begin(Trio::start_old().await, Collection::CONFIG_MAPS, WatchStalls("/registry/")).await;
    incident.watches_catch_up().await;
    incident.found("out", "stalled_cache", "its watch cache of configmaps has stalled").await;
    incident.heal().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_has_a_stalled_cache_of_a_custom_resource_and_loses_only_that() {
    let trio = Trio::start().await;
    scenario::define(&trio.direct(), WIDGETS).await;
    for server in &trio.plane.servers {
        let (client, path) = (server.client(), format!("{}?resourceVersion=0", WIDGETS.path("default")));
        lab::until("the cache has started", async || client.get(&path).await.status == 200).await;
    }
    let incident = Incident::begin(trio, WIDGETS, WatchStalls("/registry/lab.example/")).await;
    incident.watches_catch_up().await;
    incident.found("degraded", "stalled_cache", "its watch cache of widgets.lab.example has stalled").await;
    assert_eq!(incident.trio.gateway.metric("backend_ejections_total", &[]).await, 0.0);
    incident.heal().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_answers_500_ms_late() {
    let trio = Trio::start().await;
    // This client has most of the requests in flight on the late backend, and is not the cause.
    let _heavy = keep_busy(&trio.client_at(0, "heavy").await, Duration::from_millis(400));
    let incident = Incident::begin(trio, Collection::CONFIG_MAPS, AnswersLate(500)).await;
    incident.found("out", "slow", "much more slowly than the other backends").await;
    let reads = incident.readers.reads(incident.second(10), incident.second(15)).await;
    let [gateway, haproxy] = reads.map(|reads| {
        let slow =
            reads.iter().filter(|read| read.took >= Duration::from_millis(500) && read.server == Some(0));
        100 * slow.count() / reads.len()
    });
    println!("slow reads: {gateway} %; HAProxy {haproxy} %");
    assert!(gateway < 5 && haproxy > 20, "{gateway} % and {haproxy} %");
    assert!(incident.trio.status_of(0).await["latencySeconds"].as_f64().unwrap() >= 0.5);
    incident.heal().await;
}

/// Priority and Fairness queues each request for 15 s before its 429.
#[tokio::test(flavor = "multi_thread")]
async fn one_answers_429_to_everyone() {
    let trio = Trio::start().await;
    let incident = Incident::begin(trio, Collection::CONFIG_MAPS, NoFreeSeat).await;
    // Each write has a user of its own. One connection could be moved, and one user would look like the overload's cause.
    let mut writes = JoinSet::new();
    let keep_writing = async {
        for number in 0.. {
            let [dial, _] = incident.trio.fronts(&format!("writer-{number}"));
            let (client, sent) = (dial.client(), Instant::now());
            writes.spawn(async move {
                let object = json!({"metadata": {"name": format!("once-{number}")}});
                (
                    client.post("/api/v1/namespaces/kube-public/configmaps", &object).await.status,
                    sent.elapsed(),
                )
            });
            sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! {
        _ = incident.found("out", "throttling", "it answers 429 to ordinary users") => {}
        () = keep_writing => {}
    }
    let found = Instant::now();
    // Some writes are queued on the backend before that is out, and run on another after their 429.
    let writes = writes.join_all().await;
    assert!(writes.iter().all(|(status, _)| *status == 201), "{writes:?}");
    assert!(writes.iter().any(|(_, took)| *took > Duration::from_secs(10)), "{writes:?}");
    lab::until("HAProxy's clients get 429", async || {
        incident.readers.reads(incident.began, Instant::now()).await[1].iter().any(|read| read.status == 429)
    })
    .await;
    let [gateway, _] = incident.readers.reads(found, Instant::now()).await;
    assert!(gateway.len() > CLIENTS && gateway.iter().all(|read| read.server != Some(0)), "{gateway:?}");
    // The others' 404 for an API that does not exist stands, and the request is not queued on the backend that is out.
    assert_eq!(
        incident.trio.fronts("lost")[0].clone().client().get("/apis/none.example/v1/things").await.status,
        404
    );
    incident.heal().await;
}

/// The client might be the one that holds the seats, until its oldest requests have been turned away.
#[tokio::test(flavor = "multi_thread")]
async fn one_answers_429_to_everyone_and_a_heavy_client_piles_up_there() {
    let mut trio = Trio::start().await;
    let _heavy = keep_busy(&trio.client_at(0, "heavy").await, Duration::from_millis(100));
    trio.injectors[0].inject(NoFreeSeat);
    trio.until_state(0, "out").await;
    assert_eq!(trio.gateway.metric("backend_fault", &[("reason", "throttling")]).await, 1.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn one_that_flaps_stays_out_longer_the_second_time() {
    let mut trio = Trio::start().await;
    let _readers = Readers::start(&trio, Collection::CONFIG_MAPS).await;
    for probation in [5, 10].map(Duration::from_secs) {
        trio.injectors[0].inject(EtcdCallsFail(CONFIG_MAP_KEYS));
        trio.until_state(0, "out").await;
        trio.injectors[0].heal();
        let healed = Instant::now();
        trio.until_state(0, "ready").await;
        assert!(healed.elapsed() >= probation, "{:?}", healed.elapsed());
    }
}
