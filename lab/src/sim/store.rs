//! A script that stores what is created and serves gets, lists and watches of it, in JSON. Like a real
//! watch cache, each server's history begins when that server starts.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::watch;

use super::Seen;
use super::answers::{Answer, Feed, feed, json, status};

/// The storage behind simulated apiservers, in place of etcd. Clones share it.
#[derive(Clone, Default)]
pub struct Store(Arc<watch::Sender<Vec<(String, Value)>>>);

impl Store {
    /// Returns the current resource version. The object at index `i` has version `i + 2`.
    pub fn version(&self) -> u64 {
        self.0.borrow().len() as u64 + 1
    }

    /// Answers a request. `floor` is the version that the store had when this server started.
    pub fn answer(&self, seen: &Seen, floor: u64) -> Answer {
        let path = seen.path();
        if seen.head.method == "POST" {
            return self.create(path, serde_json::from_slice(&seen.body).unwrap());
        }
        if seen.query("watch").is_some() {
            let (answer, feed) = feed("application/json");
            let number = |key| seen.query(key).map(|text| text.parse::<u64>().unwrap());
            let from = number("resourceVersion").unwrap();
            // An apiserver takes a timeout of 0 as none.
            let timeout = number("timeoutSeconds").filter(|seconds| *seconds > 0).unwrap_or(3600);
            let bookmarks = seen.query("allowWatchBookmarks") == Some("true");
            tokio::spawn(self.clone().watch(feed, path.to_owned(), [from, floor, timeout], bookmarks));
            return answer;
        }
        let (version, objects) = (self.version(), self.0.borrow());
        if let Some((_, object)) = objects.iter().find(|(key, _)| key == path) {
            return json(200, object);
        }
        let limit = seen.query("limit").map_or(usize::MAX, |text| text.parse().unwrap());
        let items: Vec<_> = objects
            .iter()
            .filter(|(key, _)| is_in(key, path))
            .map(|(_, object)| object)
            .take(limit)
            .collect();
        json(
            200,
            &json!({"kind": "List", "metadata": {"resourceVersion": version.to_string()}, "items": items}),
        )
    }

    pub fn create(&self, collection: &str, mut object: Value) -> Answer {
        let key = format!("{collection}/{}", object["metadata"]["name"].as_str().unwrap());
        let created = self.0.send_if_modified(|objects| {
            let is_new = objects.iter().all(|(known, _)| *known != key);
            if is_new {
                object["metadata"]["resourceVersion"] = (objects.len() + 2).to_string().into();
                objects.push((key, object.clone()));
            }
            is_new
        });
        if created { json(201, &object) } else { json(409, &status(409, "it exists")) }
    }

    async fn watch(
        self,
        feed: Feed,
        collection: String,
        [mut at, floor, timeout]: [u64; 3],
        bookmarks: bool,
    ) {
        if at < floor {
            feed.event("ERROR", &status(410, &format!("too old resource version: {at} ({floor})"))).await;
            return;
        }
        let end = tokio::time::Instant::now() + Duration::from_secs(timeout);
        let (mut changes, mut owes_bookmark) = (self.0.subscribe(), bookmarks && timeout > 2);
        loop {
            let fresh: Vec<_> = changes.borrow_and_update().iter().skip(at as usize - 1).cloned().collect();
            at += fresh.len() as u64;
            for (_, object) in fresh.iter().filter(|(key, _)| is_in(key, &collection)) {
                feed.event("ADDED", object).await;
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = tokio::time::sleep_until(end - Duration::from_secs(2)), if owes_bookmark => {
                    let object = json!({"kind": "ConfigMap", "apiVersion": "v1", "metadata": {"resourceVersion": at.to_string()}});
                    owes_bookmark = !feed.event("BOOKMARK", &object).await;
                }
                () = tokio::time::sleep_until(end) => return,
                () = feed.closed() => return,
            }
        }
    }
}

fn is_in(key: &str, collection: &str) -> bool {
    key.rsplit_once('/').is_some_and(|(parent, _)| parent == collection)
}
