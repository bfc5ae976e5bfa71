//! How the gateway lets go of its clients when it stops.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::clusters::Clusters;
use super::workers::Workers;
use crate::downstream::Stage;
use crate::watch::MIN_AGE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Signal,
    Takeover,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// Whether the gateway serves on until a good moment to close its port.
    pub waits_for_requests: bool,
    /// After the port has closed, watches end within this time, and no new request is taken after it.
    period: Duration,
    /// How much longer the tunnels, logs and other requests that are still open may go on.
    linger: Duration,
}

impl Plan {
    /// Watches end slowly only if their clients have somewhere else to go. Otherwise the clients wait for the next
    /// process, and client-go waits twice as long after each refusal, so the port must be closed only for a moment.
    ///
    /// `drain_delay` and `drain` are the settings of those names.
    pub fn new(cause: Cause, drain_delay: Option<Duration>, drain: Option<Duration>) -> Self {
        let gradual = |period, linger| Self { waits_for_requests: false, period, linger };
        match (drain, cause) {
            (Some(period), _) => gradual(period, Duration::ZERO),
            (None, Cause::Takeover) => gradual(USUAL_PERIOD, MAX_LINGER),
            (None, Cause::Signal) if drain_delay.is_some() => gradual(SIGNAL_PERIOD, Duration::ZERO),
            (None, Cause::Signal) => {
                Self { waits_for_requests: true, period: QUICK_PERIOD, linger: Duration::ZERO }
            }
        }
    }
}

/// Returns at a good moment to close the port: the requests that were open at the start have finished, and every watch
/// is old enough to be ended without a relist.
pub async fn wait_for_requests(workers: &Workers, clusters: &Clusters) {
    clusters.enter(Stage::FinishingRequests);
    let _ = timeout(USUAL_PERIOD, until(|| workers.unfinished_requests() == 0)).await;
    if workers.connections() > 0 {
        clusters.enter(Stage::RefusingWatches);
        sleep(MIN_AGE).await;
    }
}

pub async fn drain(workers: &Workers, clusters: &Clusters, plan: Plan) {
    tracing::info!(connections = workers.connections(), "draining");
    clusters.enter(Stage::EndingWatches(plan.period.mul_f32(0.8)));
    let _ = timeout(plan.period, until(|| workers.connections() == 0)).await;
    clusters.enter(Stage::RefusingRequests);
}

/// Waits for what `drain` has left open.
pub async fn linger(workers: &Workers, plan: Plan) {
    match timeout(plan.linger + FLUSH_TIME, until(|| workers.connections() == 0)).await {
        Ok(()) => tracing::info!("drained"),
        Err(_) => tracing::warn!(
            connections = workers.connections(),
            "the drain period is over; closing what is left"
        ),
    }
}

async fn until(is_done: impl Fn() -> bool) {
    while !is_done() {
        sleep(Duration::from_millis(10)).await;
    }
}

const USUAL_PERIOD: Duration = Duration::from_secs(10);
/// A controller-manager that uses its own host's gateway loses its lease if that is away for 8 s.
const SIGNAL_PERIOD: Duration = Duration::from_secs(6);
/// With `FLUSH_TIME`, this leaves half of a second for the next process to start.
const QUICK_PERIOD: Duration = Duration::from_millis(400);
/// The time in which the last watches' ends reach their sockets.
const FLUSH_TIME: Duration = Duration::from_millis(100);
/// An old process no longer reloads its keys, so it must not live for ever.
const MAX_LINGER: Duration = Duration::from_hours(1);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_is_quick_unless_the_clients_have_somewhere_to_go_or_the_operator_has_chosen() {
        let seconds = Duration::from_secs;
        for (cause, drain_delay, drain, expected) in [
            (Cause::Signal, None, None, (true, QUICK_PERIOD, seconds(0))),
            (Cause::Signal, Some(0), None, (false, seconds(6), seconds(0))),
            (Cause::Signal, None, Some(10), (false, seconds(10), seconds(0))),
            (Cause::Signal, Some(5), Some(0), (false, seconds(0), seconds(0))),
            (Cause::Takeover, Some(5), None, (false, seconds(10), seconds(3600))),
            (Cause::Takeover, None, Some(30), (false, seconds(30), seconds(0))),
        ] {
            let plan = Plan::new(cause, drain_delay.map(seconds), drain.map(seconds));
            assert_eq!(
                (plan.waits_for_requests, plan.period, plan.linger),
                expected,
                "{cause:?} {drain_delay:?} {drain:?}"
            );
        }
    }
}
