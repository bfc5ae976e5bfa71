//! A seeded property test of the watch relay, through the real binary.
//!
//! Each case has a random history and backends that split it at random bytes, add bookmarks, answer 410
//! or 429, end early, and die in the middle of events. What the client gets has to be the true history
//! in order, or a prefix of it followed by an end that is safe to watch again from.
//!
//! `EVENKEEL_SEED` chooses other cases. Timing is not seeded, so a failure may take a few runs to recur.

use std::sync::{Arc, Mutex};

use fastrand::Rng;
use futures_util::future::join_all;
use lab::client::{Client, Protocol};
use lab::sim::{self, Answer, Feed, Seen};
use serde_json::json;

use crate::rig::Scripted;

const CASES: u64 = 400;
/// The version at which every history begins.
const BASE: u64 = 1000;

struct Case {
    start: Start,
    protobuf: bool,
    bookmarks: bool,
    plural: &'static str,
    initial_events: Vec<Change>,
    history: Vec<Change>,
    faults: Mutex<Faults>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Start {
    Version,
    InitialEvents,
    WatchList,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Change {
    kind: String,
    name: String,
    version: u64,
}

struct Faults {
    random: Rng,
    streams: usize,
    sent_410: bool,
}

#[tokio::test]
async fn the_client_gets_the_true_history_or_a_prefix_and_a_safe_end() {
    let seed = std::env::var("EVENKEEL_SEED").map_or(1, |seed| seed.parse::<u64>().unwrap());
    let cases: Arc<Vec<_>> =
        Arc::new((0..CASES).map(|index| Case::new(Rng::with_seed(seed * CASES + index))).collect());
    let rig = Scripted::new(3, {
        let cases = cases.clone();
        move |_, seen: Seen| {
            std::future::ready(
                cases[seen.path().split('/').nth(4).unwrap().parse::<usize>().unwrap()].answer(seen),
            )
        }
    });
    let gateway = rig.gateway().await;
    let clients =
        [Protocol::Http2, Protocol::Http1].map(|protocol| gateway.admin_dial().protocol(protocol).client());
    let whole =
        join_all(cases.iter().enumerate().map(|(index, case)| case.check(&clients[index % 2], index))).await;

    // A relay that gave up at every fault would be safe, and useless.
    let resumed = cases
        .iter()
        .zip(whole)
        .filter(|(case, whole)| *whole && case.faults.lock().unwrap().streams > 1)
        .count();
    assert!(resumed as u64 > CASES / 3, "only {resumed} cases got their whole history across a fault");
}

impl Case {
    fn new(mut random: Rng) -> Self {
        let plural = if random.u8(..4) == 0 { "events" } else { "configmaps" };
        let start =
            [Start::Version, Start::Version, Start::InitialEvents, Start::WatchList][random.usize(..4)];
        let objects = if start == Start::Version { 0 } else { random.usize(..6) };
        let change = |kind: &str, name, version| Change { kind: kind.into(), name, version };
        let initial_events =
            (0..objects).map(|n| change("ADDED", format!("s{n}"), random.u64(1..=BASE))).collect();
        let mut history: Vec<Change> = Vec::new();
        for n in 0..random.usize(5..30) {
            let kind = ["ADDED", "MODIFIED", "DELETED", "DELETED"][random.usize(..4)];
            let joins_batch = plural == "events"
                && kind == "DELETED"
                && history.last().is_some_and(|last| last.kind == kind);
            let version = history.last().map_or(BASE, |last| last.version)
                + if joins_batch { 0 } else { random.u64(1..5) };
            history.push(change(kind, format!("h{n}"), version));
        }
        let (protobuf, bookmarks) = (random.bool(), start == Start::WatchList || random.bool());
        Self {
            start,
            protobuf,
            bookmarks,
            plural,
            initial_events,
            history,
            faults: Mutex::new(Faults { random, streams: 0, sent_410: false }),
        }
    }

    /// Plays the client. Returns whether it got everything on one stream.
    async fn check(&self, client: &Client, index: usize) -> bool {
        let position = match self.start {
            Start::Version => format!("resourceVersion={BASE}"),
            Start::InitialEvents => "resourceVersion=0".into(),
            Start::WatchList => "sendInitialEvents=true&resourceVersionMatch=NotOlderThan".into(),
        };
        let target = format!(
            "/api/v1/namespaces/{index}/{}?watch=1&allowWatchBookmarks={}&{position}",
            self.plural, self.bookmarks
        );
        let response = lab::promptly("a watch", client.call("GET", &target).send()).await.unwrap();
        if response.status() == 429 {
            return false;
        }
        let (mut watch, truth) =
            (lab::client::Watch::new(response), [&self.initial_events[..], &self.history].concat());
        let what = format!("case {index}, {:?} of {}", self.start, self.plural);
        let (mut got, mut last_version, mut synced) = (0, None, self.start != Start::WatchList);
        while got < truth.len() {
            let next =
                lab::promptly(&what, watch.next()).await.unwrap_or_else(|cut| panic!("{what}: {cut:?}"));
            let Some(event) = next else {
                // A reflector starts an unfinished watch-list again; any other client goes on from its last version.
                let missed = |change: &Change| last_version.is_some_and(|last| change.version <= last);
                let in_initial_events = (1..self.initial_events.len()).contains(&got);
                assert!(
                    !synced || !(in_initial_events || truth[got..].iter().any(missed)),
                    "{what}: an unsafe end after {got}"
                );
                return false;
            };
            match &*event.kind {
                "ERROR" => {
                    let had_cause = self.faults.lock().unwrap().sent_410
                        || self.start == Start::InitialEvents
                        || self.plural == "events";
                    assert!(event.code == 410 && had_cause, "{what}: {event:?}");
                    return false;
                }
                "BOOKMARK" => {
                    assert!(self.bookmarks, "{what}: a bookmark that was not asked for");
                    assert!(
                        truth[got..].iter().all(|change| change.version > event.version),
                        "{what}: a bookmark ran ahead"
                    );
                    assert!(
                        !(synced && event.ends_initial_events),
                        "{what}: a second end of the initial events"
                    );
                    synced |= event.ends_initial_events;
                }
                _ => {
                    assert_eq!(
                        Change { kind: event.kind, name: event.name, version: event.version },
                        truth[got],
                        "{what}"
                    );
                    got += 1;
                }
            }
            last_version = Some(event.version);
        }
        true
    }

    /// Plays a backend, for one stream.
    fn answer(&self, seen: Seen) -> Answer {
        let mut faults = self.faults.lock().unwrap();
        let mut random = faults.random.fork();
        faults.streams += 1;
        if random.u8(..12) == 0 {
            return sim::text(429, "Too many requests, please try again later.");
        }
        let expired = random.u8(..8) == 0;
        faults.sent_410 |= expired;
        let frames =
            if expired { vec![self.encode("ERROR", "", 0, false)] } else { self.frames(&seen, &mut random) };
        let (answer, feed) = sim::feed(if self.protobuf {
            "application/vnd.kubernetes.protobuf;stream=watch"
        } else {
            "application/json"
        });
        tokio::spawn(play(feed, frames, seen.connection, random, expired));
        answer
    }

    fn frames(&self, seen: &Seen, random: &mut Rng) -> Vec<Vec<u8>> {
        let from: u64 = seen.query("resourceVersion").map_or(0, |text| text.parse().unwrap());
        let (bookmarks, marked) =
            (seen.query("allowWatchBookmarks") == Some("true"), seen.query("sendInitialEvents").is_some());
        let initial_events = self.initial_events.iter().filter(|_| from == 0 || marked);
        let mut frames: Vec<_> = initial_events
            .map(|change| self.encode(&change.kind, &change.name, change.version, false))
            .collect();
        frames.extend(marked.then(|| self.encode("BOOKMARK", "", BASE, true)));
        let mut at = from.max(BASE);
        for change in self.history.iter().filter(|change| change.version > from) {
            if bookmarks && at < change.version && random.u8(..3) == 0 {
                frames.push(self.encode("BOOKMARK", "", random.u64(at..change.version), false));
            }
            frames.push(self.encode(&change.kind, &change.name, change.version, false));
            at = change.version;
        }
        frames
    }

    fn encode(&self, kind: &str, name: &str, version: u64, ends_initial_events: bool) -> Vec<u8> {
        const DECOY: &str = "}\"resourceVersion\":\"999999\"\\";
        let annotation = if ends_initial_events {
            ("k8s.io/initial-events-end", "true")
        } else {
            ("resourceVersion", DECOY)
        };
        if !self.protobuf {
            let metadata = json!({"annotations": {annotation.0: annotation.1}, "name": name, "uid": name, "resourceVersion": version.to_string()});
            let object = json!({"apiVersion": "v1", "data": {"metadata": {"resourceVersion": "999999"}}, "kind": "Thing", "metadata": metadata});
            let object = if kind == "ERROR" { sim::status(410, "too old") } else { object };
            return format!("{}\n", json!({"type": kind, "object": object})).into();
        }
        let field = |number: u8, bytes: &[u8]| match bytes.len() {
            short @ ..128 => [&[number << 3 | 2, short as u8], bytes].concat(),
            long => [&[number << 3 | 2, long as u8 | 0x80, (long >> 7) as u8], bytes].concat(),
        };
        let annotations = [field(1, annotation.0.as_bytes()), field(2, annotation.1.as_bytes())].concat();
        let metadata = [
            field(1, name.as_bytes()),
            field(5, name.as_bytes()),
            field(6, version.to_string().as_bytes()),
            field(12, &annotations),
        ];
        // Field 6 of a Status is its code.
        let object = if kind == "ERROR" { vec![6 << 3, 0x9a, 0x03] } else { field(1, &metadata.concat()) };
        let envelope =
            [b"k8s\0".to_vec(), field(1, &[field(1, b"v1"), field(2, b"Thing")].concat()), field(2, &object)]
                .concat();
        let event = [field(1, kind.as_bytes()), field(2, &field(1, &envelope))].concat();
        [&(event.len() as u32).to_be_bytes()[..], &event].concat()
    }
}

async fn play(feed: Feed, frames: Vec<Vec<u8>>, connection: sim::Connection, mut random: Rng, expired: bool) {
    let fate = if expired { 0 } else { random.u8(..100) };
    let mut bytes = frames.concat();
    match fate {
        ..30 => {}
        30..45 => bytes = frames[..random.usize(..=frames.len())].concat(),
        _ => bytes.truncate(random.usize(..=bytes.len())),
    }
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        let longest = [3, 100, 2000][random.usize(..3)];
        feed.send(rest.split_off(..random.usize(1..=longest).min(rest.len())).unwrap().to_vec()).await;
    }
    // A reset discards what is queued, and the point is for that to arrive.
    tokio::time::sleep(std::time::Duration::from_millis(random.u64(..300))).await;
    match fate {
        _ if expired => {}
        ..30 => feed.closed().await,
        30..45 => {}
        99 => {
            connection.kill();
            feed.closed().await;
        }
        _ => feed.reset().await,
    }
}
