//! The process: its listeners, its threads, the life of a client connection, reload and drain.
//!
//! The control thread accepts connections, probes backends and serves the admin listener. Each worker
//! has a runtime and backend connections of its own, and keeps the connections that it is given.

mod connection;
mod flood;
mod go_client;
mod handshakes;
mod http1;
mod http2;
mod listeners;
mod proxy_protocol;
mod reload;
mod shedding;
mod signals;
mod socket;
mod takeover;
mod workers;

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, LocalOptions, LocalRuntime};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::listeners::Listeners;
use self::reload::Reloader;
use self::signals::Signals;
use self::takeover::Predecessor;
use self::workers::Workers;
use crate::admin::{Admin, Serving};
use crate::backend::Cluster;
use crate::config::{Config, Problems, Sources};
use crate::proxy::{Retirement, Shared};
use crate::replicas::{self, Replica};
use crate::telemetry::Metrics;
use crate::telemetry::log::Logger;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Keys(#[from] Problems),
    #[error("cannot listen on {address}: {error}; {remedy}")]
    Listen { address: SocketAddr, error: std::io::Error, remedy: &'static str },
    #[error("cannot take over: {0}; the running gateway is left as it was")]
    Takeover(String),
    #[error("cannot start: {0}")]
    System(#[from] std::io::Error),
    #[error("cannot set up metrics: {0}")]
    Metrics(#[from] prometheus::Error),
}

/// Returns when the gateway has drained.
pub fn run(sources: Sources, config: Config, takeover: bool) -> Result<(), StartError> {
    let logger = Logger::start(&config.log);
    let runtime = local_runtime()?;
    let outcome = runtime.block_on(serve(sources, Arc::new(config), takeover, &logger));
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

async fn serve(
    sources: Sources,
    config: Arc<Config>,
    takeover: bool,
    logger: &Logger,
) -> Result<(), StartError> {
    let mut signals = Signals::listen()?;
    listeners::raise_file_limit();
    let shared = Shared::new(Arc::new(Metrics::new()?));
    shared.configure(&config);
    let admin = Admin::new(shared.clone());
    let mut admin_task = JoinSet::new();

    // Liveness is served while the gateway waits for its keys, unless another process still has the port.
    let predecessor = if takeover { Predecessor::find(config.listen)? } else { None };
    let early_admin =
        predecessor.is_none().then(|| listeners::bind_admin(config.admin_listen)).transpose()?;
    if let Some(listener) = &early_admin {
        admin_task.spawn_local(admin.clone().serve(listener.clone()));
    }
    let Some(keys) = signals.unless_stopped(reload::first_keys(&config)).await.transpose()? else {
        return Ok(());
    };

    let cluster = Rc::new(Cluster::start(config.clone(), keys.pki.clone(), shared.metrics.clone()));
    let (mut discovery, discovering) = (JoinSet::new(), cluster.clone());
    discovery.spawn_local(async move { replicas::keep_discovering(&discovering).await });
    let mut roster = cluster.roster();
    let workers = Workers::start(config.workers, &shared, &roster)?;
    let listeners = match (predecessor, early_admin) {
        (Some(predecessor), _) => {
            let Some(taken) = signals.unless_stopped(predecessor.take_over(&config, &mut roster)).await
            else {
                return Ok(());
            };
            let listeners = taken?;
            admin_task.spawn_local(admin.clone().serve(listeners.admin.clone()));
            listeners
        }
        (None, early_admin) => {
            let listeners = Listeners::bind(&config, early_admin)?;
            // Clients wait in the listener's queue, and are not turned away before the first probes are in.
            let _ = timeout(FIRST_PROBES, roster.wait_for(|roster| roster.is_settled())).await;
            listeners
        }
    };
    let _ = admin.serving.set(Serving {
        cluster: cluster.clone(),
        roster: roster.clone(),
        workers: workers.handles(),
    });
    tracing::info!(listen = %listeners.clients.local_addr()?, workers = config.workers, version = env!("CARGO_PKG_VERSION"), "serving");

    let mut reloader = Reloader { sources, config, keys, cluster: &cluster, shared: &shared, logger };
    let Signals { stop, reload } = &mut signals;
    let replica = Replica::new(roster.clone(), shared.metrics.clone());
    let stopped = async {
        tokio::select! {
            () = stop.next() => {}
            () = replica.keep_in_touch() => {}
        }
        admin.draining.set(true);
        let delay = roster.borrow().config.timeouts.drain_delay;
        tracing::info!("told to stop");
        // Whatever balances over the gateways needs time to see that this one is going.
        let withdraw =
            async { sleep(if replica.leave().await { delay.max(KUBE_PROXY) } else { delay }).await };
        stop.unless_repeated(withdraw).await;
    };
    tokio::select! {
        () = stopped => {}
        () = takeover::offer(&listeners) => admin_task.shutdown().await,
        () = workers.keep_accepting(&listeners.clients, &shared, &roster) => {}
        () = admin.keep_history(roster.clone()) => {}
        () = reloader.keep_reloading(reload) => {}
        () = shedding::keep_shedding(&shared.homes, &replica, &roster) => {}
    }
    drop(listeners);
    // After a signal the Lease is gone already, and there is nothing to hand over.
    let finish = async {
        tokio::join!(replica.hand_over(), drain(&workers, &shared, reloader.config.timeouts.drain)).1
    };
    signals.stop.unless_repeated(finish).await;
    Ok(())
}

/// GOAWAY goes out first, so that a client whose watch ends does not ask this process for the next.
async fn drain(workers: &Workers, shared: &Shared, period: Duration) {
    tracing::info!(connections = workers.connections(), "draining");
    shared.homes.retire_all(Retirement::Drain);
    workers.end_watches(period.mul_f32(0.8));
    let empty = async {
        while workers.connections() > 0 {
            sleep(Duration::from_millis(20)).await;
        }
    };
    match timeout(period, empty).await {
        Ok(()) => tracing::info!("drained"),
        Err(_) => tracing::warn!(
            connections = workers.connections(),
            "the drain period is over; closing what is left"
        ),
    }
}

pub fn local_runtime() -> std::io::Result<LocalRuntime> {
    Builder::new_current_thread().enable_all().build_local(LocalOptions::default())
}

const FIRST_PROBES: Duration = Duration::from_secs(1);
/// Time for kube-proxy to act on a change of the endpoints.
const KUBE_PROXY: Duration = Duration::from_secs(2);
