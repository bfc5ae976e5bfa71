//! Rules, blocks, `top` and `status` see each caller of a shared list.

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
