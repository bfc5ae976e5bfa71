//! Tests the guard's place in the request path. `benches/overload` measures it on real apiservers.
//!
//! The simulated apiserver answers a list of pods only when the test lets it, and each such list slows its other answers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use lab::client::Dial;
use lab::gateway::Gateway;
use lab::overload::Loop;
use lab::pki::Template;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::rig::{Scripted, ask, ask_for_json};

struct Overload {
    rig: Scripted,
    gateway: Gateway,
    /// The lists of pods that the apiserver is working on.
    in_flight: Arc<AtomicU64>,
    answers_lists: watch::Sender<bool>,
    uses_tokens: bool,
    _reads: Loop,
}

impl Overload {
    async fn set(flags: &[&str]) -> Self {
        let (in_flight, answers_lists) = (Arc::<AtomicU64>::default(), watch::Sender::new(false));
        let (count, answers) = (in_flight.clone(), answers_lists.subscribe());
        let rig = Scripted::new(1, move |_, seen| {
            let (count, mut answers) = (count.clone(), answers.clone());
            async move {
                if seen.path().ends_with("/selfsubjectreviews") {
                    let user = seen.header("authorization").unwrap().trim_start_matches("Bearer ");
                    return lab::sim::json(201, &json!({"status": {"userInfo": {"username": user}}}));
                } else if seen.path().ends_with("/pods") {
                    count.fetch_add(1, SeqCst);
                    let _ = answers.wait_for(|answers| *answers).await;
                    sleep(Duration::from_millis(100)).await;
                    count.fetch_sub(1, SeqCst);
                } else {
                    sleep(Duration::from_millis(40 * count.load(SeqCst))).await;
                }
                lab::sim::text(200, "{}")
            }
        });
        rig.pki.front_proxy_ca.issue(&Template::user("impersonator", &[])).save(&rig.pki.dir, "impersonator");
        let gateway = rig.launch().args(flags).start().await;
        let uses_tokens = flags.contains(&"tokens-only");
        let reader = dial(&gateway, uses_tokens, "reader", "a");
        let reads = Loop::start(vec![reader; 8], "/api/v1/nodes/a", Duration::from_millis(100));
        Self { rig, gateway, in_flight, answers_lists, uses_tokens, _reads: reads }
    }

    fn dial(&self, user: &str, group: &str) -> Dial {
        dial(&self.gateway, self.uses_tokens, user, group)
    }

    async fn guard(&self) -> Value {
        serde_json::from_str::<Value>(&self.gateway.page("/status").await.1).unwrap()["guard"].take()
    }

    /// Starts a loop, and returns when the guard has named it.
    async fn start_loop(&self) -> Loop {
        let lists = Loop::start(vec![self.dial("looper", "a"); 30], "/api/v1/pods", Duration::ZERO);
        lab::until("the loop is named", async || self.guard().await["episode"]["users"] == json!(["looper"]))
            .await;
        self.answers_lists.send_replace(true);
        lists
    }
}

/// The simulated apiserver takes a token's text for its user's name.
fn dial(gateway: &Gateway, uses_tokens: bool, user: &str, group: &str) -> Dial {
    match uses_tokens {
        true => gateway.dial().token(user),
        false => gateway.dial().credential(gateway.launch.pki.user(user, &[group])),
    }
}

#[tokio::test]
async fn a_loop_is_held_without_the_front_proxy_key_too() {
    let hold = async |mode| {
        let scene = Overload::set(&["--guard", "--identity", mode]).await;
        // A token is named in the background after its first response, and a list keeps the name that it began with.
        let looper = scene.dial("looper", "a").client();
        lab::until("the token is named", async || {
            assert_eq!(looper.get("/api/v1/nodes/a").await.status, 200);
            scene.gateway.page("/callers").await.1.contains("\"looper\"")
        })
        .await;
        let _lists = scene.start_loop().await;
        lab::until("most of the loop waits", async || scene.guard().await["waiting"].as_u64() >= Some(20))
            .await;
        assert_eq!(scene.dial("other", "a").client().get("/api/v1/pods").await.status, 200);
    };
    tokio::join!(hold("tokens-only"), hold("impersonate"));
}

#[tokio::test]
async fn a_loop_is_held_and_nothing_else_is() {
    let scene = Overload::set(&["--guard"]).await;
    let lists = scene.start_loop().await;
    lab::until("most of the loop waits", async || scene.guard().await["waiting"].as_u64() >= Some(20)).await;
    assert!(scene.in_flight.load(SeqCst) <= 10);

    let looper = scene.dial("looper", "a").client();
    let lease = "/apis/coordination.k8s.io/v1/namespaces/a/leases/a";
    let others =
        [("other", "a"), ("looper", "system:masters")].map(|(user, group)| scene.dial(user, group).client());
    for call in [
        looper.call("PUT", lease),
        looper.call("PATCH", "/api/v1/nodes/a/status"),
        looper.call("GET", "/api/v1/secrets?fieldSelector=metadata.name%3Da"),
        others[0].call("GET", "/api/v1/pods"),
        others[1].call("GET", "/api/v1/secrets"),
    ] {
        assert_eq!(call.reply().await.status, 200);
    }
    let top = lab::until_some("a held list has been answered", async || {
        Some(ask_for_json(&scene.rig.sandbox, &scene.gateway, &["top", "--since", "1h"]).await)
            .filter(|top| top["total"]["held"] != 0)
    })
    .await;
    let parts = top["callers"].as_array().unwrap().iter().flat_map(|caller| {
        caller["operations"].as_array().unwrap().iter().map(move |part| (&caller["user"], part))
    });
    let held: Vec<_> =
        parts.filter(|(_, part)| part["held"] != 0).map(|(user, part)| [user, &part["name"]]).collect();
    assert_eq!(held, [["looper", "list pods"]]);

    assert!(
        ask(&scene.rig.sandbox, &scene.gateway, &["status"])
            .await
            .ok()
            .contains("is holding the lists of looper")
    );

    let disguised = scene.dial("looper", "a").protocol(lab::client::Protocol::Http1).client();
    disguised.call("GET", "/api/v1/services").header("connection", "Upgrade").reply().await;
    let top = ask_for_json(&scene.rig.sandbox, &scene.gateway, &["top", "--user", "looper"]).await;
    let mut parts = top["callers"][0]["operations"].as_array().unwrap().iter();
    assert!(parts.any(|part| part["name"] == "list services" && part["held"] == 1), "{top:#}");

    drop(lists);
    scene.gateway.process.logs("the overload is over").await;
    assert_eq!(scene.guard().await["waiting"], 0);
}

#[tokio::test]
async fn without_the_flag_it_says_whom_it_would_hold() {
    let scene = Overload::set(&[]).await;
    let _lists = scene.start_loop().await;
    let metric = async |name| scene.gateway.metric(name, &[]).await;
    lab::until("lists would have been held", async || metric("guard_held_lists_total").await > 100.0).await;
    assert_eq!(
        [metric("guard_engaged").await, metric("guard_enabled").await, metric("guard_waiting_lists").await],
        [1.0, 0.0, 0.0]
    );
    let said = ask(&scene.rig.sandbox, &scene.gateway, &["top"]).await.ok();
    assert!(said.contains("With --guard, the lists of looper would be held now"), "{said}");
}

#[tokio::test]
async fn after_an_outage_a_watch_list_has_its_turn_only_until_its_initial_events_end() {
    let (feeds, mut fed) = tokio::sync::mpsc::unbounded_channel();
    let mut rig = Scripted::new(1, move |_, seen| {
        let (answer, feed) = lab::sim::feed("application/json");
        feeds.send((seen.header("x-remote-user").unwrap().to_owned(), feed)).unwrap();
        std::future::ready(answer)
    });
    let gateway = rig.launch().args(&["--guard"]).start().await;
    rig.sims[0].kill().await;
    gateway.until_usable(0).await;
    sleep(Duration::from_secs(1)).await;
    rig.sims[0].listen();
    gateway.until_usable(1).await;

    let start = |user: &str| {
        let client = gateway.dial().credential(rig.pki.user(user, &[])).client();
        let target = "/api/v1/pods?watch=1&sendInitialEvents=true&allowWatchBookmarks=true";
        tokio::spawn(async move { client.call("GET", target).watch().await })
    };
    let mut watches: Vec<_> = (0..40).map(|index| start(&format!("agent-{index}"))).collect();
    let waiting = async || gateway.metric("guard_waiting_lists", &[]).await;
    lab::until("the herd waits", async || waiting().await >= 20.0).await;
    watches.push(start("system:kube-scheduler"));
    lab::until("the scheduler has joined them", async || waiting().await + fed.len() as f64 == 41.0).await;

    let (mut order, mut open) = (Vec::new(), Vec::new());
    let mut end = crate::rig::object("", 5);
    end["metadata"]["annotations"] = json!({"k8s.io/initial-events-end": "true"});
    while order.len() < 41 {
        let (user, feed) = lab::promptly("the next watch-list", fed.recv()).await.unwrap();
        feed.event("BOOKMARK", &end).await;
        order.push(user);
        open.push(feed);
    }
    assert!(order.iter().position(|user| user == "system:kube-scheduler") < Some(35), "{order:?}");
    lab::until("all are open", async || gateway.metric("backend_watches", &[]).await == 41.0).await;
}
