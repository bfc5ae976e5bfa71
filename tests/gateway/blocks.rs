//! Tests `block` and `unblock`, and how blocks and drains reach other gateways and later processes.

use base64::prelude::*;
use lab::client::{Client, Protocol};
use lab::control_plane::{ControlPlane, TOKEN};
use lab::gateway::Gateway;
use lab::sandbox::Signal;
use serde_json::{Value, json};

use crate::rig::{
    CONFIG_MAPS, Scripted, ask, ask_for_json, assert_status, gateway_for, service_account_token, start_pair,
};

const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases/a";
const OVERRIDES: &str = "/api/v1/namespaces/evenkeel/configmaps/overrides";

async fn is_blocked(client: &Client) -> bool {
    client.get("/version").await.status == 429
}

/// Returns a token that names a service account, and that nobody has signed.
fn claiming(account: &str) -> String {
    format!(
        "a.{}.c",
        BASE64_URL_SAFE_NO_PAD.encode(json!({"sub": format!("system:serviceaccount:{account}")}).to_string())
    )
}

fn words(command: &str) -> Vec<&str> {
    command.split(' ').collect()
}

#[tokio::test]
async fn a_block_stops_its_caller_on_both_gateways_and_spares_whom_it_must() {
    let plane = ControlPlane::start_with(1, &[]).await;
    plane.allow_everything("system:authenticated").await;
    let (pair, sandbox) = (start_pair(&plane, &[]).await, &plane.sandbox);
    let run = async |gateway: usize, command: &str| ask(sandbox, &pair[gateway], &words(command)).await;
    let user =
        |gateway: &Gateway, name, group| gateway.dial().credential(plane.pki.user(name, &[group])).client();
    let token = service_account_token(&plane.direct(), "agent").await;
    let pods = pair.each_ref().map(|gateway| gateway.dial().token(&token).client());
    let (bystander, target) = (user(&pair[1], "bystander", "dev"), format!("{CONFIG_MAPS}?watch=1"));
    let (watch, mut other_watch) =
        (pods[1].call("GET", &target).watch().await, bystander.call("GET", &target).watch().await);

    let said =
        run(0, "block --user system:serviceaccount:default:agent --for 10m --reason looping").await.ok();
    assert!(said.contains("All 2 gateways answered"), "{said}");
    for (pod, path) in pods.iter().flat_map(|pod| [(pod, CONFIG_MAPS), (pod, LEASE)]) {
        let reply = pod.get(path).await;
        assert_status(&reply, 429, "TooManyRequests", true);
        assert!(reply.json()["message"].as_str().unwrap().ends_with("): looping"), "{reply:?}");
    }
    assert!(watch.rest().await.iter().all(|event| event.kind != "ERROR"));
    bystander.create(CONFIG_MAPS, &crate::rig::named("a")).await;
    assert_eq!(other_watch.change().await.name, "a");
    let status = ask_for_json(sandbox, &pair[0], &["status"]).await;
    assert_eq!([&status["blocks"][0]["hits"], &status["others"][0]["blocks"][0]["hits"]], [2, 3]);
    assert!((500..=601).contains(&status["blocks"][0]["secondsLeft"].as_u64().unwrap()));
    // The apiserver would reject the made-up token, and accept the one in the subprotocol.
    let protocol =
        format!("base64url.bearer.authorization.k8s.io.{}, a", BASE64_URL_SAFE_NO_PAD.encode(&token));
    let disguised =
        pair[0].dial().token(&claiming("kube-system:job-controller")).protocol(Protocol::Http1).client();
    let headers =
        [("connection", "Upgrade"), ("upgrade", "websocket"), ("sec-websocket-protocol", &protocol)];
    assert_eq!(disguised.call("GET", CONFIG_MAPS).headers(&headers).reply().await.status, 429);

    run(0, "block --user system:serviceaccount:default:agent --rate 0.001").await.ok();
    let forger = pair[0].dial().token(&claiming("default:agent")).client();
    let mut codes = Vec::new();
    for client in [&forger, &forger, &pods[0], &pods[0]] {
        codes.push(client.get(CONFIG_MAPS).await.status);
    }
    assert_eq!(codes, [401, 429, 200, 429]);
    run(1, "unblock --user system:serviceaccount:default:agent").await.ok();
    assert!(!is_blocked(&pods[0]).await && !is_blocked(&pods[1]).await);

    // No gateway has seen the administrator's token before the first of these blocks.
    let (node, scheduler) =
        (user(&pair[1], "system:node:a", "system:nodes"), user(&pair[1], "system:kube-scheduler", "a"));
    let admins =
        [pair[1].dial().token(TOKEN).client(), user(&pair[1], "kubernetes-admin", "kubeadm:cluster-admins")];
    for (flags, expected) in [("--source 127.0.0.0/8", [true, false, false]), ("--user * --force", [true; 3])]
    {
        run(0, &format!("block {flags}")).await.ok();
        assert_eq!(
            [is_blocked(&bystander).await, is_blocked(&node).await, is_blocked(&scheduler).await],
            expected
        );
        assert!(!is_blocked(&admins[0]).await && !is_blocked(&admins[1]).await);
    }
    for (command, cause) in [
        ("block --group system:nodes", "--force"),
        ("block --user system:kube-controller-manager", "--force"),
        ("block --user token-user --force", "administers the cluster"),
        ("block --for 1m", "whom or what"),
        ("block --user a --for 25h", "24h"),
        ("unblock --user nobody", "no such block"),
    ] {
        let refused = run(1, command).await;
        assert!(!refused.success && refused.stderr.contains(cause), "{command}: {refused:?}");
    }
    run(1, "unblock --all").await.ok();
    run(1, "block --user bystander --for 1s").await.ok();
    lab::until("the block has run out", async || pair[1].metric("blocks", &[]).await == 0.0).await;
    assert!(!is_blocked(&bystander).await && !is_blocked(&node).await);
}

#[tokio::test]
async fn orders_outlast_restarts_and_an_outage_of_the_api() {
    let mut plane = ControlPlane::start_with(2, &[]).await;
    let ([first, mut second], sandbox) = (start_pair(&plane, &[]).await, plane.sandbox.clone());
    let (pki, backend) = (plane.pki.clone(), plane.addresses()[1].to_string());
    let user = |gateway: &Gateway, name| gateway.dial().credential(pki.user(name, &[])).client();
    let state = async |gateway: &Gateway| {
        ask_for_json(&sandbox, gateway, &["status", "--local"]).await["backends"][1]["state"].clone()
    };
    ask(&sandbox, &first, &words("block --user early")).await.ok();
    assert!(ask(&sandbox, &first, &["drain", &backend]).await.ok().contains("All 2 gateways answered"));
    assert_eq!(state(&second).await, "drained");

    second.process.signal(Signal::KILL);
    second.process.exit().await;
    let said = ask(&sandbox, &first, &["status"]).await.ok();
    assert!(
        said.contains("These did not: ") && said.trim_end().ends_with(&format!("({}).", second.address())),
        "{said}"
    );
    let unsure = ask(&sandbox, &first, &["drain", &backend, "--timeout", "0s"]).await;
    assert!(!unsure.success && unsure.stderr.contains("is empty on the gateways that answer"), "{unsure:?}");
    let second = second.launch.clone().start().await;
    second.process.logs("sharing blocks and drains").await;
    assert!(is_blocked(&user(&second, "early")).await && state(&second).await == "drained");

    // With both backends drained, the gateways still reach the API themselves.
    let other = plane.addresses()[0].to_string();
    ask(&sandbox, &second, &["drain", &other, "--force"]).await.ok();
    assert_eq!(first.page("/readyz").await.0, 503);
    for name in [&backend, &other] {
        ask(&sandbox, &second, &["undrain", name]).await.ok();
    }
    assert_eq!(state(&first).await, "ready");
    ask(&sandbox, &first, &["drain", &backend, "--local"]).await.ok();
    assert_eq!([state(&first).await, state(&second).await], ["drained", "ready"]);

    plane.servers.iter_mut().for_each(|server| server.kill());
    let said = ask(&sandbox, &first, &words("block --user late")).await.ok();
    assert!(said.contains("Only this gateway was reached") && said.contains("run this there too"), "{said}");
    assert!(is_blocked(&user(&first, "late")).await && !is_blocked(&user(&second, "late")).await);
    ask(&sandbox, &second, &words("unblock --user early")).await.ok();
    plane.servers[0].start().await;
    lab::until("each gateway has the other's order", async || {
        is_blocked(&user(&second, "late")).await && !is_blocked(&user(&first, "early")).await
    })
    .await;

    // A later release's orders are left alone, and the gateway goes on with its own.
    let patch = plane.direct().call("PATCH", OVERRIDES);
    patch
        .body("application/merge-patch+json", json!({"data": {"json": r#"{"version":2}"#}}).to_string())
        .reply()
        .await
        .ok();
    let said = ask(&sandbox, &first, &words("block --user third")).await.ok();
    assert!(said.contains("later release") && is_blocked(&user(&first, "third")).await, "{said}");
    assert_eq!(plane.direct().get(OVERRIDES).await.ok()["data"]["json"], r#"{"version":2}"#);

    let mut alone = gateway_for(&plane).config("replicas: {share: false}").listening().await;
    assert!(ask(&sandbox, &alone, &["status"]).await.ok().contains("replicas.share is off"));
    assert!(alone.process.is_running() && !is_blocked(&user(&alone, "late")).await);
}

#[tokio::test]
async fn without_the_api_a_block_acts_here_and_lasts_through_a_restart_and_an_upgrade() {
    let rig = Scripted::numbered(1);
    for (flags, is_upgraded) in [(&["--state-dir", "state"][..], false), (&[], true)] {
        let mut gateway = rig.launch().args(flags).start().await;
        let said = ask(&rig.sandbox, &gateway, &words("block --user alice --verb get")).await.ok();
        assert!(said.contains("Only this gateway was reached") && said.contains("rbac.yaml"), "{said}");
        let launch =
            if is_upgraded { gateway.launch.clone().args(&["--takeover"]) } else { gateway.launch.clone() };
        if !is_upgraded {
            gateway.process.signal(Signal::KILL);
            gateway.process.exit().await;
        }
        let next = launch.listening().await;
        gateway.process.exit().await;
        let alice = next.dial().credential(rig.pki.user("alice", &[])).client();
        assert!(is_blocked(&alice).await && alice.get(CONFIG_MAPS).await.status == 200);
    }
    std::fs::write(rig.sandbox.path("state/overrides.json"), "{").unwrap();
    rig.launch()
        .args(&["--state-dir", "state"])
        .start()
        .await
        .process
        .logs("cannot read the saved blocks")
        .await;
}

#[tokio::test]
async fn a_rate_slows_each_user_and_status_counts_blocks_and_rules() {
    let rig = Scripted::numbered(1);
    let gateway = rig
        .launch()
        .config("rules: [{name: no-secrets, match: {resources: [secrets]}, deny: true}]")
        .start()
        .await;
    ask(&rig.sandbox, &gateway, &words("block --group ci --rate 0.001 --for 2h")).await.ok();
    for name in ["a", "b"] {
        let client = gateway.dial().credential(rig.pki.user(name, &["ci"])).client();
        let mut codes = Vec::new();
        for path in ["/api/v1/secrets", CONFIG_MAPS, LEASE, LEASE] {
            codes.push(client.get(path).await.status);
        }
        assert_eq!(codes, [403, 429, 200, 429]);
    }
    let table = ask(&rig.sandbox, &gateway, &["status"]).await.ok();
    let rows: Vec<_> =
        table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert!(
        rows.iter().any(|row| row.ends_with("0.001/s 4 0 --group ci"))
            && rows.contains(&"no-secrets 2 2".into()),
        "{table}"
    );
    let status: Value = ask_for_json(&rig.sandbox, &gateway, &["status"]).await;
    ask(&rig.sandbox, &gateway, &["unblock", status["blocks"][0]["id"].as_str().unwrap()]).await.ok();
    assert_eq!(gateway.metric("blocks", &[]).await, 0.0);
}

#[tokio::test]
async fn a_block_of_lists_covers_watch_lists_and_spares_a_token_that_may_be_an_administrators() {
    let rig = Scripted::new(1, async |_, seen| {
        match (seen.header("authorization"), seen.path().ends_with("reviews")) {
            (Some("Bearer invalid"), _) => {
                lab::sim::early(lab::sim::json(401, &lab::sim::status(401, "Unauthorized")))
            }
            (_, true) => lab::sim::text(500, "a webhook is down"),
            _ => lab::sim::text(200, ""),
        }
    });
    let gateway = rig.gateway().await;
    ask(&rig.sandbox, &gateway, &words("block --verb list")).await.ok();
    let (alice, watch_list) = (
        gateway.dial().credential(rig.pki.user("alice", &[])),
        "/api/v1/pods?watch=1&sendInitialEvents=true",
    );
    for (dial, target, code) in [
        (alice.clone(), watch_list, 429),
        (alice, "/api/v1/pods/a", 200),
        (gateway.dial().token("invalid"), "/api/v1/pods", 429),
        (gateway.dial().token("unknown"), "/api/v1/pods", 200),
    ] {
        assert_eq!(dial.client().get(target).await.status, code, "{target}");
    }
}
