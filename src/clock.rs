//! Wall-clock time, and a timeout that does not expire just because this process has stalled.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Seconds since 1970, the unit of a certificate's validity.
pub type UnixSeconds = i64;

pub fn unix_now() -> UnixSeconds {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs() as i64)
}

pub fn unix_millis() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_millis() as i64)
}

pub fn date(time: UnixSeconds) -> impl std::fmt::Display {
    // The formatter cannot handle a year after 9999, and no certificate can contain one.
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(time.clamp(0, 253_402_300_799) as u64))
}

/// Runs `work`, and returns `None` if it takes longer than `limit`. The limit is counted in short sleeps, so a stall of
/// the gateway itself uses up only one of them and is not blamed on a backend.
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
