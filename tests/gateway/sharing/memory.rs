//! The bytes of shared lists stay within `limits.sharedListBuffer`.

use bytes::Bytes;
use futures_util::future::join_all;
use lab::client::Dial;
use lab::gateway::Gateway;
use lab::overload::fetch;

use super::scripted::{Stage, large};
use super::{Stalled, count};
use crate::rig::{CONFIG_MAPS, Scripted};

async fn held(gateway: &Gateway) -> usize {
    gateway.metric("buffer_bytes", &[("buffer", "shared_list")]).await as usize
}

#[tokio::test(flavor = "multi_thread")]
async fn a_list_of_a_gibibyte_is_streamed_and_never_held() {
    let mut stage = Stage::start("limits: {sharedListBuffer: 16Mi}").await;
    let _stalled = stage.stall(CONFIG_MAPS).await;
    let (client, mebibyte) = (stage.client("a"), Bytes::from(vec![b'x'; 1 << 20]));
    let list = tokio::spawn(async move { fetch(&client, CONFIG_MAPS).await });
    let feed = stage.pass_checks(1).await.feed();
    while feed.send(mebibyte.clone()).await {
        assert!(held(&stage.gateway).await <= 8 << 20);
    }
    let feed = stage.next().await.feed();
    assert_eq!((count(&stage.gateway, "over_budget").await, held(&stage.gateway).await), (1, 0));
    for _ in 0..1024 {
        assert!(feed.send(mebibyte.clone()).await);
    }
    drop(feed);
    assert_eq!(list.await.unwrap(), Ok((200, None)));
    assert!(stage.gateway.metric("response_bytes_total", &[]).await >= f64::from(1 << 30));
}

#[tokio::test(flavor = "multi_thread")]
async fn readers_that_stall_hold_each_answer_once_and_past_the_budget_requests_go_direct() {
    let scripted = Scripted::new(1, async |_, seen| {
        lab::sim::text(200, if seen.query("limit").is_some() { "one item".into() } else { large("x") })
    });
    let launch = scripted.launch().args(&["--share-lists", "--goaway-chance", "0"]);
    let gateway = launch.config("limits: {sharedListBuffer: 8Mi, stalledStreams: 5000}").start().await;
    let mut lone = vec![Stalled::start(gateway.admin_dial(), CONFIG_MAPS, &[]).await];
    let (slow, mut readers) =
        ([0; 10].map(|_| Dial { window: 100, ..gateway.admin_dial() }.client()), Vec::new());
    for client in &slow {
        readers.extend(
            join_all((0..100).map(async |_| client.call("GET", CONFIG_MAPS).send().await.unwrap())).await,
        );
        assert!(held(&gateway).await <= 8 << 20);
    }
    assert!(count(&gateway, "shared").await >= 100);
    assert!(gateway.client().get(CONFIG_MAPS).await.text() == large("x"), "a slow reader holds up nobody");

    // Each of these readers keeps another answer.
    while count(&gateway, "over_budget").await == 0 {
        lone.push(Stalled::start(gateway.admin_dial(), CONFIG_MAPS, &[]).await);
        assert!(held(&gateway).await <= 8 << 20 && lone.len() < 25);
    }
    assert!(gateway.client().get(CONFIG_MAPS).await.text() == large("x"));
    drop((lone, slow, readers));
    lab::until("no byte is held", async || held(&gateway).await == 0).await;
}
