//! Brings the gateway from its config to the point where it can accept clients.

use std::net::{SocketAddr, TcpListener};
use std::rc::Rc;
use std::sync::Arc;

use tokio::task::JoinSet;
use tokio::time::timeout;

use super::admin_server::{self, AdminServer};
use super::control::ControlSocket;
use super::keys::{self, Keys};
use super::listeners::Listeners;
use super::start_error::StartError;
use super::systemd;
use super::takeover::{FIRST_PROBES_TIMEOUT, Predecessor};
use super::workers::Workers;
use crate::admin::{Admin, Reporter, Serving};
use crate::cluster::{Cluster, keep_discovering, saved_drains};
use crate::config::{Config, Sources};
use crate::downstream::SharedState;
use crate::overrides::Overrides;
use crate::replicas::Sharing;
use crate::setup::host::host_name;
use crate::telemetry::Metrics;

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
    pub keys: Keys,
    pub shared: Arc<SharedState>,
    pub reporter: Rc<Reporter>,
    pub overrides: Rc<Overrides>,
    pub sharing: Rc<Sharing>,
    pub cluster: Rc<Cluster>,
    pub workers: Workers,
    pub listeners: Listeners,
    pub admin_server: AdminServer,
    pub background: JoinSet<()>,
}

enum Origin {
    Fresh(AdminServer),
    After(Predecessor),
}

pub async fn start(
    sources: &Sources,
    config: Config,
    launch: Launch,
    control: &mut ControlSocket,
) -> Result<Started, StartError> {
    let is_successor = launch.replaces.is_some();
    let shared = SharedState::new(Arc::new(Metrics::new()?));
    let reporter = Reporter::new(shared.clone());
    let admin = Admin(reporter.clone());
    let admin_listen = config.admin_listen;
    // Liveness is served while the gateway waits for its keys, unless another process still has the port.
    let origin = match find_predecessor(&config, &launch)? {
        Some(predecessor) => Origin::After(predecessor),
        None => Origin::Fresh(AdminServer::start(&admin, admin_server::bind(admin_listen)?, admin_listen)),
    };
    let mut stored_listener = launch.stored_listener;
    let (config, keys) = match Keys::load(&config.pki) {
        Ok(keys) => (config, keys),
        // A successor that waited for its keys would only keep `evenkeel upgrade` from saying what is wrong with them.
        Err(problems) if is_successor || !config.pki.wait => return Err(problems.into()),
        Err(_) => {
            // Clients must not sit in the listener's queue for as long as the gateway waits.
            stored_listener = None;
            keys::wait_for_files(sources, config, control).await
        }
    };
    keys.log_warnings();
    let config = Arc::new(config);
    shared.configure(&config);

    let cluster = Rc::new(Cluster::start(config.clone(), keys.pki.clone(), shared.metrics.clone()));
    let saved = saved_drains::load(&config);
    cluster.restore_drains(saved.clone());
    let overrides = Overrides::load(cluster.clone(), shared.metrics.clone(), config.state_dir.clone());
    let mut background = JoinSet::new();
    let discovering = cluster.clone();
    background.spawn_local(async move { keep_discovering(&discovering).await });
    let mut snapshot = cluster.snapshot();
    let workers = Workers::start(config.workers, &shared, &snapshot)?;
    let is_fresh = matches!(origin, Origin::Fresh(_));
    let (listeners, admin_server) = match origin {
        Origin::Fresh(admin_server) => (Listeners::bind(config.listen, stored_listener)?, admin_server),
        Origin::After(predecessor) => {
            let (listeners, listener) =
                predecessor.take_over(&config, &cluster, &overrides, is_successor).await?;
            (listeners, AdminServer::start(&admin, listener, admin_listen))
        }
    };
    background.spawn_local(saved_drains::keep_saving(config.state_dir.clone(), saved, cluster.drains()));
    let listen = listeners.clients.local_addr()?;
    let sharing = Sharing::new(format!("{} ({listen})", host_name()), snapshot.clone(), overrides.clone());
    let _ = reporter.serving.set(Serving {
        cluster: cluster.clone(),
        snapshot: snapshot.clone(),
        workers: workers.handles(),
        overrides: overrides.clone(),
        sharing: sharing.clone(),
    });
    if is_fresh {
        // Clients wait in the listen queue until the first probes have finished, so that they are not refused.
        let _ = timeout(FIRST_PROBES_TIMEOUT, snapshot.wait_for(|snapshot| snapshot.is_settled())).await;
        sharing.catch_up().await;
    }
    tracing::info!(%listen, workers = config.workers, version = env!("CARGO_PKG_VERSION"), "serving");
    // systemd listens only to its main process, and the predecessor reports the change.
    if !is_successor {
        systemd::notify_ready("serving");
    }
    Ok(Started {
        config,
        keys,
        shared,
        reporter,
        overrides,
        sharing,
        cluster,
        workers,
        listeners,
        admin_server,
        background,
    })
}

fn find_predecessor(config: &Config, launch: &Launch) -> Result<Option<Predecessor>, StartError> {
    match launch.replaces {
        Some(listen) if listen != config.listen => {
            Err(StartError::Takeover(format!("listen has changed from {listen}, which takes a restart")))
        }
        None if !launch.takeover => Ok(None),
        _ => Predecessor::find(config.listen),
    }
}
