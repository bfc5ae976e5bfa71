//! One client misbehaves, and another must not notice.
//!
//! The gateway has one worker and one backend, so that the two clients share everything that can be shared.
//! It runs under a memory cap, and would die if it exceeded that cap.

use std::time::Duration;

use futures_util::future::join_all;
use lab::client::{Client, Dial, Frame, Frames, Protocol, Raw, Watch};
use lab::control_plane::{ControlPlane, TOKEN};
use lab::gateway::{Gateway, Launch};
use lab::node::{Node, POD};
use lab::relay::Relay;
use lab::sim::{self, Seen};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::rig::{BINARY, CONFIG_MAPS, Scripted, assert_status, named};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
const MEMORY_CAP: &str = "-d 262144";

struct Shared {
    gateway: Gateway,
    link: Relay,
    plane: ControlPlane,
}

/// A well-behaved node, which renews its Lease and watches it.
struct Bystander {
    client: Client,
    watch: Watch,
    path: String,
}

impl Shared {
    async fn new(plane: ControlPlane, settings: &str, ulimit: &str) -> Self {
        let link = Relay::to(plane.addresses()[0]);
        let launch = Launch::new(BINARY, &plane.sandbox, &plane.pki, &[link.address()]).args(&[
            "--workers",
            "1",
            "--goaway-chance",
            "0",
        ]);
        Self { gateway: launch.config(settings).ulimit(ulimit).start().await, link, plane }
    }

    async fn start() -> Self {
        Self::new(ControlPlane::start_with(1, &[]).await, "", MEMORY_CAP).await
    }

    /// Checks that two bystanders can renew their Leases before, during and after `abuse`. One has a
    /// certificate and the other a token.
    async fn withstands(&self, abuse: impl Future<Output = ()>) {
        let dials = [("a", self.gateway.admin_dial()), ("b", self.gateway.dial().token(TOKEN))];
        let mut bystanders = join_all(dials.map(|(name, dial)| Bystander::new(dial.client(), name))).await;
        let over = std::cell::Cell::new(false);
        let renew = join_all(bystanders.iter_mut().map(async |bystander| {
            while !over.get() {
                bystander.renew().await;
            }
            bystander.renew().await;
            assert_eq!(bystander.client.dials(), 1);
        }));
        tokio::join!(renew, async {
            lab::promptly("the abuse to end", abuse).await;
            over.set(true);
        });
        let metrics = self.gateway.metrics().await;
        assert_eq!(
            ["backend_ejections", "watch_moves"]
                .map(|name| metrics.sum(&format!("evenkeel_{name}_total"), &[])),
            [0.0; 2]
        );
    }
}

impl Bystander {
    async fn new(client: Client, name: &str) -> Self {
        client.create(LEASES, &named(name)).await;
        let mut watch =
            client.call("GET", &format!("{LEASES}?watch=1&fieldSelector=metadata.name={name}")).watch().await;
        watch.change().await;
        Self { client, watch, path: format!("{LEASES}/{name}") }
    }

    /// Renews the Lease, which has to succeed within the 10 s after which a leader gives up.
    async fn renew(&mut self) {
        let holder = fastrand::u64(..).to_string();
        let patch = json!({"spec": {"holderIdentity": holder}}).to_string();
        let round = async {
            self.client
                .call("PATCH", &self.path)
                .body("application/merge-patch+json", patch)
                .reply()
                .await
                .ok();
            assert_eq!(self.watch.change().await.object["spec"]["holderIdentity"], holder);
        };
        tokio::time::timeout(Duration::from_secs(10), round).await.expect("a renewal was held up");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

#[tokio::test]
async fn watches_and_a_log_that_stop_reading_hold_up_nobody_and_lose_nothing() {
    let mut plane = ControlPlane::prepare(1, &[]).await;
    let _node = Node::start(&mut plane).await;
    let shared = Shared::new(plane, "", MEMORY_CAP).await;
    let log = "short line\n".repeat(2_000_000);
    std::fs::write(shared.plane.sandbox.path("app.log"), &log).unwrap();
    let sleeper = Dial { window: 65_535, ..shared.gateway.admin_dial() }.client();
    let target = format!("{CONFIG_MAPS}?watch=1");
    let mut watches = join_all((0..20).map(|_| sleeper.call("GET", &target).watch())).await;
    let mut followed =
        sleeper.call("GET", &format!("{POD}/log?follow=true")).send().await.unwrap().into_body();

    // Buffering these objects for each of the twenty watches would exceed the memory cap.
    let write = async {
        for number in 0..20 {
            let object =
                json!({"metadata": {"name": format!("m{number}")}, "data": {"a": "x".repeat(800_000)}});
            shared.plane.direct().create(CONFIG_MAPS, &object).await;
        }
    };
    shared.withstands(write).await;
    assert_eq!(watches[0].change().await.name, "m0");
    let mut read = 0;
    while read < log.len() {
        read += followed.chunk().await.unwrap().unwrap().len();
    }
}

#[tokio::test]
async fn a_loop_of_failed_logins_piles_up_no_connections() {
    let shared = Shared::start().await;
    let login = async |index: usize| {
        let client = shared.gateway.dial().protocol([Protocol::Http2, Protocol::Http1][index % 2]).client();
        for round in 0..150 {
            let (call, expected) = match round % 3 {
                0 => (client.call("GET", &format!("{CONFIG_MAPS}?watch=1")), 403),
                1 => (client.call("GET", CONFIG_MAPS).header("authorization", "Bearer expired"), 401),
                _ => (
                    client
                        .call("GET", &format!("{CONFIG_MAPS}?watch=1"))
                        .header("authorization", format!("Bearer {index}-{round}")),
                    401,
                ),
            };
            assert_eq!(call.reply().await.status, expected);
        }
    };
    shared.withstands(async { drop(join_all((0..20).map(login)).await) }).await;
    assert_eq!(shared.gateway.metric("backend_goaways_total", &[]).await, 0.0);
    assert!(
        shared.link.accepted_connections() < 150,
        "{} for 3,000 calls",
        shared.link.accepted_connections()
    );
    lab::until("the spare ones have closed", async || shared.link.open_connections() <= 7).await;
}

#[tokio::test]
async fn a_controller_that_cancels_thousands_of_watches_keeps_its_own_connection_too() {
    let shared = Shared::start().await;
    let (controller, target) = (shared.gateway.client(), format!("{CONFIG_MAPS}?watch=1"));
    let churn = async {
        for _ in 0..60 {
            join_all((0..50).map(|_| controller.call("GET", &target).watch())).await;
        }
        drop(join_all((0..200).map(|_| controller.call("GET", &target).watch())).await);
        // Another 200 watches are cancelled before they have a response.
        let hasty = (0..200)
            .map(|_| tokio::time::timeout(Duration::from_millis(1), controller.call("GET", &target).send()));
        join_all(hasty).await;
        controller.get(CONFIG_MAPS).await.ok();
    };
    shared.withstands(churn).await;
    assert_eq!(controller.dials(), 1);
    lab::until("the watches are gone", async || shared.plane.watches("configmaps") == [0.0]).await;
}

#[tokio::test]
async fn a_flood_of_frames_ends_the_flooders_connection_and_no_other() {
    const ENHANCE_YOUR_CALM: u32 = 11;
    type Flood = fn(u32) -> Vec<Frame>;
    let floods: [(&str, Flood); 6] = [
        ("window updates", |_| vec![Frame::new(8, 0, 0, &[0, 0, 0, 1])]),
        ("resets", |n| {
            vec![
                Frame::request(2 * n + 3, "GET", CONFIG_MAPS, &[], true),
                Frame::new(Frame::RESET, 0, 2 * n + 3, &[0, 0, 0, 8]),
            ]
        }),
        ("pings", |_| vec![Frame::new(Frame::PING, 0, 0, &[0; 8])]),
        ("settings", |_| vec![Frame::new(Frame::SETTINGS, 0, 0, &[])]),
        ("empty frames", |_| vec![Frame::new(Frame::DATA, 0, 1, &[])]),
        ("CONTINUATION", |n| match n {
            0 => vec![Frame { flags: 0, ..Frame::request(3, "GET", "/", &[], false) }],
            _ => vec![Frame::new(Frame::CONTINUATION, 0, 3, &[0, 1, b'a', 1, b'b'])],
        }),
    ];
    let shared = Shared::start().await;
    let flood = async |(name, flood): (&str, Flood)| {
        let mut frames = Frames::connect(&shared.gateway.admin_dial()).await;
        frames
            .send(&[Frame::request(1, "POST", CONFIG_MAPS, &[("content-type", "application/json")], false)])
            .await;
        let (mut from, mut to) = tokio::io::split(frames.0);
        let send = async {
            for batch in 0.. {
                let bytes: Vec<u8> = (batch * 100..(batch + 1) * 100)
                    .flat_map(flood)
                    .flat_map(|frame| frame.encode())
                    .collect();
                if to.write_all(&bytes).await.is_err() {
                    std::future::pending::<()>().await;
                }
                tokio::task::yield_now().await;
            }
        };
        let refusal = async {
            loop {
                match Frame::read(&mut from).await {
                    Some(frame) if frame.kind != Frame::GOAWAY => {}
                    end => return end.map(|goaway| goaway.word(1)),
                }
            }
        };
        tokio::select! {
            () = send => {}
            code = refusal => assert_eq!(code, Some(ENHANCE_YOUR_CALM), "{name}"),
        }
    };
    let one_by_one = async {
        for each in floods {
            flood(each).await;
        }
    };
    shared.withstands(one_by_one).await;
}

#[tokio::test]
async fn cancels_that_reach_the_backend_never_get_a_shared_connection_closed() {
    let shared = Shared::start().await;
    let abuse = async {
        let mut frames = Frames::connect(&shared.gateway.admin_dial()).await;
        // A list at a future resource version keeps the apiserver's handler waiting for 3 s, even if cancelled.
        let slow = format!("{CONFIG_MAPS}?resourceVersion=999999999");
        for batch in 0..40 {
            let streams = || (0..50).map(move |n| 2 * (50 * batch + n) + 1);
            frames
                .send(&streams().map(|id| Frame::request(id, "GET", &slow, &[], true)).collect::<Vec<_>>())
                .await;
            tokio::time::sleep(Duration::from_millis(30)).await;
            frames
                .send(&streams().map(|id| Frame::new(Frame::RESET, 0, id, &[0, 0, 0, 8])).collect::<Vec<_>>())
                .await;
        }
    };
    shared.withstands(abuse).await;
}

#[tokio::test]
async fn stalled_handshakes_headers_and_uploads_shut_nobody_out() {
    let shared = Shared::new(
        ControlPlane::start_with(1, &[]).await,
        "timeouts: {handshake: 3s, idle: 3s}",
        MEMORY_CAP,
    )
    .await;
    let gateway = &shared.gateway;
    let abuse = async {
        let mut uploaders = Vec::new();
        for dial in
            [gateway.dial(), gateway.dial().token("bad"), gateway.admin_dial()].iter().cycle().take(18)
        {
            let mut frames = Frames::connect(dial).await;
            let token = dial.token.as_ref().map_or("".into(), |token| format!("Bearer {token}"));
            let headers =
                [("content-length", "100"), ("content-type", "application/json"), ("authorization", &token)];
            frames
                .send(
                    &(0..10)
                        .map(|n| Frame::request(2 * n + 1, "POST", CONFIG_MAPS, &headers, false))
                        .collect::<Vec<_>>(),
                )
                .await;
            uploaders.push(frames);
        }
        let mut upgraders = join_all((0..100).map(async |_| Raw::connect(&gateway.dial()).await)).await;
        for raw in &mut upgraders {
            raw.write("POST /api HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: a\r\nContent-Length: 9\r\n\r\n").await;
        }
        let handshakes = join_all((0..100).map(async |_| {
            let mut socket = TcpStream::connect(gateway.address()).await.unwrap();
            socket.write_all(&[0x16, 3, 1, 1]).await.unwrap();
            let _ = socket.read_to_end(&mut Vec::new()).await;
        }));
        let headers = join_all((0..50).map(async |_| {
            let (mut raw, mut frames) =
                (Raw::connect(&gateway.dial()).await, Frames::connect(&gateway.dial()).await);
            raw.write("GET / HTTP/1.1\r\nHost").await;
            frames.send(&[Frame { flags: 0, ..Frame::request(1, "GET", "/", &[], true) }]).await;
            while raw.response().await.is_some() {}
            while frames.next().await.is_some() {}
        }));
        tokio::join!(handshakes, headers);
        assert!(shared.link.open_connections() < 30, "{}", shared.link.open_connections());
        // The uploads are still stalled, and these callers need the same lane.
        let token = crate::rig::service_account_token(&shared.plane.direct(), "new").await;
        assert_eq!(crate::rig::whoami(&gateway.dial().token(&token).client(), &[]).await.0, 201);
        assert_eq!(gateway.dial().client().get("/version").await.status, 200);
    };
    shared.withstands(abuse).await;
}

#[tokio::test]
async fn running_out_of_files_turns_newcomers_away_and_stalled_ones_make_room() {
    let shared = Shared::new(ControlPlane::start_with(1, &[]).await, "", "-n 200").await;
    let gateway = &shared.gateway;
    let abuse = async {
        let _hoard = join_all((0..400).map(|_| TcpStream::connect(gateway.address()))).await;
        gateway.process.logs("limits.connections").await;
        let newcomer = gateway.client();
        lab::until("a newcomer gets in", async || newcomer.call("GET", "/version").try_reply().await.is_ok())
            .await;

        // Each tunnel takes a backend connection as well, so the tunnels use up the very last file descriptor.
        let mut tunnels = Vec::new();
        lab::until("no file is left", async || {
            if let Ok(stream) = gateway.admin_dial().protocol(Protocol::Http1).connect().await {
                let mut raw = Raw(tokio::io::BufReader::new(stream));
                raw.write(format!("GET {CONFIG_MAPS}?watch=1 HTTP/1.1\r\n{}\r\n", crate::tunnels::WEBSOCKET))
                    .await;
                tunnels.push((raw.response().await, raw));
            }
            tunnels.last().is_some_and(|(reply, _)| {
                reply.as_ref().is_some_and(|reply| reply.text().contains("cannot open a socket"))
            })
        })
        .await;
        tokio::time::sleep(Duration::from_secs(4)).await;
    };
    shared.withstands(abuse).await;
    gateway.client().get("/version").await.ok();
}

/// A script that sends a response body for as long as anyone reads it.
async fn endless(_: usize, seen: Seen) -> sim::Answer {
    let (answer, feed) = sim::feed("text/plain");
    let is_quiet = seen.query("quiet").is_some();
    tokio::spawn(async move {
        while !is_quiet && feed.send(vec![b'x'; 16 << 10]).await {}
        feed.closed().await;
    });
    answer
}

#[tokio::test]
async fn past_the_limit_on_stalled_streams_only_the_hoarder_loses_any() {
    let rig = Scripted::new(1, endless);
    let gateway = rig
        .launch()
        .config("limits: {stalledStreams: 40}\nbalance: {goawayChance: 0}")
        .ulimit(MEMORY_CAP)
        .start()
        .await;
    let [pager, hoarder] = [(); 2].map(|()| Dial { window: 65_535, ..gateway.admin_dial() }.client());
    let log = format!("{POD}/log?follow=true");
    let mut paged = pager.call("GET", &log).send().await.unwrap().into_body();
    let mut hoard = Vec::new();
    // All these streams together would not fit under the memory cap.
    for round in 1..=5 {
        hoard.extend(join_all((0..200).map(|_| hoarder.call("GET", &log).send())).await);
        let cut = async || gateway.metric("limit_hits_total", &[("limit", "stalled_streams")]).await;
        lab::until("all but ten are cut", async || cut().await == f64::from(200 * round - 10)).await;
    }
    for _ in 0..200 {
        assert!(paged.chunk().await.unwrap().is_some());
    }
}

#[tokio::test]
async fn past_a_limit_the_offender_gets_a_refusal_that_says_so() {
    let rig = Scripted::new(1, endless);
    let gateway = rig.launch().config("limits: {requests: 150}\nbalance: {goawayChance: 0}").start().await;
    let (greedy, modest, quiet) = (gateway.client(), gateway.client(), format!("{POD}/log?quiet=1"));
    let _open = join_all((0..150).map(|_| greedy.call("GET", &quiet).send())).await;
    assert_status(&greedy.get(&quiet).await, 429, "TooManyRequests", true);
    assert_eq!(modest.call("GET", &quiet).send().await.unwrap().status(), 200);

    for protocol in [Protocol::Http2, Protocol::Http1] {
        let client = gateway.admin_dial().protocol(protocol).client();
        let with_cookie = async |cookie: Vec<u8>| {
            client.call("GET", &quiet).header("cookie", cookie).send().await.unwrap().status()
        };
        assert_eq!(
            (
                with_cookie(vec![b'a'; 250_000]).await.as_u16(),
                with_cookie(vec![b'a'; 400_000]).await.as_u16()
            ),
            (200, 431)
        );
        // HPACK's Huffman code more than triples these bytes, and they still have to fit the backend's 1 MiB limit.
        assert!(protocol == Protocol::Http2 || with_cookie(vec![0xfe; 250_000]).await == 200);
    }
    let mut raw = Raw::connect(&gateway.admin_dial()).await;
    raw.write(format!("GET /?{} HTTP/1.1\r\nHost: a\r\n\r\n", "q".repeat(70_000))).await;
    assert_eq!(raw.response().await.unwrap().status, 414);
}

#[tokio::test]
async fn responses_that_are_queued_whole_and_never_read_count_as_stalled() {
    let rig = Scripted::new(1, async |_, _| sim::text(403, vec![b'x'; 12_000]));
    let gateway =
        rig.launch().config("limits: {stalledStreams: 40}\nbalance: {goawayChance: 0}").start().await;
    let parker = Dial { window: 1, ..gateway.dial() }.client();
    let _parked = join_all((0..100).map(|_| parker.call("GET", "/api").send())).await;
    lab::until("all but ten are cut", async || {
        gateway.metric("limit_hits_total", &[("limit", "stalled_streams")]).await == 90.0
    })
    .await;
}

#[tokio::test]
async fn heads_that_are_small_on_the_wire_and_large_in_memory_meet_a_budget() {
    let rig = Scripted::new(1, endless);
    let gateway =
        rig.launch().config("limits: {headerBuffer: 16Mi}\nbalance: {goawayChance: 0}").start().await;
    let (client, quiet) = (gateway.client(), format!("{POD}/log?quiet=1"));
    let calls = (0..10)
        .map(|_| (0..4000).fold(client.call("GET", &quiet), |call, _| call.header("accept", "a")).send());
    let open = join_all(calls).await;
    assert_eq!(open.iter().filter(|response| response.as_ref().unwrap().status() == 429).count(), 6);
    assert_eq!(client.call("GET", &quiet).send().await.unwrap().status(), 200);
}

#[tokio::test]
async fn late_trailers_and_bad_paths_cost_a_shared_connection_nothing() {
    let shared = Shared::start().await;
    let abuse = async {
        let mut frames = Frames::connect(&shared.gateway.admin_dial()).await;
        for id in (0..300).map(|n| 2 * n + 1) {
            frames.send(&[Frame::request(id, "POST", "/healthz", &[], false)]).await;
            tokio::time::sleep(Duration::from_micros(u64::from(id) * 5)).await;
            frames.send(&[Frame::new(Frame::HEADERS, 5, id, &[0, 1, b'a', 1, b'b'])]).await;
        }
        assert_status(&shared.gateway.client().get("/api/%zz").await, 400, "BadRequest", false);
    };
    shared.withstands(abuse).await;
    assert_eq!(shared.gateway.metric("replays_total", &[]).await, 0.0);
}
