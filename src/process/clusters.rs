//! The clusters that the gateway serves. It starts, changes and removes each without touching the others.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::cluster_listeners::ClusterListeners;
use super::directory::Directory;
use super::keys::LoadedCluster;
use super::listeners;
use super::loading::Loaded;
use super::served_cluster::{ServedCluster, Surroundings};
use crate::admin::{GatewayReporter, Unapplied};
use crate::config::{ClusterName, ProcessConfig, Selector};
use crate::downstream::{Budgets, ClusterTable, Stage};

pub struct Clusters {
    served: RefCell<BTreeMap<Option<ClusterName>, Rc<ServedCluster>>>,
    surroundings: Surroundings,
    reporter: Rc<GatewayReporter>,
    directory: watch::Sender<Arc<Directory>>,
    pub listeners: ClusterListeners,
    /// What the last reload could not take up, apart from the listen addresses.
    unapplied: RefCell<Unapplied>,
    reserved: RefCell<Vec<Selector>>,
    phase: Cell<Phase>,
    removals: RefCell<JoinSet<()>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Another process may still have the ports.
    Starting,
    Serving,
    Stopping,
}

/// What `Clusters::apply` has changed.
#[derive(Default)]
pub struct Changes {
    pub config: bool,
    pub keys: bool,
}

impl Clusters {
    /// `name` is the gateway's, as operators see it.
    pub fn new(name: String, reporter: Rc<GatewayReporter>) -> Self {
        let config = reporter.config.borrow().clone();
        Self {
            served: RefCell::default(),
            surroundings: Surroundings { name, totals: Budgets::default(), state: reporter.state.clone() },
            directory: watch::Sender::new(Arc::new(Directory {
                config,
                clusters: ClusterTable::Named(HashMap::new()),
            })),
            reporter,
            listeners: ClusterListeners::default(),
            unapplied: RefCell::default(),
            reserved: RefCell::default(),
            phase: Cell::new(Phase::Starting),
            removals: RefCell::default(),
        }
    }

    pub fn all(&self) -> Vec<Rc<ServedCluster>> {
        self.served.borrow().values().cloned().collect()
    }

    pub fn config(&self) -> Arc<ProcessConfig> {
        self.reporter.config.borrow().clone()
    }

    pub fn directory(&self) -> watch::Receiver<Arc<Directory>> {
        self.directory.subscribe()
    }

    /// Makes `wanted` the clusters that are served. A gateway that is stopping adds none.
    pub fn apply(
        &self,
        config: Arc<ProcessConfig>,
        wanted: Loaded,
        unapplied: Unapplied,
    ) -> prometheus::Result<Changes> {
        let mut changes = Changes { config: config != self.config(), keys: false };
        let totals = &self.surroundings.totals;
        totals.configure(&config.limits);
        totals.connections.set_limit(config.limits.connections.min(listeners::max_clients()));
        self.reporter.config.replace(config);
        self.unapplied.replace(unapplied);
        self.reserved.replace(wanted.reserved);

        let (mut before, mut after) = (self.served.borrow().clone(), BTreeMap::new());
        for loaded in wanted.clusters {
            let name = loaded.config.name.clone();
            // A request that was written for one identity mode must never reach a connection of another.
            let same_mode =
                |served: &&Rc<ServedCluster>| served.loaded().config.pki.mode() == loaded.config.pki.mode();
            if let Some(served) = before.get(&name).filter(same_mode).cloned() {
                before.remove(&name);
                changes.config |= !Arc::ptr_eq(&served.loaded().config, &loaded.config);
                changes.keys |= served.reconfigure(loaded);
                after.insert(name, served);
            } else if self.phase.get() != Phase::Stopping {
                changes.config = true;
                after.insert(name, self.add(loaded)?);
            }
        }
        changes.config |= !before.is_empty();
        self.reporter
            .clusters
            .replace(after.iter().map(|(name, served)| (name.clone(), served.reporter.clone())).collect());
        self.served.replace(after);
        self.publish();
        before.into_values().for_each(|gone| self.remove(gone));
        Ok(changes)
    }

    pub fn bind_listeners(&self) {
        let configs: Vec<_> = self.all().iter().map(|cluster| cluster.loaded().config).collect();
        self.listeners.bind(self.config().listen, &configs);
    }

    /// Binds the clusters' own listen addresses, and starts their loops.
    pub fn begin_serving(&self) {
        self.phase.set(Phase::Serving);
        self.all().iter().for_each(|cluster| cluster.begin_serving());
        self.publish();
    }

    /// Tries again to bind the listen addresses that were taken.
    pub fn retry_listeners(&self) {
        if self.listeners.has_failures() {
            self.publish();
        }
    }

    /// Returns whether the gateway was published in any cluster's endpoints.
    pub async fn withdraw(&self) -> bool {
        self.phase.set(Phase::Stopping);
        join_all(self.all().iter().map(|cluster| cluster.withdraw())).await.contains(&true)
    }

    pub async fn hand_over(&self) {
        join_all(self.all().iter().map(|cluster| cluster.hand_over())).await;
    }

    /// Closes the clusters' own ports, and ends the loops that only a serving gateway runs.
    pub fn stop_serving(&self) {
        self.phase.set(Phase::Stopping);
        self.listeners.close();
        self.all().iter().for_each(|cluster| cluster.stop_loops());
    }

    pub fn enter(&self, stage: Stage) {
        self.all().iter().for_each(|cluster| cluster.enter(stage));
    }

    fn add(&self, loaded: LoadedCluster) -> prometheus::Result<Rc<ServedCluster>> {
        let cluster = ServedCluster::start(loaded, &self.surroundings)?;
        if self.phase.get() == Phase::Serving {
            tracing::info!(cluster = cluster.reporter.name(), "cluster added");
            cluster.begin_serving();
        }
        Ok(cluster)
    }

    fn remove(&self, cluster: Rc<ServedCluster>) {
        tracing::info!(cluster = cluster.reporter.name(), "cluster removed");
        let mut removals = self.removals.borrow_mut();
        while removals.try_join_next().is_some() {}
        let is_replaced = self.served.borrow().contains_key(&cluster.loaded().config.name);
        removals.spawn_local(async move { cluster.remove(is_replaced).await });
    }

    /// Brings the listeners, the workers' directory and the reports into line with `served`.
    fn publish(&self) {
        let (config, served) = (self.config(), self.served.borrow());
        let configs: Vec<_> = served.values().map(|cluster| cluster.loaded().config).collect();
        let mut unapplied = self.unapplied.borrow().clone();
        if self.phase.get() == Phase::Serving {
            self.bind_listeners();
        }
        let mut selectors: HashMap<_, _> =
            self.reserved.borrow().iter().map(|one| (one.clone(), None)).collect();
        for (cluster, own) in served.values().zip(&configs) {
            let handle = Some(cluster.handle.clone());
            selectors.extend(own.selection.selectors().iter().map(|one| (one.clone(), handle.clone())));
            if let Some(failure) = own.selection.listen().and_then(|address| self.listeners.failure(address))
            {
                unapplied.entry(own.name().map(str::to_owned)).or_default().push(failure);
            }
        }
        let only = served.get(&None).map(|only| ClusterTable::Only(Some(only.handle.clone())));
        self.directory.send_replace(Arc::new(Directory {
            config,
            clusters: only.unwrap_or(ClusterTable::Named(selectors)),
        }));

        self.reporter.state.unapplied.replace(unapplied);
        let is_broken = &self.reporter.metrics.cluster_broken;
        is_broken.reset();
        for name in configs.iter().filter_map(|own| own.name()) {
            is_broken.with_label_values(&[name]).set(0);
        }
        for name in self.reporter.state.broken_clusters() {
            is_broken.with_label_values(&[name]).set(1);
        }
    }
}
