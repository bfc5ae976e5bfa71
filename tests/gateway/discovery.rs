//! Tests backends that are added and removed while a fleet of clients runs.

use std::net::SocketAddr;

use lab::control_plane::{Apiserver, ControlPlane};
use lab::fleet::{self, Fleet, Plan};
use lab::gateway::Gateway;
use lab::sandbox::Port;
use serde_json::{Value, json};

use crate::rig::{Scripted, apply_rbac, evenkeel, gateway_for};

/// Starts three apiservers on 192.0.2.21 to 192.0.2.23, all on port 6443.
async fn plane() -> ControlPlane {
    let mut plane = ControlPlane::prepare(3, &[]).await;
    for (host, server) in (21..).zip(&mut plane.servers) {
        server.port = Port::reserve_at(SocketAddr::from(([192, 0, 2, host], 6443)));
    }
    plane.start_servers().await;
    plane
}

/// Changes the list of backends: it starts with the first two, then has all three, then the last two, then none.
async fn come_and_go(plane: &ControlPlane, gateway: &Gateway, list: impl AsyncFn(&[SocketAddr])) {
    let addresses = plane.addresses();
    gateway.until_usable(2).await;
    let plan = Plan { clients: 20, reads_per_second: 5.0, ..Plan::mixed() };
    let mut fleet =
        Fleet::start(plan, gateway.admin_dial(), plane.servers.iter().map(Apiserver::client).collect()).await;
    assert!(plane.watches("/quiet/")[0] > 0.0 && plane.requests(&fleet::READS).await[2] == 0.0);

    list(&addresses).await;
    lab::until("the new one serves", async || plane.requests(&fleet::READS).await[2] > 0.0).await;
    list(&addresses[1..]).await;
    lab::until("the old one is empty", async || plane.watches("")[0] == 0.0).await;
    list(&[]).await;
    gateway.process.logs("the last good list stays in use").await;

    let before = plane.requests(&fleet::READS).await;
    fleet.reads(200).await;
    let after = plane.requests(&fleet::READS).await;
    assert!(after[0] == before[0] && after[1] > before[1] && after[2] > before[2], "{before:?} {after:?}");
    fleet.assert_unharmed().await;
}

#[tokio::test]
async fn through_dns() {
    let Some(hosts) = lab::namespace::enter() else { return };
    let plane = plane().await;
    let list = async |addresses: &[SocketAddr]| {
        // The file is overwritten in one write, always of the same length, so that the resolver never reads half of it.
        let lines: String =
            addresses.iter().map(|address| format!("{} masters.test\n", address.ip())).collect();
        let mut file = std::fs::OpenOptions::new().write(true).open(&hosts).unwrap();
        std::io::Write::write_all(&mut file, format!("{lines:200}\n").as_bytes()).unwrap();
    };
    list(&plane.addresses()[..2]).await;
    let mut launch = gateway_for(&plane)
        .args(&["--discover-dns", "masters.test:6443"])
        .config("discovery: {interval: 200ms}");
    launch.backends.clear();
    let gateway = launch.env("RESOLV_MULTI", "on").listening().await;
    come_and_go(&plane, &gateway, list).await;
}

#[tokio::test]
async fn through_an_endpoint_slice() {
    const SLICE: &str =
        "/apis/discovery.k8s.io/v1/namespaces/evenkeel/endpointslices/masters-1?fieldManager=lab";
    let Some(_) = lab::namespace::enter() else { return };
    let plane = plane().await;
    apply_rbac(&plane).await;
    let list = async |ready: &[SocketAddr]| {
        let endpoint = |address: &SocketAddr| json!({"addresses": [address.ip().to_string()], "conditions": {"ready": ready.contains(address)}});
        let slice = json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": "masters-1", "labels": {"kubernetes.io/service-name": "masters"}},
            "addressType": "IPv4",
            "endpoints": plane.addresses().iter().map(endpoint).collect::<Vec<_>>(),
            "ports": [{"name": "metrics", "port": 1}, {"name": "https", "port": 6443}],
        });
        plane
            .direct()
            .call("PATCH", SLICE)
            .body("application/apply-patch+yaml", slice.to_string())
            .reply()
            .await
            .ok();
    };
    list(&plane.addresses()[..2]).await;
    let mut launch = gateway_for(&plane)
        .args(&["--discover-endpoint-slices", "evenkeel/masters"])
        .config("discovery: {interval: 200ms}");
    launch.backends.truncate(1);
    come_and_go(&plane, &launch.listening().await, list).await;
}

#[tokio::test]
async fn a_gateway_takes_neither_itself_nor_another_for_a_backend() {
    let rig = Scripted::numbered(1);
    let other = rig.gateway().await;
    let mut launch = rig.launch();
    let gateways = [other.address(), launch.ports[0].address()];
    launch.backends.extend(gateways.map(|address| address.to_string()));
    let gateway = launch.listening().await;
    for address in gateways {
        gateway
            .process
            .logs(&format!(r#"backend="{address}" reason="it is this gateway or another, not an apiserver""#))
            .await;
    }
    let client = gateway.dial().token("t").client();
    for _ in 0..9 {
        assert_eq!(client.get("/api").await.status, 200);
    }
    // The other gateway has to count this request, and none of the nine before it.
    assert_eq!(other.dial().token("t").client().get("/api").await.status, 200);
    lab::until("it is counted", async || {
        other.try_metric("requests_total", &[("code", "200")]).await.is_some()
    })
    .await;
    assert_eq!(other.metric("requests_total", &[("code", "200")]).await, 1.0);
}

/// The static list may be a balancer that leads to the very apiserver that is being drained.
#[tokio::test]
async fn the_static_list_comes_back_when_all_that_was_found_is_dead_but_not_for_a_drain() {
    let mut rig = Scripted::numbered(2);
    let found = rig.addresses()[1].to_string();
    let mut launch = rig.launch().args(&["--discover-dns", &found]);
    launch.backends.truncate(1);
    let gateway = launch.listening().await;
    let backends = async || {
        let status: Value = serde_json::from_str(&gateway.page("/status").await.1).unwrap();
        status["backends"].as_array().unwrap().len()
    };
    let client = gateway.client();
    lab::until("only the one that was found is left", async || {
        client.get("/api").await.text() == "1" && backends().await == 1
    })
    .await;
    let admin = gateway.admin_address().to_string();
    evenkeel(&rig.sandbox, &["drain", &found, "--force", "--admin-listen", &admin]).await.ok();
    assert_eq!((backends().await, client.get("/api").await.status), (1, 503));
    rig.sims[1].kill().await;
    lab::until("the static one serves", async || client.get("/api").await.text() == "0").await;
}

#[tokio::test]
async fn a_backend_keeps_its_last_address_while_its_name_cannot_be_resolved_and_follows_a_new_one() {
    let Some(hosts) = lab::namespace::enter() else { return };
    let mut rig = Scripted::numbered(2);
    for (host, sim) in (21..).zip(&mut rig.sims) {
        sim.kill().await;
        sim.port = Port::reserve_at(SocketAddr::from(([192, 0, 2, host], 6443)));
        sim.listen();
    }
    std::fs::write(&hosts, "192.0.2.21 master.example\n").unwrap();
    let mut launch = rig.launch();
    launch.backends = vec!["master.example".into()];
    let gateway = launch.start().await;
    let client = gateway.client();

    std::fs::write(&hosts, "").unwrap();
    // The gateway has not opened a connection for a client yet, so this request needs the backend's address.
    assert_eq!(client.get("/api").await.text(), "0");
    gateway.process.logs("its last address stays in use").await;
    assert_eq!(gateway.dial().client().get("/api").await.text(), "0");

    std::fs::write(&hosts, "192.0.2.22 master.example\n").unwrap();
    rig.sims[0].kill().await;
    lab::until("the new address serves", async || client.get("/api").await.text() == "1").await;
}
