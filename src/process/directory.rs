//! How workers find the clusters. A worker builds a cluster's request path when it gets that cluster's first connection.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::spawn_local;

use crate::cluster::{ClusterSnapshot, while_active};
use crate::config::ProcessConfig;
use crate::downstream::{ClusterTable, Services, SharedState, Stage, WorkerState, WorkerTotals};
use crate::proxy::{Herds, Proxy};
use crate::telemetry::ProcessMetrics;

/// The control thread publishes a new one whenever a cluster comes or goes.
pub struct Directory {
    pub config: Arc<ProcessConfig>,
    /// An entry is `None` if its cluster is configured and cannot be served.
    pub clusters: ClusterTable<Option<Arc<ClusterHandle>>>,
}

/// All that a worker needs to serve one cluster.
pub struct ClusterHandle {
    /// A cluster that is removed and added again gets a new id.
    pub id: u64,
    pub shared: Arc<SharedState>,
    pub herds: Arc<Herds>,
    pub snapshot: watch::Receiver<Arc<ClusterSnapshot>>,
    pub stage: watch::Receiver<Stage>,
}

pub struct WorkerDirectory {
    directory: watch::Receiver<Arc<Directory>>,
    metrics: Arc<ProcessMetrics>,
    totals: Rc<WorkerTotals>,
    proxies: Rc<RefCell<HashMap<u64, Rc<Proxy>>>>,
}

impl WorkerDirectory {
    pub fn new(
        directory: watch::Receiver<Arc<Directory>>,
        metrics: Arc<ProcessMetrics>,
        totals: WorkerTotals,
    ) -> Rc<Self> {
        Rc::new(Self { directory, metrics, totals: Rc::new(totals), proxies: Rc::default() })
    }

    fn proxy_for(&self, cluster: &Arc<ClusterHandle>) -> Rc<Proxy> {
        let start = || {
            let worker = WorkerState::new(cluster.shared.clone(), self.totals.clone());
            let proxy = Proxy::new(worker, cluster.herds.clone(), cluster.snapshot.clone());
            let (own, cluster, proxies) = (proxy.clone(), cluster.clone(), self.proxies.clone());
            spawn_local(async move {
                follow_until_closed(&own, &cluster).await;
                proxies.borrow_mut().remove(&cluster.id);
            });
            proxy
        };
        let proxy = self.proxies.borrow_mut().entry(cluster.id).or_insert_with(start).clone();
        // The handshake must use the newest keys.
        proxy.update();
        proxy
    }
}

impl Services for WorkerDirectory {
    type Service = Proxy;

    fn config(&self) -> Arc<ProcessConfig> {
        self.directory.borrow().config.clone()
    }

    fn metrics(&self) -> &ProcessMetrics {
        &self.metrics
    }

    fn totals(&self) -> &WorkerTotals {
        &self.totals
    }

    fn by_address(&self, local: SocketAddr) -> Option<Rc<Proxy>> {
        Some(self.proxy_for(self.directory.borrow().clusters.by_address(local)?.as_ref()?))
    }

    fn by_hello(&self, local: SocketAddr, name: Option<&str>) -> Option<Rc<Proxy>> {
        let clusters = &self.directory.borrow().clusters;
        Some(self.proxy_for(clusters.by_address(local).or_else(|| clusters.by_name(name))?.as_ref()?))
    }
}

async fn follow_until_closed(proxy: &Proxy, cluster: &ClusterHandle) {
    let (mut snapshot, mut stage) = (cluster.snapshot.clone(), cluster.stage.clone());
    stage.mark_changed();
    let follow = async {
        loop {
            tokio::select! {
                biased;
                Ok(()) = snapshot.changed() => proxy.update(),
                Ok(()) = stage.changed() => {
                    let stage = *stage.borrow_and_update();
                    proxy.enter(stage);
                    if stage == Stage::Closed {
                        return;
                    }
                }
                // The process is exiting.
                else => std::future::pending().await,
            }
        }
    };
    tokio::select! {
        () = follow => {}
        () = while_active(&cluster.snapshot, async || proxy.run_maintenance().await) => {}
    }
}
