//! Tests what `evenkeel top`, the metrics and the access log say about callers.

use std::collections::HashMap;

use futures_util::{StreamExt, stream};
use lab::control_plane::{Apiserver, ControlPlane, TOKEN};
use lab::terminal::Terminal;
use serde_json::Value;

use crate::rig::{
    BINARY, CONFIG_MAPS, Scripted, ask, ask_for_json, named, service_account_token, start_pair,
};

fn row<'a>(top: &'a Value, user: &str) -> &'a Value {
    let mut callers = top["callers"].as_array().unwrap().iter();
    callers.find(|caller| caller["user"] == user).unwrap_or_else(|| panic!("no {user} in {top:#}"))
}

fn names(parts: &Value) -> Vec<&str> {
    parts.as_array().unwrap().iter().map(|part| part["name"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn two_gateways_rank_callers_by_cost_name_them_and_go_on_without_apiservers() {
    const POD: &str = "system:serviceaccount:default:agent";
    let mut plane = ControlPlane::start_with(1, &[]).await;
    plane.allow_everything("system:serviceaccounts").await;
    lab::overload::fill(&plane.direct(), CONFIG_MAPS, 10, 500_000).await;
    let pair = start_pair(&plane, &["--access-log", "--caller-metrics", "2"]).await;
    let (sandbox, token) = (plane.sandbox.clone(), service_account_token(&plane.direct(), "agent").await);

    let mut bytes = 0;
    for gateway in &pair {
        let pod = gateway.dial().token(&token).client();
        for _ in 0..3 {
            bytes += pod.call("GET", CONFIG_MAPS).header("user-agent", "agent/v1").reply().await.body.len();
        }
        bytes += pod.get("/api/v1/endpoints").await.body.len();
        for node in ["system:node:a", "system:node:b"] {
            let kubelet = gateway.dial().credential(plane.pki.user(node, &["system:nodes"])).client();
            for _ in 0..10 {
                assert_eq!(kubelet.get(&format!("/api/v1/nodes/{}", &node[12..])).await.status, 404);
            }
        }
    }
    let (person, secrets) = (pair[1].dial().token(TOKEN).client(), "/api/v1/namespaces/default/secrets");
    let mut watch = person.call("GET", &format!("{secrets}?watch=1")).watch().await;
    person.create(secrets, &named("a")).await;
    watch.change().await;
    // This token holds no name, so the gateway has had to ask for it.
    pair[1].process.logs(r#"user="token-user" method="POST""#).await;
    pair[0].process.logs(&format!(r#"user="{POD}""#)).await;

    let top = ask_for_json(&sandbox, &pair[0], &["top", "--fold-nodes", "--since", "30m"]).await;
    let pod = &top["callers"][0];
    assert_eq!(
        (&pod["user"], &pod["requests"], &pod["bytes"]),
        (&POD.into(), &8.into(), &bytes.into()),
        "{top:#}"
    );
    assert_eq!(
        [names(&pod["operations"]), names(&pod["sources"]), names(&pod["userAgents"])],
        [&["list configmaps", "list endpoints"][..], &["127.0.0.1"], &["agent/v1", "lab"]]
    );
    let (nodes, person) = (row(&top, "system:node:*"), row(&top, "token-user"));
    assert_eq!([&nodes["requests"], &nodes["errors"], &person["watches"], &person["events"]], [40, 40, 1, 1]);
    let deprecated = top["deprecated"].as_array().unwrap();
    assert_eq!((deprecated.len(), &deprecated[0]["requests"]), (1, &2.into()));
    assert_eq!([&deprecated[0]["user"], &deprecated[0]["api"]], [POD, "v1 endpoints"]);
    assert!(deprecated[0]["lastCalled"].as_u64() > Some(1_700_000_000));

    let table = ask(&sandbox, &pair[1], &["top", "--user", "system:node:a"]).await.ok();
    assert!(table.contains("get other\n") && table.contains("All 2 gateways answered"), "{table}");
    assert_eq!(ask_for_json(&sandbox, &pair[0], &["status"]).await["topCallers"][0]["user"], POD);
    let metrics = pair[1].metrics().await;
    assert_eq!(metrics.series("evenkeel_caller_cost_ratio").count(), 2);
    assert!(metrics.sum("evenkeel_caller_response_bytes_per_second", &[("user", POD)]) > 1e5);
    let leftovers = "/api/v1/namespaces/evenkeel/configmaps?labelSelector=evenkeel/kind!=gateway";
    let is_tidy = async || plane.direct().get(leftovers).await.ok()["items"] == Value::Array(Vec::new());
    lab::until("the questions and answers are deleted", is_tidy).await;

    plane.servers.iter_mut().for_each(Apiserver::kill);
    pair[0].until_usable(0).await;
    assert_eq!(pair[0].dial().token(&token).client().get(CONFIG_MAPS).await.status, 503);
    let top = ask_for_json(&sandbox, &pair[0], &["top"]).await;
    assert_eq!([&row(&top, POD)["requests"], &row(&top, POD)["errors"]], [5, 1]);
    assert!(top["reach"]["trouble"].as_str().unwrap().contains("the API does not answer"), "{top:#}");
}

/// Each caller is a service account, whose token the simulated apiserver accepts.
#[tokio::test(flavor = "multi_thread")]
async fn the_first_hundred_of_ten_thousand_callers_are_counted_exactly() {
    use base64::prelude::*;
    let rig = Scripted::new(1, async |_, seen| {
        lab::sim::text(200, vec![b'x'; seen.query("size").unwrap().parse().unwrap()])
    });
    let gateway = lab::gateway::Launch::new(BINARY, &rig.sandbox, &rig.pki, &rig.addresses())
        .args(&["--workers", "2"])
        .start()
        .await;
    let clients: Vec<_> = (0..8).map(|_| gateway.dial().client()).collect();
    let name = |caller: usize| format!("system:serviceaccount:team:{caller}");
    let mut callers: Vec<_> = (0..10_000).chain((0..2000).map(|turn| turn % 150)).collect();
    fastrand::shuffle(&mut callers);
    let call = async |caller: usize| {
        let token =
            format!("a.{}.c", BASE64_URL_SAFE_NO_PAD.encode(format!(r#"{{"sub":"{}"}}"#, name(caller))));
        let target = format!("/api/v1/nodes/a?size={}", fastrand::usize(..2000));
        (
            name(caller),
            clients[fastrand::usize(..8)].call("GET", &target).token(&token).reply().await.body.len(),
        )
    };
    let mut counted: HashMap<String, (u64, usize)> = HashMap::new();
    for (user, bytes) in stream::iter(callers).map(call).buffer_unordered(32).collect::<Vec<_>>().await {
        let (requests, total) = counted.entry(user).or_default();
        (*requests, *total) = (*requests + 1, *total + bytes);
    }
    let top = ask_for_json(&rig.sandbox, &gateway, &["top", "--since", "1h", "--limit", "100"]).await;
    let callers = top["callers"].as_array().unwrap();
    assert_eq!((callers.len(), &top["total"]["requests"]), (100, &12_000.into()));
    for caller in callers {
        let (requests, bytes) = counted[caller["user"].as_str().unwrap()];
        assert!(requests >= 14 && caller["requests"] == requests && caller["bytes"] == bytes, "{caller}");
    }
}

#[tokio::test]
async fn the_live_view_follows_keys_keeps_names_text_and_restores_the_terminal() {
    let rig = Scripted::new(1, async |_, seen| {
        let mut answer =
            lab::sim::text(200, vec![b'x'; if seen.path().ends_with("pods") { 4_000_000 } else { 2 }]);
        if seen.path().ends_with("endpoints") {
            answer
                .headers_mut()
                .insert("warning", r#"299 - "v1 Endpoints is deprecated in v1.33+""#.parse().unwrap());
        }
        answer
    });
    let mut gateway = rig.gateway().await;
    let client = |user| gateway.dial().credential(rig.pki.user(user, &[])).client();
    client("hog\u{202e}").call("GET", "/api/v1/pods").header("user-agent", "x\u{9b}2J").reply().await;
    client("old").get("/api/v1/endpoints/endpoints").await;
    for node in ["system:node:a", "system:node:b"].repeat(3) {
        client(node).get("/api/v1/nodes/a").await;
    }
    let admin = gateway.admin_address().to_string();
    let mut terminal =
        Terminal::run(&rig.sandbox, BINARY, &["top", "--since", "1h", "--admin-listen", &admin], [80, 24]);
    let first_row =
        |screen: String| screen.lines().skip_while(|line| !line.contains("COST")).nth(1).unwrap().to_owned();
    assert!(
        first_row(terminal.shows(&["system:node:b", "q quit"]).await).trim_end().ends_with(r"hog\u{202e}")
    );
    terminal.press("\r");
    terminal.shows(&["list pods", "127.0.0.1", r"x\u{9b}2J", "evenkeel block --for 10m --user"]).await;
    terminal.press("\x7fn");
    terminal.shows(&["system:node:*", "unfold nodes"]).await;
    terminal.press("d");
    terminal.shows(&["v1 endpoints", "is deprecated in v1.33+"]).await;
    gateway.process.signal(lab::sandbox::Signal::KILL);
    terminal.shows(&["cannot ask the gateway", "v1 endpoints"]).await;
    terminal.press("q");
    assert!(terminal.exit().await.success());
}
