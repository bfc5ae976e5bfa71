//! Measures the gateway's memory under the two loads that could make shared lists exceed their budget.

use std::path::Path;

use bytes::Bytes;
use futures_util::future::join_all;
use lab::client::Dial;
use lab::control_plane::ControlPlane;
use lab::gateway::{Gateway, Launch};
use lab::overload::{fetch, fill};
use lab::sim::{self, Sim};

use crate::informer::COLLECTION;

const BUDGET: u64 = 256;

pub async fn run(binary: &Path) {
    println!("| Load | Held at the end | The gateway's peak memory |\n|---|---|---|");
    let plane = ControlPlane::start_with(1, &[]).await;
    let start = |backend| {
        let launch = Launch::new(binary, &plane.sandbox, &plane.pki, &[backend]);
        launch.args(&["--share-lists"]).config("limits: {stalledStreams: 10000}").start()
    };

    // No real apiserver here has room for such a list.
    let huge = Sim::start(&plane.pki, async |seen| {
        let (answer, feed) = sim::feed("application/json");
        let (mebibyte, count) =
            (Bytes::from(vec![b' '; 1 << 20]), if seen.query("limit").is_some() { 0 } else { 1024 });
        tokio::spawn(async move {
            for _ in 0..count {
                feed.send(mebibyte.clone()).await;
            }
        });
        answer
    });
    let gateway = start(huge.address()).await;
    let lists = join_all((0..4).map(async |_| fetch(&gateway.client(), COLLECTION).await)).await;
    assert!(lists.iter().all(|list| *list == Ok((200, None))));
    assert!(gateway.metric("shared_list_requests_total", &[("outcome", "over_budget")]).await > 0.0);
    report("4 clients list 1 GiB", &gateway).await;

    fill(&plane.direct(), COLLECTION, 2000, 1536).await;
    let watch_list =
        "watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
    for (name, query) in
        [("1,000 readers of a 3 MiB list stall", ""), ("The same with a watch-list", watch_list)]
    {
        let (gateway, target) = (start(plane.servers[0].address()).await, format!("{COLLECTION}?{query}"));
        let dial = Dial { window: 65_535, ..gateway.admin_dial() };
        let clients: Vec<_> = (0..1000).map(|_| dial.clone().client()).collect();
        let responses = join_all(clients.iter().map(|client| client.call("GET", &target).send())).await;
        assert!(
            responses.iter().all(|response| response.as_ref().is_ok_and(|response| response.status() == 200))
        );
        report(name, &gateway).await;
    }
    println!();
}

async fn report(load: &str, gateway: &Gateway) {
    let held = gateway.metric("buffer_bytes", &[("buffer", "shared_list")]).await as u64 >> 20;
    let peak = gateway.process.memory("VmHWM") >> 20;
    println!("| {load} | {held} MiB | {peak} MiB |");
    assert!(peak <= BUDGET, "the gateway has taken more than the budget");
}
