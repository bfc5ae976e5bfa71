//! Callers' usage over one stretch of time, within a bounded size.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use tokio::time::Instant;

use super::report::{MAX_DETAILS_OF_A_KIND, NODES};
use super::tally::Entry;
use super::usage::Usage;
use super::user::NODE_PREFIX;
use crate::kube::request_info::Verb;

/// One way to divide a caller's usage.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Detail {
    Operation(Verb, Arc<str>),
    Source(IpAddr),
    Agent(Arc<str>),
}

type UserDetail = (Arc<str>, Detail);

/// Usage that is being added up.
#[derive(Default)]
pub struct Sums {
    pub users: HashMap<Arc<str>, Usage>,
    pub details: HashMap<UserDetail, Usage>,
}

/// A period that has ended.
pub struct Period {
    pub start: Instant,
    pub end: Instant,
    pub users: Box<[(Arc<str>, Usage)]>,
    pub details: Box<[(UserDetail, Usage)]>,
}

impl Detail {
    pub fn all_of(Entry { origin, operation, .. }: &Entry) -> [Self; 3] {
        [
            Self::Operation(operation.verb, operation.resource.clone()),
            Self::Source(origin.source),
            Self::Agent(origin.agent.clone()),
        ]
    }
}

impl Sums {
    pub fn add(&mut self, user: &Arc<str>, details: [Detail; 3], usage: Usage) {
        let has_room = self.users.len() < MAX_OPEN_USERS || self.users.contains_key(user);
        *self.users.entry(if has_room { user.clone() } else { OTHERS.into() }).or_default() += usage;
        // Few nodes' own details outlast the period, so the row for all nodes has its own.
        let owners = [has_room.then(|| user.clone()), user.starts_with(NODE_PREFIX).then(|| NODES.into())];
        for owner in owners.into_iter().flatten() {
            for detail in &details {
                let key = (owner.clone(), detail.clone());
                if self.details.len() < MAX_OPEN_DETAILS || self.details.contains_key(&key) {
                    *self.details.entry(key).or_default() += usage;
                }
            }
        }
    }

    pub fn add_period(&mut self, period: &Period) {
        for (user, usage) in &period.users {
            *self.users.entry(user.clone()).or_default() += *usage;
        }
        for (key, usage) in &period.details {
            *self.details.entry(key.clone()).or_default() += *usage;
        }
    }

    /// Keeps the costliest users and details. The other users are added up as `OTHERS`.
    pub fn close(mut self, start: Instant, end: Instant) -> Period {
        let mut others = self.users.remove(OTHERS);
        let mut users: Vec<_> = self.users.into_iter().collect();
        if users.len() > MAX_USERS {
            users.select_nth_unstable_by(MAX_USERS, |a, b| b.1.cost.total_cmp(&a.1.cost));
            users.drain(MAX_USERS..).for_each(|(_, usage)| *others.get_or_insert_default() += usage);
        }
        users.extend(others.map(|usage| (OTHERS.into(), usage)));

        let mut details: Vec<_> = self.details.into_iter().collect();
        details.sort_unstable_by(|a, b| b.1.cost.total_cmp(&a.1.cost).then(b.1.requests.cmp(&a.1.requests)));
        let (mut kept, mut kept_of_nodes) = (HashMap::new(), 0);
        details.retain(|((user, detail), _)| {
            let count = kept.entry((user.clone(), std::mem::discriminant(detail))).or_insert(0);
            *count += 1;
            let is_of_a_node = user.starts_with(NODE_PREFIX) && &**user != NODES;
            kept_of_nodes += usize::from(is_of_a_node);
            *count <= MAX_DETAILS_OF_A_KIND && !(is_of_a_node && kept_of_nodes > MAX_DETAILS / 4)
        });
        details.truncate(MAX_DETAILS);
        Period { start, end, users: users.into(), details: details.into() }
    }
}

pub const OTHERS: &str = "(others)";
/// This is more than the nodes of the largest cluster.
pub const MAX_USERS: usize = 20_000;
const MAX_DETAILS: usize = 4096;
const MAX_OPEN_USERS: usize = 50_000;
const MAX_OPEN_DETAILS: usize = 100_000;
