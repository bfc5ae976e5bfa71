//! A shared answer is as fresh as the caller's own would have been, and a watch goes on from it like any other.

use futures_util::future::join_all;
use serde_json::Value;

use super::scripted::{Stage, large};
use super::{OBJECTS, Stalled, WATCH_LIST, count, initial_events, start};
use crate::rig::{CONFIG_MAPS, named};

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

/// Another apiserver's cache may be behind what a connection has seen, for example in a watch.
#[tokio::test(flavor = "multi_thread")]
async fn a_cached_list_is_shared_only_among_connections_of_one_apiserver() {
    let (mut stage, target) = (Stage::start("").await, format!("{CONFIG_MAPS}?resourceVersion=0"));
    let mut by_home = [Vec::new(), Vec::new()];
    while by_home.iter().any(|clients| clients.len() < 2) {
        let client = stage.client("a");
        let answer = async {
            let request = stage.next().await;
            by_home[request.server].push(client.clone());
            request.answer(200, "");
        };
        tokio::join!(client.get("/version"), answer);
    }
    let mut lone = Vec::new();
    for (home, clients) in by_home.iter().enumerate() {
        let (list, request) = (tokio::spawn(clients[0].call("GET", &target).try_reply()), stage.next().await);
        assert_eq!((request.server, request.is_check()), (home, false));
        lone.push((list, request));
    }
    for (home, clients) in by_home.iter().enumerate() {
        let list = tokio::spawn(clients[1].call("GET", &target).reply());
        let fetch = stage.pass_checks(1).await;
        assert_eq!(fetch.server, home);
        fetch.answer(200, &large("x"));
        stage.serve_during(&large("x"), list).await.unwrap();
    }
    assert_eq!(count(&stage.gateway, "shared").await, 2);
}
