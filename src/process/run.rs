//! The life of the gateway: it starts, serves until it is stopped or replaced, and drains.

use std::os::fd::AsFd;
use std::time::Duration;

use tokio::time::sleep;

use super::clusters::Clusters;
use super::control::ControlSocket;
use super::drain::{self, Cause, Plan};
use super::listeners;
use super::reload::Reloader;
use super::runtime::{keep_returning_memory, local_runtime};
use super::signals::{Signals, Stop};
use super::start::{Launch, Started, start};
use super::start_error::StartError;
use super::successor::{self, Successor};
use super::systemd::{self, Supervisor};
use super::takeover::Offer;
use super::workers::Workers;
use crate::config::{Config, Sources};
use crate::telemetry::log::Logger;

/// Returns when the gateway has drained.
pub fn run(sources: Sources, config: Config, launch: Launch) -> Result<(), StartError> {
    let logger = Logger::start(&config.process);
    let runtime = local_runtime()?;
    runtime.spawn_local(keep_returning_memory());
    let outcome = runtime.block_on(serve(sources, config, launch, &logger));
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

async fn serve(sources: Sources, config: Config, launch: Launch, logger: &Logger) -> Result<(), StartError> {
    let mut signals = Signals::listen()?;
    let mut control = ControlSocket::listen();
    let supervisor = Supervisor::detect(launch.replaces.is_some());
    listeners::raise_file_limit();
    let Some(started) = signals.unless_stopped(start(&sources, config, launch, &mut control)).await else {
        return Ok(());
    };
    let Started { config, reporter, clusters, workers, listeners, admin_server } = started?;

    let Signals { stop, reload } = &mut signals;
    let (listen, draining) = (config.process.listen, &reporter.state.draining);
    let mut reloader = Reloader { sources, config, clusters: &clusters, reporter: &reporter, logger };
    let offer = Offer { listeners: &listeners, of_clusters: &clusters.listeners, admin: &admin_server };
    let plan_for = |cause| Plan::new(cause, clusters.config().drain_delay, clusters.config().drain);
    let stopped = async {
        let replaced = successor::until_replaced(&offer, listen, supervisor, &mut control.upgrades);
        tokio::select! {
            () = stop.next() => {}
            successor = replaced => return Ending::Replaced(successor),
        }
        tracing::info!("received a stop signal");
        let plan = plan_for(Cause::Signal);
        // A gateway that is about to restart serves as ever until its port closes, so keepalived must see it as ready.
        draining.set(!plan.waits_for_requests);
        tokio::select! {
            () = stop.unless_repeated(withdraw(&clusters, &workers, plan)) => Ending::Stopped(plan),
            () = successor::until_taken_over_by_hand(&offer, supervisor) => Ending::Replaced(None),
        }
    };
    let ending = tokio::select! {
        ending = stopped => ending,
        () = workers.keep_accepting(&listeners.clients, clusters.listeners.subscribe()) => {
            return Err(StartError::System(std::io::Error::other("a worker thread has ended")));
        }
        never = reloader.keep_reloading(reload, &mut control.reloads) => match never {},
    };
    if matches!(ending, Ending::Stopped(plan) if plan.waits_for_requests) {
        systemd::store_listener(listeners.clients.as_fd());
    }
    drop((listeners, control));
    clusters.stop_serving();

    match ending {
        Ending::Stopped(plan) => {
            draining.set(true);
            let finish = async {
                drain::drain(&workers, &clusters, plan).await;
                drain::linger(&workers, plan).await;
            };
            stop.unless_repeated(finish).await;
        }
        Ending::Replaced(successor) => {
            let plan = plan_for(Cause::Takeover);
            let handing_over = async {
                tokio::join!(
                    clusters.hand_over(),
                    admin_server.close(),
                    drain::drain(&workers, &clusters, plan)
                );
            };
            finish_after_takeover(handing_over, drain::linger(&workers, plan), successor, stop).await;
        }
    }
    Ok(())
}

enum Ending {
    Stopped(Plan),
    Replaced(Option<Successor>),
}

/// Does what has to happen while the port is still open.
async fn withdraw(clusters: &Clusters, workers: &Workers, plan: Plan) {
    // The load balancer in front of the gateways needs time to notice that this one is stopping.
    let (was_published, delay) =
        (clusters.withdraw().await, clusters.config().drain_delay.unwrap_or_default());
    sleep(if was_published { delay.max(KUBE_PROXY_DELAY) } else { delay }).await;
    if plan.waits_for_requests {
        drain::wait_for_requests(workers, clusters).await;
    }
}

/// The old process goes at once if its successor does, so that a supervisor can start another. A stop signal ends the
/// lingering, and a second one the drain too.
async fn finish_after_takeover(
    handing_over: impl Future<Output = ()>,
    lingering: impl Future<Output = ()>,
    successor: Option<Successor>,
    stop: &mut Stop,
) {
    let finish = async {
        stop.unless_repeated(handing_over).await;
        stop.unless_received(lingering).await;
    };
    let Some(successor) = successor else { return finish.await };
    tokio::select! {
        () = finish => {}
        () = successor.exited() => tracing::info!("the new process has ended; closing what is left"),
    }
    successor.leave_to_init();
}

/// The time that kube-proxy needs to act on a change of the endpoints.
const KUBE_PROXY_DELAY: Duration = Duration::from_secs(2);
