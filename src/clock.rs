//! Wall-clock time, and a timeout that a stall of this process does not use up.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Seconds since 1970, the unit of a certificate's validity.
pub type UnixSeconds = i64;

pub fn unix_now() -> UnixSeconds {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs() as i64)
}

pub fn date(time: UnixSeconds) -> impl std::fmt::Display {
    // The formatter takes no year beyond 9999, and neither does a certificate.
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(time.clamp(0, 253_402_300_799) as u64))
}

/// A timeout that counts only time in which this thread ran, so that a stall of the gateway's own is
/// not held against a backend.
pub async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    const STEPS: u32 = 25;
    let max_wait = async {
        for _ in 0..STEPS {
            tokio::time::sleep(limit / STEPS).await;
        }
    };
    tokio::select! {
        biased;
        done = work => Some(done),
        () = max_wait => None,
    }
}
