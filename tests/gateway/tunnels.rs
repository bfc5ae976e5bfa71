//! Tests requests that upgrade their connection to a tunnel.

use hyper_util::rt::TokioIo;
use lab::client::Raw;
use lab::control_plane::{ControlPlane, TOKEN};
use lab::sim::{self, Seen};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::rig::{CONFIG_MAPS, Scripted, gateway_for, named};

pub const WEBSOCKET: &str = "Host: a\r\nOrigin: https://a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
    Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: MDEyMzQ1Njc4OWFiY2RlZg==\r\n";
const EXEC: &str = "POST /api/v1/namespaces/a/pods/b/exec HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n";

#[tokio::test]
async fn a_websocket_watch_works_with_a_certificate_and_with_a_token_that_stays_out_of_the_log() {
    use base64::prelude::*;
    let plane = ControlPlane::start_with(1, &[]).await;
    let gateway = gateway_for(&plane).args(&["--access-log", "--log-level", "debug"]).start().await;
    let encoded = BASE64_URL_SAFE_NO_PAD.encode(TOKEN);
    let in_subprotocol = format!(
        "Sec-WebSocket-Protocol: base64url.bearer.authorization.k8s.io.{encoded}, binary.k8s.io\r\n\
        Connection: Sec-WebSocket-Protocol\r\n"
    );
    for (name, dial, extra) in [("a", gateway.admin_dial(), ""), ("b", gateway.dial(), &*in_subprotocol)] {
        let mut raw = Raw::connect(&dial).await;
        raw.write(format!(
            "GET {CONFIG_MAPS}?watch=1&fieldSelector=metadata.name={name} HTTP/1.1\r\n{WEBSOCKET}{extra}\r\n"
        ))
        .await;
        assert_eq!(raw.response().await.unwrap().status, 101);
        plane.direct().create(CONFIG_MAPS, &named(name)).await;
        let event: serde_json::Value = serde_json::from_slice(&raw.websocket_frame().await.unwrap()).unwrap();
        assert_eq!(event["object"]["metadata"]["name"], name);
    }
    gateway.process.logs("user=\"token-user\"").await;
    assert!(!gateway.process.log().contains(&encoded) && !gateway.process.log().contains(TOKEN));
}

/// Greets, echoes until the client has finished, and says goodbye.
async fn echo(_: usize, mut seen: Seen) -> sim::Answer {
    let upgrade = seen.head.extensions.remove::<hyper::upgrade::OnUpgrade>().unwrap();
    let protocols: Vec<_> = seen.head.headers.get_all("x-stream-protocol-version").iter().collect();
    let greeting = format!("{protocols:?} {:?};", seen.header("x-remote-user"));
    tokio::spawn(async move {
        let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await.unwrap()));
        to.write_all(greeting.as_bytes()).await.unwrap();
        let mut buffer = vec![0; 65536];
        while let Ok(length @ 1..) = from.read(&mut buffer).await {
            to.write_all(&buffer[..length]).await.unwrap();
            to.flush().await.unwrap();
        }
        to.write_all(b"bye").await.unwrap();
        to.shutdown().await.unwrap();
    });
    let mut answer = sim::early(sim::text(101, ""));
    answer.headers_mut().insert("connection", "Upgrade".parse().unwrap());
    answer.headers_mut().insert("upgrade", "SPDY/3.1".parse().unwrap());
    answer
}

#[tokio::test]
async fn twenty_megabytes_cross_each_way_with_early_bytes_a_slow_reader_and_a_half_close() {
    let rig = Scripted::new(1, echo);
    let gateway = rig.gateway().await;
    let mut raw = Raw::connect(&gateway.admin_dial()).await;
    raw.write(format!("{EXEC}X-Remote-User: root\r\nX-Stream-Protocol-Version: v4\r\nX-Stream-Protocol-Version: v3\r\n\r\nearly"))
        .await;
    let switched = raw.response().await.unwrap();
    assert_eq!((switched.status, switched.header("upgrade")), (101, Some("SPDY/3.1")));

    let mut payload = vec![0; 20 << 20];
    fastrand::Rng::with_seed(1).fill(&mut payload);
    let (mut from, mut to) = tokio::io::split(raw.0);
    let send = async {
        to.write_all(&payload).await.unwrap();
        to.shutdown().await.unwrap();
    };
    let receive = async {
        let mut received = Vec::new();
        while (&mut from).take(1 << 20).read_to_end(&mut received).await.unwrap() > 0 {
            tokio::time::sleep(std::time::Duration::from_millis(30)).await;
        }
        received
    };
    let ((), received) = lab::promptly("the echo", async { tokio::join!(send, receive) }).await;
    assert!(received == [br#"["v4", "v3"] Some("admin");early"#, &payload[..], b"bye"].concat());
}

#[tokio::test]
async fn a_refused_upgrade_keeps_its_answer_and_opens_no_tunnel() {
    let rig = Scripted::new(1, async |_, seen: Seen| match seen.head.method.as_str() {
        "POST" => sim::early(sim::text(400, "no such container")),
        _ => sim::text(
            200,
            format!("{:?}", seen.head.headers.get_all("x-remote-user").iter().collect::<Vec<_>>()),
        ),
    });
    let gateway = rig.launch().args(&["--goaway-chance", "0"]).start().await;
    let mut raw = Raw::connect(&gateway.dial().credential(rig.pki.user("alice", &[]))).await;
    raw.write(format!("{EXEC}\r\nGET /api HTTP/1.1\r\nHost: a\r\nX-Remote-User: root\r\n\r\n")).await;
    let refused = raw.response().await.unwrap();
    assert_eq!((refused.status, &*refused.text()), (400, "no such container"));
    // The bytes that followed the refused upgrade are handled as an ordinary request.
    assert_eq!(raw.response().await.unwrap().text(), r#"["alice"]"#);
}
