//! A cluster with no clients costs its apiservers little, and still fails over for its first client.

use lab::control_plane::ControlPlane;
use serde_json::{Value, json};

use super::{BLUE, Tenant, launch};
use crate::rig::{CONFIG_MAPS, Scripted};

#[tokio::test]
async fn an_idle_cluster_is_hardly_probed_and_its_first_clients_survive_a_backend_that_has_frozen_meanwhile()
{
    let mut plane = ControlPlane::start_with(2, &[]).await;
    let blue = Tenant::new(BLUE, &plane.sandbox, &plane.pki, plane.addresses());
    let busy = Tenant::new(super::GREEN, &plane.sandbox, &plane.pki, plane.addresses()[1..].into());
    let idle = json!({"health": {"interval": "100ms", "idleAfter": "1s", "idleInterval": "10m"}});
    let never_idle = json!({"health": {"interval": "100ms", "idleInterval": "100ms", "compare": false}});
    let clusters = [blue.settings(idle), busy.settings(never_idle)];
    let gateway = launch(&plane.sandbox, &blue, &json!({"clusters": clusters})).start().await;
    let is_idle = async || {
        let status: Value = serde_json::from_str(&gateway.page("/status").await.1).unwrap();
        status["clusters"][0]["state"] == "idle"
    };
    let probes = async |plane: &ControlPlane| plane.requests(&[("subresource", "/readyz")]).await;
    assert!(is_idle().await);

    let client = blue.dial(&gateway).credential(plane.pki.admin()).client();
    client.get(CONFIG_MAPS).await.ok();
    let before = probes(&plane).await;
    lab::until("the probes are frequent", async || probes(&plane).await[0] > before[0] + 15.0).await;
    assert!(!is_idle().await);
    drop(client);
    lab::until("the cluster is idle", is_idle).await;
    // The other cluster's probes of the second apiserver are the clock.
    let before = probes(&plane).await;
    lab::until("time has passed", async || probes(&plane).await[1] > before[1] + 15.0).await;
    assert!(probes(&plane).await[0] <= before[0] + 1.0);

    plane.servers[0].freeze();
    let clients: Vec<_> =
        (0..6).map(|_| blue.dial(&gateway).credential(plane.pki.admin()).client()).collect();
    for reply in futures_util::future::join_all(clients.iter().map(|client| client.get(CONFIG_MAPS))).await {
        reply.ok();
    }
}

/// Each thread has a heap of its own, which would take more memory than the clusters do.
#[tokio::test]
async fn many_clusters_share_a_few_threads() {
    let rig = Scripted::numbered(1);
    let blue = Tenant::new(BLUE, &rig.sandbox, &rig.pki, vec![rig.sims[0].address()]);
    let cluster =
        |n| blue.settings(json!({"name": format!("c{n}"), "serverNames": [format!("c{n}.example")]}));
    let clusters: Vec<_> = (0..100).map(cluster).collect();
    let gateway = launch(&rig.sandbox, &blue, &json!({"clusters": clusters})).start().await;
    lab::until("the last cluster's ledger has been read", async || {
        let history: Value = serde_json::from_str(&gateway.page("/history?cluster=c99").await.1).unwrap();
        history["samples"][0].is_object()
    })
    .await;
    let threads = std::fs::read_dir(format!("/proc/{}/task", gateway.process.id())).unwrap().count();
    assert!(threads < 25, "{threads}");
}
