//! The model's apiservers, their streams, and what the gateway believes of them.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::Instant;

use super::history::{History, Item};
use crate::balance::BackendId;
use crate::config;
use crate::kube::version::ResourceVersion;
use crate::watch::machine::{BackendStatus, Cluster, Floors};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Up,
    /// It fails its readiness check and still serves.
    Stopping,
    Dead,
    Frozen,
}

#[derive(Debug)]
pub struct Server {
    pub health: Health,
    /// The gateway learns of a change a little later.
    pub seen_health: Health,
    pub noticed_at: Instant,
    /// When the current fault moves on or ends.
    pub recovers_at: Option<Instant>,
    pub is_drained: bool,
    /// Its cache has the history after `floor`, up to `applied`.
    pub floor: u64,
    pub applied: u64,
    pub is_lagging: bool,
    pub known_floor: Option<u64>,
    /// It answers 429 until then.
    pub busy_until: Instant,
    pub joined: Option<Instant>,
    /// The last moment at which it might have turned a watch away.
    pub last_trouble: Instant,
}

pub struct Servers {
    pub all: [Server; 3],
    pub settings: config::Watches,
    pub joins: u64,
    pub outages: u64,
    /// Whether initial events with bookmarks end in one, as they do from 1.34.
    pub mark_end_of_initial_events: bool,
    pub is_client_blocked: bool,
    /// This stands for the loads, which decide among backends that are otherwise equal.
    pub preference: usize,
}

#[derive(Debug)]
pub struct Stream {
    pub server: usize,
    pub queue: VecDeque<Item>,
    /// These come before the queue. The gateway holds them, so no fault of the server touches them.
    pub shared_events: VecDeque<Item>,
    /// The version of the initial events that it began with.
    pub initial_events_at: Option<u64>,
    /// The events up to here are in the queue, or have been.
    position: u64,
    next_bookmark: Option<Instant>,
    is_over: bool,
}

impl Server {
    pub fn new(floor: u64, applied: u64, now: Instant) -> Self {
        Self {
            health: Health::Up,
            seen_health: Health::Up,
            noticed_at: now,
            recovers_at: None,
            is_drained: false,
            floor,
            applied,
            is_lagging: false,
            known_floor: None,
            busy_until: now,
            joined: None,
            last_trouble: now,
        }
    }

    pub fn is_usable(&self) -> bool {
        self.seen_health == Health::Up && !self.is_drained
    }
}

impl Servers {
    pub fn new(all: [Server; 3]) -> Self {
        Self {
            all,
            settings: config::Watches {
                failback: true,
                rebalance: false,
                refresh: true,
                refresh_rate: 200,
                resume_window: Duration::from_secs(10),
            },
            joins: 0,
            outages: 0,
            mark_end_of_initial_events: true,
            is_client_blocked: false,
            preference: 0,
        }
    }

    /// Opens a watch after a version, or with initial events.
    pub fn open(
        &self,
        server: usize,
        after: Option<u64>,
        bookmarks: bool,
        history: &History,
        now: Instant,
    ) -> Stream {
        let Server { floor, applied, .. } = self.all[server];
        let mut stream = Stream {
            server,
            queue: VecDeque::new(),
            shared_events: VecDeque::new(),
            initial_events_at: after.is_none().then_some(applied),
            position: after.unwrap_or(applied),
            next_bookmark: bookmarks.then_some(now + BOOKMARK_INTERVAL),
            is_over: false,
        };
        match after {
            Some(version) if version < floor => {
                stream.queue.push_back(Item::Error(410));
                stream.finish(Item::End);
            }
            Some(_) => {}
            None => {
                stream.queue.extend(history.initial_events(applied).into_iter().map(Item::Change));
                if bookmarks && self.mark_end_of_initial_events {
                    stream.queue.push_back(Item::Bookmark { version: applied, ends_initial_events: true });
                }
            }
        }
        stream
    }

    /// Opens a watch-list whose initial events have been fetched earlier, at `version`, from any server.
    pub fn open_after_shared_events(
        &self,
        server: usize,
        version: u64,
        history: &History,
        now: Instant,
    ) -> Stream {
        let end = Item::Bookmark { version, ends_initial_events: true };
        Stream {
            shared_events: history
                .initial_events(version)
                .into_iter()
                .map(Item::Change)
                .chain([end])
                .collect(),
            initial_events_at: Some(version),
            ..self.open(server, Some(version), true, history, now)
        }
    }

    fn usable(&self) -> impl Iterator<Item = usize> {
        (0..3).map(|turn| (turn + self.preference) % 3).filter(|index| self.all[*index].is_usable())
    }
}

impl Stream {
    /// Queues what the server's cache has applied since the last call.
    pub fn fill(&mut self, server: &Server, history: &History, now: Instant) {
        if self.is_over || server.health == Health::Frozen {
            return;
        }
        self.queue.extend(history.between(self.position, server.applied).iter().copied().map(Item::Change));
        // A real cache sends no bookmark until it has reached the watch's start. The model is harsher, and sends a stale one.
        if self.next_bookmark.is_some_and(|at| now >= at) {
            self.queue.push_back(Item::Bookmark { version: server.applied, ends_initial_events: false });
            self.next_bookmark = Some(now + BOOKMARK_INTERVAL);
        }
        self.position = self.position.max(server.applied);
    }

    /// Ends the stream, and loses some of what was on its way.
    pub fn cut(&mut self, last: Item, random: &mut Rng) {
        if !self.is_over {
            self.queue.truncate(random.usize(..=self.queue.len()));
            self.finish(last);
        }
    }

    pub fn finish(&mut self, last: Item) {
        if !std::mem::replace(&mut self.is_over, true) {
            self.queue.push_back(last);
        }
    }
}

pub fn id(index: usize) -> BackendId {
    BackendId(index as u64 + 1)
}

pub fn index(backend: BackendId) -> usize {
    backend.0 as usize - 1
}

impl Cluster for Servers {
    fn settings(&self) -> config::Watches {
        self.settings
    }

    fn joins(&self) -> u64 {
        self.joins
    }

    fn outages(&self) -> u64 {
        self.outages
    }

    fn status(&self, backend: BackendId) -> BackendStatus {
        let server = &self.all[index(backend)];
        BackendStatus {
            is_eligible: server.is_usable(),
            is_preferred: server.is_usable(),
            keeps_watches: server.is_usable(),
            is_exiting: server.seen_health == Health::Dead,
            is_abandoned: server.seen_health == Health::Frozen && self.has_eligible_backend(),
            is_drained: server.is_drained,
            ends_stuck_watches: true,
            slow_start_ends: server.joined.map(|joined| joined + Duration::from_secs(5)),
        }
    }

    fn has_eligible_backend(&self) -> bool {
        self.usable().next().is_some()
    }

    fn pick(&self, excluded: &[BackendId], cursor: Option<ResourceVersion>) -> Option<BackendId> {
        let lacks_history = |backend: &BackendId| cursor.is_some() && self.floor(*backend) > cursor;
        self.usable().map(id).filter(|backend| !excluded.contains(backend)).min_by_key(lacks_history)
    }

    fn pick_for_rebalance(&self, own: BackendId, cursor: ResourceVersion) -> Option<BackendId> {
        self.pick(&[own], Some(cursor))
    }

    fn floor(&self, backend: BackendId) -> Option<ResourceVersion> {
        self.all[index(backend)].known_floor.map(ResourceVersion)
    }

    fn other_floors(&self, own: BackendId) -> Floors {
        let floors = || self.usable().map(id).filter(|other| *other != own).map(|other| self.floor(other));
        Floors {
            highest: floors().flatten().max().unwrap_or(ResourceVersion(0)),
            are_all_known: floors().all(|floor| floor.is_some()),
        }
    }

    fn may_have_unread_data(&self) -> bool {
        self.is_client_blocked
    }
}

const BOOKMARK_INTERVAL: Duration = Duration::from_secs(25);
