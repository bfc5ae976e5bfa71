//! The guard as the workers and the control thread use it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout};

use super::class::CheapKind;
use super::controller::{Controller, Observation};
use super::queue::{ListId, Queue, Scope, Ticket};
use super::report::{Episode, GuardReport};
use super::slowdown::Slowdown;
use crate::callers::Role;
use crate::clock::unix_now;
use crate::config::ClusterName;

/// Its lock is taken twice for each list, and for a few hundred cheap requests a second.
pub struct Guard(Mutex<State>);

struct State {
    cluster: Option<ClusterName>,
    decisions: Decisions,
    /// Each waiting list is sent the moment at which it may go.
    waiters: HashMap<ListId, oneshot::Sender<Instant>>,
    is_enabled: bool,
    episode: Option<Episode>,
}

/// The guard's pure parts, as the simulation runs them too.
pub(super) struct Decisions {
    pub queue: Queue,
    pub slowdown: Slowdown,
    pub controller: Controller,
}

#[derive(Clone, Copy)]
pub struct Conditions {
    pub is_enabled: bool,
    pub usable_backends: usize,
}

pub enum Admission {
    /// The list may go. With `would_be_held` it would have had to wait, had the guard been on.
    Now {
        permit: Permit,
        would_be_held: bool,
    },
    Later(Wait),
    /// Too many lists are waiting.
    Refused,
}

pub struct Wait {
    permit: Permit,
    start: oneshot::Receiver<Instant>,
}

/// A list's place in the queue, and then among those in flight.
pub struct Permit {
    guard: Arc<Guard>,
    id: ListId,
    /// The list's uncompressed size, once it is known.
    pub bytes: u64,
}

impl Guard {
    pub fn new(cluster: Option<ClusterName>, now: Instant) -> Arc<Self> {
        let state = State {
            cluster,
            decisions: Decisions::new(now),
            waiters: HashMap::new(),
            is_enabled: false,
            episode: None,
        };
        Arc::new(Self(Mutex::new(state)))
    }

    pub fn holds(&self, user: &str) -> bool {
        self.state().decisions.queue.holds(user)
    }

    pub fn admit(self: &Arc<Self>, ticket: &Ticket, now: Instant) -> Admission {
        let mut state = self.state();
        let Decisions { queue, controller, .. } = &mut state.decisions;
        let is_full = queue.waiting() >= MAX_WAITING && ticket.role != Role::ControlPlane
            || queue.open_of(&ticket.user) >= MAX_OF_A_USER;
        if is_full && queue.holds(&ticket.user) {
            return Admission::Refused;
        }
        let (id, must_wait) = queue.arrive(ticket, now);
        let permit = Permit { guard: self.clone(), id, bytes: 0 };
        if !must_wait {
            let would_be_held = controller.hold().is_some_and(|hold| hold.scope.covers(&ticket.user));
            return Admission::Now { permit, would_be_held };
        }
        let (sender, mut start) = oneshot::channel();
        state.waiters.insert(id, sender);
        state.let_through(now);
        match start.try_recv() {
            Ok(at) if at <= now => Admission::Now { permit, would_be_held: false },
            Ok(at) => Admission::Later(Wait::until(permit, at)),
            Err(_) => Admission::Later(Wait { permit, start }),
        }
    }

    pub fn observe(&self, kind: CheapKind, user: &Arc<str>, latency: Duration) {
        self.state().decisions.slowdown.add(kind, user, latency);
    }

    /// It has to be called every `TICK`.
    pub fn tick(&self, conditions: Conditions, now: Instant) {
        let mut state = self.state();
        state.is_enabled = conditions.is_enabled;
        for id in state.decisions.tick(conditions, now) {
            state.wake(id, now);
        }
        state.let_through(now);
        state.note_episode();
    }

    pub fn report(&self) -> GuardReport {
        let state = self.state();
        let Decisions { queue, controller, .. } = &state.decisions;
        let is_under_way = state.episode.as_ref().is_some_and(|episode| episode.ended.is_none());
        GuardReport {
            enabled: state.is_enabled,
            slowdown: controller.slowdown(),
            limit: controller.hold().filter(|_| is_under_way).map(|hold| hold.limit),
            waiting: queue.waiting(),
            episode: state.episode.clone(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Decisions {
    pub fn new(now: Instant) -> Self {
        Self { queue: Queue::new(now), slowdown: Slowdown::new(now), controller: Controller::new(now) }
    }

    /// Returns the waiting lists that are no longer held.
    pub fn tick(&mut self, conditions: Conditions, now: Instant) -> Vec<ListId> {
        let demands = self.queue.demands(now);
        let is_quiet = self.controller.is_quiet(&demands);
        let observation = Observation {
            slowdown: self.slowdown.read(is_quiet, now),
            demands: &demands,
            counted: self.queue.counted(),
            waiting: self.queue.waiting(),
            usable_backends: conditions.usable_backends,
        };
        self.controller.step(&observation, now);
        self.queue.set_hold(self.controller.hold().filter(|_| conditions.is_enabled).cloned(), now);
        self.queue.release_uncovered(now)
    }
}

impl State {
    fn let_through(&mut self, now: Instant) {
        while let Some((id, at)) = self.decisions.queue.next(now) {
            self.wake(id, at);
        }
    }

    fn wake(&mut self, id: ListId, at: Instant) {
        // A list whose client has just left is about to drop its permit.
        let _ = self.waiters.remove(&id).map(|waiter| waiter.send(at));
    }

    /// The hold after an outage is a precaution, and is reported only once it has been needed.
    fn note_episode(&mut self) {
        let controller = &self.decisions.controller;
        let users =
            controller.hold().filter(|_| controller.has_been_needed()).map(|hold| match &hold.scope {
                Scope::Users(users) => users.iter().map(ToString::to_string).collect(),
                Scope::Everyone => Vec::new(),
            });
        let cluster = self.cluster.as_ref().map(ClusterName::as_str);
        let present = self.episode.as_mut().filter(|episode| episode.ended.is_none());
        match (users, present) {
            (None, None) => {}
            (None, Some(episode)) => {
                episode.ended = Some(unix_now());
                tracing::info!(cluster, users = episode.whom().as_str(), "the overload is over");
            }
            (Some(users), Some(episode)) if episode.users == users => {}
            (Some(users), earlier) => {
                let episode = Episode {
                    users,
                    began: earlier.map_or(unix_now(), |earlier| earlier.began),
                    ended: None,
                };
                let (users, slowdown) = (episode.whom(), (controller.slowdown() * 10.0).round() / 10.0);
                match self.is_enabled {
                    true => tracing::warn!(
                        cluster,
                        users = users.as_str(),
                        slowdown,
                        "the guard is holding lists"
                    ),
                    false => tracing::warn!(
                        cluster,
                        users = users.as_str(),
                        slowdown,
                        "with --guard, lists would be held now"
                    ),
                }
                self.episode = Some(episode);
            }
        }
    }
}

impl Wait {
    fn until(permit: Permit, at: Instant) -> Self {
        let (sender, start) = oneshot::channel();
        let _ = sender.send(at);
        Self { permit, start }
    }

    /// Returns `None` if the list's turn has not come within `MAX_WAIT`.
    pub async fn for_turn(self) -> Option<Permit> {
        sleep_until(timeout(MAX_WAIT, self.start).await.ok()?.ok()?).await;
        Some(self.permit)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let (mut state, now) = (self.guard.state(), Instant::now());
        state.waiters.remove(&self.id);
        state.decisions.queue.finish(self.id, self.bytes, now);
        state.let_through(now);
    }
}

pub const TICK: Duration = Duration::from_millis(500);
/// Clients allow a request the apiserver's 60 s, and the list itself needs some of that.
const MAX_WAIT: Duration = Duration::from_secs(45);
/// This is four lists for each node of the largest cluster.
const MAX_WAITING: usize = 60_000;
const MAX_OF_A_USER: usize = 15_000;
