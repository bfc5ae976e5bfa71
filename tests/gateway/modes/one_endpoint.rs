//! A managed cluster shows one address, with a TCP balancer and several apiservers behind it. All three modes are tested
//! before such an address.

use futures_util::future::join_all;
use lab::client::Dial;
use lab::control_plane::{ControlPlane, TOKEN};
use lab::fleet::{Fleet, Plan};
use lab::gateway::Gateway;
use lab::haproxy::HaProxy;
use lab::scenario::{WIDGETS, define};
use serde_json::json;

use super::{impersonating, tokens_only};
use crate::rig::{CONFIG_MAPS, ask_for_json, gateway_for};
use crate::sharing::{Stalled, count};

/// Returns a gateway in each mode, with a caller that the mode can serve and that caller's name.
async fn start_gateways(plane: &ControlPlane, balancer: &HaProxy) -> Vec<(Gateway, Dial, &'static str)> {
    let launches = [
        (gateway_for(plane), "admin"),
        (impersonating(plane).await, "admin"),
        (tokens_only(plane), "token-user"),
    ];
    let start = launches.map(async |(mut launch, user)| {
        launch.backends = vec![balancer.address().to_string()];
        let gateway = launch.args(&["--share-lists", "--guard", "--workers", "1"]).start().await;
        let dial = if user == "admin" { gateway.admin_dial() } else { gateway.dial().token(TOKEN) };
        (gateway, dial, user)
    });
    join_all(start).await
}

#[tokio::test(flavor = "multi_thread")]
async fn failover_shared_lists_and_top_work_in_every_mode() {
    let mut plane = ControlPlane::start_with(2, &[]).await;
    let balancer = HaProxy::start(&plane.sandbox, &plane.pki, &plane.addresses()).await;
    let gateways = start_gateways(&plane, &balancer).await;

    let (admin, widgets) = (plane.direct(), WIDGETS.path("default"));
    define(&admin, WIDGETS).await;
    lab::overload::fill(&admin, CONFIG_MAPS, 60, 4096).await;
    for index in 0..4 {
        let metadata = json!({"name": format!("w{index}")});
        let widget = json!({"apiVersion": WIDGETS.api_version, "kind": WIDGETS.kind, "metadata": metadata, "text": "a".repeat(100_000)});
        admin.create(&widgets, &widget).await;
    }
    let second = plane.servers[1].client();
    lab::until("both serve the resource", async || second.get(&widgets).await.status == 200).await;
    for (gateway, dial, user) in &gateways {
        for (collection, items) in [(CONFIG_MAPS, 60), (&*widgets, 4)] {
            let (_stalled, before) =
                (Stalled::start(dial.clone(), collection, &[]).await, count(gateway, "shared").await);
            let client = dial.clone().client();
            lab::until("a list is shared", async || {
                assert_eq!(client.get(collection).await.ok()["items"].as_array().unwrap().len(), items);
                count(gateway, "shared").await > before
            })
            .await;
        }
        let top = ask_for_json(&plane.sandbox, gateway, &["top", "--local"]).await;
        assert_eq!(top["callers"][0]["user"], *user, "{top:#}");
    }

    let mut fleets = Vec::new();
    for ((_, dial, _), collection) in gateways.iter().zip(["Front", "Impersonate", "Token"]) {
        let collection = lab::fleet::Collection {
            kind: collection,
            plural: (collection.to_lowercase() + "s").leak(),
            ..WIDGETS
        };
        define(&admin, collection).await;
        lab::until("both serve it", async || second.get(&collection.path("default")).await.status == 200)
            .await;
        let plan = Plan { clients: 6, reads_per_second: 10.0, collection, ..Plan::default() };
        let direct = plane.servers.iter().map(|server| server.client()).collect();
        fleets.push(Fleet::start(plan, dial.clone(), direct).await);
    }
    // The balancer decides where the watches are, so the apiserver that has most of them is the one to die.
    let watches = plane.watches("/quiet/");
    plane.servers[usize::from(watches[1] > watches[0])].kill();
    for fleet in &mut fleets {
        fleet.reads(200).await;
        fleet.assert_unharmed().await;
    }
}
