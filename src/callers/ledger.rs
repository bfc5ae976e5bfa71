//! The usage of all callers over the last hours.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustc_hash::FxHashMap;
use tokio::time::Instant;

use super::deprecations::Deprecations;
use super::period::{Detail, Period, Sums};
use super::principal::Principal;
use super::report::{CallerQuery, CallerReport, CallerUsage, DeprecatedUse, NODES, OpenRequests, Part};
use super::tally::{Counts, Entry, EntryKey, Tally};
use super::usage::Usage;
use super::user::{NODE_PREFIX, UserInfo};
use crate::clock::unix_now;
use crate::kube::request_info::Verb;
use crate::limits::RecentMap;

/// Its methods can take tens of milliseconds in a large cluster, so they must not run on the control thread or a worker.
pub struct Ledger(Mutex<State>);

struct State {
    tallies: Vec<Arc<Tally>>,
    /// What has been collected, and waits for its user's name.
    unnamed: Counts,
    current: Sums,
    current_since: Instant,
    /// The oldest comes first.
    periods: Vec<Period>,
    /// The open watches, logs and tunnels. Each entry's `opened` is their number.
    open: FxHashMap<EntryKey, Entry>,
    deprecations: Deprecations,
    /// Each user's cost since the last `tick`.
    latest_costs: HashMap<Arc<str>, f64>,
    principals: RecentMap<Arc<str>, Arc<Principal>, 8192>,
}

impl Ledger {
    pub fn new(now: Instant) -> Self {
        Self(Mutex::new(State {
            tallies: Vec::new(),
            unnamed: Counts::default(),
            current: Sums::default(),
            current_since: now,
            periods: Vec::new(),
            open: FxHashMap::default(),
            deprecations: Deprecations::default(),
            latest_costs: HashMap::new(),
            principals: RecentMap::default(),
        }))
    }

    pub fn new_tally(&self) -> Arc<Tally> {
        let tally = Arc::<Tally>::default();
        self.state().tallies.push(tally.clone());
        tally
    }

    /// Collects the tallies, and returns each user's cost since the last call. It has to be called every second.
    pub fn tick(&self, now: Instant) -> HashMap<Arc<str>, f64> {
        let mut state = self.collected();
        if now - state.current_since >= FINEST_PERIOD {
            let start = std::mem::replace(&mut state.current_since, now);
            let period = std::mem::take(&mut state.current).close(start, now);
            state.periods.push(period);
            state.periods = coarsen(std::mem::take(&mut state.periods), now);
        }
        std::mem::take(&mut state.latest_costs)
    }

    pub fn report(&self, query: &CallerQuery, now: Instant) -> CallerReport {
        let state = self.collected();
        let is_wanted = |period: &&Period| now - period.end < Duration::from_secs(query.seconds);
        let periods: Vec<_> = state.periods.iter().filter(is_wanted).collect();
        let start = periods.first().map_or(state.current_since, |period| period.start);
        let mut watches = Sums::default();
        for entry in state.open.values().filter(|entry| entry.operation.verb == Verb::Watch) {
            let usage = Usage { watches: entry.opened.unsigned_abs(), ..Usage::default() };
            watches.add(&entry.origin.principal.shared_name(), Detail::all_of(entry), usage);
        }
        let sums = [&state.current, &watches];

        let folds_nodes = query.fold_nodes || query.user.as_deref() == Some(NODES);
        let (mut total, mut users) = (Usage::default(), HashMap::<&str, Usage>::new());
        let closed = periods.iter().flat_map(|period| &period.users).map(|(user, usage)| (user, usage));
        for (user, usage) in closed.chain(sums.iter().flat_map(|sums| &sums.users)) {
            total += *usage;
            let row = if folds_nodes && user.starts_with(NODE_PREFIX) { NODES } else { user };
            if query.user.as_ref().is_none_or(|wanted| wanted == row) {
                *users.entry(row).or_default() += *usage;
            }
        }
        let mut ranked: Vec<_> = users.into_iter().collect();
        ranked.sort_unstable_by(|a, b| query.sort.compare(&a.1, &b.1).then(a.0.cmp(b.0)));
        ranked.truncate(query.limit);
        let caller = |&(user, usage): &(&str, Usage)| CallerUsage {
            user: user.into(),
            usage,
            ..CallerUsage::default()
        };
        let mut callers: Vec<_> = ranked.iter().map(caller).collect();

        let detailed: HashMap<_, _> =
            ranked.iter().take(query.detailed).map(|(user, _)| *user).zip(0..).collect();
        let closed = periods.iter().flat_map(|period| &period.details).map(|(key, usage)| (key, usage));
        for ((user, detail), usage) in closed.chain(sums.iter().flat_map(|sums| &sums.details)) {
            if let Some(index) = detailed.get(&**user) {
                add_part(&mut callers[*index], detail, *usage);
            }
        }
        let is_wanted = |used: &&DeprecatedUse| query.user.as_ref().is_none_or(|user| *user == used.user);
        let deprecated = state.deprecations.all().filter(is_wanted).cloned().collect();
        let seconds = (now - start).as_secs_f64().max(1.0);
        CallerReport::combine([CallerReport { seconds, callers, total, deprecated }], query)
    }

    /// Returns who has watches, logs or tunnels open on a backend, those with the most first.
    pub fn open_on(&self, backend: &str) -> Vec<OpenRequests> {
        let (state, mut counts) = (self.collected(), HashMap::<Arc<str>, u32>::new());
        for entry in state.open.values().filter(|entry| &*entry.operation.backend == backend) {
            *counts.entry(entry.origin.principal.shared_name()).or_default() += entry.opened.unsigned_abs();
        }
        let mut open: Vec<_> =
            counts.iter().map(|(user, &count)| OpenRequests { user: user.to_string(), count }).collect();
        open.sort_unstable_by(|a, b| b.count.cmp(&a.count).then_with(|| a.user.cmp(&b.user)));
        open.truncate(MAX_OPEN_USERS);
        open
    }

    /// Returns the groups with which a user has called lately.
    pub fn user_named(&self, name: &str) -> Option<UserInfo> {
        self.collected().principals.get(&name.into())?.user().cloned()
    }

    fn collected(&self) -> MutexGuard<'_, State> {
        let mut state = self.state();
        let mut all_counts: Vec<_> = state.tallies.iter().map(|tally| tally.take()).collect();
        all_counts.push(std::mem::take(&mut state.unnamed));
        all_counts.into_iter().for_each(|counts| state.book(counts));
        state
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn book(&mut self, counts: Counts) {
        for (key, mut entry) in counts.entries {
            self.book_opened(key, &mut entry);
            let (principal, usage) = (&entry.origin.principal, entry.usage);
            if principal.is_being_looked_up() {
                self.unnamed.entries.entry(key).and_modify(|waiting| waiting.usage += usage).or_insert(entry);
            } else if usage != Usage::default() {
                let user = principal.shared_name();
                self.current.add(&user, Detail::all_of(&entry), usage);
                if self.principals.get(&user).is_none() {
                    self.principals.insert(user.clone(), principal.clone());
                }
                *self.latest_costs.entry(user).or_default() += usage.cost;
            }
        }
        for (origin, deprecation) in counts.deprecated_calls {
            match origin.principal.is_being_looked_up() {
                true => self.unnamed.deprecated_calls.push((origin, deprecation)),
                false => {
                    self.deprecations.add(&origin.principal.shared_name(), &origin, deprecation, unix_now())
                }
            }
        }
    }

    fn book_opened(&mut self, key: EntryKey, entry: &mut Entry) {
        let change = std::mem::take(&mut entry.opened);
        if change == 0 {
            return;
        }
        let opened = self.open.remove(&key).map_or(0, |open| open.opened) + change;
        if opened > 0 {
            let (origin, operation) = (entry.origin.clone(), entry.operation.clone());
            self.open.insert(key, Entry { origin, operation, usage: Usage::default(), opened });
        }
    }
}

fn add_part(caller: &mut CallerUsage, detail: &Detail, usage: Usage) {
    let (parts, name) = match detail {
        Detail::Operation(verb, resource) => {
            (&mut caller.operations, format!("{} {resource}", verb.as_str().to_ascii_lowercase()))
        }
        Detail::Source(address) => (&mut caller.sources, address.to_string()),
        Detail::Agent(agent) => (&mut caller.user_agents, agent.to_string()),
    };
    parts.push(Part { name, usage });
}

/// Joins neighbouring periods that are old enough, and drops those past `MAX_HISTORY`. A run is joined only when it is
/// long enough, so that each figure is copied a few times in its life and not at every tick.
fn coarsen(mut periods: Vec<Period>, now: Instant) -> Vec<Period> {
    periods.retain(|period| now - period.end < MAX_HISTORY);
    for (min_age, length) in TIERS {
        let Some(first) = periods.iter().position(|period| period.end - period.start < length) else {
            continue;
        };
        let start = periods[first].start;
        let last = periods.iter().position(|period| period.end >= start + length);
        if let Some(last) = last.filter(|last| now - periods[*last].end >= min_age) {
            let (end, mut sums) = (periods[last].end, Sums::default());
            periods.drain(first..=last).for_each(|period| sums.add_period(&period));
            periods.insert(first, sums.close(start, end));
        }
    }
    periods
}

pub const MAX_HISTORY: Duration = Duration::from_hours(6);
/// This is a little under 5 s, so that a tick that comes early still ends the period.
const FINEST_PERIOD: Duration = Duration::from_millis(4500);
/// From each age on, periods have at least that length.
const TIERS: [(Duration, Duration); 3] = [
    (Duration::from_mins(1), Duration::from_secs(58)),
    (Duration::from_mins(10), Duration::from_secs(290)),
    (Duration::from_hours(1), Duration::from_mins(58)),
];
const MAX_OPEN_USERS: usize = 20;

#[cfg(test)]
mod tests {
    use super::super::period::{MAX_USERS, OTHERS};
    use super::super::tally::{Operation, Origin};
    use super::*;

    fn book(tally: &Tally, user: &str, bytes: u64) {
        let principal = Principal::of_user(UserInfo::authenticated(user, Vec::new()));
        let origin = Arc::new(Origin { principal, agent: "a".into(), source: [10, 0, 0, 1].into() });
        let operation =
            Arc::new(Operation { verb: Verb::List, resource: "pods".into(), backend: "b".into() });
        let usage = Usage { requests: 1, bytes, cost: bytes as f64, ..Usage::default() };
        tally.update(&origin, &operation, |entry| entry.usage = usage);
    }

    #[test]
    fn a_look_back_covers_what_it_says_and_the_periods_stay_few() {
        let start = Instant::now();
        let (ledger, at) = (Ledger::new(start), |second| start + Duration::from_secs(second));
        let tally = ledger.new_tally();
        for second in 1..=8 * 3600 {
            book(&tally, "steady", 1);
            ledger.tick(at(second));
            assert!(ledger.state().periods.len() <= 70, "at {second}");
        }
        for (seconds, max_excess) in [(10, 5), (60, 5), (600, 60), (1800, 300), (3600, 300), (6 * 3600, 3600)]
        {
            let report = ledger.report(&CallerQuery { seconds, ..CallerQuery::default() }, at(8 * 3600));
            let requests = report.callers[0].usage.requests;
            assert_eq!(
                (requests as f64, report.callers[0].operations[0].usage.requests),
                (report.seconds, requests)
            );
            assert!((seconds..=seconds + max_excess).contains(&requests), "{seconds}: {requests}");
        }
    }

    #[test]
    fn past_the_limit_the_cheapest_callers_are_added_up_and_nothing_is_lost() {
        let start = Instant::now();
        let (ledger, count) = (Ledger::new(start), MAX_USERS as u64 + 100);
        let tally = ledger.new_tally();
        (1..=count).for_each(|index| book(&tally, &format!("system:node:{index}"), index));
        let end = start + Duration::from_secs(5);
        ledger.tick(end);
        let report = ledger.report(&CallerQuery::default(), end);
        assert_eq!((report.total.requests, report.callers[0].usage.bytes), (count, count));
        let folded = ledger.report(&CallerQuery { fold_nodes: true, ..CallerQuery::default() }, end).callers;
        let rows: Vec<_> = folded.iter().map(|row| (&*row.user, row.usage.requests)).collect();
        assert_eq!(
            (rows, &*folded[0].operations[0].name),
            (vec![(NODES, count - 100), (OTHERS, 100)], "list pods")
        );
    }
}
