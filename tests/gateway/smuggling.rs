//! Tests request smuggling. Bytes that a client has framed itself must never reach a backend as a request,
//! least of all on a connection that has the front-proxy certificate.

use std::sync::{Arc, Mutex};

use lab::client::{Frame, Frames, Raw};
use lab::gateway::Gateway;
use lab::sim::{self, Seen};

use crate::rig::Scripted;

const SMUGGLED: &str = "GET /smuggled HTTP/1.1\r\nHost: a\r\nX-Remote-User: root\r\n\r\n";

type Requests = Arc<Mutex<Vec<(String, Vec<String>)>>>;

/// Starts a gateway and a backend that records each request's path, with every header line that could name a user.
async fn start() -> (Scripted, Gateway, Requests) {
    let requests = Requests::default();
    let rig = Scripted::new(1, {
        let requests = requests.clone();
        move |_, seen: Seen| {
            let lines =
                seen.head.headers.iter().map(|(name, value)| format!("{name}: {}", value.to_str().unwrap()));
            let identity = lines.filter(|line| line.contains("root") || line.starts_with("x-remote-user"));
            requests.lock().unwrap().push((seen.path().into(), identity.collect()));
            std::future::ready(sim::early(sim::text(400, "no upgrade")))
        }
    });
    let gateway = rig.gateway().await;
    (rig, gateway, requests)
}

#[tokio::test]
async fn however_an_upgrade_is_framed_every_request_is_its_senders() {
    let (rig, gateway, requests) = start().await;
    let alice = gateway.dial().credential(rig.pki.user("alice", &[]));
    let (length, chunk) = (SMUGGLED.len(), format!("{:x}\r\n{SMUGGLED}\r\n0\r\n\r\n", SMUGGLED.len()));
    let framings = [
        format!("\r\n{SMUGGLED}"),
        format!("Content-Length: {length}\r\n\r\n{SMUGGLED}"),
        format!("Content-Length: 0\r\nContent-Length: {length}\r\n\r\n{SMUGGLED}"),
        format!("Content-Length: 0, {length}\r\n\r\n{SMUGGLED}"),
        format!("Content-Length: +{length}\r\n\r\n{SMUGGLED}"),
        format!("Content-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n{chunk}"),
        format!("Transfer-Encoding: chunked\r\nContent-Length: {}\r\n\r\n0\r\n\r\n{SMUGGLED}", length + 5),
        format!("Transfer-Encoding: identity, chunked\r\n\r\n{chunk}"),
        format!("Transfer-Encoding : chunked\r\nContent-Length: 4\r\n\r\n{chunk}"),
        format!("Transfer_Encoding: chunked\r\nContent-Length: {}\r\n\r\n0\r\n\r\n{SMUGGLED}", length + 5),
        format!("Connection: Content-Length\r\nContent-Length: {length}\r\n\r\n{SMUGGLED}"),
        "Transfer-Encoding: chunked\r\nTrailer: X-Remote-User\r\n\r\n0\r\nX-Remote-User: root\r\n\r\n".into(),
        "X-Folded: a\r\n X-Remote-User: root\r\n\r\n".into(),
        "X_Remote_User: root\r\nX-Remote_Group: root\r\nx_remote_extra_a: root\r\nX-REMOTE-UID: root\r\n\r\n"
            .into(),
    ];
    for (method, framing) in
        ["GET", "POST"].iter().flat_map(|method| framings.iter().map(move |framing| (method, framing)))
    {
        let mut raw = Raw::connect(&alice).await;
        let last = "GET /last HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n";
        raw.write(format!("{method} /first HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n{framing}{last}")).await;
        while raw.response().await.is_some() {}
    }
    let requests = requests.lock().unwrap();
    assert!(requests.iter().filter(|(path, _)| path == "/first").count() >= framings.len());
    assert!(requests.iter().all(|(_, identity)| identity == &["x-remote-user: alice"]), "{requests:#?}");
}

#[tokio::test]
async fn http2_fields_cannot_hold_line_breaks_or_ask_for_an_upgrade() {
    let (rig, gateway, requests) = start().await;
    let cases: [(_, _, &[_]); 8] = [
        ("GET", "/a", &[("x-a", "b\r\nX-Remote-User: root")]),
        ("GET", "/a", &[("x-a", "b\nX-Remote-User: root")]),
        ("GET", "/a", &[("x-a: b\r\nx-remote-user", "root")]),
        ("GET", "/a", &[("X-Remote-User", "root")]),
        ("GET", "/a HTTP/1.1\r\nX-Remote-User: root\r\nX: ", &[]),
        ("GET /a HTTP/1.1\r\nX-Remote-User: root\r\nX:", "/a", &[]),
        ("GET", "/a", &[("connection", "upgrade"), ("upgrade", "SPDY/3.1")]),
        ("POST", "/a", &[("transfer-encoding", "chunked")]),
    ];
    // The gateway forwards an anonymous caller's requests over HTTP/1.1.
    for dial in [gateway.dial(), gateway.dial().credential(rig.pki.user("alice", &[]))] {
        for (method, path, headers) in cases {
            let mut frames = Frames::connect(&dial).await;
            frames.send(&[Frame::request(1, method, path, headers, true)]).await;
            while frames
                .next()
                .await
                .is_some_and(|frame| ![Frame::RESET, Frame::GOAWAY].contains(&frame.kind))
            {}
        }
        // This body is longer than its Content-Length.
        let mut frames = Frames::connect(&dial).await;
        let head = Frame::request(1, "POST", "/a", &[("content-length", "1")], false);
        frames.send(&[head, Frame::new(Frame::DATA, 1, 1, format!("x{SMUGGLED}").as_bytes())]).await;
        while frames.next().await.is_some_and(|frame| frame.kind != Frame::RESET) {}
    }
    assert_eq!(*requests.lock().unwrap(), []);
}
