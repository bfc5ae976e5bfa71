//! Decides whose lists are held, and how many of them may be in flight.
//!
//! A slowdown alone holds nobody, because etcd or the network may be its cause. The guard acts in three cases:
//!
//! | If | It holds | Until cheap requests take |
//! |---|---|---|
//! | A few users stand out | Those users | About twice their usual time |
//! | Many users together list far more than usual | Everyone | About five times, which keeps the apiservers busy |
//! | The apiservers have just come back | Everyone | The same |

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::queue::{Demand, Hold, Scope};

/// What is known at one tick.
pub struct Observation<'a> {
    /// A new reading of the ratio between cheap requests' latency and their usual one.
    pub slowdown: Option<f64>,
    pub demands: &'a [Demand],
    /// The lists in flight that count against the present limit.
    pub counted: usize,
    pub waiting: usize,
    pub usable_backends: usize,
}

pub struct Controller {
    episode: Option<Episode>,
    slowdown: f64,
    slow_since: Option<Instant>,
    /// Until a backend has been usable, or this time has come, a gateway that lacks one is only starting.
    starting_until: Instant,
    /// The bytes that are listed each second in a calm cluster.
    usual_volume: f64,
}

struct Episode {
    hold: Hold,
    /// When the hold began, or last made a difference.
    needed_at: Instant,
    has_been_needed: bool,
    /// Until then a user that stands out is taken for a DaemonSet whose informers are catching up.
    recovering_until: Option<Instant>,
    /// Whether the lists in flight were within the limit at the last reading. Until they are, a slowdown shows the
    /// backlog, and not that the limit is too high.
    was_within_limit: bool,
    /// The part of the slowdown that stays when the held users' lists are few and small, and so has another cause.
    background: f64,
}

impl Controller {
    pub fn new(now: Instant) -> Self {
        Self {
            episode: None,
            slowdown: 1.0,
            slow_since: None,
            starting_until: now + START_TIME,
            usual_volume: 0.0,
        }
    }

    pub fn hold(&self) -> Option<&Hold> {
        self.episode.as_ref().map(|episode| &episode.hold)
    }

    pub fn has_been_needed(&self) -> bool {
        self.episode.as_ref().is_some_and(|episode| episode.has_been_needed)
    }

    /// Whether lists are too few to slow other requests down, or no more than usual.
    pub fn is_quiet(&self, demands: &[Demand]) -> bool {
        let lists: f64 = demands.iter().map(|demand| demand.lists).sum();
        self.episode.is_none()
            && (lists < 1.0 || self.slowdown < DEAD_BAND && standing_out(demands).is_empty())
    }

    pub fn slowdown(&self) -> f64 {
        self.slowdown
    }

    pub fn step(&mut self, seen: &Observation<'_>, now: Instant) {
        self.slowdown = seen.slowdown.unwrap_or(self.slowdown);
        self.slow_since = (self.slowdown > SLOW).then(|| self.slow_since.unwrap_or(now));
        let volume: f64 = seen.demands.iter().map(|demand| demand.bytes_per_second).sum();
        if self.episode.is_none() && self.slow_since.is_none() {
            self.usual_volume += USUAL_VOLUME_WEIGHT * (volume - self.usual_volume);
        }
        let is_surge = volume >= MIN_SURGE.max(3.0 * self.usual_volume);

        // The hold is in place during the outage, because the first lists come as soon as a backend does.
        if seen.usable_backends > 0 {
            self.starting_until = now;
        } else if now >= self.starting_until {
            let episode = Episode::new(Scope::Everyone, seen, now);
            self.episode = Some(Episode { recovering_until: Some(now + MAX_RECOVERY), ..episode });
            return;
        }
        if let Some(scope) = self.new_scope(seen, is_surge, now) {
            match (&mut self.episode, scope) {
                (Some(Episode { hold: Hold { scope: Scope::Users(held), .. }, .. }), Scope::Users(more)) => {
                    held.extend(more)
                }
                (_, scope) => self.episode = Some(Episode::new(scope, seen, now)),
            }
        }
        if let Some(episode) = &mut self.episode {
            episode.adjust_limit(seen, is_surge);
            let held = seen.demands.iter().filter(|demand| episode.hold.scope.covers(&demand.user));
            let is_over_limit = held.map(|demand| demand.lists).sum::<f64>() > episode.hold.limit;
            // A user that stands out stays held while the slowdown lasts, because a new hold would start low again.
            let is_suspect = is_over_limit || episode.hold.scope != Scope::Everyone;
            if seen.waiting > 0 || is_suspect && self.slow_since.is_some() {
                episode.needed_at = now;
                episode.has_been_needed = true;
            }
        }
        self.episode.take_if(|episode| episode.is_over(seen.demands, now));
    }

    fn new_scope(&self, seen: &Observation<'_>, is_surge: bool, now: Instant) -> Option<Scope> {
        let episode = self.episode.as_ref();
        let is_recovering =
            episode.is_some_and(|episode| episode.recovering_until.is_some_and(|until| now < until));
        if is_recovering || now - self.slow_since? < MIN_SLOW_TIME {
            return None;
        }
        let heavy = standing_out(seen.demands);
        let scope = self.hold().map(|hold| &hold.scope);
        let is_held = |user| matches!(scope, Some(Scope::Users(held)) if held.contains(user));
        let others =
            seen.demands.iter().filter(|demand| !heavy.contains(&demand.user) && !is_held(&demand.user));
        let (other_lists, other_volume) = others.fold((0.0, 0.0), |(lists, volume), demand| {
            (lists + demand.lists, volume + demand.bytes_per_second)
        });
        // The gap between these two conditions keeps the scope from going back and forth.
        let floor = floor(&Scope::Everyone, seen);
        let are_others_many = other_lists > 2.0 * floor && is_surge && other_volume >= MIN_SURGE;
        match scope {
            Some(Scope::Everyone) if other_lists > floor => None,
            _ if are_others_many && self.slowdown > target(&Scope::Everyone) => Some(Scope::Everyone),
            _ => (!heavy.is_empty()).then_some(Scope::Users(heavy)),
        }
    }
}

impl Episode {
    /// The limit starts low and grows, because lists that are in flight cannot be taken back.
    fn new(scope: Scope, seen: &Observation<'_>, now: Instant) -> Self {
        let limit = floor(&scope, seen).max(1.0);
        Self {
            hold: Hold { scope, limit },
            needed_at: now,
            has_been_needed: false,
            recovering_until: None,
            was_within_limit: false,
            background: 1.0,
        }
    }

    fn adjust_limit(&mut self, seen: &Observation<'_>, is_surge: bool) {
        let Hold { scope, limit } = &mut self.hold;
        if let Some(slowdown) = seen.slowdown {
            let is_within_limit = seen.counted as f64 <= limit.ceil();
            let is_settled =
                std::mem::replace(&mut self.was_within_limit, is_within_limit) && is_within_limit;
            let held = seen.demands.iter().filter(|demand| scope.covers(&demand.user));
            let lists_little = held.map(|demand| demand.bytes_per_second).sum::<f64>() < MIN_SURGE;
            self.background = match slowdown {
                _ if slowdown < SLOW => 1.0,
                _ if is_settled && lists_little && *limit <= 1.0 => slowdown,
                _ => self.background.min(slowdown),
            };
            let headroom = target(scope) * self.background / slowdown;
            // If little is being listed, then the slowdown has another cause, and holding everyone cannot help.
            let is_blameless = *scope == Scope::Everyone && !is_surge;
            let may_grow = seen.waiting > 0 && (lists_little || self.background == 1.0);
            if may_grow && is_settled && (is_blameless || headroom > DEAD_BAND) {
                *limit *= headroom.sqrt().clamp(MIN_GROWTH, MAX_GROWTH);
            } else if is_settled && !is_blameless && headroom < 1.0 / DEAD_BAND {
                *limit *= headroom.sqrt().max(1.0 / MAX_GROWTH);
            }
        }
        *limit = limit.max(floor(scope, seen));
    }

    /// Lets go of the users that have calmed down, and returns whether the hold is no longer needed.
    fn is_over(&mut self, demands: &[Demand], now: Instant) -> bool {
        if let Scope::Users(held) = &mut self.hold.scope {
            held.retain(|user| {
                demands.iter().any(|demand| demand.user == *user && demand.lists >= CALM_LISTS)
            });
        }
        self.hold.scope == Scope::Users(BTreeSet::new()) || now - self.needed_at >= IDLE_TIME
    }
}

/// Returns the users that have a large share of all lists, and far more than a typical other user.
fn standing_out(demands: &[Demand]) -> BTreeSet<Arc<str>> {
    let total: f64 = demands.iter().map(|demand| demand.lists).sum();
    let stands_out = |demand: &&Demand| {
        let is_heavy = demand.lists >= 8.0 || demand.lists >= 1.5 && demand.bytes_per_second >= MIN_SURGE;
        is_heavy
            && demand.lists >= 0.25 * total
            && demand.lists >= 4.0 * median_of_others(demands, &demand.user)
    };
    demands.iter().filter(stands_out).map(|demand| demand.user.clone()).collect()
}

fn median_of_others(demands: &[Demand], user: &str) -> f64 {
    let mut lists: Vec<_> =
        demands.iter().filter(|other| &*other.user != user).map(|other| other.lists).collect();
    lists.sort_by(f64::total_cmp);
    lists.get(lists.len().saturating_sub(1) / 2).copied().unwrap_or_default()
}

/// The slowdown that the limit is steered towards.
fn target(scope: &Scope) -> f64 {
    match scope {
        Scope::Users(_) => 2.0,
        Scope::Everyone => 5.0,
    }
}

/// With two lists each, no apiserver is ever idle while everyone waits.
fn floor(scope: &Scope, seen: &Observation<'_>) -> f64 {
    match scope {
        Scope::Users(_) => 0.25,
        Scope::Everyone => 2.0 * seen.usable_backends.max(2) as f64,
    }
}

const START_TIME: Duration = Duration::from_secs(5);
const SLOW: f64 = 3.0;
/// A controller that starts its informers is done within this time.
const MIN_SLOW_TIME: Duration = Duration::from_millis(900);
/// The limit stays as it is while the slowdown is within this factor of its target.
const DEAD_BAND: f64 = 1.25;
const MIN_GROWTH: f64 = 1.15;
const MAX_GROWTH: f64 = 1.4;
/// Fewer listed bytes a second than this overload no apiserver.
const MIN_SURGE: f64 = 4e6;
/// With two ticks a second, the usual volume is that of the last five minutes.
const USUAL_VOLUME_WEIGHT: f64 = 1.0 / 600.0;
const CALM_LISTS: f64 = 0.5;
const IDLE_TIME: Duration = Duration::from_secs(10);
/// A reflector's longest back-off is a minute.
const MAX_RECOVERY: Duration = Duration::from_secs(60);
