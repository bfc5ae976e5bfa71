//! Starts as client-go's reflector does, and keeps the bytes of its first state for a later comparison.

use std::time::Duration;

use lab::client::{Body, Client, Cut, Event, Reply};
use lab::overload::inflate;
use serde_json::Value;
use tokio::time::sleep;

pub const COLLECTION: &str = "/api/v1/namespaces/default/configmaps";

#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    List,
    WatchList,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Json,
    Protobuf,
}

#[derive(Clone, Copy)]
pub struct Informer {
    pub start: Start,
    pub format: Format,
}

/// The first state, as it came over the wire, and the watch that follows it.
pub struct Synced {
    pub state: Vec<u8>,
    pub watch: Body,
}

impl Informer {
    /// `version` stands in for the list's own, so that the clients spend no time on decoding. Nothing is written meanwhile.
    pub async fn sync(self, client: &Client, version: u64) -> Synced {
        loop {
            let attempt = match self.start {
                Start::List => self.list_and_watch(client, version).await,
                Start::WatchList => self.watch_list(client).await,
            };
            match attempt {
                Ok(synced) => return synced,
                Err(_) => sleep(Duration::from_secs(1)).await,
            }
        }
    }

    /// Panics unless `state` holds the objects of a list that comes straight from an apiserver.
    pub async fn assert_holds_all(self, state: &[u8], direct: &Client) {
        if self.start == Start::List {
            let expected = self.get(direct, "").await.unwrap();
            let (state, expected) = (inflate(state), inflate(&read(expected).await.unwrap()));
            // The first bytes hold the list's own version, which moves on by itself.
            assert!(state.ends_with(&expected[100..]) && state.len().abs_diff(expected.len()) < 4);
            return;
        }
        let list = direct.get(COLLECTION).await.ok();
        let identify = |item: &Value| {
            let metadata = &item["metadata"];
            (
                metadata["name"].as_str().unwrap().to_owned(),
                metadata["resourceVersion"].as_str().unwrap().parse().unwrap(),
            )
        };
        let events = Event::parse_all(state, self.format == Format::Protobuf).into_iter();
        let held: Vec<_> =
            events.filter(|event| event.kind == "ADDED").map(|event| (event.name, event.version)).collect();
        assert!(held == list["items"].as_array().unwrap().iter().map(identify).collect::<Vec<_>>());
    }

    async fn list_and_watch(self, client: &Client, version: u64) -> Result<Synced, Cut> {
        let state = read(self.get(client, "limit=500&resourceVersion=0").await?).await?;
        let watch = self.get(client, &format!("{}&resourceVersion={version}", watch_parameters())).await?;
        Ok(Synced { state, watch })
    }

    async fn watch_list(self, client: &Client) -> Result<Synced, Cut> {
        const END: &[u8] = b"k8s.io/initial-events-end";
        let query =
            format!("{}&resourceVersionMatch=NotOlderThan&sendInitialEvents=true", watch_parameters());
        let (mut watch, mut state) = (self.get(client, &query).await?, Vec::new());
        while !state[state.len().saturating_sub(400)..].windows(END.len()).any(|window| window == END) {
            state.extend_from_slice(&watch.chunk().await?.ok_or(Cut::Closed("the watch has ended".into()))?);
        }
        Ok(Synced { state, watch })
    }

    /// Obeys `Retry-After`. Go asks for gzip unless it is told not to.
    async fn get(self, client: &Client, query: &str) -> Result<Body, Cut> {
        let accept = match self.format {
            Format::Json => "application/json, */*",
            Format::Protobuf => "application/vnd.kubernetes.protobuf, */*",
        };
        loop {
            let call = client.call("GET", &format!("{COLLECTION}?{query}"));
            let response = call.header("accept", accept).header("accept-encoding", "gzip").send().await?;
            if response.status() == 200 {
                return Ok(response.into_body());
            }
            let reply = Reply::read(response).await?;
            let seconds = reply.header("retry-after").ok_or(Cut::Reset(reply.text()))?;
            sleep(Duration::from_secs(seconds.parse().unwrap())).await;
        }
    }
}

fn watch_parameters() -> String {
    let seconds = fastrand::u32(300..600);
    format!("allowWatchBookmarks=true&timeout={seconds}s&timeoutSeconds={seconds}&watch=true")
}

async fn read(mut body: Body) -> Result<Vec<u8>, Cut> {
    let mut bytes = Vec::new();
    while let Some(chunk) = body.chunk().await? {
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}
