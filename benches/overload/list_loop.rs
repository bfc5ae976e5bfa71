//! One user lists the collection in a loop on 150 connections, while another reads one object.

use std::ops::Range;
use std::time::{Duration, Instant};

use base64::prelude::*;
use lab::client::Client;
use lab::control_plane::ControlPlane;
use lab::load::quantile;
use lab::overload::Loop;
use lab::sim::{self, Sim};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::front::{self, COLLECTION, Front, GROUP, Kind, OBJECT};

pub async fn run() -> Vec<String> {
    println!(
        "| Behind | Calm GET, p50 and p99 | After 15 s, p50 and p99 | The worst 5 s, p50 | The loop's lists a second | An \
         administrator's list | A create whose webhook lists | Named | Apiservers' peak memory |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    let mut misses = Vec::new();
    for kind in [Kind::HaProxy, Kind::Unguarded, Kind::Guarded(1), Kind::Guarded(3)] {
        misses.extend(measure(kind).await.into_iter().map(|miss| format!("{}: {miss}", kind.name())));
    }
    println!();
    misses
}

async fn measure(kind: Kind) -> Vec<&'static str> {
    let mut plane = ControlPlane::prepare(2, &[]).await;
    front::start_servers(&mut plane).await;
    let front = Front::start(kind, &plane, &plane.addresses()).await;
    let (looper, admin) =
        (plane.pki.user("looper", &[GROUP]), front.dial(&plane, 0, plane.pki.admin()).client());
    let _webhook = install_webhook(&plane, front.dial(&plane, 0, looper.clone()).client()).await;
    let readers = (0..2).map(|_| front.dial(&plane, 0, plane.pki.user("reader", &[GROUP])));
    let reads = Loop::start(readers, OBJECT, Duration::from_millis(40));
    sleep(Duration::from_secs(5)).await;
    let calm = passing(15, async {}).await;

    let lists = Loop::start(
        (0..150).map(|client| front.dial(&plane, client, looper.clone())),
        COLLECTION,
        Duration::ZERO,
    );
    sleep(Duration::from_secs(15)).await;
    let mut named = true;
    let overload = passing(30, async {
        for _ in 0..28 {
            named &= front.guards().await.iter().all(|guard| {
                guard["episode"]["users"] == json!(["looper"]) && guard["episode"]["ended"].is_null()
            });
            sleep(Duration::from_secs(1)).await;
        }
    })
    .await;
    let list_time = timed(admin.call("GET", COLLECTION)).await;
    let create_time = timed(
        admin.call("POST", "/api/v1/namespaces/default/secrets").json(&json!({"metadata": {"name": "a"}})),
    )
    .await;

    let latency = |time: Range<Instant>, share| {
        quantile(
            &reads.ended_in(time).iter().map(|read| read.took.as_secs_f64() * 1000.0).collect::<Vec<_>>(),
            share,
        )
    };
    let [calm_50, calm_99, p50, p99] = [(&calm, 0.5), (&calm, 0.99), (&overload, 0.5), (&overload, 0.99)]
        .map(|(time, share)| latency(time.clone(), share));
    let window = |index: u64| {
        overload.start + Duration::from_secs(5 * index)..overload.start + Duration::from_secs(5 * index + 5)
    };
    let worst = (0..6).map(|index| latency(window(index), 0.5)).fold(0.0, f64::max);
    let served = |time| lists.ended_in(time).iter().filter(|list| list.status == 200).count() as f64;
    let show =
        |time: Option<Duration>| time.map_or("failed".into(), |time| format!("{:.2} s", time.as_secs_f64()));
    println!(
        "| {} | {calm_50:.1}, {calm_99:.1} ms | {p50:.1}, {p99:.1} ms | {worst:.1} ms | {:.1} | {} | {} | {} | {} |",
        kind.name(),
        served(overload.clone()) / (overload.end - overload.start).as_secs_f64(),
        show(list_time),
        show(create_time),
        if kind != Kind::HaProxy && named { "Yes" } else { "No" },
        front::peak_memory(&plane)
    );
    let is_guarded = matches!(kind, Kind::Guarded(_));
    let targets = [
        (kind == Kind::HaProxy || named, "the loop is not named all the time"),
        (!is_guarded || worst <= 5.0 * calm_50, "the p50 is over 5 times the calm one"),
        (!is_guarded || p99 <= 10.0 * calm_99, "the p99 is over 10 times the calm one"),
        (
            !is_guarded || (0..6).all(|index| served(window(index)) >= 5.0),
            "the loop gets under a list a second",
        ),
        (!is_guarded || list_time.and(create_time).is_some(), "the administrator or the webhook has failed"),
    ];
    targets.into_iter().filter(|(is_met, _)| !is_met).map(|(_, miss)| miss).collect()
}

/// Returns the time in which at least `seconds` have passed, and `work` has been done.
async fn passing(seconds: u64, work: impl Future<Output = ()>) -> Range<Instant> {
    let start = Instant::now();
    tokio::join!(work, sleep(Duration::from_secs(seconds)));
    start..Instant::now()
}

async fn timed(call: lab::client::Call) -> Option<Duration> {
    let sent = Instant::now();
    call.try_reply().await.is_ok_and(|reply| reply.status < 300).then(|| sent.elapsed())
}

/// Before it admits a Secret, this webhook lists the namespaces as the user that is looping.
async fn install_webhook(plane: &ControlPlane, client: Client) -> Sim {
    let server = Sim::start(&plane.pki, move |seen| {
        let client = client.clone();
        async move {
            let allowed = client.get("/api/v1/namespaces").await.status == 200;
            let mut review: Value = serde_json::from_slice(&seen.body).unwrap();
            review["response"] = json!({"uid": review["request"]["uid"], "allowed": allowed});
            sim::json(200, &review)
        }
    });
    let authority = BASE64_STANDARD.encode(plane.pki.ca.chain_pem());
    let configuration = json!({"metadata": {"name": "lists"}, "webhooks": [{
        "name": "lists.lab.example",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {"url": format!("https://{}/", server.address()), "caBundle": authority},
        "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"]}],
    }]});
    plane
        .direct()
        .create("/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations", &configuration)
        .await;
    let trial = async || {
        plane
            .direct()
            .post("/api/v1/namespaces/default/secrets?dryRun=All", &json!({"metadata": {"name": "a"}}))
            .await;
        server.count("POST") > 0
    };
    lab::until("the webhook is in force", trial).await;
    server
}
