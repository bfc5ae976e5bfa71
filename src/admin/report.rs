//! The bodies of the admin listener's routes, which the commands, the status page and other gateways read.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::callers::report::{CallerReport, CallerUsage, OpenRequests};
use crate::clock::UnixSeconds;
use crate::cluster::BackendState;
use crate::config::IdentityMode;
use crate::guard::GuardReport;
use crate::policy::BlockSpec;
use crate::telemetry::client_certificates::ExpiringCertificate;

/// The report about one cluster, or the overview of a gateway's named clusters.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// The gateway's host name and listen address. An older gateway sends neither this nor what follows `expiring_certificates`.
    #[serde(default)]
    pub name: String,
    pub version: String,
    /// Why the gateway fails `/readyz`, if it does.
    pub trouble: Option<String>,
    /// The gateway's process id. An older gateway sends neither this nor the next two.
    #[serde(default)]
    pub pid: Option<u32>,
    /// What is wrong in the config file or the key files, or needs a new process.
    #[serde(default)]
    pub unapplied: Vec<String>,
    /// The drained backends, also those that discovery does not list at present.
    #[serde(default)]
    pub drained: Vec<String>,
    pub clients: u64,
    pub backends: Vec<BackendStatus>,
    pub top_callers: Vec<TopCaller>,
    /// The client certificates in use that expire first. An older gateway does not send them.
    #[serde(default)]
    pub expiring_certificates: Vec<ExpiringCertificate>,
    #[serde(default)]
    pub blocks: Vec<BlockStatus>,
    #[serde(default)]
    pub rules: Vec<RuleStatus>,
    #[serde(default)]
    pub guard: Option<GuardReport>,
    /// It is present if lists are shared.
    #[serde(default)]
    pub shared_lists: Option<SharedListsStatus>,
    #[serde(default)]
    pub identity: IdentityMode,
    /// A sentence about each check or feature that the identity mode does not allow.
    #[serde(default)]
    pub left_out: Vec<String>,
    /// The cluster's name, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    /// It is present only in the overview, whose fields about a single cluster are empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clusters: Option<Vec<ClusterSummary>>,
    /// This and the next are present if all gateways have been asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reach: Option<Reach>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<Status>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterSummary {
    pub name: String,
    pub state: ClusterState,
    pub identity: IdentityMode,
    /// Why no backend can serve, if none can.
    pub trouble: Option<String>,
    pub unapplied: Vec<String>,
    pub clients: u64,
    pub backends: usize,
    pub ready_backends: usize,
    pub drained: Vec<String>,
    pub blocks: usize,
    pub requests_per_second: f64,
    pub watches: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ClusterState {
    Ready,
    /// The cluster has had no client for `health.idleAfter`, and all its backends are ready.
    Idle,
    /// Some of its backends are not ready.
    Degraded,
    /// None of its backends can serve.
    Out,
    /// Its files have never been usable, so it is not served. Its summary has only a name and `unapplied`.
    #[default]
    Broken,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SharedListsStatus {
    /// It counts from the start of the process.
    pub saved_fetches: u64,
    pub held_bytes: u64,
    pub budget_bytes: u64,
}

/// Which of the cluster's gateways a question has reached.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reach {
    /// The gateway that was asked comes first.
    pub gateways: Vec<Reached>,
    /// Why no other gateway could be asked.
    pub trouble: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reached {
    pub name: String,
    pub answered: bool,
}

/// One of the costliest callers of the last minute.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TopCaller {
    pub user: String,
    /// The costliest of its user agents.
    pub user_agent: String,
    pub requests_per_second: f64,
    #[serde(default)]
    pub bytes_per_second: f64,
    /// Its share of all cost, from 0 to 1.
    #[serde(default)]
    pub cost_share: f64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BlockStatus {
    pub id: String,
    #[serde(flatten)]
    pub spec: BlockSpec,
    /// The matcher, as the flags that give it.
    pub matching: String,
    pub until: UnixSeconds,
    pub seconds_left: u64,
    pub hits: u64,
    pub spared: u64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RuleStatus {
    pub name: String,
    pub dry_run: bool,
    pub hits: u64,
    pub refusals: u64,
}

/// The body of `/callers`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Top {
    #[serde(flatten)]
    pub report: CallerReport,
    pub guards: Vec<GatewayGuard>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reach: Option<Reach>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GatewayGuard {
    pub gateway: String,
    #[serde(flatten)]
    pub guard: GuardReport,
}

/// The body of a request to `/block`.
#[derive(Debug, Serialize, Deserialize)]
pub struct BlockRequest {
    #[serde(flatten)]
    pub spec: BlockSpec,
    pub seconds: u64,
}

/// A block is for an incident. What has to last longer belongs in a rule.
pub const MAX_BLOCK_TIME: Duration = Duration::from_hours(24);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackendStatus {
    pub name: String,
    #[serde(flatten)]
    pub health: Health,
    /// The request rate over the last ten seconds, not counting watches.
    pub requests_per_second: f64,
    /// This backend's share of all backends' `requests_per_second`, from 0 to 1.
    pub share: f64,
    pub watches: u64,
    /// The number of requests that are open on the backend, watches included.
    pub open: u64,
    /// For a drained backend, the users that still have watches, logs or tunnels on it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub open_by: Vec<OpenRequests>,
    /// The share of `requests_per_second` that the backend answers with a 5xx or a 429, from 0 to 1. An older gateway
    /// sends neither this nor the next two.
    #[serde(default)]
    pub error_rate: Option<f64>,
    /// How long the gateway's own consistent list takes, if that is being measured.
    #[serde(default)]
    pub latency_seconds: Option<f64>,
    /// How far the backend's watch caches are behind etcd at most, if that is being measured.
    #[serde(default)]
    pub lag_seconds: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    pub state: State,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Ready,
    /// The backend is in use, but only for requests with tokens, not for some resource, or only because it cannot be spared.
    Degraded,
    Drained,
    Out,
}

/// The traffic of one second.
#[derive(Debug, Serialize)]
pub struct Sample {
    pub time: UnixSeconds,
    pub backends: Vec<BackendSample>,
    pub goaways: u64,
    pub moves: u64,
    pub replays: u64,
    /// The cost of all callers, and by name that of the costliest and of all nodes together.
    pub cost: f64,
    pub callers: BTreeMap<String, f64>,
}

#[derive(Debug, Serialize)]
pub struct BackendSample {
    pub name: String,
    pub state: State,
    pub requests: u64,
    pub errors: u64,
    pub watches: u64,
}

#[derive(Debug, Serialize)]
pub struct Change {
    pub time: UnixSeconds,
    pub backend: String,
    #[serde(flatten)]
    pub health: Health,
}

impl Status {
    pub fn of_this_process(name: String) -> Self {
        Self {
            name,
            version: env!("CARGO_PKG_VERSION").into(),
            pid: Some(std::process::id()),
            ..Self::default()
        }
    }

    /// Returns this gateway's report, and those of the others that have answered.
    pub fn all(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.others)
    }

    /// Returns the drained backends, whichever release has made the report. A name may occur twice.
    pub fn drains(&self) -> impl Iterator<Item = &str> {
        let listed = self.backends.iter().filter(|backend| backend.health.state == State::Drained);
        listed.map(|backend| &backend.name).chain(&self.drained).map(String::as_str)
    }
}

impl TopCaller {
    pub fn of(caller: &CallerUsage, report: &CallerReport) -> Self {
        Self {
            user: caller.user.clone(),
            user_agent: caller.user_agents.first().map(|agent| agent.name.clone()).unwrap_or_default(),
            requests_per_second: caller.usage.requests as f64 / report.seconds,
            bytes_per_second: caller.usage.bytes as f64 / report.seconds,
            cost_share: report.share_of(&caller.usage),
        }
    }
}

impl fmt::Display for Reach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = |answered| {
            let gateways = self.gateways.iter().filter(|gateway| gateway.answered == answered);
            gateways.map(|gateway| gateway.name.as_str()).collect::<Vec<_>>().join(", ")
        };
        match (&self.trouble, names(false).as_str()) {
            (Some(why), _) => write!(f, "Only this gateway was reached, {}: {why}.", names(true)),
            (None, "") if self.gateways.len() == 1 => {
                write!(f, "The cluster's only gateway answered: {}.", names(true))
            }
            (None, "") => write!(f, "All {} gateways answered: {}.", self.gateways.len(), names(true)),
            (None, silent) => write!(f, "These gateways answered: {}. These did not: {silent}.", names(true)),
        }
    }
}

impl Health {
    pub fn of(state: &BackendState) -> Self {
        let condition = state.describe();
        let (state, reason) = match (&state.trust, state.usable) {
            _ if state.drained => (State::Drained, condition),
            (_, false) => (State::Out, condition),
            (Err(why), true) if !state.has_needed_trust() => (State::Degraded, why.to_string()),
            (_, true) if state.is_ready() && state.faults.is_empty() => (State::Ready, condition),
            (_, true) => (State::Degraded, condition),
        };
        Self { state, reason }
    }
}

impl fmt::Display for ClusterState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
