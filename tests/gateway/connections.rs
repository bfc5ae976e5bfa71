//! Tests that many clients share few backend connections.

use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use lab::client::{Client, Dial, Watch};
use lab::control_plane::{ControlPlane, TOKEN};
use lab::gateway::{Gateway, Launch};
use lab::relay::Relay;
use lab::sandbox::{Port, Signal};
use lab::sim;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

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

/// Has a client send its ClientHello for each of `have_left` while the gateway is stopped, so that all queue together. Returns
/// whether each gets an answer.
pub async fn say_hello_at_once(gateway: &mut Gateway, dial: &Dial, have_left: &[bool]) -> Vec<bool> {
    let name = ServerName::try_from(dial.server_name.unwrap_or("127.0.0.1")).unwrap();
    gateway.process.signal(Signal::STOP);
    let mut sockets = Vec::new();
    for has_left in have_left {
        let mut hello = Vec::new();
        rustls::ClientConnection::new(dial.tls(), name.clone()).unwrap().write_tls(&mut hello).unwrap();
        let mut socket = TcpStream::connect(gateway.address()).await.unwrap();
        socket.write_all(&hello).await.unwrap();
        if *has_left {
            // The gateway cannot tell this from a close, and the test can still see what it sends.
            socket.shutdown().await.unwrap();
        }
        sockets.push(socket);
    }
    gateway.process.signal(Signal::CONT);
    let is_answered = async |socket: &mut TcpStream| socket.read(&mut [0]).await.unwrap() == 1;
    lab::promptly("an answer or the end", join_all(sockets.iter_mut().map(is_answered))).await
}

#[tokio::test]
async fn no_signature_is_made_for_a_client_that_has_left() {
    let rig = Scripted::numbered(1);
    let mut gateway = rig.gateway().await;
    let (dial, have_left) = (gateway.dial(), [true, false].repeat(20));
    assert_eq!(say_hello_at_once(&mut gateway, &dial, &have_left).await, [false, true].repeat(20));
    lab::until("they are counted", async || {
        gateway.metric("tls_failures_total", &[("reason", "abandoned")]).await == 20.0
    })
    .await;
}

#[tokio::test]
async fn the_hanging_watches_of_new_nodes_keep_no_other_watch_from_starting() {
    const EACH: usize = 800;
    let rig = Scripted::new(1, async |_, seen: sim::Seen| match seen.path() {
        CONFIG_MAPS => sim::text(200, "events"),
        _ => std::future::pending().await,
    });
    let gateway = rig.gateway().await;
    let node = |name: &str| gateway.dial().credential(rig.pki.user(name, &["system:nodes"])).client();
    let (mut hanging, watch) =
        (tokio::task::JoinSet::new(), format!("{CONFIG_MAPS}?watch=1&resourceVersion=1"));
    for client in [node("system:node:a"), node("system:node:b")] {
        for _ in 0..EACH {
            hanging.spawn(client.call("GET", "/api/v1/pods?watch=1&resourceVersion=1").send());
        }
    }
    lab::until("it is a storm", async || rig.sims[0].count("GET /api/v1/pods") >= 1000).await;
    for client in [gateway.client(), node("system:node:c")] {
        assert_eq!(client.call("GET", &watch).send().await.unwrap().status(), 200);
    }
    lab::until("all have started", async || rig.sims[0].count("GET /api/v1/pods") == 2 * EACH).await;
}
