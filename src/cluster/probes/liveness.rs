//! Checks whether a backend is alive, which is a different question from whether it is ready.
//!
//! Go answers an HTTP/2 PING before any handler, so no readiness check, priority level or etcd can delay it.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use h2::Ping;
use tokio::time::{Instant, sleep};

use crate::clock::within;
use crate::cluster::backend::Backend;
use crate::cluster::condition::Condition;
use crate::cluster::dial::open_tls;
use crate::cluster::heartbeat::MIN_PONGS_TO_BLAME;
use crate::cluster::publisher::SnapshotPublisher;
use crate::cluster::snapshot::while_active;
use crate::config::ClusterConfig;
use crate::telemetry::GaugeGuard;

pub async fn keep_checking_liveness(publisher: Rc<SnapshotPublisher>, backend: Arc<Backend>) {
    let check = async || {
        tokio::join!(keep_pinging(&publisher, &backend), keep_detecting_silence(&publisher, &backend))
    };
    while_active(&publisher.published.subscribe(), check).await;
}

/// Marks the backend as silent when no connection has received anything from it for `health.timeout`. It counts sleeps
/// instead of elapsed time, so that a stall of the gateway itself is not blamed on the backend.
async fn keep_detecting_silence(publisher: &SnapshotPublisher, backend: &Backend) {
    let (mut last_heard, mut quiet_steps) = (Instant::now(), 0u32);
    loop {
        sleep(ping_interval(&publisher.settings().0)).await;
        if backend.heartbeat.take_received() {
            (last_heard, quiet_steps) = (Instant::now(), 0);
        } else {
            quiet_steps = quiet_steps.saturating_add(1);
        }
        let config = publisher.settings().0;
        // The first quiet step does not count, because a ping may still be in flight.
        let is_silent = ping_interval(&config) * quiet_steps.saturating_sub(1) >= config.health.timeout;
        publisher
            .update_backend(backend, |state| state.evidence.silent_since = is_silent.then_some(last_heard));
        publisher.publish();
    }
}

async fn keep_pinging(publisher: &SnapshotPublisher, backend: &Backend) {
    // This holds the send times of the last few answered pings, oldest first.
    let mut answered = VecDeque::new();
    loop {
        // A backend that is down is not pinged. The readiness probe detects when it is back.
        let is_down =
            publisher.update_backend(backend, |state| matches!(state.condition, Condition::Down(_)));
        if is_down == Some(false) {
            ping_until_failure(publisher, backend, &mut answered).await;
        }
        sleep(ping_interval(&publisher.settings().0)).await;
    }
}

async fn ping_until_failure(
    publisher: &SnapshotPublisher,
    backend: &Backend,
    answered: &mut VecDeque<Instant>,
) -> Option<()> {
    let (config, pki) = publisher.settings();
    let stream =
        within(MAX_WAIT, open_tls(backend, pki.without_certificate.http2.clone(), config.timeouts.dial))
            .await?
            .ok()?;
    let _counted = GaugeGuard::new(&backend.metrics.connections);
    let (_sender, mut connection) = h2::client::handshake(stream).await.ok()?;
    let mut pings = connection.ping_pong()?;
    let ping = async {
        // If a working connection stops answering, a firewall may have dropped it, so it is replaced after
        // `health.timeout`. The first ping on a new connection waits longer, in case the backend is only slow.
        let mut limit = MAX_WAIT;
        loop {
            let sent = Instant::now();
            within(limit, pings.ping(Ping::opaque())).await?.ok()?;
            backend.heartbeat.note_pong();
            backend.timing.figures().ping = sent.elapsed();
            answered.push_back(sent);
            if answered.len() as u64 >= MIN_PONGS_TO_BLAME {
                let oldest = answered.pop_front();
                publisher.update_backend(backend, |state| state.evidence.answering_since = oldest);
            }
            let config = publisher.settings().0;
            limit = config.health.timeout;
            sleep(ping_interval(&config)).await;
        }
    };
    tokio::select! {
        _ = connection => None,
        failed = ping => failed,
    }
}

/// Returns an interval that is short enough for `MIN_PONGS_TO_BLAME` round trips to fit into `health.timeout`.
fn ping_interval(config: &ClusterConfig) -> Duration {
    (config.health.timeout / 5).min(config.health.interval)
}

const MAX_WAIT: Duration = Duration::from_secs(15);
