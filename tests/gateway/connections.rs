//! Tests that many clients share few backend connections.

use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use lab::client::{Client, Watch};
use lab::control_plane::{ControlPlane, TOKEN};
use lab::gateway::Launch;
use lab::relay::Relay;
use lab::sandbox::Port;
use lab::sim;

use crate::rig::{BINARY, CONFIG_MAPS, Scripted, gateway_for, named};

async fn open_watches(clients: &[Client], each: usize, version: u64) -> Vec<Watch> {
    let target = format!("{CONFIG_MAPS}?watch=true&resourceVersion={version}");
    let open = async |client: &Client| {
        client.get("/api/v1/namespaces/default").await.ok();
        join_all((0..each).map(|_| client.call("GET", &target).watch())).await
    };
    join_all(clients.iter().map(open)).await.into_iter().flatten().collect()
}

#[tokio::test]
async fn a_thousand_watches_of_two_hundred_clients_use_at_most_forty_connections() {
    let plane = ControlPlane::start().await;
    for token_users in [0, 100] {
        let relays: Vec<_> = plane.addresses().into_iter().map(Relay::to).collect();
        let backends: Vec<_> = relays.iter().map(Relay::address).collect();
        let gateway = Launch::new(BINARY, &plane.sandbox, &plane.pki, &backends)
            .args(&["--workers", "2"])
            .start()
            .await;
        let dial = |index| match index < token_users {
            true => gateway.dial().token(TOKEN),
            false => gateway.dial().credential(plane.pki.user(&format!("user-{index}"), &["system:masters"])),
        };
        let clients: Vec<_> = (0..200).map(|index| dial(index).client()).collect();
        let mut watches = open_watches(&clients, 5, plane.direct().version_of(CONFIG_MAPS).await).await;

        let name = format!("with-{token_users}");
        plane.direct().create(CONFIG_MAPS, &named(&name)).await;
        assert!(join_all(watches.iter_mut().map(Watch::change)).await.iter().all(|event| event.name == name));
        let count = |each: fn(&Relay) -> usize| relays.iter().map(each).sum::<usize>();
        assert!(watches.len() == 1000 && (token_users > 0 || count(Relay::open_connections) <= 40));
        // While a hundred clients' tokens are still unproven, the gateway may use a few more connections for
        // half a second.
        lab::until("at most 40 are open", async || count(Relay::open_connections) <= 40).await;
    }
}

#[tokio::test]
async fn a_low_stream_limit_holds_up_neither_watches_nor_a_get() {
    let plane = ControlPlane::start_with(3, &["--http2-max-streams-per-connection=10"]).await;
    let version = plane.direct().version_of(CONFIG_MAPS).await;
    let gateway = gateway_for(&plane).start().await;
    let (client, target) = (gateway.client(), format!("{CONFIG_MAPS}?watch=true&resourceVersion={version}"));
    let watches = join_all((0..100).map(|_| client.call("GET", &target).watch()));
    let (mut watches, get, list) =
        tokio::join!(watches, client.get("/api/v1/namespaces/default"), client.get(CONFIG_MAPS));
    assert_eq!((get.status, list.status), (200, 200));

    // No watch has ended, so these requests cannot have waited for a watch to free its stream.
    client.create(CONFIG_MAPS, &named("a")).await;
    client.get(CONFIG_MAPS).await.ok();
    assert!(join_all(watches.iter_mut().map(Watch::change)).await.iter().all(|event| event.name == "a"));
    assert_eq!(plane.watches("configmaps").iter().sum::<f64>(), 100.0);
}

#[tokio::test]
async fn only_a_verified_user_travels_with_the_front_proxy_certificate() {
    let rig = Scripted::new(1, async |_, seen: sim::Seen| {
        let identity = (seen.header("x-remote-user"), seen.header("authorization"));
        sim::text(200, format!("{} {:?} {identity:?}", seen.certified, seen.head.version))
    });
    let gateway = rig.gateway().await;
    let (both, token) = (gateway.admin_dial().token("t").client(), gateway.dial().token("t").client());
    assert_eq!(both.get("/api").await.text(), r#"true HTTP/2.0 (Some("admin"), None)"#);
    assert_eq!(token.get("/api").await.text(), r#"false HTTP/1.1 (None, Some("Bearer t"))"#);
    assert_eq!(token.get("/api").await.text(), r#"false HTTP/2.0 (None, Some("Bearer t"))"#);
    let anonymous = gateway.dial().client().call("GET", "/api").header("x-remote-user", "admin");
    assert_eq!(anonymous.reply().await.text(), "false HTTP/1.1 (None, None)");
}

#[tokio::test]
async fn proxy_variables_are_ignored() {
    let (rig, trap) = (Scripted::numbered(1), Relay::to(Port::reserve().address()));
    let names = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"];
    let launch = names
        .iter()
        .fold(rig.launch(), |launch, name| launch.env(name, &format!("http://{}", trap.address())));
    // Nothing listens behind `trap`, so a response cannot have come through it.
    assert_eq!(launch.start().await.client().get("/api").await.status, 200);
}

#[tokio::test]
async fn a_list_shares_a_connection_with_neither_a_lease_nor_a_watch() {
    let connections = Arc::new(Mutex::new(Vec::new()));
    let rig = Scripted::new(1, move |_, seen: sim::Seen| {
        let mut known = connections.lock().unwrap();
        known.push(seen.connection.clone());
        let first = known.iter().position(|connection| *connection == seen.connection).unwrap();
        std::future::ready(sim::text(200, first.to_string()))
    });
    let gateway = rig.gateway().await;
    let (client, leases) = (gateway.client(), "/apis/coordination.k8s.io/v1/namespaces/a/leases");
    for _ in 0..2 {
        for (connection, rest) in [("0", "/b"), ("1", ""), ("2", "?watch=true&resourceVersion=1")] {
            assert_eq!(client.get(&format!("{leases}{rest}")).await.text(), connection);
        }
    }
}
