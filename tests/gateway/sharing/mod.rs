//! `--share-lists`. The comparison of shared answers with direct ones is in `differential/`.

mod callers;
mod faults;
mod freshness;
mod memory;
mod operating;
mod scripted;

use http::Response;
use lab::client::{Body, Client, Dial, Event, Watch};
use lab::control_plane::ControlPlane;
use lab::gateway::Gateway;

use crate::rig::{CONFIG_MAPS, gateway_for};

pub const WATCH_LIST: &str =
    "watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
/// This many objects of 1.5 KiB are enough for an apiserver to compress their list.
pub const OBJECTS: usize = 150;

/// A request whose client does not read. It counts as a fetch in flight for a minute, so every identical request in that time
/// is shared, however the requests are timed.
pub struct Stalled {
    _client: Client,
    _response: Response<Body>,
}

impl Stalled {
    pub async fn start(dial: Dial, target: &str, headers: &[(&str, &str)]) -> Self {
        let client = Dial { window: 100, ..dial }.client();
        let response = client.call("GET", target).headers(headers).send().await.unwrap();
        assert_eq!(response.status(), 200, "{target}");
        Self { _client: client, _response: response }
    }
}

/// Starts apiservers with `OBJECTS` ConfigMaps, on which the group `users` may do anything, and a gateway with two workers.
pub async fn start(servers: usize, settings: &str) -> (ControlPlane, Gateway) {
    let mut plane = ControlPlane::prepare(servers, &[]).await;
    plane.servers.iter_mut().for_each(|server| server.part = "kubernetes".into());
    plane.start_servers().await;
    plane.allow_everything("users").await;
    lab::overload::fill(&plane.direct(), CONFIG_MAPS, OBJECTS, 1536).await;
    let launch = gateway_for(&plane).args(&["--share-lists", "--workers", "2", "--goaway-chance", "0"]);
    let gateway = launch.config(settings).start().await;
    (plane, gateway)
}

pub async fn count(gateway: &Gateway, outcome: &str) -> usize {
    gateway.metric("shared_list_requests_total", &[("outcome", outcome)]).await as usize
}

/// Returns the events before the bookmark that ends a watch-list's initial events.
pub async fn initial_events(watch: &mut Watch) -> Vec<Event> {
    let mut events = Vec::new();
    loop {
        match lab::promptly("the initial events", watch.next()).await.unwrap().expect("the watch ended") {
            event if event.ends_initial_events => return events,
            event => events.push(event),
        }
    }
}
