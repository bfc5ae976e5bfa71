//! A flood on one cluster, or its dead backends, leaves another cluster unharmed.

use futures_util::future::join_all;
use lab::client::{Client, Dial};
use lab::gateway::Gateway;
use lab::sandbox::Port;
use serde_json::json;
use tokio::net::TcpStream;

use super::{BLUE, GREEN, RealTenant, Tenant, launch, whose};
use crate::rig::{CONFIG_MAPS, Scripted};
use crate::storms::{is_answered, say_hello, say_hello_at_once};

#[tokio::test]
async fn a_cluster_that_is_flooded_or_frozen_takes_only_its_share() {
    let (mut blue, green) = RealTenant::start_both().await;
    let sandbox = blue.plane.sandbox.clone();
    let own = Port::reserve();
    let own_limits = json!({"listen": own.address(), "limits": {"connections": 5, "requests": 150, "headerBuffer": "1Mi"}});
    let clusters = [blue.settings(own_limits), green.settings(json!({}))];
    let gateway = launch(&sandbox, &blue, &json!({"clusters": clusters, "workers": 1})).start().await;
    let (flooder, bystander) = (blue.alice(&gateway).client(), green.alice(&gateway).client());
    assert_eq!(open_watches(&flooder, 200, 0).await, 150);
    assert_eq!(open_watches(&bystander, 200, 0).await, 200);
    until_no_watch_is_open(&gateway).await;
    assert_eq!([open_watches(&flooder, 3, 4000).await, open_watches(&bystander, 3, 4000).await], [0, 3]);
    let mut silent = Vec::new();
    for _ in 0..10 {
        silent.push(TcpStream::connect(own.address()).await.unwrap());
    }
    assert_eq!(connect(&blue.alice(&gateway), 20).await.len(), 4);
    assert_eq!(connect(&green.alice(&gateway), 20).await.len(), 20);
    assert_eq!(blue.metric(&gateway, "limit_hits_total", &[("limit", "cluster_connections")]).await, 16.0);
    drop(gateway);

    // With no share set, the last quarter of each total is kept for the other cluster.
    let clusters = [blue.settings(json!({})), green.settings(json!({}))];
    let settings =
        json!({"clusters": clusters, "workers": 1, "limits": {"connections": 40, "requests": 800}});
    let gateway = launch(&sandbox, &blue, &settings).start().await;
    let flood = connect(&blue.alice(&gateway), 60).await;
    assert_eq!(flood.len(), 30);
    let bystanders = connect(&green.alice(&gateway), 10).await;
    assert_eq!(bystanders.len(), 10);
    assert_eq!(open_watches(&flood[0], 700, 0).await, 600);
    until_no_watch_is_open(&gateway).await;

    let mut watch = green.watch(&bystanders[0]).await;
    blue.plane.servers[0].freeze();
    let hanging = join_all((0..1500).map(|n| flood[n % 30].call("GET", "/api/v1/nodes").try_reply()));
    let unharmed = async {
        lab::until("blue is out", async || {
            assert_eq!(whose(&bystanders[1]).await, "green");
            blue.metric(&gateway, "backend_ready", &[]).await == 0.0
        })
        .await;
        assert_eq!(open_watches(&bystanders[1], 190, 0).await, 190);
        green.assert_flows(&mut watch).await;
    };
    tokio::select! {
        () = unharmed => {}
        _ = hanging => panic!("blue's requests were meant to wait for its frozen apiserver"),
    }
    for name in ["backend_ejections_total", "refusals_total", "replays_total"] {
        assert_eq!(green.metric(&gateway, name, &[]).await, 0.0, "{name}");
    }
}

#[tokio::test]
async fn queued_handshakes_count_towards_their_clusters_share_and_cost_nothing_once_left() {
    let rig = Scripted::numbered(1);
    let [blue, green] =
        [BLUE, GREEN].map(|names| Tenant::new(names, &rig.sandbox, &rig.pki, rig.addresses()));
    let clusters = [blue.settings(json!({"limits": {"connections": 2}})), green.settings(json!({}))];
    let mut gateway = launch(&rig.sandbox, &blue, &json!({"clusters": clusters, "workers": 1})).start().await;
    let [to_blue, to_green] = [&blue, &green].map(|tenant| tenant.dial(&gateway));
    let answered = say_hello_at_once(&mut gateway, &to_blue, &[false; 100]).await;
    let refused = answered.iter().filter(|is_answered| !**is_answered).count();
    assert!((1..=98).contains(&refused), "{refused}");
    lab::until("the refusals are counted", async || {
        blue.metric(&gateway, "limit_hits_total", &[("limit", "cluster_connections")]).await == refused as f64
    })
    .await;
    let have_left = [true, false].repeat(20);
    assert_eq!(say_hello_at_once(&mut gateway, &to_green, &have_left).await, [false, true].repeat(20));
}

#[tokio::test]
async fn a_client_that_has_been_signed_for_keeps_its_place_unless_it_stalls() {
    let rig = Scripted::numbered(1);
    let blue = Tenant::new(BLUE, &rig.sandbox, &rig.pki, rig.addresses());
    let settings = json!({"clusters": [blue.settings(json!({"limits": {"connections": 1}}))], "timeouts": {"handshake": "5m"}});
    let gateway = launch(&rig.sandbox, &blue, &settings).start().await;
    let dial = blue.dial(&gateway);
    // The place is kept for a second, which a busy machine can take between the two clients.
    let mut first = None;
    lab::until("the second client is refused", async || {
        let first = first.insert(say_hello(&gateway, &dial).await);
        is_answered(first).await && !is_answered(&mut say_hello(&gateway, &dial).await).await
    })
    .await;
    lab::until("the place has lapsed", async || is_answered(&mut say_hello(&gateway, &dial).await).await)
        .await;
}

/// Opens `count` watches at once, each with this many extra headers. Returns how many were let in, and closes them.
async fn open_watches(client: &Client, count: usize, headers: usize) -> usize {
    let call = || client.call("GET", &format!("{CONFIG_MAPS}?watch=1"));
    let calls = (0..count).map(|_| (0..headers).fold(call(), |call, _| call.header("x-padding", "a")).send());
    let responses = lab::promptly("the watches", join_all(calls)).await;
    let (open, refused): (Vec<_>, Vec<_>) =
        responses.into_iter().map(Result::unwrap).partition(|response| response.status() == 200);
    for response in refused {
        assert_eq!(response.status(), 429);
        let priority_level = response.headers().get("x-kubernetes-pf-prioritylevel-uid");
        assert_eq!(priority_level, None, "the apiserver has refused a watch");
    }
    open.len()
}

async fn until_no_watch_is_open(gateway: &Gateway) {
    lab::until("the watches have closed", async || gateway.metric("backend_watches", &[]).await == 0.0).await;
}

/// Dials `count` times, and returns the clients that have been let in.
async fn connect(dial: &Dial, count: usize) -> Vec<Client> {
    let mut clients = Vec::new();
    for client in (0..count).map(|_| dial.clone().client()) {
        if client.call("GET", "/version").try_reply().await.is_ok() {
            clients.push(client);
        }
    }
    clients
}
