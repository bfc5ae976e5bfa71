//! Compares the cost of a caller's check with that of the cached list that it stands for, on several releases.

use lab::control_plane::{Apiserver, ControlPlane};
use lab::overload::{fetch, fill};

use crate::informer::COLLECTION;

/// The selector matches the last 100 objects, so a check that reads etcd in order has to pass all the others.
pub async fn run() {
    println!("| Release | List | Its check | List with a selector | Its check |\n|---|---|---|---|---|");
    for (release, part) in [("1.29", "kubernetes-1.29"), ("1.33", "kubernetes-1.33"), ("1.34", "kubernetes")]
    {
        let mut plane = ControlPlane::prepare(1, &[]).await;
        plane.servers[0].part = part.into();
        plane.start_servers().await;
        let direct = plane.direct();
        lab::until("the namespace exists", async || {
            direct.get("/api/v1/namespaces/default").await.status == 200
        })
        .await;
        fill(&direct, COLLECTION, 2000, 1536).await;
        for index in 900..1000 {
            let patch = direct.call("PATCH", &format!("{COLLECTION}/n-{index}"));
            patch
                .body("application/merge-patch+json", r#"{"metadata":{"labels":{"a":"b"}}}"#)
                .reply()
                .await
                .ok();
        }
        print!("| {release} |");
        for query in
            ["resourceVersion=0", "limit=1", "labelSelector=a&resourceVersion=0", "labelSelector=a&limit=1"]
        {
            print!(" {:.1} ms |", milliseconds_of_cpu(&plane.servers[0], query).await);
        }
        println!();
    }
    println!();
}

async fn milliseconds_of_cpu(server: &Apiserver, query: &str) -> f64 {
    const ROUNDS: u32 = 100;
    let (client, before) = (server.client(), server.process().cpu_time());
    for _ in 0..ROUNDS {
        assert_eq!(fetch(&client, &format!("{COLLECTION}?{query}")).await, Ok((200, None)));
    }
    ((server.process().cpu_time() - before) / ROUNDS).as_secs_f64() * 1000.0
}
