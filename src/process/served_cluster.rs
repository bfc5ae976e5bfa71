//! One cluster, with the tasks that the control thread runs for it.

use std::cell::RefCell;
use std::convert::Infallible;
use std::io::ErrorKind;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep, timeout};

use super::directory::ClusterHandle;
use super::keys::LoadedCluster;
use super::{balancing, guarding};
use crate::admin::{ProcessState, Reporter};
use crate::cluster::{Cluster, keep_discovering, saved_drains, while_active};
use crate::config::Endpoint;
use crate::downstream::{Budgets, ConnectionRegistry, GoawayReason, SharedState, Stage};
use crate::overrides::Overrides;
use crate::replicas::{Replica, Sharing};
use crate::telemetry::Metrics;

/// What a cluster gets from the process.
pub struct Surroundings {
    /// The gateway's name, as operators see it.
    pub name: String,
    pub totals: Budgets,
    pub state: Rc<ProcessState>,
}

pub struct ServedCluster {
    pub handle: Arc<ClusterHandle>,
    pub reporter: Rc<Reporter>,
    loaded: RefCell<LoadedCluster>,
    replica: Rc<Replica>,
    stage: watch::Sender<Stage>,
    /// The drains that `stateDir` held at the start.
    saved_drains: Vec<Endpoint>,
    _discovery: JoinSet<()>,
    /// The loops that run while the gateway has its port.
    serving: RefCell<JoinSet<()>>,
    /// The loops that tell other gateways of this one. They end first.
    announcing: RefCell<JoinSet<()>>,
}

impl ServedCluster {
    /// Begins to probe the backends. Nothing is written anywhere before `begin_serving`.
    pub fn start(loaded: LoadedCluster, surroundings: &Surroundings) -> prometheus::Result<Rc<Self>> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let LoadedCluster { config, keys } = &loaded;
        keys.log_warnings(config.name());
        let shared = SharedState::new(Arc::new(Metrics::new(config.name.clone())?), &surroundings.totals);
        shared.budgets.configure(&config.limits);
        let cluster = Rc::new(Cluster::start(config.clone(), keys.pki.clone(), shared.metrics.clone()));
        let saved_drains = saved_drains::load(config);
        cluster.restore_drains(saved_drains.clone());
        let overrides = Overrides::load(cluster.clone(), shared.metrics.clone(), config.state_dir());
        let (mut discovery, discovering) = (JoinSet::new(), cluster.clone());
        discovery.spawn_local(async move { keep_discovering(&discovering).await });
        let sharing = Sharing::new(surroundings.name.clone(), cluster.snapshot(), overrides.clone());
        let stage = watch::Sender::new(Stage::Serving);
        Ok(Rc::new(Self {
            handle: Arc::new(ClusterHandle {
                id: NEXT_ID.fetch_add(1, Relaxed),
                shared: shared.clone(),
                herds: Arc::default(),
                snapshot: cluster.snapshot(),
                stage: stage.subscribe(),
            }),
            replica: Rc::new(Replica::new(cluster.snapshot(), shared.metrics.clone())),
            reporter: Reporter::new(surroundings.state.clone(), shared, cluster, overrides, sharing),
            loaded: RefCell::new(loaded),
            stage,
            saved_drains,
            _discovery: discovery,
            serving: RefCell::default(),
            announcing: RefCell::default(),
        }))
    }

    pub fn begin_serving(&self) {
        let (reporter, replica, config) = (self.reporter.clone(), self.replica.clone(), self.loaded().config);
        let saving =
            saved_drains::keep_saving(config.clone(), self.saved_drains.clone(), reporter.cluster.drains());
        self.serving.borrow_mut().spawn_local(saving);
        self.serving.borrow_mut().spawn_local(async move {
            let (shared, snapshot) = (&reporter.shared, &reporter.cluster.snapshot());
            let never = tokio::select! {
                never = reporter.keep_history() => never,
                never = reporter.overrides.keep_applying() => never,
                never = while_active(snapshot, async || guarding::keep_guarding(shared, snapshot).await) => never,
                never = while_active(snapshot, async || balancing::keep_balancing(shared, &replica, snapshot).await) => never,
                never = keep_tracking_idleness(&reporter.cluster, &shared.connections), if config.name.is_some() => never,
            };
            match never {}
        });
        let (reporter, replica) = (self.reporter.clone(), self.replica.clone());
        self.announcing.borrow_mut().spawn_local(async move {
            tokio::select! {
                () = replica.keep_renewing() => {}
                never = reporter.sharing.keep_sharing(async |question| reporter.answer(question).await) => match never {},
            }
        });
    }

    pub fn loaded(&self) -> LoadedCluster {
        self.loaded.borrow().clone()
    }

    /// Returns whether the keys are new.
    pub fn reconfigure(&self, new: LoadedCluster) -> bool {
        let old = self.loaded.replace(new.clone());
        let has_new_keys = !Arc::ptr_eq(&old.keys.pki, &new.keys.pki);
        if has_new_keys {
            new.keys.log_warnings(new.config.name());
        }
        if has_new_keys || !Arc::ptr_eq(&old.config, &new.config) {
            self.handle.shared.budgets.configure(&new.config.limits);
            self.reporter.cluster.reconfigure(new.config, new.keys.pki);
        }
        has_new_keys
    }

    /// Takes the gateway out of the cluster's endpoints, and removes what it has written about itself. Returns whether
    /// it was published.
    pub async fn withdraw(&self) -> bool {
        self.announcing.take();
        tokio::join!(self.replica.leave(), self.reporter.sharing.leave()).0
    }

    pub async fn hand_over(&self) {
        self.announcing.take();
        tokio::join!(self.replica.hand_over(), self.reporter.sharing.leave());
    }

    pub fn stop_loops(&self) {
        self.serving.take();
    }

    /// GOAWAY is sent before any watch ends, so that its client does not open the next watch on the same connection.
    pub fn enter(&self, stage: Stage) {
        if stage >= Stage::EndingWatches(Duration::ZERO) {
            self.handle.shared.connections.retire_all(GoawayReason::Drain);
        }
        self.stage.send_replace(stage);
    }

    /// Lets go of the clients of a cluster that has left the config. Its keys must not stay in use, so whatever is still
    /// open at the end is closed.
    pub async fn remove(&self, is_replaced: bool) {
        self.stop_loops();
        let config = self.loaded().config;
        // The next cluster with this name may be someone else's, and must not get this one's blocks.
        if let Some(dir) = config.state_dir().filter(|_| config.name.is_some() && !is_replaced) {
            spawn_blocking(move || match std::fs::remove_dir_all(dir) {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    tracing::warn!(cluster = config.name(), %error, "cannot delete the cluster's saved state")
                }
                _ => {}
            });
        }
        let drain = async {
            self.enter(Stage::EndingWatches(REMOVAL_WATCH_PERIOD));
            sleep(REMOVAL_WATCH_PERIOD).await;
            self.enter(Stage::RefusingRequests);
            sleep(REMOVAL_GRACE_PERIOD).await;
            self.enter(Stage::Closed);
        };
        tokio::join!(self.withdraw(), drain);
    }
}

async fn keep_tracking_idleness(cluster: &Cluster, connections: &ConnectionRegistry) -> Infallible {
    loop {
        connections.until_arrival().await;
        cluster.set_idle(false);
        let mut last_used = Instant::now();
        while last_used.elapsed() < cluster.snapshot().borrow().config.health.idle_after {
            sleep(IDLE_CHECK_INTERVAL).await;
            if timeout(Duration::ZERO, connections.until_arrival()).await.is_ok() || !connections.is_empty() {
                last_used = Instant::now();
            }
        }
        cluster.set_idle(true);
    }
}

const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(500);
const REMOVAL_WATCH_PERIOD: Duration = Duration::from_millis(500);
/// The time that a removed cluster's open writes, logs and tunnels get to finish.
const REMOVAL_GRACE_PERIOD: Duration = Duration::from_secs(3);
