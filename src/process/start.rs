//! Brings the gateway from its config to the point where it can accept clients.

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpListener};
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;

use super::admin_server::{self, AdminServer};
use super::clusters::Clusters;
use super::control::ControlSocket;
use super::inheritance::{self, FIRST_PROBES_TIMEOUT};
use super::keys;
use super::listeners::Listeners;
use super::loading::{ByName, load_clusters};
use super::start_error::StartError;
use super::systemd;
use super::takeover::Predecessor;
use super::workers::Workers;
use crate::admin::{Admin, GatewayReporter, Serving, Unapplied};
use crate::config::{Config, ProcessConfig, Sources};
use crate::setup::host::host_name;
use crate::telemetry::ProcessMetrics;

/// How this process was started.
pub struct Launch {
    /// Whether `--takeover` was given.
    pub takeover: bool,
    /// The listen address of the gateway that has started this process for `evenkeel upgrade`, if one has.
    pub replaces: Option<SocketAddr>,
    /// The listener that systemd has held during a restart.
    pub stored_listener: Option<TcpListener>,
}

/// A gateway that has its keys, its sockets and its workers.
pub struct Started {
    pub config: Arc<Config>,
    pub reporter: Rc<GatewayReporter>,
    pub clusters: Clusters,
    pub workers: Workers,
    pub listeners: Listeners,
    pub admin_server: AdminServer,
}

enum Origin<T> {
    Fresh(T),
    After(Predecessor),
}

pub async fn start(
    sources: &Sources,
    mut config: Config,
    launch: Launch,
    control: &mut ControlSocket,
) -> Result<Started, StartError> {
    let (is_successor, process) = (launch.replaces.is_some(), config.process.clone());
    let reporter = GatewayReporter::new(process.clone(), Arc::new(ProcessMetrics::new()?));
    let (admin, admin_listen) = (Admin(reporter.clone()), process.admin_listen);
    // Liveness is served while the gateway waits for its keys, unless another process still has the port.
    let origin = match find_predecessor(&process, &launch)? {
        Some(predecessor) => Origin::After(predecessor),
        None => Origin::Fresh(AdminServer::start(&admin, admin_server::bind(admin_listen)?, admin_listen)),
    };
    let mut stored_listener = launch.stored_listener;
    let mut loaded = load_clusters(&config, &ByName::new(), &BTreeSet::new());
    // A named cluster waits for its keys while the others are served.
    if let (Some(only), Some(broken)) = (config.unnamed().cloned(), loaded.broken.first()) {
        // A successor that waited for its keys would only keep `evenkeel upgrade` from saying what is wrong with them.
        if is_successor || !only.pki.wait {
            return Err(broken.problems.clone().into());
        }
        // Clients must not sit in the listener's queue for as long as the gateway waits.
        stored_listener = None;
        let only = keys::wait_for_files(sources, only, control).await;
        config.clusters = vec![only.config.clone()];
        (loaded.clusters, loaded.broken) = (vec![only], Vec::new());
    }

    let (origin, listen) = match origin {
        Origin::Fresh(admin_server) => {
            let listeners = Listeners::bind(process.listen, stored_listener)?;
            let listen = listeners.clients.local_addr()?;
            (Origin::Fresh((listeners, admin_server)), listen)
        }
        Origin::After(predecessor) => (Origin::After(predecessor), process.listen),
    };
    let name = format!("{} ({listen})", host_name());
    let (clusters, unapplied) =
        (Clusters::new(name.clone(), reporter.clone()), loaded.report(&Unapplied::new()));
    clusters.apply(process.clone(), loaded, unapplied)?;
    let workers = Workers::start(process.workers, &clusters.directory(), &reporter.metrics)?;
    let _ = reporter.serving.set(Serving { name, workers: workers.handles() });
    let (listeners, admin_server) = match origin {
        Origin::Fresh(sockets) => {
            clusters.bind_listeners();
            // Clients wait in the listen queue until the first probes have finished, so that they are not refused.
            inheritance::until_settled(&clusters, FIRST_PROBES_TIMEOUT).await;
            join_all(clusters.all().iter().map(|cluster| cluster.reporter.sharing.catch_up())).await;
            sockets
        }
        Origin::After(predecessor) => {
            let broken = reporter.state.broken_clusters();
            let (listeners, listener) = predecessor.take_over(&clusters, &broken, is_successor).await?;
            (listeners, AdminServer::start(&admin, listener, admin_listen))
        }
    };
    clusters.begin_serving();
    tracing::info!(%listen, workers = process.workers, version = env!("CARGO_PKG_VERSION"), "serving");
    // systemd listens only to its main process, and the predecessor reports the change.
    if !is_successor {
        systemd::notify_ready("serving");
    }
    Ok(Started { config: Arc::new(config), reporter, clusters, workers, listeners, admin_server })
}

fn find_predecessor(config: &ProcessConfig, launch: &Launch) -> Result<Option<Predecessor>, StartError> {
    match launch.replaces {
        Some(listen) if listen != config.listen => {
            Err(StartError::Takeover(format!("listen has changed from {listen}, which takes a restart")))
        }
        None if !launch.takeover => Ok(None),
        _ => Predecessor::find(config.listen),
    }
}
