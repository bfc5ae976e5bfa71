//! Lists and watches by the rules of client-go's reflector.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::SharedStats;
use crate::client::{Client, Cut, Event, Watch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Plain JSON without bookmarks, which is how simple clients watch.
    Json,
    Protobuf,
    /// Tables without bookmarks, which is how `kubectl get --watch` watches.
    Table,
    Metadata,
    /// The initial state comes in the watch, and there is no list.
    WatchList,
}

pub(super) struct Reflector {
    pub client: Client,
    pub path: String,
    pub format: Format,
    pub slot: usize,
    pub ledger: Arc<SharedStats>,
}

#[derive(Default)]
struct Store {
    /// The last resource version that was seen. It is `None` until the initial state is complete.
    version: Option<u64>,
    objects: usize,
}

enum Next {
    Watch,
    Relist(String),
}

impl Reflector {
    pub async fn run(self) {
        loop {
            let Some(mut store) = self.list().await else {
                tokio::time::sleep(BACKOFF).await;
                continue;
            };
            let why = loop {
                if let Next::Relist(why) = self.watch(&mut store).await {
                    break why;
                }
            };
            self.ledger.harm(
                || format!("{:?} relist of {}: {why}", self.format, self.path),
                |harm| harm.relists += 1,
            );
            tokio::time::sleep(BACKOFF).await;
        }
    }

    async fn list(&self) -> Option<Store> {
        if self.format == Format::WatchList {
            return Some(Store::default());
        }
        let reply = tokio::time::timeout(SILENCE, self.client.call("GET", &self.path).try_reply())
            .await
            .ok()?
            .ok()?;
        let list = (reply.status == 200).then(|| reply.json())?;
        let ours = list["items"]
            .as_array()?
            .iter()
            .filter(|item| number(item["metadata"]["name"].as_str().unwrap()).is_some());
        Some(Store {
            version: list["metadata"]["resourceVersion"].as_str()?.parse().ok(),
            objects: ours.count(),
        })
    }

    async fn watch(&self, store: &mut Store) -> Next {
        let (accept, bookmarks) = match self.format {
            Format::Json => ("application/json", false),
            Format::Protobuf => ("application/vnd.kubernetes.protobuf, */*", true),
            Format::Table => ("application/json;as=Table;v=v1;g=meta.k8s.io,application/json", false),
            Format::Metadata => {
                ("application/vnd.kubernetes.protobuf;as=PartialObjectMetadata;g=meta.k8s.io;v=v1", true)
            }
            Format::WatchList => ("application/json", true),
        };
        let position = match store.version {
            Some(version) => format!("resourceVersion={version}"),
            None => {
                store.objects = 0;
                "sendInitialEvents=true&resourceVersionMatch=NotOlderThan".into()
            }
        };
        let timeout = fastrand::u32(900..1800);
        let target = format!(
            "{}?watch=true&{position}&allowWatchBookmarks={bookmarks}&timeoutSeconds={timeout}",
            self.path
        );
        let (started, lost_pings) = (Instant::now(), self.client.lost_pings());
        let mut watch = match self.client.call("GET", &target).header("accept", accept).send().await {
            Ok(response) if response.status() == 200 => Watch::new(response),
            Ok(response) if response.status() != 429 => {
                return Next::Relist(format!("status {}", response.status()));
            }
            _ => {
                tokio::time::sleep(BACKOFF).await;
                return Next::Watch;
            }
        };
        let mut events = 0;
        let ending = loop {
            self.ledger.progress.lock().unwrap()[self.slot] = store.version.map(|_| store.objects);
            match watch.next().await {
                Ok(Some(error)) if error.kind == "ERROR" => break Ok(Some(error)),
                Ok(Some(event)) => {
                    assert!(bookmarks || event.kind != "BOOKMARK", "a bookmark that was not asked for");
                    self.apply(&event, store);
                    events += 1;
                }
                ending => break ending,
            }
        };
        self.ledger.harm(
            || format!("{:?} watch of {} ended: {ending:?}", self.format, self.path),
            |harm| harm.ended_watches += 1,
        );
        match ending {
            Ok(Some(error)) if error.code == 429 => Next::Watch,
            Ok(Some(error)) => Next::Relist(format!("ERROR {}", error.code)),
            Err(Cut::Reset(why)) => Next::Relist(why),
            Err(_) if self.client.lost_pings() > lost_pings => Next::Relist("a lost ping".into()),
            _ if events == 0 && started.elapsed() < Duration::from_secs(1) => {
                Next::Relist("a very short watch".into())
            }
            _ => Next::Watch,
        }
    }

    fn apply(&self, event: &Event, store: &mut Store) {
        let Some(version) = &mut store.version else {
            store.objects += usize::from(number(&event.name).is_some());
            store.version = event.ends_initial_events.then_some(event.version);
            return;
        };
        *version = event.version;
        let Some(number) = number(&event.name) else { return };
        let note = || format!("{:?} got n-{number} when it had {} objects", self.format, store.objects);
        if number < store.objects {
            return self.ledger.harm(note, |harm| harm.repeated_events += 1);
        } else if number > store.objects {
            self.ledger.harm(note, |harm| harm.missed_events += number - store.objects);
        }
        store.objects = number + 1;
        let is_busy = self.slot.is_multiple_of(2);
        let lateness =
            self.ledger.written.lock().unwrap().get(number).filter(|_| is_busy).map(Instant::elapsed);
        let mut tally = self.ledger.tally.lock().unwrap();
        tally.events += 1;
        tally.latest_event = tally.latest_event.max(lateness.unwrap_or_default());
    }
}

/// Returns N for the name `n-N`. Other names occur, because a controller-manager puts an object into each namespace.
fn number(name: &str) -> Option<usize> {
    name.strip_prefix("n-")?.parse().ok()
}

const BACKOFF: Duration = Duration::from_millis(800);
/// client-go gives up on a connection that has been silent for this long.
const SILENCE: Duration = Duration::from_secs(45);
