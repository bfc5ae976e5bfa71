//! What the admin listener knows about the process, and how it finds a cluster.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use tokio::runtime::Handle;

use super::process_state::ProcessState;
use super::report::{ClusterSummary, Status, Top};
use super::reporter::Reporter;
use crate::callers::report::{CallerQuery, CallerReport};
use crate::config::{ClusterName, ProcessConfig};
use crate::telemetry::ProcessMetrics;

pub struct GatewayReporter {
    pub state: Rc<ProcessState>,
    pub metrics: Arc<ProcessMetrics>,
    /// It is unset while the gateway waits for its key files.
    pub serving: OnceCell<Serving>,
    pub config: RefCell<Arc<ProcessConfig>>,
    pub clusters: RefCell<BTreeMap<Option<ClusterName>, Rc<Reporter>>>,
}

pub struct Serving {
    /// The gateway's host name and listen address.
    pub name: String,
    pub workers: Vec<Handle>,
}

impl GatewayReporter {
    pub fn new(config: Arc<ProcessConfig>, metrics: Arc<ProcessMetrics>) -> Rc<Self> {
        Rc::new(Self {
            state: Rc::default(),
            metrics,
            serving: OnceCell::new(),
            config: RefCell::new(config),
            clusters: RefCell::default(),
        })
    }

    /// Returns the cluster that a request is about, or `None` if it is about all the named ones. The error says why the
    /// gateway does not serve the one that it names.
    pub(super) fn find(&self, name: Option<&str>) -> Result<Option<Rc<Reporter>>, String> {
        let clusters = self.clusters.borrow();
        let Some(name) = name else { return Ok(clusters.get(&None).cloned()) };
        let found = ClusterName::parse(name).ok().and_then(|name| clusters.get(&Some(name)).cloned());
        match (found, self.state.problems_of(Some(name))) {
            (Some(found), _) => Ok(Some(found)),
            (None, problems) if problems.is_empty() => {
                Err(format!("this gateway has no cluster named {name:?}"))
            }
            (None, problems) => Err(format!("the cluster {name} is not served: {}", problems.join(" "))),
        }
    }

    pub(super) fn all(&self) -> Vec<Rc<Reporter>> {
        self.clusters.borrow().values().cloned().collect()
    }

    /// Returns why the process itself fails `/readyz`, whatever the state of its backends.
    pub(super) fn unreadiness(&self) -> Option<String> {
        self.state
            .unreadiness()
            .or_else(|| self.serving.get().is_none().then(|| "waiting for the key files".into()))
    }

    /// Returns the status of a gateway with named clusters, which has a line for each.
    pub(super) fn overview(&self, serving: &Serving) -> Status {
        let mut clusters: Vec<_> = self.all().iter().map(|cluster| cluster.summary()).collect();
        let served: BTreeSet<_> = clusters.iter().map(|cluster| cluster.name.clone()).collect();
        for name in self.state.broken_clusters().into_iter().filter(|name| !served.contains(name)) {
            clusters.push(ClusterSummary {
                unapplied: self.state.problems_of(Some(&name)),
                name,
                ..ClusterSummary::default()
            });
        }
        clusters.sort_by(|a, b| a.name.cmp(&b.name));
        Status {
            trouble: self.unreadiness(),
            unapplied: self.state.problems_of(None),
            clients: clusters.iter().map(|cluster| cluster.clients).sum(),
            clusters: Some(clusters),
            ..Status::of_this_process(serving.name.clone())
        }
    }

    /// Returns the callers of all clusters. Each is named `CLUSTER/USER`, so that namesakes stay apart.
    pub(super) async fn top(&self, query: &CallerQuery) -> Top {
        let (mut reports, mut guards) = (Vec::new(), Vec::new());
        for cluster in self.all() {
            let prefix = format!("{}/", cluster.name());
            let user = match query.user.as_ref().map(|user| user.strip_prefix(&prefix)) {
                Some(None) => continue,
                user => user.flatten().map(str::to_owned),
            };
            let Top { mut report, guards: own, .. } =
                cluster.top(&CallerQuery { user, ..query.clone() }).await;
            let users = report.callers.iter_mut().map(|caller| &mut caller.user);
            for user in users.chain(report.deprecated.iter_mut().map(|used| &mut used.user)) {
                user.insert_str(0, &prefix);
            }
            reports.push(report);
            guards.extend(own.into_iter().map(|mut guard| {
                guard.gateway = format!("{} on {}", cluster.name(), guard.gateway);
                guard
            }));
        }
        Top { report: CallerReport::combine(reports, query), guards, reach: None }
    }
}
