//! Tests rules and their limits.

use std::time::Instant;

use base64::prelude::*;
use futures_util::future::join_all;
use lab::control_plane::{Components, ControlPlane, TOKEN};
use lab::sandbox;
use lab::sim::{self, Seen};

use crate::rig::{self, CONFIG_MAPS, Scripted, assert_status, gateway_for};

#[tokio::test]
async fn a_runaway_lister_is_held_to_its_limit_and_nobody_else_is_touched() {
    let plane = ControlPlane::start_with(2, &[]).await;
    let rules = "rules:
      - {name: lists, match: {unpaginated: true, users: [token-user, alice]}, limit: {rate: 5, burst: 5, per: user}}
      - {name: leases-are-exempt, match: {apiGroups: [coordination.k8s.io], verbs: [get, create, update]}, deny: true}";
    let gateway = gateway_for(&plane).config(rules).start().await;
    let mut components = Components::start(&plane, gateway.address()).await;
    let (runaway, began) = (gateway.dial().token(TOKEN).client(), Instant::now());
    let hammer = join_all((0..4).map(async |_| {
        loop {
            // Impersonating another user makes no difference to the limit.
            let reply = runaway
                .call("GET", CONFIG_MAPS)
                .header("impersonate-user", "system:kube-controller-manager")
                .reply()
                .await;
            if reply.status != 200 {
                assert_status(&reply, 429, "TooManyRequests", true);
                assert!(reply.text().contains("the rule lists"));
            }
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    }));
    let others = async {
        let alice = gateway.dial().credential(plane.pki.user("alice", &["system:masters"])).client();
        for _ in 0..2 {
            components.assert_still_leading(&plane.direct()).await;
            alice.get(CONFIG_MAPS).await.ok();
            runaway.get(&format!("{CONFIG_MAPS}?limit=5")).await.ok();
        }
    };
    tokio::select! {
        _ = hammer => {}
        () = others => {}
    }
    let is_the_runaways = |entry: &serde_json::Value| {
        entry["user"]["username"] == "token-user" && entry["requestURI"] == CONFIG_MAPS
    };
    let served =
        plane.servers.iter().flat_map(|server| server.audit()).filter(is_the_runaways).count() as f64;
    assert!((5.0..=5.0 + 5.0 * began.elapsed().as_secs_f64()).contains(&served), "{served}");
    assert!(
        gateway.metric("rule_matches_total", &[("rule", "lists"), ("outcome", "limited")]).await > served
    );
}

#[tokio::test]
async fn a_tokens_own_claims_count_for_nothing() {
    let plane = ControlPlane::start_with(1, &[]).await;
    let rules = "rules:
      - {name: robot, match: {users: ['system:serviceaccount:default:robot']}, limit: {rate: 0.001, burst: 1}}
      - {name: no-secrets, match: {resources: [secrets], groups: ['!system:nodes']}, deny: true, log: true}";
    let gateway = gateway_for(&plane).config(rules).start().await;
    let real = rig::service_account_token(&plane.direct(), "robot").await;
    let direct = plane.servers[0].dial().token(&real).client();
    lab::until("the account is known", async || direct.get("/api").await.status == 200).await;
    let forged = format!("{}.{}", real.rsplit_once('.').unwrap().0, BASE64_URL_SAFE_NO_PAD.encode([0; 256]));
    for _ in 0..3 {
        assert_eq!(gateway.dial().token(&forged).client().get("/api").await.status, 401);
    }
    let robot = gateway.dial().token(&real).client();
    assert_eq!((robot.get("/api").await.status, robot.get("/api").await.status), (200, 429));

    let denied = gateway.client().get("/api/v1/%73ecrets").await;
    assert_status(&denied, 403, "Forbidden", false);
    assert!(
        denied.text().contains("no-secrets")
            && gateway.process.logs("rule matched").await.contains("user=\"admin\"")
    );
}

#[tokio::test]
async fn a_rule_sends_to_its_backends_and_falls_back_as_it_says() {
    let mut rig = Scripted::numbered(3);
    let canary = rig.addresses()[2];
    let rules = format!(
        "rules:
          - {{name: strict, match: {{paths: [/strict]}}, backends: ['{canary}'], fallback: refuse}}
          - {{name: canary, match: {{userAgents: ['canary/*']}}, backends: ['{canary}']}}"
    );
    let gateway = rig.launch().config(&rules).start().await;
    let client = gateway.client();
    let as_canary = || client.call("GET", "/api").header("user-agent", "canary/1").reply();
    for _ in 0..6 {
        assert_eq!([as_canary().await.text(), client.get("/strict").await.text()], ["2", "2"]);
    }
    rig.sims[2].kill().await;
    assert_eq!(as_canary().await.status, 200);
    assert_status(&client.get("/strict").await, 503, "ServiceUnavailable", true);
}

#[tokio::test]
async fn a_dry_run_counts_and_does_nothing_until_a_reload_makes_it_real() {
    let rig = Scripted::numbered(1);
    let path = rig.sandbox.path("evenkeel.yaml");
    let write = |dry| {
        let rules = format!(
            "[{{name: a, match: {{}}, limit: {{rate: 0.001, burst: 2}}, dryRun: {dry}}}, {{name: b, match: {{}}}}]"
        );
        lab::pki::replace(&path, &format!("apiVersion: evenkeel/v1\nrules: {rules}\n"));
    };
    write(true);
    let gateway = rig.launch().args(&["--config", path.to_str().unwrap()]).start().await;
    let client = gateway.client();
    let five = async || {
        join_all((0..5).map(|_| client.get("/api"))).await.iter().filter(|reply| reply.status == 200).count()
    };
    assert_eq!(five().await, 5);
    for (rule, outcome, count) in [("a", "would_pass", 2.0), ("a", "would_limit", 3.0), ("b", "passed", 5.0)]
    {
        assert_eq!(
            gateway.metric("rule_matches_total", &[("rule", rule), ("outcome", outcome)]).await,
            count
        );
    }
    write(false);
    lab::until("it is reloaded", async || gateway.metric("reloads_total", &[]).await == 1.0).await;
    assert_eq!(five().await, 2);
}

#[tokio::test]
async fn a_seat_is_held_until_the_response_ends_and_the_queue_is_served_in_turn() {
    let rig = Scripted::new(1, async |_, _: Seen| {
        let (answer, feed) = sim::feed("application/json");
        tokio::spawn(async move { feed.closed().await });
        answer
    });
    let gateway = rig
        .launch()
        .config("rules: [{name: a, match: {}, limit: {inFlight: 1, queue: 1, queueTimeout: 1m}}]")
        .start()
        .await;
    let (client, watch) = (gateway.client(), "/api/v1/pods?watch=1");
    let seated = client.call("GET", watch).watch().await;
    let contenders = [(); 2].map(|()| Box::pin(client.call("GET", watch).send()));
    let (refused, _, mut queued) = futures_util::future::select_all(contenders).await;
    assert_eq!((refused.unwrap().status().as_u16(), rig.count("GET")), (429, 1));
    drop(seated);
    assert_eq!(lab::promptly("the queue to move", queued.remove(0)).await.unwrap().status(), 200);
}

#[tokio::test]
async fn explain_prints_what_the_docs_say() {
    let page = include_str!("../../docs/rules.md");
    let block = |opening: &str| page.split_once(opening).unwrap().1.split_once("```").unwrap().0;
    let (command, expected) = block("```console\n$ evenkeel ").split_once('\n').unwrap();
    let sandbox = sandbox::Sandbox::new();
    let head = "apiVersion: evenkeel/v1\nlisten: ':1'\npki: {dir: none}\nbackends: [10.0.0.2, 10.0.0.3]\n";
    std::fs::write(sandbox.path("evenkeel.yaml"), format!("{head}{}", block("```yaml\n"))).unwrap();
    let explain = async |more: &[&str]| {
        let mut explain = sandbox.command(rig::BINARY);
        explain.args(command.split(' ')).args(more);
        sandbox::run(explain).await.ok()
    };
    assert_eq!(explain(&[]).await, expected);
    assert!(
        explain(&["--group", "system:masters"])
            .await
            .ends_with("admins\nlimit:    none\nbackends: 10.0.0.2:6443, 10.0.0.3:6443\n")
    );
}

#[tokio::test]
async fn a_webhook_that_holds_up_the_lookup_of_a_token_delays_only_its_first_request() {
    let plane = ControlPlane::start_with(1, &[]).await;
    let webhook = lab::control_plane::Webhook::install(&plane, lab::control_plane::WebhookFault::Hangs).await;
    let gateway =
        gateway_for(&plane).config("rules: [{name: a, match: {users: [alice]}, deny: true}]").start().await;
    let client = gateway.dial().token(TOKEN).client();
    client.get(CONFIG_MAPS).await.ok();
    let calls = webhook.calls();
    // The apiserver audits a lookup when the gateway abandons it. If a request had waited for the second
    // lookup, the audit log would show two by the time that request returned.
    let is_lookup = |entry: &&serde_json::Value| entry["objectRef"]["resource"] == "selfsubjectreviews";
    let ended_lookups = || plane.servers[0].audit().iter().filter(is_lookup).count();
    lab::until("the first lookup has ended", async || ended_lookups() == 1).await;
    lab::until("another lookup has begun", async || {
        client.get(CONFIG_MAPS).await.status == 200 && webhook.calls() > calls
    })
    .await;
    assert_eq!(ended_lookups(), 1);
}
