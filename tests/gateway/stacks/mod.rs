//! Tests HTTP clients other than Go's, which must work as well as they do on a direct connection.

use std::net::SocketAddr;

use lab::client::{Frame, Frames};
use lab::control_plane::{ControlPlane, TOKEN};
use lab::gateway::plain_get;
use lab::{parts, sandbox};

use crate::rig::{CONFIG_MAPS, Scripted, gateway_for};

async fn java_reads(plane: &ControlPlane, server: SocketAddr, count: u32) -> String {
    let mut java = plane.sandbox.command(parts::program("jdk", "java"));
    java.arg(parts::root().join("tests/gateway/stacks/Reads.java")).arg(plane.pki.dir.join("ca.crt"));
    java.args([TOKEN, &format!("https://{server}{CONFIG_MAPS}"), &count.to_string()]);
    sandbox::run(java).await.ok().trim().into()
}

#[tokio::test]
async fn by_default_the_jdks_client_gets_no_goaway_and_kubectl_does() {
    const UNHARMED: &str = "0 failed reads, 0 ended watches";
    let plane = ControlPlane::start_with(1, &[]).await;
    let chance = [("reason", "chance")];
    let by_default = gateway_for(&plane).start().await;
    assert_eq!(java_reads(&plane, by_default.address(), 4000).await, UNHARMED);
    assert_eq!(by_default.metric("goaways_total", &chance).await, 0.0);

    let always = gateway_for(&plane).args(&["--goaway-chance", "1", "--goaway-clients", "go"]).start().await;
    assert_eq!(java_reads(&plane, always.address(), 20).await, UNHARMED);
    plane.kubectl(&always.admin_dial(), &["get", "namespaces"]).await.ok();
    assert!(always.metric("goaways_total", &chance).await > 0.0);

    // This shows both that the setting works, and why it is not the default.
    let to_all = gateway_for(&plane).args(&["--goaway-chance", "1", "--goaway-clients", "all"]).start().await;
    assert_ne!(java_reads(&plane, to_all.address(), 2).await, UNHARMED);
}

#[tokio::test]
async fn by_default_a_go_client_is_still_sent_away_by_chance() {
    let rig = Scripted::numbered(1);
    let gateway = rig.gateway().await;
    // The lab's client has Go's HTTP/2 settings. A round of 1,000 requests gets no GOAWAY with probability 1/e.
    let client = gateway.client();
    lab::until("it has reconnected", async || {
        futures_util::future::join_all((0..1000).map(|_| client.get("/api"))).await;
        gateway.metric("goaways_total", &[("reason", "chance")]).await > 0.0
    })
    .await;
}

#[tokio::test]
async fn curl_sees_the_status_of_an_upload_that_is_refused_unread() {
    let plane = ControlPlane::start_with(1, &[]).await;
    let gateway = gateway_for(&plane).start().await;
    let body = plane.sandbox.write("body", vec![b' '; 8 << 20]);
    for (token, status) in [(TOKEN, "413"), ("", "403")] {
        for _ in 0..15 {
            let mut curl = plane.sandbox.command(parts::program("curl", "curl"));
            curl.args([
                "--silent",
                "--show-error",
                "--http2",
                "--output",
                "/dev/null",
                "--write-out",
                "%{http_code}",
            ]);
            curl.arg("--cacert").arg(plane.pki.dir.join("ca.crt"));
            curl.args(["--header", &format!("Authorization: Bearer {token}")]);
            curl.args([
                "--header",
                "Content-Type: application/json",
                "--data-binary",
                &format!("@{}", body.display()),
            ]);
            curl.arg(format!("https://{}{CONFIG_MAPS}", gateway.address()));
            assert_eq!(sandbox::run(curl).await.ok(), status);
        }
    }
}

#[tokio::test]
async fn the_gateways_own_refusal_of_an_upload_comes_apart_from_its_reset() {
    let rig = Scripted::numbered(1);
    let gateway =
        rig.launch().config("rules: [{name: none, match: {verbs: [create]}, deny: true}]").start().await;
    let mut frames = Frames::connect(&gateway.admin_dial()).await;
    frames.send(&[Frame::request(1, "POST", CONFIG_MAPS, &[], false)]).await;
    // The answer to a ping arrives after everything that the gateway sent together with the response.
    let mut kinds = Vec::new();
    while kinds.last() != Some(&Frame::RESET) {
        let frame = frames.next().await.unwrap();
        if frame.kind == Frame::DATA {
            frames.send(&[Frame::new(Frame::PING, 0, 0, &[0; 8])]).await;
        }
        kinds.extend((frame.stream == 1 || frame.kind == Frame::PING).then_some(frame.kind));
    }
    assert_eq!(kinds, [Frame::HEADERS, Frame::DATA, Frame::PING, Frame::RESET]);
}

#[tokio::test]
async fn plain_http_on_the_tls_port_gets_the_apiservers_400() {
    let plane = ControlPlane::start_with(1, &[]).await;
    let gateway = gateway_for(&plane).start().await;
    let direct = plain_get(plane.addresses()[0], "/version").await;
    assert!(matches!(direct, Some((400, _))), "{direct:?}");
    assert_eq!(plain_get(gateway.address(), "/version").await, direct);
}

#[tokio::test]
async fn cookies_that_are_split_over_fields_reach_an_http1_backend_as_one_line() {
    let rig = Scripted::new(1, async |_, seen| {
        let lines: Vec<_> = seen.head.headers.get_all("cookie").iter().collect();
        lab::sim::text(200, format!("{:?} {lines:?}", seen.head.version))
    });
    let gateway = rig.gateway().await;
    let call = gateway.dial().client().call("GET", "/").headers(&[("cookie", "a=1"), ("cookie", "b=2")]);
    assert_eq!(call.reply().await.text(), r#"HTTP/1.1 ["a=1; b=2"]"#);
}
