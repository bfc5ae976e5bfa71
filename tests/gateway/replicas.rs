//! Tests gateway replicas that balance their load among themselves.

use std::time::{Duration, Instant};

use lab::client::Dial;
use lab::control_plane::ControlPlane;
use lab::fleet::{self, Fleet, Plan};
use lab::gateway::Gateway;
use lab::relay::Relay;
use serde_json::json;

use crate::rig::{apply_rbac, gateway_for};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/evenkeel/leases";

/// Returns how many of the fleet's next 600 reads each gateway serves.
async fn sample(gateways: [&Gateway; 2], fleet: &Fleet) -> Vec<f64> {
    let reads =
        async |gateway: &Gateway| gateway.try_metric("requests_total", &fleet::READS).await.unwrap_or(0.0);
    let count = async || futures_util::future::join_all(gateways.map(reads)).await;
    let before = count().await;
    fleet.reads(600).await;
    count().await.iter().zip(before).map(|(after, before)| after - before).collect()
}

#[tokio::test]
async fn a_second_gateway_gets_its_share_and_then_the_goaways_stop() {
    let plane = ControlPlane::start_with(2, &[]).await;
    let first = gateway_for(&plane).args(&["--balance-replicas"]).start().await;
    let balancer = Relay::to(first.address());
    let dial = Dial::to(balancer.address(), &plane.pki).credential(plane.pki.admin());
    let mut fleet = Fleet::start(Plan::default(), dial, vec![plane.direct()]).await;
    let mut launch = gateway_for(&plane).args(&["--balance-replicas"]);
    launch.backends.remove(0);
    let second = launch.start().await;
    balancer.add_target(second.address());

    // Without the RBAC objects, balancing between replicas is effectively off.
    let reads = sample([&first, &second], &fleet).await;
    assert!(reads[1] < reads[0] / 8.0, "{reads:?}");
    assert_eq!(first.process.log().matches("kubectl apply -f deploy/rbac.yaml").count(), 1);

    apply_rbac(&plane).await;
    let began = Instant::now();
    // The gateways have to ignore both of these Leases, or they would never stop shedding clients.
    for (name, report) in [("stale", r#"{"version":1,"load":0,"address":null}"#), ("malformed", "{load: 0")] {
        plane
            .direct()
            .create(LEASES, &json!({"metadata": {"name": name, "annotations": {"evenkeel/report": report}}}))
            .await;
    }
    tokio::time::sleep_until((began + Duration::from_secs(55)).into()).await;
    let shed = async || {
        first.metric("goaways_total", &[("reason", "replicas")]).await
            + second.metric("goaways_total", &[("reason", "replicas")]).await
    };
    let (so_far, reads) = (shed().await, sample([&first, &second], &fleet).await);
    println!("reads {reads:?} after {so_far} GOAWAYs");
    assert!(lab::skew(&reads) <= 0.15, "{reads:?}");
    fleet.reads(1200).await;
    // Random GOAWAYs alone move a client every 16 s, which may tip the balance enough to cause a small correction.
    assert!(
        (30.0..=110.0).contains(&so_far) && shed().await - so_far <= 12.0,
        "{so_far}, then {}",
        shed().await
    );
    fleet.assert_unharmed().await;

    assert_eq!(first.metric("replica_peers", &[]).await, 1.0);
    assert_eq!(plane.direct().get(&format!("{LEASES}/stale")).await.status, 404);
    let own = |entry: &serde_json::Value| {
        entry["user"]["username"] == "evenkeel:gateway" && entry["objectRef"]["resource"] == "leases"
    };
    let audit: Vec<_> = plane.servers[1].audit().into_iter().filter(own).collect();
    assert!(
        !audit.is_empty()
            && audit.iter().all(|entry| entry["user"]["groups"] == json!(["system:authenticated"]))
    );
}

#[tokio::test]
async fn the_gateways_user_may_do_nothing_else() {
    let plane = ControlPlane::start_with(1, &[]).await;
    apply_rbac(&plane).await;
    let admin = plane.servers[0].dial().credential(plane.pki.admin());
    for (question, expected) in [
        ("patch endpoints/kubernetes", "yes"),
        ("create endpoints/other", "no"),
        ("patch endpointslices/other", "no"),
        ("patch leases -n kube-system", "no"),
        ("get secrets -n evenkeel", "no"),
    ] {
        let args: Vec<_> =
            ["auth", "can-i", "--as", "evenkeel:gateway"].into_iter().chain(question.split(' ')).collect();
        lab::until(question, async || plane.kubectl(&admin, &args).await.stdout.trim() == expected).await;
    }
}
