//! The picture of the cluster that the control thread hands to the workers.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::backend_state::{Member, NoPass};
use super::condition::Condition;
use super::eligibility;
use crate::balance::BackendId;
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
    pub all_failing: Option<Instant>,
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
    pub fn settle(&mut self, before: &Self, now: Instant) {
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
    pub fn is_failing_open(&self) -> bool {
        let mut in_use = self.members.iter().filter(|member| member.usable);
        in_use.clone().next().is_some() && !in_use.any(Member::is_ready)
    }
}

/// Backends recover from a common fault up to this far apart.
const RECOVERY: Duration = Duration::from_secs(4);
const LONGEST_HANDOVER: Duration = Duration::from_secs(10);
