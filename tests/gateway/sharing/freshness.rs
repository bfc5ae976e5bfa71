//! A shared answer is as fresh as the caller's own would have been, and a watch goes on from it like any other.

use futures_util::future::join_all;
use lab::control_plane::GrayFault::WatchStalls;
use lab::control_plane::{ControlPlane, FaultInjector, served_by};
use lab::gateway::Launch;
use serde_json::Value;

use super::{OBJECTS, Stalled, WATCH_LIST, count, initial_events, start};
use crate::rig::{BINARY, CONFIG_MAPS, named};

fn has(list: &Value, name: &str) -> bool {
    list["items"].as_array().unwrap().iter().any(|item| item["metadata"]["name"] == name)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_list_that_follows_a_write_shows_it_and_shared_watches_survive_a_kill() {
    let (mut plane, gateway) = start(2, "").await;
    let watch_list = format!("{CONFIG_MAPS}?{WATCH_LIST}");
    let stalled =
        join_all([CONFIG_MAPS, &watch_list].map(|target| Stalled::start(gateway.admin_dial(), target, &[])))
            .await;
    let clients = [0; 8].map(|_| gateway.client());
    let write_and_read = async |(index, client): (usize, &lab::client::Client)| {
        for round in 0..3 {
            let name = format!("listed-{index}-{round}");
            plane.servers[index % 2].client().create(CONFIG_MAPS, &named(&name)).await;
            assert!(has(&client.get(CONFIG_MAPS).await.ok(), &name));
        }
        let name = format!("watched-{index}");
        client.create(CONFIG_MAPS, &named(&name)).await;
        let mut watch = client.call("GET", &watch_list).watch().await;
        let names: Vec<_> = initial_events(&mut watch).await.into_iter().map(|event| event.name).collect();
        assert!(names.contains(&name));
        (watch, names)
    };
    let watches = join_all(clients.iter().enumerate().map(write_and_read)).await;
    assert_eq!(count(&gateway, "shared").await, 32);
    assert!(gateway.metric("shared_list_saved_fetches_total", &[]).await > 0.0);
    drop(stalled);

    assert!(gateway.watches(&plane.addresses()).await[0] > 1.0, "the watches are not spread");
    plane.servers[0].kill();
    plane.servers[1].client().create(CONFIG_MAPS, &named("last")).await;
    for (mut watch, mut names) in watches {
        while names.last().unwrap() != "last" {
            names.push(watch.change().await.name);
        }
        names.sort();
        assert!(names.len() == OBJECTS + 33 && names.windows(2).all(|pair| pair[0] != pair[1]), "{names:?}");
    }
    assert!(gateway.metric("watch_moves_total", &[]).await > 0.0);
    lab::until("no byte is held", async || {
        gateway.metric("buffer_bytes", &[("buffer", "shared_list")]).await == 0.0
    })
    .await;
}

/// The first apiserver's cache has stalled, and the gateway is told not to find that out.
#[tokio::test(flavor = "multi_thread")]
async fn a_cached_list_never_takes_a_connection_back_in_time() {
    let mut plane = ControlPlane::prepare(2, &[]).await;
    let servers = plane.servers.iter_mut().enumerate();
    let mut injectors: Vec<_> =
        servers.map(|(index, server)| FaultInjector::attach(server, index, &plane.pki)).collect();
    plane.start_servers().await;
    lab::overload::fill(&plane.direct(), CONFIG_MAPS, OBJECTS, 1536).await;
    let launch = Launch::new(BINARY, &plane.sandbox, &plane.pki, &plane.addresses());
    let gateway = launch
        .args(&["--share-lists", "--goaway-chance", "0"])
        .config("health: {compare: false}")
        .start()
        .await;
    let (target, fresh) = (format!("{CONFIG_MAPS}?resourceVersion=0"), plane.servers[1].client());
    let clients = [0; 8].map(|_| gateway.client());
    let mut homes = Vec::new();
    for client in &clients {
        homes.push(served_by(&client.get("/version").await).unwrap());
    }
    assert!(homes.contains(&0) && homes.contains(&1), "{homes:?}");

    injectors[0].inject(WatchStalls("/registry/configmaps/"));
    fresh.create(CONFIG_MAPS, &named("new")).await;
    lab::until("the second cache has it", async || has(&fresh.get(&target).await.ok(), "new")).await;
    let keep_listing = clients.iter().zip(homes).map(async |(client, home)| {
        while count(&gateway, "shared").await < 30 {
            assert_eq!(has(&client.get(&target).await.ok(), "new"), home == 1);
        }
    });
    lab::promptly("enough shared lists", join_all(keep_listing)).await;
}
