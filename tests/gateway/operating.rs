//! Tests `status`, `drain` and `undrain`, and who may use their routes.

use std::net::SocketAddr;

use lab::control_plane::ControlPlane;
use lab::fleet::{Fleet, Plan};
use lab::gateway::{Gateway, plain_get};
use lab::pki::Template;
use lab::sandbox::{Port, Sandbox, Signal};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::rig::{CONFIG_MAPS, Scripted, ask, ask_for_json, evenkeel, gateway_for, service_account_token};

async fn send(admin: SocketAddr, method_and_target: &str) -> String {
    let (mut socket, mut answer) = (tokio::net::TcpStream::connect(admin).await.unwrap(), String::new());
    let request = format!("{method_and_target} HTTP/1.0\r\nHost: {admin}\r\nEvenkeel-Admin: 1\r\n\r\n");
    socket.write_all(request.as_bytes()).await.unwrap();
    socket.read_to_string(&mut answer).await.unwrap();
    answer
}

async fn status(sandbox: &Sandbox, gateway: &Gateway) -> Value {
    ask_for_json(sandbox, gateway, &["status"]).await
}

#[tokio::test]
async fn a_drain_empties_a_backend_unnoticed_survives_a_reload_and_can_be_undone() {
    let mut plane = ControlPlane::start().await;
    let config = plane.sandbox.write("evenkeel.yaml", "apiVersion: evenkeel/v1");
    let mut gateway = gateway_for(&plane).args(&["--config", config.to_str().unwrap()]).start().await;
    let plan = Plan { clients: 12, reads_per_second: 10.0, ..Plan::mixed() };
    let mut fleet = Fleet::start(
        plan,
        gateway.admin_dial(),
        plane.servers.iter().map(|server| server.client()).collect(),
    )
    .await;
    let (sandbox, name) = (plane.sandbox.clone(), plane.addresses()[1].to_string());
    assert!(plane.watches("configmaps")[1] > 0.0);

    assert!(ask(&sandbox, &gateway, &["drain", &name]).await.ok().contains("drained and empty"));
    assert_eq!(gateway.watches(&plane.addresses()).await[1], 0.0);
    lab::until("the apiserver has no watch", async || plane.watches("configmaps")[1] == 0.0).await;
    std::fs::write(config, "apiVersion: evenkeel/v1\nbalance: {slowStart: 0s}").unwrap();
    gateway.process.signal(Signal::HUP);
    gateway.process.logs("config_changed=true").await;
    plane.servers[1].restart().await;
    gateway.until_usable(3).await;
    assert_eq!(lab::scenario::sample_reads(&plane, &fleet).await[1], 0.0);
    let report = status(&sandbox, &gateway).await;
    let backends = report["backends"].as_array().unwrap();
    assert_eq!(
        backends.iter().map(|b| b["state"].as_str().unwrap()).collect::<Vec<_>>(),
        ["ready", "drained", "ready"]
    );
    assert_eq!(backends.iter().map(|b| b["watches"].as_u64().unwrap()).sum::<u64>(), 24);
    assert!((backends.iter().map(|b| b["share"].as_f64().unwrap()).sum::<f64>() - 1.0).abs() < 1e-9);
    assert_eq!(gateway.metric("backend_drained", &[("backend", &name)]).await, 1.0);

    assert!(ask(&sandbox, &gateway, &["undrain", &name]).await.ok().contains("it is ready"));
    assert!(lab::scenario::sample_reads(&plane, &fleet).await[1] > 0.0);
    fleet.assert_unharmed().await;

    // The gateway attributes a token to its service account only after an apiserver has accepted the token.
    let token = service_account_token(&plane.direct(), "robot").await;
    let forged = service_account_token(&plane.direct(), "victim").await + "x";
    for (token, code) in [(token, 403), (forged, 401)] {
        assert_eq!(gateway.dial().token(&token).client().get(CONFIG_MAPS).await.status, code);
    }
    let report = status(&sandbox, &gateway).await;
    let mut users: Vec<_> =
        report["topCallers"].as_array().unwrap().iter().map(|c| c["user"].as_str().unwrap()).collect();
    users.sort_unstable();
    assert_eq!(users, ["(token)", "admin", "system:serviceaccount:default:robot"]);
}

#[tokio::test]
async fn the_last_backend_is_drained_only_by_force_and_a_drain_waits_for_a_log() {
    let (feeds, mut fed) = tokio::sync::mpsc::unbounded_channel();
    let mut rig = Scripted::new(2, move |_, _| {
        let (answer, feed) = lab::sim::feed("text/plain");
        feeds.send(feed).unwrap();
        std::future::ready(answer)
    });
    let gateway = rig.gateway().await;
    let (sandbox, name) = (rig.sandbox.clone(), rig.addresses()[0].to_string());
    rig.sims[1].kill().await;
    gateway.until_usable(1).await;
    let table = ask(&sandbox, &gateway, &["status"]).await.ok();
    assert!(
        table.lines().any(|line| line.contains(" out ") && line.ends_with("it refuses connections")),
        "{table}"
    );

    for (backend, why) in
        [(&*name, "the last backend that can serve"), ("127.0.0.1:1", "is not a backend; the backends are")]
    {
        let refused = ask(&sandbox, &gateway, &["drain", backend]).await;
        assert!(!refused.success && refused.stderr.contains(why), "{refused:?}");
    }
    let client = gateway.client();
    let _log = client.call("GET", "/api/v1/namespaces/a/pods/b/log?follow=true").send().await.unwrap();
    let waited = ask(&sandbox, &gateway, &["drain", &name, "--force", "--timeout", "300ms"]).await;
    assert!(
        !waited.success
            && waited.stderr.contains("1 other requests, logs or tunnels; it stays drained\n  1 of admin"),
        "{waited:?}"
    );
    assert!(client.get("/version").await.text().contains("it is drained"));
    assert_eq!(gateway.page("/readyz").await.0, 503);
    drop(fed.recv().await);
    ask(&sandbox, &gateway, &["drain", &name]).await.ok();
}

#[tokio::test]
async fn what_a_caller_wrote_cannot_drive_the_terminal() {
    let rig = Scripted::numbered(1);
    let gateway = rig.gateway().await;
    let client = gateway.dial().credential(rig.pki.user("a\u{202e}b", &[])).client();
    client.call("GET", "/api").header("user-agent", "x\t\u{9b}2J").reply().await;
    let table = ask(&rig.sandbox, &gateway, &["status"]).await.ok();
    assert!(table.contains(r"a\u{202e}b  x\t\u{9b}2J"), "{table}");
}

#[tokio::test]
async fn the_network_gets_metrics_but_no_names_and_no_drain_until_it_is_trusted() {
    let Some(_) = lab::namespace::enter() else { return };
    let rig = Scripted::numbered(2);
    let name = rig.addresses()[0].to_string();
    for (trusted, code) in [("[]", 403), ("[192.0.2.0/24]", 200)] {
        let mut launch = rig.launch().config(&format!("admin: {{trustedSources: {trusted}}}"));
        launch.ports = [Port::reserve(), Port::reserve_on([192, 0, 2, 1].into())].into();
        let gateway = launch.start().await;
        let admin = gateway.admin_address();
        for (path, code) in [
            ("/metrics", 200),
            ("/status", code),
            ("/history", code),
            ("/callers", code),
            ("/overrides", code),
            ("/drain", 405),
        ] {
            assert_eq!(plain_get(admin, path).await.unwrap().0, code, "{path}");
        }
        let answer = send(admin, &format!("POST /drain?backend={name}")).await;
        assert!(answer.starts_with(&format!("HTTP/1.0 {code}")), "{answer}");
        for route in ["POST /block", "POST /unblock"] {
            assert_eq!(send(admin, route).await.starts_with("HTTP/1.0 403"), code == 403, "{route}");
        }
        // On the gateway's own host the commands work whatever the listener's address.
        let state = &status(&rig.sandbox, &gateway).await["backends"][0]["state"];
        assert_eq!(state, if code == 200 { "drained" } else { "ready" });
    }
}

#[tokio::test]
async fn a_route_names_its_method_and_a_path_that_is_none_is_not_found() {
    let rig = Scripted::numbered(1);
    let gateway = rig.gateway().await;
    for (request, code) in [
        ("POST /none", 404),
        ("GET /none", 404),
        ("POST /metrics", 405),
        ("HEAD /drain", 405),
        ("HEAD /livez", 200),
    ] {
        let answer = send(gateway.admin_address(), request).await;
        assert!(answer.starts_with(&format!("HTTP/1.0 {code}")), "{request}: {answer}");
    }
}

#[tokio::test]
async fn a_drain_fails_if_its_backend_leaves_the_list_with_a_log_open() {
    let (feeds, mut fed) = tokio::sync::mpsc::unbounded_channel();
    let rig = Scripted::new(2, move |index, _| {
        let (answer, feed) = lab::sim::feed("text/plain");
        feeds.send((index, feed)).unwrap();
        std::future::ready(answer)
    });
    let config = rig.sandbox.path("evenkeel.yaml");
    let list = |backends: &[SocketAddr]| {
        let backends: Vec<_> = backends.iter().map(ToString::to_string).collect();
        std::fs::write(&config, format!("apiVersion: evenkeel/v1\nbackends: {backends:?}")).unwrap();
    };
    list(&rig.addresses());
    let mut launch = rig.launch().args(&["--config", config.to_str().unwrap()]);
    launch.backends.clear();
    let mut gateway = launch.listening().await;
    gateway.until_usable(2).await;
    let client = gateway.client();
    let _log = client.call("GET", "/api/v1/namespaces/a/pods/b/log?follow=true").send().await.unwrap();
    let (busy, _feed) = fed.recv().await.unwrap();
    let (name, admin) = (rig.addresses()[busy].to_string(), gateway.admin_address().to_string());
    let remove = async {
        gateway.process.logs("an operator has drained or undrained a backend").await;
        list(&[rig.addresses()[1 - busy]]);
        gateway.process.signal(Signal::HUP);
    };
    let args = ["drain", &name, "--admin-listen", &admin];
    let (drain, ()) = tokio::join!(evenkeel(&rig.sandbox, &args), remove);
    assert!(!drain.success && drain.stderr.contains("has left the list of backends"), "{drain:?}");
}

#[tokio::test]
async fn the_client_certificates_that_expire_first_are_named_and_measured() {
    const METRIC: &str = "evenkeel_client_certificate_expiry_timestamp_seconds";
    let rig = Scripted::numbered(1);
    let gateway = rig.gateway().await;
    assert_eq!(gateway.metrics().await.series(METRIC).count(), 0);
    let user = |name, seconds| Template { valid: -100..seconds, ..Template::user(name, &[]) };
    let brief_issuer = rig.pki.ca.issue(&Template { valid: -100..600, ..Template::authority("brief") });
    let stranger = Template::authority("other").self_signed().issue(&user("stranger", 60));
    for credential in
        [rig.pki.ca.issue(&user("late", 7200)), brief_issuer.issue(&user("soon", 9000)), stranger]
    {
        gateway.dial().credential(credential).client().get("/api").await;
    }
    let listed = status(&rig.sandbox, &gateway).await["expiringCertificates"].as_array().unwrap().clone();
    assert_eq!(listed.iter().map(|entry| &entry["user"]).collect::<Vec<_>>(), ["soon", "late"]);
    let (_, issuer) = x509_parser::parse_x509_certificate(&brief_issuer.chain[0]).unwrap();
    assert_eq!(listed[0]["notAfter"], issuer.validity().not_after.timestamp());
    assert_eq!(Some(gateway.metrics().await.sum(METRIC, &[])), listed[0]["notAfter"].as_f64());
    let table = ask(&rig.sandbox, &gateway, &["status"]).await.ok();
    assert!(table.split_once("CERTIFICATE EXPIRES").unwrap().1.contains("Z  soon\n"), "{table}");
}
