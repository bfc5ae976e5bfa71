//! Tests how handshakes and watches queue when many clients arrive at once.

use futures_util::FutureExt;
use futures_util::future::join_all;
use lab::client::{Client, Dial};
use lab::gateway::Gateway;
use lab::pki::{Credential, Template};
use lab::sandbox::Signal;
use lab::sim;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::rig::{CONFIG_MAPS, Scripted};

const HANGING_WATCH: &str = "/api/v1/pods?watch=1&resourceVersion=1";
const WATCHES_EACH: usize = 800;

/// Dials the gateway, and sends only a ClientHello.
pub async fn say_hello(gateway: &Gateway, dial: &Dial) -> TcpStream {
    let (name, mut hello) =
        (ServerName::try_from(dial.server_name.unwrap_or("127.0.0.1")).unwrap(), Vec::new());
    rustls::ClientConnection::new(dial.tls(), name).unwrap().write_tls(&mut hello).unwrap();
    let mut socket = TcpStream::connect(gateway.address()).await.unwrap();
    socket.write_all(&hello).await.unwrap();
    socket
}

pub async fn is_answered(socket: &mut TcpStream) -> bool {
    lab::promptly("an answer or the end", socket.read(&mut [0])).await.unwrap() == 1
}

/// Has a client send its ClientHello for each of `have_left` while the gateway is stopped, so that all queue together. Returns
/// whether each gets an answer.
pub async fn say_hello_at_once(gateway: &mut Gateway, dial: &Dial, have_left: &[bool]) -> Vec<bool> {
    gateway.process.signal(Signal::STOP);
    let mut sockets = Vec::new();
    for has_left in have_left {
        let mut socket = say_hello(gateway, dial).await;
        if *has_left {
            // The gateway cannot tell this from a close, and the test can still see what it sends.
            socket.shutdown().await.unwrap();
        }
        sockets.push(socket);
    }
    gateway.process.signal(Signal::CONT);
    join_all(sockets.iter_mut().map(is_answered)).await
}

/// Returns a backend that never answers a watch of pods.
fn hanging_backend() -> Scripted {
    Scripted::new(1, async |_, seen: sim::Seen| match seen.path() {
        "/api/v1/pods" => std::future::pending().await,
        _ => sim::text(200, "events"),
    })
}

/// Has the client send `count` of this watch, and returns once the gateway has them. Each task gives a status.
async fn send_watches(client: &Client, target: &str, count: usize) -> JoinSet<u16> {
    assert_eq!(client.get("/api").await.status, 200);
    let watch = |_| client.call("GET", target).send().map(|response| response.unwrap().status().as_u16());
    let watches = (0..count).map(watch).collect();
    // Tasks start in the order in which they were spawned, and the gateway reads a connection's requests in order.
    assert_eq!(tokio::spawn(client.call("GET", "/api").reply()).await.unwrap().status, 200);
    watches
}

/// Has `nodes` nodes open watches that hang, and returns once a thousand are starting. The rest leave the queue at 512 a second.
async fn start_storm(
    rig: &Scripted,
    gateway: &Gateway,
    nodes: usize,
    node: impl Fn(&str) -> Credential,
) -> Vec<JoinSet<u16>> {
    let mut hanging = Vec::new();
    for index in 0..nodes {
        let client = gateway.dial().credential(node(&format!("system:node:{index}"))).client();
        hanging.push(send_watches(&client, HANGING_WATCH, WATCHES_EACH).await);
    }
    lab::until("it is a storm", async || rig.count("GET /api/v1/pods") >= 1000).await;
    hanging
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
async fn the_hanging_watches_of_new_nodes_are_paced_and_keep_no_other_watch_from_starting() {
    let rig = hanging_backend();
    let gateway = rig.gateway().await;
    let node = |name: &str| rig.pki.user(name, &["system:nodes"]);
    let _hanging = start_storm(&rig, &gateway, 2, node).await;
    for client in [gateway.client(), gateway.dial().credential(node("system:node:last")).client()] {
        let watch = client.call("GET", &format!("{CONFIG_MAPS}?watch=1&resourceVersion=1")).send().await;
        assert_eq!(watch.unwrap().status(), 200);
    }
    assert!(rig.count("GET /api/v1/pods") <= 1000 + 2 * 2, "{}", rig.count("GET /api/v1/pods"));
    lab::until("all have started", async || rig.count("GET /api/v1/pods") == 2 * WATCHES_EACH).await;
}

#[tokio::test]
async fn a_watch_that_has_waited_is_not_sent_for_a_certificate_whose_ca_has_been_removed() {
    let (rig, clients_ca) = (hanging_backend(), Template::authority("clients").self_signed());
    let bundle = rig.sandbox.write("clients.crt", clients_ca.chain_pem());
    let mut gateway = rig.launch().args(&["--client-ca", bundle.to_str().unwrap()]).start().await;
    let node = |name: &str| clients_ca.issue(&Template::user(name, &["system:nodes"]));
    let mut hanging = start_storm(&rig, &gateway, 8, node).await;
    // The node's watch waits behind the storm, and the person's behind two of her own.
    let [node, person] = [node("system:node:last"), clients_ca.issue(&Template::user("alice", &[]))]
        .map(|credential| gateway.dial().credential(credential).client());
    hanging.push(send_watches(&person, HANGING_WATCH, 2).await);
    let target = format!("{CONFIG_MAPS}?watch=1&resourceVersion=1");
    let waiting = [send_watches(&node, &target, 1).await, send_watches(&person, &target, 1).await];

    lab::pki::replace(&bundle, &rig.pki.ca.chain_pem());
    gateway.process.signal(Signal::HUP);
    gateway.process.logs("reloaded").await;
    drop(hanging);
    let statuses = lab::promptly("the answers", join_all(waiting.map(JoinSet::join_all))).await.concat();
    assert_eq!((statuses, rig.count(&format!("GET {CONFIG_MAPS}"))), (vec![401, 401], 0));
}

#[tokio::test]
async fn a_watch_list_that_waits_in_a_storm_holds_no_place_under_a_rule() {
    let rig = hanging_backend();
    let rules = "rules: [{name: one, match: {watchList: true}, limit: {inFlight: 1}}]";
    let gateway = rig.launch().config(rules).start().await;
    let node = |name: &str| rig.pki.user(name, &["system:nodes"]);
    let _hanging = start_storm(&rig, &gateway, 8, node).await;
    let [node, person] = [node("system:node:last"), rig.pki.user("alice", &[])]
        .map(|credential| gateway.dial().credential(credential).client());
    let target = format!("{CONFIG_MAPS}?watch=1&sendInitialEvents=true");
    let _waiting = send_watches(&node, &target, 1).await;
    assert_eq!(person.call("GET", &target).send().await.unwrap().status(), 200);
    assert_eq!(rig.count(&format!("GET {CONFIG_MAPS}")), 1);
}
