//! The test harness: real control planes, simulated apiservers and fleets of clients.
//!
//! It shares no code with the gateway, so that it can serve as an independent check. Any error here means
//! that a test has failed, so its functions panic.

pub mod browser;
pub mod client;
pub mod control_plane;
pub mod fleet;
pub mod gateway;
pub mod haproxy;
pub mod host;
pub mod load;
pub mod metrics;
pub mod namespace;
pub mod node;
pub mod overload;
pub mod parts;
pub mod pki;
pub mod prometheus;
pub mod relay;
pub mod sandbox;
pub mod scenario;
pub mod sim;
pub mod terminal;

use std::time::{Duration, Instant};

/// The limit on a wait. It is long enough for a loaded machine, and a test that passes never reaches it.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Polls until `check` returns a value. Panics after `TIMEOUT`.
pub async fn until_some<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(value) = check().await {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
}

pub async fn until(what: &str, mut check: impl AsyncFnMut() -> bool) {
    until_some(what, async || check().await.then_some(())).await;
}

/// Awaits `work`, and panics with a message that names `what` if it takes longer than `TIMEOUT`.
pub async fn promptly<T>(what: &str, work: impl Future<Output = T>) -> T {
    tokio::time::timeout(TIMEOUT, work).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Returns the largest distance of any count from the mean, as a fraction of the mean.
pub fn skew(counts: &[f64]) -> f64 {
    let mean = counts.iter().sum::<f64>() / counts.len() as f64;
    assert!(mean > 0.0, "nothing was counted");
    counts.iter().map(|count| (count - mean).abs() / mean).fold(0.0, f64::max)
}
