//! The life of the gateway: it starts, serves until it is stopped or replaced, and drains.

use std::os::fd::AsFd;
use std::time::Duration;

use tokio::time::sleep;

use super::control::ControlSocket;
use super::drain::{self, Cause, Plan};
use super::reload::Reloader;
use super::runtime::local_runtime;
use super::signals::{Signals, Stop};
use super::start::{Launch, Started, start};
use super::start_error::StartError;
use super::successor::{self, Successor};
use super::systemd::{self, Supervisor};
use super::takeover::Offer;
use super::workers::Workers;
use super::{balancing, guarding, listeners};
use crate::config::{Config, Sources};
use crate::replicas::{Replica, Sharing};
use crate::telemetry::log::Logger;

/// Returns when the gateway has drained.
pub fn run(sources: Sources, config: Config, launch: Launch) -> Result<(), StartError> {
    let logger = Logger::start(&config.log);
    let runtime = local_runtime()?;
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
    let Started {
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
        background: _background,
    } = started?;
    let snapshot = cluster.snapshot();

    let Signals { stop, reload } = &mut signals;
    let listen = config.listen;
    let replica = Replica::new(snapshot.clone(), shared.metrics.clone());
    let mut reloader =
        Reloader { sources, config, keys, cluster: &cluster, shared: &shared, reporter: &reporter, logger };
    let offer = Offer { listeners: &listeners, admin: &admin_server };
    let stopped = async {
        let replaced = successor::until_replaced(&offer, listen, supervisor, &mut control.upgrades);
        tokio::select! {
            () = stop.next() => {}
            successor = replaced => return Ending::Replaced(successor),
            () = replica.keep_renewing() => {}
            never = sharing.keep_sharing(async |question| reporter.answer(question).await) => match never {},
        }
        tracing::info!("received a stop signal");
        let config = snapshot.borrow().config.clone();
        let plan = Plan::new(Cause::Signal, &config.timeouts);
        // A gateway that is about to restart serves as ever until its port closes, so keepalived must see it as ready.
        reporter.draining.set(!plan.waits_for_requests);
        let delay = config.timeouts.drain_delay.unwrap_or_default();
        tokio::select! {
            () = stop.unless_repeated(withdraw(&replica, &sharing, &workers, plan, delay)) => Ending::Stopped(plan),
            () = successor::until_taken_over_by_hand(&offer, supervisor) => Ending::Replaced(None),
        }
    };
    let ending = tokio::select! {
        ending = stopped => ending,
        () = workers.keep_accepting(&listeners.clients, &shared, &snapshot) => {
            return Err(StartError::System(std::io::Error::other("a worker thread has ended")));
        }
        never = reporter.keep_history(snapshot.clone()) => match never {},
        never = overrides.keep_applying() => match never {},
        never = guarding::keep_guarding(&shared, &snapshot) => match never {},
        never = reloader.keep_reloading(reload, &mut control.reloads) => match never {},
        never = balancing::keep_balancing(&shared, &replica, &snapshot) => match never {},
    };
    if matches!(ending, Ending::Stopped(plan) if plan.waits_for_requests) {
        systemd::store_listener(listeners.clients.as_fd());
    }
    drop((listeners, control));

    match ending {
        Ending::Stopped(plan) => {
            reporter.draining.set(true);
            let finish = async {
                drain::drain(&workers, &shared, plan).await;
                drain::linger(&workers, plan).await;
            };
            stop.unless_repeated(finish).await;
        }
        Ending::Replaced(successor) => {
            let plan = Plan::new(Cause::Takeover, &reloader.config.timeouts);
            let handing_over = async {
                tokio::join!(
                    replica.hand_over(),
                    sharing.leave(),
                    admin_server.close(),
                    drain::drain(&workers, &shared, plan)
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
async fn withdraw(replica: &Replica, sharing: &Sharing, workers: &Workers, plan: Plan, delay: Duration) {
    // The load balancer in front of the gateways needs time to notice that this one is stopping.
    let (was_published, ()) = tokio::join!(replica.leave(), sharing.leave());
    sleep(if was_published { delay.max(KUBE_PROXY_DELAY) } else { delay }).await;
    if plan.waits_for_requests {
        drain::wait_for_requests(workers).await;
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
