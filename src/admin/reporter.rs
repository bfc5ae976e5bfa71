//! Puts together what this gateway knows about one cluster, and adds what the others answer.

use std::cell::RefCell;
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, MissedTickBehavior};

use super::history::History;
use super::process_state::ProcessState;
use super::report::{
    BackendStatus, BlockStatus, ClusterState, ClusterSummary, GatewayGuard, Health, Reach, Reached,
    RuleStatus, SharedListsStatus, State, Status, Top, TopCaller,
};
use crate::callers::Ledger;
use crate::callers::report::{CallerQuery, CallerReport, MAX_CALLERS};
use crate::clock::unix_now;
use crate::cluster::{BackendState, Cluster, ClusterSnapshot};
use crate::config::ClusterConfig;
use crate::downstream::SharedState;
use crate::overrides::Overrides;
use crate::replicas::Sharing;

pub struct Reporter {
    state: Rc<ProcessState>,
    pub shared: Arc<SharedState>,
    pub cluster: Rc<Cluster>,
    snapshot: watch::Receiver<Arc<ClusterSnapshot>>,
    pub overrides: Rc<Overrides>,
    pub sharing: Rc<Sharing>,
    pub(super) history: RefCell<History>,
}

/// What one gateway asks the others.
#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
enum Question {
    Status,
    Callers(CallerQuery),
}

impl Reporter {
    pub fn new(
        state: Rc<ProcessState>,
        shared: Arc<SharedState>,
        cluster: Rc<Cluster>,
        overrides: Rc<Overrides>,
        sharing: Rc<Sharing>,
    ) -> Rc<Self> {
        Rc::new(Self {
            state,
            shared,
            snapshot: cluster.snapshot(),
            cluster,
            overrides,
            sharing,
            history: RefCell::default(),
        })
    }

    /// Returns the cluster's name, which is empty if it has none.
    pub fn name(&self) -> &str {
        self.shared.metrics.cluster().unwrap_or_default()
    }

    pub(super) fn config(&self) -> Arc<ClusterConfig> {
        self.snapshot.borrow().config.clone()
    }

    /// Records health changes, and a sample each second, until the future is dropped. An idle cluster gets fewer samples.
    pub async fn keep_history(&self) -> Infallible {
        let (mut snapshot, mut seconds) = (self.snapshot.clone(), tokio::time::interval(SAMPLE_INTERVAL));
        seconds.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut is_paused = false;
        loop {
            self.history.borrow_mut().note_changes(&snapshot.borrow_and_update(), unix_now());
            if is_paused && !snapshot.borrow().is_idle {
                is_paused = false;
                seconds.reset();
            }
            tokio::select! {
                Ok(()) = snapshot.changed() => {}
                _ = seconds.tick() => {
                    let costs = self.with_ledger(|ledger| ledger.tick(Instant::now())).await;
                    self.history.borrow_mut().sample(&snapshot.borrow(), &self.shared.metrics, costs, unix_now());
                    self.shared.client_certificates.forget_unused(unix_now());
                    is_paused = snapshot.borrow().is_idle;
                    if is_paused {
                        seconds.reset_after(IDLE_SAMPLE_INTERVAL);
                    }
                }
            }
        }
    }

    pub(super) fn summary(&self) -> ClusterSummary {
        let (snapshot, history) = (self.snapshot.borrow(), self.history.borrow());
        let backends = || snapshot.backends.iter().map(|state| &state.backend);
        let is_ready = |state: &&BackendState| Health::of(state).state == State::Ready;
        let (ready_backends, trouble) =
            (snapshot.backends.iter().filter(is_ready).count(), self.backend_trouble());
        ClusterSummary {
            name: self.name().into(),
            state: match trouble {
                Some(_) => ClusterState::Out,
                None if ready_backends < snapshot.backends.len() => ClusterState::Degraded,
                None if snapshot.is_idle => ClusterState::Idle,
                None => ClusterState::Ready,
            },
            identity: snapshot.config.pki.mode(),
            trouble,
            unapplied: self.state.problems_of(self.shared.metrics.cluster()),
            clients: self.clients(),
            backends: snapshot.backends.len(),
            ready_backends,
            drained: self.drained(),
            blocks: snapshot.blocks.0.len(),
            requests_per_second: backends().map(|backend| history.requests_per_second(&backend.name)).sum(),
            watches: backends().map(|backend| backend.watch_count() as u64).sum(),
        }
    }

    /// Answers another gateway. A question from a later release gets no answer.
    pub async fn answer(&self, question: Value) -> Option<Value> {
        Some(match serde_json::from_value(question).ok()? {
            Question::Status => json!(self.status().await),
            Question::Callers(mut query) => loop {
                let answer = json!(self.top(&query).await);
                if answer.to_string().len() <= MAX_ANSWER_LENGTH || query.limit == 0 {
                    break answer;
                }
                query.limit = query.limit.min(MAX_CALLERS) / 2;
                query.detailed /= 2;
            },
        })
    }

    pub(super) async fn status_of_all(&self) -> Status {
        let (reach, others) = ask(&self.sharing, &Question::Status).await;
        Status { reach: Some(reach), others, ..self.status().await }
    }

    pub(super) async fn top_of_all(&self, query: &CallerQuery) -> Top {
        // A caller that is not among the first on any one gateway can still be so in the sum.
        let wider = CallerQuery { limit: query.limit.saturating_mul(4).min(MAX_CALLERS), ..query.clone() };
        let (reach, others) = ask(&self.sharing, &Question::Callers(wider.clone())).await;
        let tops = [self.top(&wider).await].into_iter().chain(others);
        let (reports, guards): (Vec<_>, Vec<_>) = tops.map(|top| (top.report, top.guards)).unzip();
        Top { report: CallerReport::combine(reports, query), guards: guards.concat(), reach: Some(reach) }
    }

    pub(super) async fn top(&self, query: &CallerQuery) -> Top {
        let guard = GatewayGuard { gateway: self.sharing.name.clone(), guard: self.shared.guard.report() };
        Top { report: self.callers(query.clone()).await, guards: vec![guard], reach: None }
    }

    pub(super) async fn callers(&self, query: CallerQuery) -> CallerReport {
        self.with_ledger(move |ledger| ledger.report(&query, Instant::now())).await
    }

    pub(super) async fn status(&self) -> Status {
        let callers = self.callers(CallerQuery { limit: TOP_CALLERS, ..CallerQuery::default() }).await;
        let snapshot = self.snapshot.borrow().clone();
        let mut backends = self.backends(&snapshot);
        for (backend, _) in backends.iter_mut().zip(&snapshot.backends).filter(|(_, state)| state.drained) {
            let name = backend.name.clone();
            backend.open_by = self.with_ledger(move |ledger| ledger.open_on(&name)).await;
        }
        let rules = snapshot.policy.rules().iter().map(|rule| RuleStatus {
            name: rule.config.name.clone(),
            dry_run: rule.config.dry_run,
            hits: rule.hits.load(Relaxed),
            refusals: rule.refusals.load(Relaxed),
        });
        let blocks = snapshot.blocks.0.iter().map(|block| BlockStatus {
            id: block.id.clone(),
            spec: block.spec.clone(),
            matching: block.spec.matcher.to_string(),
            until: block.until,
            seconds_left: block.until.saturating_sub(unix_now()).max(0).unsigned_abs(),
            hits: block.hits.load(Relaxed),
            spared: block.spared.load(Relaxed),
        });
        Status {
            cluster: snapshot.config.name().map(str::to_owned),
            trouble: self.unreadiness(),
            unapplied: self.state.problems_of(snapshot.config.name()),
            drained: self.drained(),
            clients: self.clients(),
            backends,
            top_callers: callers.callers.iter().map(|caller| TopCaller::of(caller, &callers)).collect(),
            expiring_certificates: self.shared.client_certificates.soonest(EXPIRING_CERTIFICATES),
            blocks: blocks.collect(),
            rules: rules.collect(),
            guard: Some(self.shared.guard.report()),
            shared_lists: snapshot.config.shared_lists.enabled.then(|| SharedListsStatus {
                saved_fetches: self.shared.metrics.sharing.saved_fetches.get(),
                held_bytes: self.shared.budgets.shared_list.used() as u64,
                budget_bytes: self.shared.budgets.shared_list.limit() as u64,
            }),
            identity: snapshot.config.pki.mode(),
            left_out: snapshot.left_out(),
            ..Status::of_this_process(self.sharing.name.clone())
        }
    }

    pub(super) fn unreadiness(&self) -> Option<String> {
        self.state.unreadiness().or_else(|| self.backend_trouble())
    }

    fn backend_trouble(&self) -> Option<String> {
        let snapshot = self.snapshot.borrow();
        (!snapshot.can_serve_or_check_is_pending())
            .then(|| format!("no backend can serve: {}", snapshot.why_unavailable()))
    }

    fn clients(&self) -> u64 {
        self.shared.metrics.client_connections.get().max(0) as u64
    }

    fn drained(&self) -> Vec<String> {
        self.cluster.drains().borrow().iter().map(ToString::to_string).collect()
    }

    fn backends(&self, snapshot: &ClusterSnapshot) -> Vec<BackendStatus> {
        let history = self.history.borrow();
        let rate = |state: &BackendState| history.requests_per_second(&state.backend.name);
        let all: f64 = snapshot.backends.iter().map(rate).sum();
        let backend = |state: &BackendState| {
            let figures = *state.backend.timing.figures();
            BackendStatus {
                name: state.backend.name.to_string(),
                health: Health::of(state),
                requests_per_second: rate(state),
                share: if all > 0.0 { rate(state) / all } else { 0.0 },
                watches: state.backend.watch_count() as u64,
                open: state.backend.metrics.open_requests.get().max(0) as u64,
                open_by: Vec::new(),
                error_rate: history.error_rate(&state.backend.name),
                latency_seconds: figures.latency.map(|latency| latency.as_secs_f64()),
                lag_seconds: figures.lag.map(|lag| lag.as_secs_f64()),
            }
        };
        snapshot.backends.iter().map(backend).collect()
    }

    /// The ledger works on another thread, because the backends' health probes run on this one.
    pub(super) async fn with_ledger<T: Default + Send + 'static>(
        &self,
        work: impl FnOnce(&Ledger) -> T + Send + 'static,
    ) -> T {
        let (shared, _permit) = (self.shared.clone(), self.state.ledger_threads.acquire().await);
        spawn_blocking(move || work(&shared.ledger)).await.unwrap_or_default()
    }
}

/// An answer that cannot be read counts as none.
async fn ask<T: DeserializeOwned>(sharing: &Rc<Sharing>, question: &Question) -> (Reach, Vec<T>) {
    let own = Reached { name: sharing.name.clone(), answered: true };
    let (mut reach, mut answers) = (Reach { gateways: vec![own], trouble: None }, Vec::new());
    match sharing.ask(json!(question)).await {
        Err(why) => reach.trouble = Some(why),
        Ok(peers) => {
            for (name, answer) in peers {
                let answer = answer.and_then(|answer| serde_json::from_value(answer).ok());
                reach.gateways.push(Reached { name, answered: answer.is_some() });
                answers.extend(answer);
            }
        }
    }
    (reach, answers)
}

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const IDLE_SAMPLE_INTERVAL: Duration = Duration::from_secs(10);
const TOP_CALLERS: usize = 10;
const EXPIRING_CERTIFICATES: usize = 5;
/// A ConfigMap holds 1 MiB, and a request to write one escapes its text once more.
const MAX_ANSWER_LENGTH: usize = 768 * 1024;
