//! A traffic rule, as configured.

use std::time::Duration;

use ipnet::IpNet;

use super::backend::Endpoint;

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub name: String,
    pub matcher: Matcher,
    /// The backends that matching requests are sent to. An empty list means all backends.
    pub backends: Vec<Endpoint>,
    pub fallback: Fallback,
    pub limit: Option<Limit>,
    pub deny: bool,
    pub log: bool,
    pub dry_run: bool,
}

/// A rule's conditions. A request has to match every list, and an empty list matches every request.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Matcher {
    pub verbs: Vec<Pattern<String>>,
    pub api_groups: Vec<Pattern<String>>,
    pub resources: Vec<Pattern<String>>,
    pub names: Vec<Pattern<String>>,
    pub namespaces: Vec<Pattern<String>>,
    pub paths: Vec<Pattern<String>>,
    pub users: Vec<Pattern<String>>,
    pub groups: Vec<Pattern<String>>,
    pub user_agents: Vec<Pattern<String>>,
    pub sources: Vec<Pattern<IpNet>>,
    pub unpaginated: Option<bool>,
    pub watch_list: Option<bool>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pattern<T> {
    pub negated: bool,
    pub value: T,
}

/// What happens when none of a rule's backends is usable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    Any,
    Refuse,
}

/// A rule's rate and concurrency limits. At least one of `rate` and `in_flight` is set.
#[derive(Clone, Debug, PartialEq)]
pub struct Limit {
    /// The rate limit, in requests per second.
    pub rate: Option<f64>,
    pub burst: u32,
    pub in_flight: Option<u32>,
    pub per_user: bool,
    pub queue: u32,
    pub queue_timeout: Duration,
}
