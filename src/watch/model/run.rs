//! One case of the model. It stages the faults, and drives the machine as the real driver would.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use http::StatusCode;
use tokio::time::Instant;

use super::client::{Check, Client, require};
use super::history::{History, Item, Subject};
use super::servers::{Health, Server, Servers, Stream, id, index};
use crate::kube::version::ResourceVersion;
use crate::kube::watch::{Encoding, Event, Scope, Start};
use crate::watch::machine::{
    Action, Attempt, AttemptError, Cluster, EndReason, Ending, Finding, Finish, FirstItem, Input, Lookup,
    LookupError, Machine, MoveReason, OpenFrom, QuietSpan, Unresumable, WatchSpec,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Faults {
    Any,
    /// Each server is stopped or killed once, four seconds after the one before it has come back.
    RollingRestart,
}

pub struct Run {
    pub outcomes: BTreeSet<String>,
    faults: Faults,
    random: Rng,
    began: Instant,
    now: Instant,
    /// The chances in each tick, in thousandths, of a write to the watched objects and of a fault.
    write_rate: u32,
    fault_rate: u32,
    /// Whether this case drains the gateway while the watch's stream lags.
    drains_when_behind: bool,
    restarted: usize,
    history: History,
    servers: Servers,
    client: Client,
    spec: WatchSpec,
    machine: Machine,
    stream: Option<Stream>,
    attempt: Option<PendingAttempt>,
    lookup: Option<(Lookup, u64, Instant)>,
    /// The item that the machine is being told of, and the stream that it is being offered.
    item: Option<Item>,
    offered: Option<Stream>,
    blocked: Option<(Instant, Instant)>,
    observed: Observed,
    is_over: bool,
    trace: Vec<String>,
}

struct PendingAttempt {
    attempt: Attempt,
    /// When the response comes, and then when the stream's silence counts as success.
    due: Instant,
    stream: Option<Stream>,
}

/// What the checks need to know of the run so far. None of it is taken from the machine's state.
#[derive(Debug, Default)]
struct Observed {
    /// The machine has been shown that the client has every event up to this version.
    position: Option<u64>,
    stream_lost_at: Option<Instant>,
    lost_streams: u32,
    retry_after: [Option<Instant>; 3],
    had_oversized_event: bool,
    was_blocked: bool,
    is_draining: bool,
    was_ended_cleanly: bool,
    /// The stream's server has frozen at some time since the last event, and the gateway has not given the stream up.
    is_silence_from_freeze: bool,
}

impl Run {
    pub fn new(seed: u64, faults: Faults) -> Self {
        let (mut random, now) = (Rng::with_seed(seed), Instant::now());
        let subjects = [
            Subject::Collection,
            Subject::Collection,
            Subject::OneObject,
            Subject::OneObject,
            Subject::NameInTwoNamespaces,
            Subject::Events,
        ];
        let history = History::new(subjects[random.usize(..6)], &mut random);
        let is_rough = faults == Faults::Any;
        let after =
            Start::After(ResourceVersion(history.revision - if is_rough { random.u64(..8) } else { 0 }));
        let start = [after, after, Start::InitialEvents, Start::WatchList][random.usize(..4)];
        let wants_bookmarks = start == Start::WatchList || random.bool();
        let mut floor = || {
            if is_rough && history.subject != Subject::Events && random.u8(..4) == 0 {
                history.revision
            } else {
                1
            }
        };
        let mut servers = Servers::new([(); 3].map(|()| Server::new(floor(), history.revision, now)));
        if is_rough {
            servers.settings.failback = random.u8(..4) > 0;
            servers.settings.refresh = random.u8(..8) > 0;
            servers.mark_end_of_initial_events = start == Start::WatchList || random.bool();
        }
        let has_timeout = is_rough && random.u8(..4) == 0;
        let is_one_name = matches!(history.subject, Subject::OneObject | Subject::NameInTwoNamespaces);
        let has_shared_events = start == Start::WatchList && !is_one_name && random.bool();
        let spec = WatchSpec {
            backend: id(random.usize(..3)),
            start,
            scope: match history.subject {
                Subject::OneObject => Scope::NamespacedName,
                Subject::NameInTwoNamespaces => Scope::Name,
                Subject::Collection | Subject::Events => Scope::Collection,
            },
            is_of_events: history.subject == Subject::Events,
            is_built_in: true,
            unresumable: None,
            wants_bookmarks,
            adds_bookmarks: !wants_bookmarks,
            has_shared_events,
            starts_on_bulk_lane: start == Start::WatchList && history.subject == Subject::Collection,
            has_timeout,
            deadline: now + Duration::from_secs(if has_timeout { random.u64(5..60) } else { 1800 }),
            jitter: random.u8(..),
        };
        let position = if let Start::After(version) = start { Some(version.0) } else { None };
        let stream = match has_shared_events {
            true => {
                let version = history.revision - if is_rough { random.u64(..8) } else { 0 };
                servers.open_after_shared_events(index(spec.backend), version, &history, now)
            }
            false => servers.open(index(spec.backend), position, true, &history, now),
        };
        Self {
            outcomes: BTreeSet::new(),
            faults,
            began: now,
            now,
            write_rate: [0, 3, 30, 400][random.usize(..4)],
            fault_rate: [10, 30, 100][random.usize(..3)],
            drains_when_behind: random.bool(),
            restarted: 0,
            client: Client::new(start, wants_bookmarks),
            machine: Machine::new(spec, &servers, now),
            stream: Some(stream),
            attempt: None,
            lookup: None,
            item: None,
            offered: None,
            blocked: None,
            observed: Observed { position, ..Observed::default() },
            is_over: false,
            trace: Vec::new(),
            random,
            history,
            servers,
            spec,
        }
    }

    pub fn describe(&self) -> String {
        let recent = &self.trace[self.trace.len().saturating_sub(40)..];
        format!(
            "{:?} {:?}\n{:?}\n{:?}\n{}",
            self.history.subject,
            self.spec,
            self.client,
            self.observed,
            recent.join("\n")
        )
    }

    pub fn play(&mut self) -> Check {
        self.step(Input::ClusterChanged)?;
        while !self.is_over && self.now < self.began + ROUGH_TIME + CALM_TIME {
            self.now += TICK;
            self.deliver()?;
            if self.now < self.began + ROUGH_TIME {
                self.write();
                self.stage_fault()?;
            }
            self.observed.is_silence_from_freeze |= self
                .stream
                .as_ref()
                .is_some_and(|stream| self.servers.all[stream.server].health == Health::Frozen);
            self.advance_servers()?;
            self.advance_attempt()?;
            self.advance_lookup()?;
            if self.machine.alarm().is_some_and(|alarm| alarm <= self.now) {
                self.step(Input::Alarm)?;
                require(
                    self.is_over || self.machine.alarm().is_none_or(|alarm| alarm > self.now),
                    "the alarm rings for ever",
                )?;
            }
        }
        if self.is_over {
            return Ok(());
        }
        self.outcomes.insert("survived".into());
        require(!self.spec.has_timeout && !self.observed.is_draining, "the watch has outlived its time")?;
        require(self.client.missing(&self.history).is_empty(), "the watch has fallen silent")?;
        require(
            self.stream.is_some() && self.attempt.is_none() && self.lookup.is_none(),
            "the watch has not come to rest",
        )?;
        let is_at_origin = self.stream.as_ref().is_some_and(|stream| id(stream.server) == self.spec.backend);
        require(is_at_origin || self.faults == Faults::Any, "the watch has not gone back to its origin")
    }

    fn chance(&mut self, thousandths: u32) -> bool {
        self.random.u32(..1000) < thousandths
    }

    fn within(&mut self, millis: std::ops::Range<u64>) -> Instant {
        self.now + Duration::from_millis(self.random.u64(millis))
    }

    /// Other resources are written all the time, so a restarted cache starts above a quiet watch's cursor.
    fn write(&mut self) {
        self.history.revision += self.random.u64(..2);
        if self.chance(self.write_rate) {
            self.history.write(&mut self.random);
        }
    }

    fn stage_fault(&mut self) -> Check {
        if self.faults == Faults::RollingRestart {
            let is_calm = self
                .servers
                .all
                .iter()
                .all(|server| self.now >= server.last_trouble + Duration::from_secs(4));
            if self.restarted < 3 && is_calm {
                let health = if self.random.bool() { Health::Dead } else { Health::Stopping };
                self.set_health(self.restarted, health, 500..2500);
                self.restarted += 1;
            }
            return Ok(());
        }
        // A stream that has yet to catch up with the client is as silent as one that has nothing to send.
        let is_behind = self.stream.as_ref().is_some_and(|stream| {
            Some(self.servers.all[stream.server].applied) <= self.observed.position
                && self.servers.all[stream.server].is_lagging
        });
        if is_behind && self.spec.is_of_events && self.drains_when_behind && self.chance(50) {
            self.outcomes.insert("drained_while_behind".into());
            return self.drain_gateway();
        }
        // The stream is lost while a move is under way, whose attempts were made for an older cursor.
        if let Some(own) = self.stream.as_ref().map(|stream| stream.server)
            && self.attempt.is_some()
            && self.servers.all[own].health != Health::Frozen
            && self.chance(30)
        {
            self.outcomes.insert("cut_while_moving".into());
            self.cut_streams(own, Item::Broken);
        }
        // Faults favour the start, where the initial events are, and the watch's own server.
        let is_starting = self.now < self.began + 4 * TICK;
        if !self.chance(if is_starting { 150 } else { self.fault_rate }) {
            return Ok(());
        }
        let own = self.stream.as_ref().map(|stream| stream.server).filter(|_| self.random.bool());
        let target = own.unwrap_or(self.random.usize(..3));
        let is_up = self.servers.all[target].health == Health::Up;
        match self.random.u8(..40) {
            ..5 if is_up => self.set_health(target, Health::Dead, 500..14_000),
            5..9 if is_up => self.set_health(target, Health::Stopping, 100..4000),
            9..11 if is_up => self.set_health(target, Health::Frozen, 200..8000),
            11..16 if is_up => self.cut_streams(target, Item::Broken),
            16..20 if is_up => self.cut_streams(target, Item::End),
            20..24 => self.servers.all[target].busy_until = self.within(100..6000),
            24..28 => self.servers.all[target].is_lagging ^= true,
            28..31 if self.blocked.is_none() => self.blocked = Some((self.now, self.within(50..3000))),
            31..33 => return self.change_cluster(|servers| servers.all[target].is_drained ^= true),
            33..39 => return self.step(Input::Rebalance),
            39 => return self.drain_gateway(),
            _ => {}
        }
        Ok(())
    }

    fn drain_gateway(&mut self) -> Check {
        self.observed.is_draining = true;
        let at = self.within(0..2000);
        self.step(Input::GatewayDraining(at))
    }

    fn set_health(&mut self, target: usize, health: Health, lasts: std::ops::Range<u64>) {
        let noticed_at = self.within(if health == Health::Frozen { 2000..4000 } else { 0..200 });
        let recovers_at = (health != Health::Up).then(|| self.within(lasts));
        let server = &mut self.servers.all[target];
        (server.health, server.noticed_at, server.recovers_at) = (health, noticed_at, recovers_at);
        if health == Health::Dead {
            self.cut_streams(target, Item::Broken);
        }
    }

    fn cut_streams(&mut self, target: usize, last: Item) {
        self.servers.all[target].last_trouble = self.now;
        let attempted = self.attempt.as_mut().and_then(|pending| pending.stream.as_mut());
        for stream in self.stream.iter_mut().chain(attempted).filter(|stream| stream.server == target) {
            stream.cut(last, &mut self.random);
        }
    }

    fn advance_servers(&mut self) -> Check {
        let (now, is_calm) = (self.now, self.now >= self.began + ROUGH_TIME);
        self.servers.preference = self.random.usize(..3);
        for target in 0..3 {
            let server = &mut self.servers.all[target];
            match server.health {
                _ if server.recovers_at.is_none_or(|at| now < at) => {}
                Health::Stopping => self.set_health(target, Health::Dead, 500..2500),
                Health::Dead => {
                    // Events are served from etcd, which keeps its history through a restart.
                    server.floor = if self.spec.is_of_events { 1 } else { self.history.revision };
                    (server.applied, server.known_floor) = (self.history.revision, None);
                    self.set_health(target, Health::Up, 0..1);
                }
                Health::Frozen | Health::Up => self.set_health(target, Health::Up, 0..1),
            }
            let server = &mut self.servers.all[target];
            if server.health != Health::Frozen && (is_calm || !server.is_lagging) {
                server.applied = self.history.revision;
            }
            if server.health != Health::Up || !server.is_usable() || now < server.busy_until {
                server.last_trouble = now;
            }
            if server.seen_health != server.health && now >= server.noticed_at {
                self.change_cluster(|servers| servers.all[target].seen_health = servers.all[target].health)?;
            } else if is_calm && server.is_drained {
                self.change_cluster(|servers| servers.all[target].is_drained = false)?;
            }
        }
        Ok(())
    }

    fn change_cluster(&mut self, change: impl FnOnce(&mut Servers)) -> Check {
        let were_usable = self.servers.all.each_ref().map(Server::is_usable);
        change(&mut self.servers);
        for (server, was_usable) in self.servers.all.iter_mut().zip(were_usable) {
            if server.is_usable() && !was_usable {
                server.joined = Some(self.now);
                self.servers.joins += 1;
            } else if !server.is_usable() {
                server.last_trouble = self.now;
            }
        }
        if were_usable.contains(&true) && !self.servers.has_eligible_backend() {
            self.servers.outages += 1;
        }
        self.step(Input::ClusterChanged)
    }

    /// A stream delivers a few items in each tick, so that a fault can fall within the initial events or a batch.
    fn deliver(&mut self) -> Check {
        if let Some(stream) = &mut self.stream {
            stream.fill(&self.servers.all[stream.server], &self.history, self.now);
            if self.blocked.is_some_and(|(since, _)| self.now > since + 3 * TICK) && stream.queue.len() > 5 {
                // An apiserver ends the watch of a slow reader cleanly.
                stream.cut(Item::End, &mut self.random);
            }
            if self.spec.has_timeout
                && self.now >= self.spec.deadline
                && self.servers.all[stream.server].health != Health::Frozen
            {
                stream.finish(Item::End);
            }
        }
        self.servers.is_client_blocked = self.blocked.is_some_and(|(_, until)| self.now < until);
        if self.servers.is_client_blocked {
            self.observed.was_blocked = true;
            return Ok(());
        } else if let Some((since, _)) = self.blocked.take().filter(|_| self.stream.is_some()) {
            self.step(Input::ClientUnblocked { waited: self.now - since })?;
        }
        for _ in 0..self.random.usize(1..4) {
            let Some(stream) = &mut self.stream else { break };
            let is_frozen = self.servers.all[stream.server].health == Health::Frozen;
            let shared = stream.shared_events.pop_front();
            let Some(item) = shared.or_else(|| stream.queue.pop_front_if(|_| !is_frozen)) else { break };
            self.deliver_item(item)?;
        }
        Ok(())
    }

    fn deliver_item(&mut self, item: Item) -> Check {
        let Some(stream) = &mut self.stream else { return Ok(()) };
        if let (Item::Change(_) | Item::Bookmark { .. }, Some(at)) = (item, stream.initial_events_at) {
            self.client.begin_initial_events(at, &self.history);
        }
        self.observed.is_silence_from_freeze &= item == Item::End;
        let shown = match item {
            Item::End => {
                self.observed.was_ended_cleanly = true;
                self.item = Some(item);
                return self.step(Input::StreamEnded);
            }
            Item::Broken => return self.step(Input::StreamBroken),
            // The server dies in the middle of an event that is too large to gather, or gets it through.
            Item::Change(_) if self.faults == Faults::Any && self.random.u32(..300) == 0 => {
                self.observed.had_oversized_event = true;
                self.step(Input::Fragment { is_last: false })?;
                self.item = Some(item);
                return if self.random.bool() {
                    self.client.is_mid_event = false;
                    self.step(Input::Fragment { is_last: true })
                } else {
                    self.step(Input::StreamBroken)
                };
            }
            Item::Change(change) if change.kind == "ADDED" && self.observed.position.is_none() => None,
            // More Events may have expired at the same version.
            Item::Change(change) => Some(change.version - u64::from(self.spec.is_of_events)),
            Item::Bookmark { version, .. } => Some(version),
            Item::Error(_) => None,
        };
        self.observed.position = self.observed.position.max(shown);
        self.item = Some(item);
        let frame = item.frame();
        self.step(Input::Event { event: Event::parse(Encoding::Json, &frame).unwrap(), frame: &frame })
    }

    fn advance_attempt(&mut self) -> Check {
        let Some(mut pending) = self.attempt.take() else { return Ok(()) };
        let (target, from) = (index(pending.attempt.backend), pending.attempt.from);
        let server = &self.servers.all[target];
        let error = |code, retry_after, event| {
            Input::AttemptFailed(AttemptError::Status { code, retry_after, event })
        };
        let is_due = self.now >= pending.due;
        match (&mut pending.stream, server.health) {
            (_, Health::Frozen) if server.seen_health == Health::Frozen => {
                return self.step(Input::AttemptFailed(AttemptError::NoAnswer));
            }
            (None, Health::Frozen) => {}
            (None, _) if !is_due => {}
            (None, Health::Dead) => return self.step(Input::AttemptFailed(AttemptError::NoAnswer)),
            (None, _) if self.now < server.busy_until => {
                let wait = self.random.bool().then(|| Duration::from_secs(self.random.u64(1..4)));
                self.observed.retry_after[target] = wait.map(|wait| self.now + wait);
                self.outcomes.extend(wait.map(|_| "retry_after".into()));
                return self.step(error(StatusCode::TOO_MANY_REQUESTS, wait, None));
            }
            (None, _) => {
                let after = if let OpenFrom::After(version) = from { Some(version.0) } else { None };
                pending.stream = Some(self.servers.open(target, after, true, &self.history, self.now));
                pending.due =
                    self.now + Duration::from_secs(if from == OpenFrom::CurrentObject { 3 } else { 1 });
            }
            (Some(stream), health) => {
                stream.fill(server, &self.history, self.now);
                match stream.queue.front().copied().filter(|_| health != Health::Frozen) {
                    None if !is_due => {}
                    Some(Item::End | Item::Broken) => {
                        return self.step(Input::AttemptFailed(AttemptError::NoAnswer));
                    }
                    Some(item @ Item::Error(_)) => {
                        self.servers.all[target].known_floor = Some(server.floor);
                        return self.step(error(StatusCode::GONE, None, Some(item.frame())));
                    }
                    first => {
                        let frame = first.map(Item::frame).unwrap_or_default();
                        self.offered = pending.stream;
                        let first =
                            Event::parse(Encoding::Json, &frame).map_or(FirstItem::Silence, FirstItem::Event);
                        self.step(Input::AttemptOpened(first))?;
                        if self.offered.take().is_none() && from == OpenFrom::CurrentObject {
                            self.outcomes.insert("found_unchanged".into());
                        }
                        return Ok(());
                    }
                }
            }
        }
        self.attempt = Some(pending);
        Ok(())
    }

    fn advance_lookup(&mut self) -> Check {
        let Some((lookup, cursor, _)) = self.lookup.take_if(|(_, _, due)| self.now >= *due) else {
            return Ok(());
        };
        let own = &self.servers.all[self.stream.as_ref().ok_or("a lookup has outlived its stream")?.server];
        let result = match lookup {
            Lookup::FailbackTurn(_) => Ok(Finding::FailbackTurn),
            Lookup::Floors => {
                let mut result = Ok(Finding::Floors);
                for server in self.servers.all.iter_mut().filter(|server| server.is_usable()) {
                    match server.health == Health::Up && self.now >= server.busy_until {
                        true => server.known_floor = Some(server.floor),
                        false => result = Err(LookupError::Transient),
                    }
                }
                result
            }
            Lookup::Refresh { .. } => {
                // The answer may be that of an identical watch which is further ahead.
                let is_shared = self.faults == Faults::Any && self.random.u8(..4) == 0;
                let (from, to) = (if is_shared { own.applied.max(cursor) } else { cursor }, own.applied);
                if own.health == Health::Up && to >= from && self.history.between(from, to).is_empty() {
                    self.outcomes.insert("refreshed".into());
                    self.observed.position = self.observed.position.max(Some(to).filter(|_| from == cursor));
                    Ok(Finding::NoEvents(QuietSpan { from: ResourceVersion(from), to: ResourceVersion(to) }))
                } else {
                    Err(LookupError::Transient)
                }
            }
        };
        self.step(Input::LookupDone(result))
    }

    fn step(&mut self, input: Input<'_>) -> Check {
        let item = self.item.take();
        if self.is_over {
            return Ok(());
        }
        let described = match (&input, item) {
            (Input::Event { .. }, Some(item)) => format!("{item:?}"),
            (Input::AttemptOpened(FirstItem::Event(event)), _) => {
                format!("AttemptOpened({:?} {:?})", event.kind, event.version())
            }
            _ => format!("{input:?}"),
        };
        let actions = self.machine.step(input, &self.servers, self.now);
        let health =
            self.servers.all.each_ref().map(|server| (server.health, server.is_usable(), server.floor));
        self.trace.push(format!("{:?} {health:?} {described} -> {actions:?}", self.now - self.began));
        if matches!(item, Some(Item::Change(_))) && actions.is_empty() {
            self.outcomes.insert("dropped_repeat".into());
        }
        for action in actions {
            self.carry_out(action, item)?;
        }
        let is_needless = matches!(self.lookup, Some((Lookup::Refresh { floor, .. }, ..)) if self.observed.position >= Some(floor.0));
        require(
            self.is_over || !is_needless || self.observed.had_oversized_event,
            "a refresh goes on that is no longer needed",
        )
    }

    fn carry_out(&mut self, action: Action, item: Option<Item>) -> Check {
        match action {
            Action::Forward => match item {
                Some(item) => self.client.receive(item, &self.history)?,
                None => self.client.is_mid_event = true,
            },
            Action::InitialEventsDone => {
                require(!matches!(self.spec.start, Start::After(_)), "this watch has no initial events")?
            }
            Action::CloseStream => {
                self.stream = None;
                self.observed.is_silence_from_freeze &= item == Some(Item::End);
                self.observed.stream_lost_at = Some(self.now);
                self.observed.lost_streams += 1;
                // A watch that has lost its stream asks at once, whatever it was told while it could afford to wait.
                self.observed.retry_after = [None; 3];
            }
            Action::Open(attempt) => {
                let has_waited =
                    self.observed.retry_after[index(attempt.backend)].is_none_or(|at| self.now >= at);
                require(has_waited || self.stream.is_some(), "Retry-After was not honoured")?;
                require(
                    self.servers.status(attempt.backend).is_eligible,
                    "a backend was asked that is out of use",
                )?;
                self.lookup = None;
                self.attempt = Some(PendingAttempt { attempt, due: self.within(0..150), stream: None });
            }
            Action::Switch(reason) => {
                let old = std::mem::replace(&mut self.stream, self.offered.take());
                self.observed.is_silence_from_freeze = false;
                let is_optional =
                    matches!(reason, MoveReason::Failback | MoveReason::Rebalance | MoveReason::LaneChange);
                require(
                    old.is_some() || !is_optional,
                    "a stream was given up for a move that could have waited",
                )?;
                require(reason != MoveReason::Failback || self.servers.settings.failback, "failback is off")?;
                self.outcomes.insert(format!("move:{}", reason.as_str()));
                if self.spec.has_shared_events {
                    self.outcomes.insert(format!("shared_then:{}", reason.as_str()));
                }
            }
            Action::StartLookup { lookup, cursor, delay } => {
                require(self.attempt.is_none(), "a lookup has displaced an attempt")?;
                let takes = if matches!(lookup, Lookup::Refresh { .. }) { 1000..1500 } else { 0..300 };
                self.lookup = Some((lookup, cursor.0, self.within(takes) + delay));
            }
            Action::CancelTask => (self.attempt, self.lookup) = (None, None),
            Action::End(ending) => {
                self.is_over = true;
                (self.attempt, self.lookup) = (None, None);
                self.outcomes.insert(format!("end:{}", ending.reason.as_str()));
                self.check_reason(ending.reason)?;
                self.check_finish(&ending)?;
            }
        }
        Ok(())
    }

    /// A watch ends only for a reason that is true.
    fn check_reason(&self, reason: EndReason) -> Check {
        let Observed { position, stream_lost_at, .. } = self.observed;
        let could_serve = |since: Instant| {
            let has_history = |server: &Server| position.is_none_or(|position| server.floor <= position);
            let is_serving = |server: &Server| server.health == Health::Up && server.is_usable();
            self.servers
                .all
                .iter()
                .any(|server| server.last_trouble < since && is_serving(server) && has_history(server))
        };
        let has_changed = || !self.client.missing(&self.history).is_empty();
        let is_true = match reason {
            // A watch of one object keeps no fresh cursor, so a change at the moment of a failure costs it a relist.
            EndReason::Expired if self.faults == Faults::RollingRestart => {
                self.history.subject == Subject::OneObject && has_changed()
            }
            _ if self.faults == Faults::RollingRestart => false,
            EndReason::Expired => !could_serve(stream_lost_at.unwrap_or(self.now)),
            // A backend is asked again within 3 s, and another's frozen attempt can take 4 s to be given up.
            EndReason::NoBackend => !could_serve(self.now - Duration::from_secs(8)),
            EndReason::Timeout if self.spec.has_timeout => self.now >= self.spec.deadline,
            EndReason::Timeout => self.observed.was_ended_cleanly,
            EndReason::GatewayDrain => self.observed.is_draining,
            EndReason::SlowClient => self.observed.was_blocked,
            EndReason::Unstable => self.observed.lost_streams >= 8,
            EndReason::Unresumable(Unresumable::InInitialEvents) => {
                // Only an operator's drain does not wait for shared events to be sent.
                let is_drained = self.servers.status(self.spec.backend).is_drained;
                position.is_none() && (!self.spec.has_shared_events || is_drained)
                    || self.observed.had_oversized_event
            }
            EndReason::Unresumable(Unresumable::NoCursor) => self.observed.had_oversized_event,
            _ => false,
        };
        require(is_true, "the watch has ended although it could have gone on")
    }

    fn check_finish(&mut self, ending: &Ending) -> Check {
        match ending.finish {
            Finish::Clean { bookmark, .. } => {
                // A freeze that has not been noticed yet looks like silence, as it does on a direct connection.
                if self.observed.is_silence_from_freeze {
                    return Ok(());
                }
                if let Some(version) = bookmark {
                    self.client.receive(
                        Item::Bookmark { version: version.0, ends_initial_events: false },
                        &self.history,
                    )?;
                }
                return self.client.check_clean_end(&self.history);
            }
            Finish::Gone(_) => {
                self.client.receive(Item::Error(410), &self.history)?;
                self.outcomes.insert("finish:gone".into())
            }
            Finish::Reset => self.outcomes.insert("finish:reset".into()),
            Finish::Nothing => return Err("the client has not left".into()),
        };
        Ok(())
    }
}

const TICK: Duration = Duration::from_millis(50);
const ROUGH_TIME: Duration = Duration::from_secs(40);
const CALM_TIME: Duration = Duration::from_secs(60);
