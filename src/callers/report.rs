//! The question that `evenkeel top` asks, and its answer. Gateways send both to one another, so a later release may
//! add members but may not change these.

use std::cmp::{Ordering, Reverse};
use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::usage::Usage;
use crate::clock::UnixSeconds;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CallerQuery {
    /// How far to look back.
    pub seconds: u64,
    pub fold_nodes: bool,
    /// Only this caller is wanted, with all its details.
    pub user: Option<String>,
    pub sort: Sort,
    pub limit: usize,
    /// How many of the first callers come with their main details.
    pub detailed: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "camelCase")]
pub enum Sort {
    Cost,
    Requests,
    Bytes,
    Time,
    Watches,
    Events,
    Errors,
    Throttled,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CallerReport {
    /// The time that the figures cover. It is rounded up to whole periods, and cannot exceed the process's age.
    pub seconds: f64,
    pub callers: Vec<CallerUsage>,
    /// The sum over all callers, also those that are not listed.
    pub total: Usage,
    /// The calls of deprecated APIs since the gateway started, the latest first.
    pub deprecated: Vec<DeprecatedUse>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CallerUsage {
    pub user: String,
    #[serde(flatten)]
    pub usage: Usage,
    /// Each name is a verb and a resource, such as `list pods`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub operations: Vec<Part>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<Part>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub user_agents: Vec<Part>,
}

/// A part of one caller's usage.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    pub name: String,
    #[serde(flatten)]
    pub usage: Usage,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeprecatedUse {
    pub user: String,
    pub user_agent: String,
    /// The API version and the resource, such as `v1 endpoints`.
    pub api: String,
    pub warning: String,
    pub requests: u64,
    pub last_called: UnixSeconds,
}

/// One user's open watches, logs and tunnels on a backend.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OpenRequests {
    pub user: String,
    pub count: u32,
}

impl Default for CallerQuery {
    fn default() -> Self {
        Self {
            seconds: 60,
            fold_nodes: false,
            user: None,
            sort: Sort::Cost,
            limit: MAX_CALLERS,
            detailed: 100,
        }
    }
}

impl Sort {
    /// Puts the larger first. Requests break a tie, since nothing costs anything while the apiservers are down.
    pub fn compare(self, a: &Usage, b: &Usage) -> Ordering {
        let figure = |usage: &Usage| match self {
            Self::Cost => usage.cost,
            Self::Requests => usage.requests as f64,
            Self::Bytes => usage.bytes as f64,
            Self::Time => usage.apiserver_seconds,
            Self::Watches => usage.watches.into(),
            Self::Events => usage.events as f64,
            Self::Errors => usage.errors.into(),
            Self::Throttled => usage.throttled.into(),
        };
        figure(b).total_cmp(&figure(a)).then(b.requests.cmp(&a.requests))
    }
}

impl CallerReport {
    /// Returns a caller's share of all cost, from 0 to 1.
    pub fn share_of(&self, usage: &Usage) -> f64 {
        if self.total.cost > 0.0 { usage.cost / self.total.cost } else { 0.0 }
    }

    /// Adds up the reports of several gateways, or puts a single one in order.
    pub fn combine(reports: impl IntoIterator<Item = Self>, query: &CallerQuery) -> Self {
        let mut sum = Self::default();
        let mut callers: HashMap<String, CallerUsage> = HashMap::new();
        let mut deprecated: HashMap<(String, String), DeprecatedUse> = HashMap::new();
        for report in reports {
            sum.seconds = sum.seconds.max(report.seconds);
            sum.total += report.total;
            for caller in report.callers {
                let known = callers.entry(caller.user.clone()).or_default();
                known.user = caller.user;
                known.usage += caller.usage;
                known.operations.extend(caller.operations);
                known.sources.extend(caller.sources);
                known.user_agents.extend(caller.user_agents);
            }
            for used in report.deprecated {
                let key = (used.user.clone(), used.api.clone());
                let merged = match deprecated.remove(&key) {
                    None => used,
                    Some(other) => {
                        let requests = used.requests.saturating_add(other.requests);
                        DeprecatedUse {
                            requests,
                            ..std::cmp::max_by_key(used, other, |used| used.last_called)
                        }
                    }
                };
                deprecated.insert(key, merged);
            }
        }
        sum.callers = callers.into_values().collect();
        sum.callers.sort_by(|a, b| query.sort.compare(&a.usage, &b.usage).then_with(|| a.user.cmp(&b.user)));
        sum.callers.truncate(query.limit.min(MAX_CALLERS));
        let max_parts = if query.user.is_some() { MAX_DETAILS_OF_A_KIND } else { MAIN_PARTS };
        for caller in &mut sum.callers {
            for parts in [&mut caller.operations, &mut caller.sources, &mut caller.user_agents] {
                *parts = combine_parts(std::mem::take(parts), query.sort, max_parts);
            }
        }
        sum.deprecated = deprecated.into_values().collect();
        sum.deprecated
            .sort_by_cached_key(|used| (Reverse(used.last_called), used.api.clone(), used.user.clone()));
        // An API that every node calls must not crowd the others out.
        let mut listed: HashMap<String, usize> = HashMap::new();
        sum.deprecated.retain(|used| {
            let count = listed.entry(used.api.clone()).or_default();
            *count += 1;
            *count <= MAX_DEPRECATED / 4
        });
        sum.deprecated.truncate(MAX_DEPRECATED);
        sum
    }
}

fn combine_parts(parts: Vec<Part>, sort: Sort, max: usize) -> Vec<Part> {
    let mut sums: HashMap<String, Usage> = HashMap::new();
    for part in parts {
        *sums.entry(part.name).or_default() += part.usage;
    }
    let mut parts: Vec<_> = sums.into_iter().map(|(name, usage)| Part { name, usage }).collect();
    parts.sort_by(|a, b| sort.compare(&a.usage, &b.usage).then_with(|| a.name.cmp(&b.name)));
    parts.truncate(max);
    parts
}

/// The name of the row for all nodes. It is also the pattern that blocks them.
pub const NODES: &str = "system:node:*";
pub const MAX_CALLERS: usize = 1000;
pub const MAX_DETAILS_OF_A_KIND: usize = 64;
const MAIN_PARTS: usize = 5;
const MAX_DEPRECATED: usize = 400;
