//! Rules, blocks, the guard, `top` and `status` see each caller of a shared list.

use std::time::Duration;

use futures_util::future::join_all;

use super::count;
use super::scripted::{Stage, large};
use crate::rig::{CONFIG_MAPS, ask, ask_for_json};

#[tokio::test(flavor = "multi_thread")]
async fn each_caller_meets_the_rules_and_blocks_and_is_booked_its_own_bytes() {
    let mut stage = Stage::start("rules: [{name: no-b, match: {users: [b]}, deny: true}]").await;
    let _stalled = stage.stall(CONFIG_MAPS).await;
    let [a, b, c, d] = ["a", "b", "c", "d"].map(|user| stage.get(user, CONFIG_MAPS));
    let fetch = stage.pass_checks(3).await;
    assert_eq!(b.await.unwrap().unwrap().status, 403);

    // The block comes while its caller waits.
    ask(&stage.scripted.sandbox, &stage.gateway, &["block", "--user", "c", "--for", "1m"]).await.ok();
    fetch.answer(200, &large("x"));
    let replies = stage.serve_during(&large("x"), async { [a.await, c.await, d.await] }).await;
    let replies = replies.map(|reply| reply.unwrap().unwrap().status);
    assert_eq!(replies, [200, 429, 200]);

    let (sandbox, gateway) = (&stage.scripted.sandbox, &stage.gateway);
    let top = ask_for_json(sandbox, gateway, &["top"]).await;
    for user in ["a", "d"] {
        let caller = top["callers"].as_array().unwrap().iter().find(|caller| caller["user"] == user).unwrap();
        assert_eq!((&caller["requests"], &caller["bytes"]), (&1.into(), &400_000.into()), "{caller}");
    }
    let status = ask(sandbox, gateway, &["status"]).await.ok();
    assert!(status.contains("Shared lists have saved 1 fetches, and hold 0.0 of 256 MiB."), "{status}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_routed_request_is_fetched_from_its_own_backends_only() {
    let mut stage = Stage::start("").await;
    let routed = stage.scripted.addresses()[1];
    let rules = format!("rules: [{{name: to-1, match: {{users: [routed]}}, backends: ['{routed}']}}]");
    stage.gateway = stage.scripted.launch().args(&["--share-lists"]).config(&rules).start().await;
    let _stalled = stage.stall(CONFIG_MAPS).await;
    let _lone = stage.get("routed", CONFIG_MAPS);
    let lone = stage.next().await;
    assert!(!lone.is_check(), "it has joined the herd of another route");
    for _ in 0..4 {
        let list = stage.get("routed", CONFIG_MAPS);
        let fetch = stage.pass_checks(1).await;
        assert_eq!(fetch.server, 1);
        fetch.answer(200, &large("x"));
        assert_eq!(stage.serve_during(&large("x"), list).await.unwrap().unwrap().status, 200);
    }
}

/// After an outage the guard holds everyone's lists, and those of `other` take all its places.
#[tokio::test(flavor = "multi_thread")]
async fn each_callers_check_waits_for_the_guard() {
    let mut stage = Stage::start("guard: {enabled: true}").await;
    for sim in &mut stage.scripted.sims {
        sim.kill().await;
    }
    stage.gateway.until_usable(0).await;
    // The guard looks twice a second, and reports nothing until it has held a list.
    tokio::time::sleep(Duration::from_secs(2)).await;
    stage.scripted.sims[0].listen();
    stage.gateway.until_usable(1).await;
    let until_arrived = async |count: usize| {
        let waiting = async || stage.gateway.metric("guard_waiting_lists", &[]).await as usize;
        lab::until("the lists have arrived", async || {
            waiting().await + stage.scripted.count("GET /api") == count
        })
        .await;
    };
    let _others: Vec<_> =
        (0..40).map(|index| stage.get("other", &format!("/api/v1/namespaces/{index}/pods"))).collect();
    until_arrived(40).await;
    let _lone = stage.get("lone", CONFIG_MAPS);
    until_arrived(41).await;
    let lists = ["a", "b"].map(|user| stage.get(user, CONFIG_MAPS));
    until_arrived(43).await;

    stage.serve_during(&large("x"), join_all(lists)).await;
    assert_eq!(count(&stage.gateway, "shared").await, 2);
    let top = ask_for_json(&stage.scripted.sandbox, &stage.gateway, &["top"]).await;
    let callers = top["callers"].as_array().unwrap().iter();
    assert_eq!(
        callers
            .filter(|caller| (caller["user"] == "a" || caller["user"] == "b") && caller["held"] == 1)
            .count(),
        2
    );
}
