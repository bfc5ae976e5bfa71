//! The loop that lets the guard decide anew twice a second.

use std::convert::Infallible;
use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::auth::User;
use crate::cluster::ClusterSnapshot;
use crate::downstream::SharedState;
use crate::guard::{CheapKind, Conditions, TICK};

pub async fn keep_guarding(
    shared: &SharedState,
    snapshot: &watch::Receiver<Arc<ClusterSnapshot>>,
) -> Infallible {
    let (guard, metrics) = (&shared.guard, &shared.metrics.guard);
    loop {
        let snapshot = snapshot.borrow().clone();
        let usable = || snapshot.backends.iter().filter(|state| state.usable);
        for probe in usable().filter_map(|state| state.backend.timing.figures().new_probe.take()) {
            guard.observe(CheapKind::Probe, &User::GATEWAY_NAME.into(), probe);
        }
        guard.tick(
            Conditions { is_enabled: snapshot.config.guard, usable_backends: usable().count() },
            Instant::now(),
        );
        let report = guard.report();
        metrics.enabled.set(report.enabled.into());
        metrics.engaged.set(report.limit.is_some().into());
        metrics.slowdown.set(report.slowdown);
        metrics.waiting.set(report.waiting as i64);
        drop(snapshot);
        sleep(TICK).await;
    }
}
