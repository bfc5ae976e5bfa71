//! Tests which requests the gateway sends again, and which it never does.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use lab::client::{Protocol, Reply};
use lab::control_plane::ControlPlane;
use lab::sim::{self, Answer, Seen};

use crate::rig::{CONFIG_MAPS, Scripted, assert_status, gateway_for, named};

const POD: &str = "/api/v1/namespaces/a/pods/b";

/// Starts two servers. The first request to either is answered by `first`, and all later ones get their body echoed.
fn failing_once(first: impl Fn(Seen) -> Answer + Clone + Send + Sync + 'static) -> Scripted {
    let fresh = Arc::new(AtomicBool::new(true));
    Scripted::new(2, move |_, seen: Seen| {
        std::future::ready(if fresh.swap(false, SeqCst) { first(seen) } else { sim::text(200, seen.body) })
    })
}

fn shutting_down(code: u16) -> Answer {
    let mut answer = sim::text(code, "The apiserver is shutting down, please try again later.");
    answer.headers_mut().insert("retry-after", 5.into());
    answer
}

async fn send(rig: &Scripted, method: &str, path: &str, body: &[u8]) -> Reply {
    let gateway = rig.gateway().await;
    let call = gateway.client().call(method, path);
    if body.is_empty() { call } else { call.body("text/plain", body.to_vec()) }.reply().await
}

#[tokio::test]
async fn a_read_that_was_lost_is_replayed() {
    for path in [POD, CONFIG_MAPS, "/apis", &format!("{POD}/log")] {
        let rig = Scripted::new(2, {
            let fresh = Arc::new(AtomicBool::new(true));
            move |_, seen: Seen| {
                let dies = fresh.swap(false, SeqCst);
                async move {
                    if dies {
                        seen.connection.kill();
                        std::future::pending::<()>().await;
                    }
                    sim::text(200, "whole")
                }
            }
        });
        assert_eq!((&*send(&rig, "GET", path, b"").await.text(), rig.count("GET")), ("whole", 2), "{path}");
    }
}

#[tokio::test]
async fn a_small_read_that_breaks_off_in_its_body_is_replayed() {
    let rig = failing_once(|seen| {
        let (answer, feed) = sim::feed("application/json");
        tokio::spawn(async move {
            // The channel holds one frame, so the first frame has been sent by the time the third is accepted.
            for _ in 0..3 {
                feed.send("{\"half\":").await;
            }
            seen.connection.kill();
            feed.closed().await;
        });
        answer
    });
    let reply = send(&rig, "GET", POD, b"").await;
    assert_eq!((reply.status, &*reply.text(), rig.count("GET")), (200, "", 2));
}

#[tokio::test]
async fn what_may_have_run_is_not_replayed_and_invites_no_retry() {
    let [exec, proxy] = ["exec", "proxy/launch"].map(|subresource| format!("{POD}/{subresource}"));
    for (method, path) in [
        ("POST", CONFIG_MAPS),
        ("PUT", POD),
        ("PATCH", POD),
        ("DELETE", POD),
        ("GET", &exec),
        ("GET", &proxy),
    ] {
        let rig = Scripted::new(2, async |_, seen: Seen| {
            seen.connection.kill();
            std::future::pending().await
        });
        assert_status(&send(&rig, method, path, b"").await, 503, "ServiceUnavailable", false);
        assert_eq!(rig.count(method), 1, "{method} {path}");
    }
}

#[tokio::test]
async fn a_write_that_a_stopping_apiserver_turned_away_is_replayed_whole() {
    let mut body = vec![0; 3 << 20];
    fastrand::Rng::with_seed(1).fill(&mut body);
    for code in [429, 503] {
        let rig = failing_once(move |_| sim::early(shutting_down(code)));
        assert!(send(&rig, "POST", CONFIG_MAPS, &body).await.body == body);
        assert_eq!((rig.sims[0].count("POST"), rig.sims[1].count("POST")), (1, 1));
    }
}

#[tokio::test]
async fn a_write_too_large_to_keep_gets_the_apiservers_own_answer() {
    let rig = failing_once(|_| sim::early(shutting_down(503)));
    let reply = send(&rig, "POST", CONFIG_MAPS, &vec![0; 5 << 20]).await;
    assert_eq!((reply.status, reply.header("retry-after"), rig.count("POST")), (503, Some("5"), 1));
}

#[tokio::test]
async fn an_answer_from_a_webhook_an_aggregated_server_or_a_pod_causes_no_replay() {
    type Forge = fn() -> Answer;
    let proxied = format!("{POD}/proxy/x");
    let aggregated = "/apis/metrics.example/v1/things";
    let unauthorized = || sim::json(401, &sim::status(401, "Unauthorized"));
    let cases: [(&str, Forge); 9] = [
        (CONFIG_MAPS, || shutting_down(503)),
        (CONFIG_MAPS, || shutting_down(429)),
        (CONFIG_MAPS, unauthorized),
        (CONFIG_MAPS, || {
            sim::json(
                404,
                &sim::status(404, "admission webhook \"w\" denied the request: 404 page not found"),
            )
        }),
        (aggregated, || sim::text(404, "404 page not found\n")),
        (aggregated, unauthorized),
        // Proxy paths bypass Priority and Fairness, so a pod's answer looks exactly like the apiserver's.
        (&proxied, || sim::early(shutting_down(503))),
        (&proxied, || sim::early(sim::text(404, "404 page not found\n"))),
        (&proxied, || sim::early(sim::json(401, &sim::status(401, "Unauthorized")))),
    ];
    for (path, answer) in cases {
        let rig = Scripted::new(2, move |_, seen: Seen| {
            let discovery = serde_json::json!({"resources": [{"name": "things"}]});
            std::future::ready(if seen.head.method == "POST" { answer() } else { sim::json(200, &discovery) })
        });
        let gateway = rig.gateway().await;
        for client in [gateway.client(), gateway.dial().token("t").client()] {
            assert_eq!(client.post(path, &named("a")).await.status, answer().status(), "{path}");
        }
        assert_eq!(rig.count(&format!("POST {path}")), 2, "{path} {}", answer().status());
    }
}

#[tokio::test]
async fn a_list_or_log_that_is_cut_short_never_looks_complete() {
    let rig = Scripted::new(2, async |_, seen: Seen| {
        let (answer, feed) = sim::feed("application/json");
        tokio::spawn(async move {
            for _ in 0..200 {
                feed.send(vec![b' '; 16 << 10]).await;
            }
            seen.connection.kill();
            feed.closed().await;
        });
        answer
    });
    let gateway = rig.gateway().await;
    for protocol in [Protocol::Http2, Protocol::Http1] {
        for path in [CONFIG_MAPS, &format!("{POD}/log?follow=true")] {
            let outcome =
                gateway.admin_dial().protocol(protocol).client().call("GET", path).try_reply().await;
            assert!(outcome.is_err(), "{protocol:?} {path}: {outcome:?}");
        }
    }
    assert_eq!(rig.count("GET"), 4);
}

#[tokio::test]
async fn writes_go_on_without_error_through_every_kind_of_graceful_shutdown() {
    let mut plane = ControlPlane::prepare(4, &[]).await;
    plane.servers[2].flags.push("--shutdown-send-retry-after=true".into());
    plane.servers[3].flags.extend([
        "--shutdown-delay-duration=2s".into(),
        "--shutdown-watch-termination-grace-period=9s".into(),
    ]);
    plane.start_servers().await;
    let gateway = gateway_for(&plane).start().await;
    let (direct, stopped) = (plane.direct(), AtomicBool::new(false));
    let version = direct.version_of(CONFIG_MAPS).await;
    let (client, target) = (gateway.client(), format!("{CONFIG_MAPS}?watch=1&resourceVersion={version}"));
    let mut watches =
        futures_util::future::join_all((0..4).map(|_| client.call("GET", &target).watch())).await;

    let write = async |writer| {
        let mut count = 0;
        while !stopped.load(SeqCst) {
            client.create(CONFIG_MAPS, &named(&format!("w{writer}-{count}"))).await;
            count += 1;
        }
        count
    };
    let stop = async {
        for server in &mut plane.servers[1..] {
            server.stop().await;
        }
        stopped.store(true, SeqCst);
    };
    let written = async { futures_util::future::join_all((0..4).map(write)).await.iter().sum::<usize>() };
    let done = tokio::sync::OnceCell::new();
    let read = futures_util::future::join_all(watches.iter_mut().map(async |watch| {
        let mut names = std::collections::HashSet::new();
        while let name = watch.change().await.name
            && name != "last"
        {
            assert!(names.insert(name), "an event came twice");
        }
        names.len()
    }));
    let finish = async {
        done.set(written.await).unwrap();
        direct.create(CONFIG_MAPS, &named("last")).await;
    };
    let (seen, (), ()) = tokio::join!(read, finish, stop);
    assert_eq!(seen, [*done.get().unwrap(); 4]);
}

#[tokio::test]
async fn a_read_whose_connection_fails_is_sent_once_more_to_a_lone_backend() {
    let calls = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let rig = Scripted::new(1, move |_, seen: Seen| {
        let is_first = calls.fetch_add(1, std::sync::atomic::Ordering::SeqCst) == 0;
        async move {
            if is_first || seen.path() == "/fatal" {
                seen.connection.kill();
                std::future::pending::<()>().await;
            }
            sim::text(200, "")
        }
    });
    let gateway = rig.gateway().await;
    assert_eq!(gateway.client().get("/api").await.status, 200);
    assert_eq!((gateway.client().get("/fatal").await.status, rig.count("GET /fatal")), (503, 2));
}
