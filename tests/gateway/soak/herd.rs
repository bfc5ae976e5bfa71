//! Clients that all read one collection right after each write to it, so that their lists and watch-lists are shared.

use std::time::Duration;

use futures_util::future::join_all;
use lab::client::{Client, Watch};
use lab::control_plane::ControlPlane;
use lab::gateway::Gateway;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::sharing::WATCH_LIST;

const COLLECTION: &str = "/api/v1/namespaces/kube-node-lease/configmaps";
const OBJECTS: usize = 10;

pub struct Herd {
    stop: watch::Sender<bool>,
    task: JoinHandle<Tally>,
}

#[derive(Debug, Default)]
pub struct Tally {
    pub fresh: usize,
    /// These answers lacked an object, or the write before them.
    pub stale: usize,
    /// An apiserver whose cache has stalled fails a consistent list, and one that dies cuts an unshared list short.
    pub failed: usize,
    /// These answers went to a user with no rights.
    pub leaked: usize,
}

impl Herd {
    /// The group `users` must be allowed everything by now.
    pub async fn start(gateway: &Gateway, spared: &ControlPlane) -> Self {
        let (direct, stop) = (spared.direct(), watch::Sender::new(false));
        lab::overload::fill(&direct, COLLECTION, OBJECTS, 10_000).await;
        let client = |index, groups| {
            gateway.dial().credential(spared.pki.user(&format!("herd-{index}"), groups)).client()
        };
        let (members, outsider): (Vec<_>, _) =
            ((0..6).map(|index| client(index, &["users"])).collect(), client(6, &[]));
        Self { task: tokio::spawn(run(direct, members, outsider, stop.subscribe())), stop }
    }

    pub async fn finish(self) -> Tally {
        self.stop.send_replace(true);
        self.task.await.unwrap()
    }
}

async fn run(direct: Client, members: Vec<Client>, outsider: Client, stop: watch::Receiver<bool>) -> Tally {
    let mut tally = Tally::default();
    for round in (0..).take_while(|_| !*stop.borrow()) {
        let patch = json!({"data": {"round": round.to_string()}}).to_string();
        let write =
            direct.call("PATCH", &format!("{COLLECTION}/n-0")).body("application/merge-patch+json", patch);
        let written = write.reply().await.ok();
        let read = async |client| timeout(DEADLINE, read_all(client, round % 2 == 1)).await.ok().flatten();
        let (answers, outsiders) = tokio::join!(join_all(members.iter().map(read)), read(&outsider));
        for answer in answers {
            match answer {
                Some(objects) if objects.len() == OBJECTS && objects[0]["data"] == written["data"] => {
                    tally.fresh += 1
                }
                Some(_) => tally.stale += 1,
                None => tally.failed += 1,
            }
        }
        tally.leaked += usize::from(outsiders.is_some());
        sleep(Duration::from_millis(500)).await;
    }
    tally
}

async fn read_all(client: &Client, is_watch_list: bool) -> Option<Vec<Value>> {
    if !is_watch_list {
        let reply =
            client.call("GET", COLLECTION).try_reply().await.ok().filter(|reply| reply.status == 200)?;
        return reply.json()["items"].as_array().cloned();
    }
    let response = client.call("GET", &format!("{COLLECTION}?{WATCH_LIST}")).send().await.ok()?;
    let (mut watch, mut objects) = ((response.status() == 200).then(|| Watch::new(response))?, Vec::new());
    loop {
        match watch.next().await.ok()?? {
            event if event.ends_initial_events => return Some(objects),
            event if event.kind == "ADDED" => objects.push(event.object),
            _ => return None,
        }
    }
}

const DEADLINE: Duration = Duration::from_secs(60);
