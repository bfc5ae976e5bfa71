//! Tracks which callers send the most requests. This is kept out of the metrics, where user names do not belong.

use std::collections::HashMap;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::text::clip;

/// The request counts of all callers. The lock is taken when a connection's caller changes, which on most connections
/// happens only once.
pub struct Callers(Mutex<Table>);

struct Table {
    accounts: HashMap<(Box<str>, Box<str>), Account>,
    /// When the earlier and the later of the two periods began.
    since: [Instant; 2],
}

/// The request counts of one user with one user agent, in the earlier and the later period. The account stays in the
/// table for as long as a clone of it is held.
#[derive(Clone, Debug, Default)]
pub struct Account(Arc<[AtomicU32; 2]>);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TopCaller {
    pub user: String,
    pub user_agent: String,
    pub requests_per_second: f64,
}

impl Callers {
    pub fn new(now: Instant) -> Self {
        Self(Mutex::new(Table { accounts: HashMap::new(), since: [now; 2] }))
    }

    /// Returns the account for this user and user agent. Anyone can make up user agents, so when the table fills up,
    /// new user agents are merged into `OTHERS` before new users are.
    pub fn account(&self, user: &str, agent: &str) -> Account {
        let mut key = (clip(user, MAX_LENGTH).into(), clip(agent, MAX_LENGTH).into());
        let accounts = &mut self.table().accounts;
        if accounts.len() >= MAX / 2 && !accounts.contains_key(&key) {
            key.1 = OTHERS.into();
        }
        if accounts.len() >= MAX && !accounts.contains_key(&key) {
            key.0 = OTHERS.into();
        }
        accounts.entry(key).or_default().clone()
    }

    /// Starts a new period if one is due, and forgets the callers that have no recent requests and no connection.
    pub fn rotate(&self, now: Instant) {
        let mut table = self.table();
        if now - table.since[1] >= PERIOD {
            table.since = [table.since[1], now];
            table.accounts.retain(|_, Account(counts)| {
                counts[0].store(counts[1].swap(0, Relaxed), Relaxed);
                counts[0].load(Relaxed) > 0 || Arc::strong_count(counts) > 1
            });
        }
    }

    pub fn top(&self, count: usize, now: Instant) -> Vec<TopCaller> {
        let table = self.table();
        let sum = |account: &Account| account.0.iter().map(|count| u64::from(count.load(Relaxed))).sum();
        let mut ranked: Vec<(u64, _)> = table
            .accounts
            .iter()
            .map(|(key, account)| (sum(account), key))
            .filter(|(sum, _)| *sum > 0)
            .collect();
        let busiest_first = |a: &(u64, _), b: &(u64, _)| b.0.cmp(&a.0).then_with(|| Ord::cmp(&a.1, &b.1));
        if ranked.len() > count {
            ranked.select_nth_unstable_by(count, busiest_first);
            ranked.truncate(count);
        }
        ranked.sort_by(busiest_first);
        let seconds = (now - table.since[0]).as_secs_f64().max(1.0);
        let caller = |(sum, (user, agent)): (u64, &(Box<str>, Box<str>))| TopCaller {
            user: user.to_string(),
            user_agent: agent.to_string(),
            requests_per_second: sum as f64 / seconds,
        };
        ranked.into_iter().map(caller).collect()
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Account {
    pub fn count_request(&self) {
        self.0[1].fetch_add(1, Relaxed);
    }
}

const PERIOD: Duration = Duration::from_secs(30);
/// The most accounts in the table. Half of this is enough for every node of the largest cluster.
const MAX: usize = 16_384;
const MAX_LENGTH: usize = 160;
const OTHERS: &str = "(others)";

#[cfg(test)]
mod tests {
    use super::*;

    fn names(callers: &Callers, now: Instant) -> Vec<String> {
        callers.top(2, now).into_iter().map(|top| format!("{} {}", top.user, top.user_agent)).collect()
    }

    #[test]
    fn the_busiest_come_first_and_are_forgotten_after_two_periods() {
        let start = Instant::now();
        let callers = Callers::new(start);
        for user in ["b", "a", "c", "c", "c", "a"] {
            callers.account(user, "kubectl").count_request();
        }
        callers.rotate(start + PERIOD);
        assert_eq!(names(&callers, start + PERIOD), ["c kubectl", "a kubectl"]);
        assert_eq!(callers.top(1, start + PERIOD)[0].requests_per_second, 0.1);
        callers.rotate(start + 2 * PERIOD);
        assert!(callers.table().accounts.is_empty());
    }

    #[test]
    fn made_up_user_agents_cannot_hide_a_user_or_fill_the_memory() {
        let callers = Callers::new(Instant::now());
        (0..MAX).for_each(|agent| callers.account("mallory", &agent.to_string()).count_request());
        (0..2).for_each(|_| callers.account("alice", "kubectl").count_request());
        assert_eq!(names(&callers, Instant::now()), ["mallory (others)", "alice (others)"]);
        (0..MAX).for_each(|user| drop(callers.account(&user.to_string(), "")));
        assert_eq!(callers.table().accounts.len(), MAX + 1);
    }
}
