//! The picture of the cluster that the control thread hands to the workers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::caches::Caches;
use super::{Backend, BackendId, Condition, Pass};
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
    /// The last moment at which backends were in use although none was ready.
    pub(super) all_failing: Option<Instant>,
}

#[derive(Clone)]
pub struct Member {
    pub backend: Arc<Backend>,
    pub condition: Condition,
    pub since: Instant,
    /// Whether requests go here.
    pub usable: bool,
    /// When it became usable, unless it has been since the gateway started.
    pub joined: Option<Instant>,
    /// When it was taken out of the config. It serves on until another backend can.
    pub removed: Option<Instant>,
    /// Whether an operator has taken it out of use.
    pub drained: bool,
    /// Whether it has been ready since it last started.
    pub was_ready: bool,
    /// Whether its answers show that they passed Priority and Fairness.
    pub marks_flow_control: bool,
    /// The key to the front-proxy lane, or why that lane is closed.
    pub pass: Result<Arc<Pass>, Arc<str>>,
    pub caches: Arc<Caches>,
}

impl Roster {
    pub fn member(&self, id: BackendId) -> Option<&Member> {
        self.members.iter().find(|member| member.backend.id == id)
    }

    /// Whether some backend can take any caller.
    pub fn can_serve(&self) -> bool {
        self.members.iter().any(Member::takes_anyone)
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
            _ => format!("{}: {}", member.backend.name, member.condition),
        };
        self.members
            .iter()
            .filter(|member| !member.takes_anyone())
            .map(trouble)
            .collect::<Vec<_>>()
            .join("; ")
    }

    /// Works out which members are usable. With none ready, those that still answer stay in use: the
    /// probes share a cause, usually etcd, and an apiserver's own errors serve clients better than ours.
    pub(super) fn settle(&mut self, before: &Self, now: Instant) {
        let is_relieved = self.members.iter().any(|member| member.removed.is_none() && member.takes_anyone());
        self.members
            .retain(|member| member.removed.is_none_or(|at| !is_relieved && now - at < LONGEST_HANDOVER));
        let none_ready =
            self.members.iter().all(|member| member.drained || member.condition != Condition::Ready);
        // They recover a moment apart too, and the first to do so must not get the others cut off.
        let recovering = self.all_failing.is_some_and(|at| now - at < RECOVERY);
        for member in &mut self.members {
            let usable = match member.condition {
                _ if member.drained => false,
                Condition::Ready => true,
                Condition::NotReady(_) if member.usable && recovering => true,
                Condition::NotReady(_) | Condition::Stopping => {
                    none_ready && (member.was_ready || now - member.since >= BENEFIT_OF_THE_DOUBT)
                }
                _ => false,
            };
            if usable && !member.usable && member.joined.is_some() {
                member.joined = Some(now);
            }
            member.usable = usable;
            let earlier = before.member(member.backend.id);
            let reach = |member: &Member| (member.usable, member.takes_anyone());
            self.joins += u64::from(reach(member) > earlier.map_or((false, false), reach));
        }
        if none_ready && self.members.iter().any(|member| member.usable) {
            self.all_failing = Some(now);
        }
        let any_usable = |roster: &Self| roster.members.iter().any(|member| member.usable);
        self.outages += u64::from(any_usable(before) && !any_usable(self));
    }
}

impl Member {
    pub(super) fn new(backend: Arc<Backend>, now: Instant) -> Self {
        Self {
            backend,
            condition: Condition::Unknown,
            since: now,
            usable: false,
            joined: None,
            removed: None,
            drained: false,
            was_ready: false,
            marks_flow_control: false,
            pass: Err(UNVETTED.into()),
            caches: Arc::default(),
        }
    }

    pub fn takes_anyone(&self) -> bool {
        self.usable && self.pass.is_ok()
    }

    /// Whether the headers that its pass strips can be taken to be all that it trusts.
    pub fn has_published_its_headers(&self) -> bool {
        self.pass.as_ref().is_ok_and(|pass| pass.knows_headers)
            && self.since.elapsed() >= super::health::YOUNG
    }

    pub fn release(&self) -> Option<Release> {
        self.pass.as_ref().ok()?.release
    }

    pub(super) fn enter(&mut self, condition: Condition, now: Instant) {
        if condition.may_hide_a_restart() {
            // The next process may have other flags, and its caches will hold no history.
            (self.pass, self.caches, self.was_ready) = (Err(UNVETTED.into()), Arc::default(), false);
        }
        match condition {
            Condition::Ready => self.was_ready = true,
            _ => self.joined = self.joined.or(Some(now)),
        }
        if std::mem::discriminant(&condition) != std::mem::discriminant(&self.condition) {
            self.since = now;
        }
        self.condition = condition;
    }
}

const UNVETTED: &str = "it has yet to show that it accepts the gateway's front-proxy certificate";

const RECOVERY: Duration = Duration::from_secs(4);
const LONGEST_HANDOVER: Duration = Duration::from_secs(10);

/// How long a backend that has never been seen ready must have answered before it is used for want of
/// a better one. Until then it may just be starting.
const BENEFIT_OF_THE_DOUBT: Duration = Duration::from_secs(10);
