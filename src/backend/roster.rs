//! The picture of the cluster that the control thread hands to the workers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::caches::Caches;
use super::health::eligibility::{self, Evidence, Facts};
use super::{Abandon, Backend, BackendId, Condition, Pass};
use crate::api::version::Release;
use crate::config::Config;
use crate::tls::Pki;

/// It never changes; a new one replaces it.
#[derive(Clone)]
pub struct Roster {
    pub config: Arc<Config>,
    pub pki: Arc<Pki>,
    pub members: Vec<Member>,
    /// Goes up whenever a backend becomes able to take watches.
    pub joins: u64,
    /// Goes up whenever the last usable backend goes. etcd may have been restored since.
    pub outages: u64,
    /// The last moment at which backends were in use although none passed its probes.
    pub(super) all_failing: Option<Instant>,
}

#[derive(Clone)]
pub struct Member {
    pub backend: Arc<Backend>,
    pub condition: Condition,
    pub since: Instant,
    pub(super) evidence: Evidence,
    /// Whether requests go here.
    pub usable: bool,
    pub abandon: Abandon,
    /// When it became usable, unless it has been since the gateway started.
    pub joined: Option<Instant>,
    /// When it was taken out of the config. It serves on until another backend can.
    pub removed: Option<Instant>,
    /// Whether an operator has taken it out of use.
    pub drained: bool,
    /// Goes up whenever another process may have taken the backend's place.
    pub(super) restarts: u64,
    /// Whether its answers show that they passed Priority and Fairness.
    pub marks_flow_control: bool,
    /// The key to the front-proxy lane, or why that lane is closed.
    pub pass: Result<Arc<Pass>, NoPass>,
    pub caches: Arc<Caches>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoPass {
    /// The check has had no answer yet, and requests wait for it.
    #[error("it has yet to show that it accepts the gateway's front-proxy certificate")]
    Pending,
    #[error("{0}")]
    Refused(Arc<str>),
}

impl Roster {
    pub fn member(&self, id: BackendId) -> Option<&Member> {
        self.members.iter().find(|member| member.backend.id == id)
    }

    /// Whether some backend can take any caller.
    pub fn can_serve(&self) -> bool {
        self.members.iter().any(Member::takes_anyone)
    }

    /// Whether some backend can take any caller, or is only slow to say so. All gateways see a slow backend
    /// alike, so that must not make one of them look unfit.
    pub fn may_serve(&self) -> bool {
        self.members.iter().any(|member| member.usable && !matches!(member.pass, Err(NoPass::Refused(_))))
    }

    /// Whether the first probes are in.
    pub fn is_settled(&self) -> bool {
        !self.members.is_empty()
            && self.members.iter().all(|member| {
                member.condition != Condition::Unknown && member.usable == member.takes_anyone()
            })
    }

    /// Why no backend can take a caller, for an operator to read.
    pub fn trouble(&self) -> String {
        let trouble = |member: &Member| match &member.pass {
            _ if member.drained => format!("{}: it is drained", member.backend.name),
            Err(reason) if member.usable => format!("{}: {reason}", member.backend.name),
            _ => format!("{}: {}", member.backend.name, member.describe()),
        };
        self.members
            .iter()
            .filter(|member| !member.takes_anyone())
            .map(trouble)
            .collect::<Vec<_>>()
            .join("; ")
    }

    /// Works out which members are usable.
    pub(super) fn settle(&mut self, before: &Self, now: Instant) {
        let is_relieved = self.members.iter().any(|member| member.removed.is_none() && member.is_serving());
        self.members
            .retain(|member| member.removed.is_none_or(|at| !is_relieved && now - at < LONGEST_HANDOVER));
        let recovering = self.all_failing.is_some_and(|at| now - at < RECOVERY);
        let facts: Vec<_> = self.members.iter().map(Member::facts).collect();
        let decisions = eligibility::decide(&facts, recovering, now);
        for (member, decision) in self.members.iter_mut().zip(decisions) {
            if !decision.usable && member.condition != Condition::Unknown {
                // It comes back with a slow start.
                member.joined = member.joined.or(Some(now));
            } else if decision.usable && !member.usable && member.joined.is_some() {
                member.joined = Some(now);
            }
            (member.usable, member.abandon) = (decision.usable, decision.abandon);
            let earlier = before.member(member.backend.id);
            let reach = |member: &Member| (member.usable, member.takes_anyone());
            self.joins += u64::from(reach(member) > earlier.map_or((false, false), reach));
        }
        if self.members.iter().any(|member| member.usable) && !self.members.iter().any(Member::passes) {
            self.all_failing = Some(now);
        }
        let any_usable = |roster: &Self| roster.members.iter().any(|member| member.usable);
        self.outages += u64::from(any_usable(before) && !any_usable(self));
    }

    /// Whether backends are in use although none of them is ready.
    pub(super) fn is_failing_open(&self) -> bool {
        let mut in_use = self.members.iter().filter(|member| member.usable);
        in_use.clone().next().is_some() && !in_use.any(Member::is_ready)
    }
}

impl Member {
    pub(super) fn new(backend: Arc<Backend>, now: Instant) -> Self {
        Self {
            backend,
            condition: Condition::Unknown,
            since: now,
            evidence: Evidence::default(),
            usable: false,
            abandon: Abandon::Nothing,
            joined: None,
            removed: None,
            drained: false,
            restarts: 0,
            marks_flow_control: false,
            pass: Err(NoPass::Pending),
            caches: Arc::default(),
        }
    }

    pub fn takes_anyone(&self) -> bool {
        self.usable && self.pass.is_ok()
    }

    /// Whether it is in use for any caller, and not just waited for.
    pub fn is_serving(&self) -> bool {
        self.takes_anyone() && !self.is_silent()
    }

    pub fn is_ready(&self) -> bool {
        self.condition == Condition::Ready && !self.is_silent()
    }

    /// Whether it is in use and its last answer to a probe was good, however late.
    fn passes(&self) -> bool {
        let answered_since = self.evidence.passed_at.is_some_and(|sent| self.since < sent);
        self.usable
            && (self.is_ready() || (self.condition == Condition::Slow && !self.is_silent() && answered_since))
    }

    /// Whether it takes connections, and nothing has come from it for `health.timeout`.
    pub fn is_silent(&self) -> bool {
        self.evidence.silent_since.is_some() && !matches!(self.condition, Condition::Down(_))
    }

    /// A backend that is only slow gets no new requests, but moving its watches would add to the load.
    pub fn keeps_its_watches(&self) -> bool {
        let is_only_slow = self.condition == Condition::Slow && self.abandon == Abandon::Nothing;
        self.usable || (is_only_slow && !self.drained && self.removed.is_none())
    }

    /// Its health, as a sentence for an operator.
    pub fn describe(&self) -> String {
        if self.is_silent() { "it does not answer".into() } else { self.condition.to_string() }
    }

    pub fn release(&self) -> Option<Release> {
        self.pass.as_ref().ok()?.release
    }

    pub(super) fn enter(&mut self, condition: Condition, now: Instant) {
        if condition.may_hide_a_restart() {
            // The next process may have other flags, and its caches will hold no history.
            self.restarts += 1;
            self.pass = Err(NoPass::Pending);
            self.caches = Arc::default();
            self.evidence.passed_at = None;
        }
        if std::mem::discriminant(&condition) != std::mem::discriminant(&self.condition) {
            self.since = now;
        }
        self.condition = condition;
    }

    fn facts(&self) -> Facts<'_> {
        Facts {
            condition: &self.condition,
            since: self.since,
            evidence: self.evidence,
            drained: self.drained,
            accepts_front_proxy: self.pass.is_ok(),
            was_usable: self.usable,
        }
    }
}

/// Backends recover from a common fault up to this far apart.
const RECOVERY: Duration = Duration::from_secs(4);
const LONGEST_HANDOVER: Duration = Duration::from_secs(10);
