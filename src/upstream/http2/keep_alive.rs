//! Decides when a silent connection is dead, for example because a firewall has dropped its state.
//!
//! Many clients share the connection, so it cannot be given the 45 s that client-go gives its own. Silence alone
//! proves nothing, because the backend may be slow or paused. It counts against the connection only while the
//! backend answers the control thread's pings on another.

use std::time::Duration;

use crate::cluster::MIN_PONGS_TO_BLAME;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeepAlive {
    /// There is no evidence yet that the connection has failed.
    Healthy,
    /// The connection gets no new streams, because they could be lost with it. Open streams continue.
    Suspect,
    Dead,
}

/// `silent_for` is measured from this connection's ping. `other_pongs` is the number of pings that the backend has
/// answered on the control thread's connection in that time.
pub fn assess(silent_for: Duration, other_pongs: u64, ping_timeout: Duration) -> KeepAlive {
    if silent_for >= MAX_SILENCE.max(ping_timeout)
        || (silent_for >= ping_timeout && other_pongs >= MIN_PONGS_TO_BLAME)
    {
        KeepAlive::Dead
    } else if other_pongs >= 2 {
        // The second of those pings was sent after this connection's ping, but was answered before it.
        KeepAlive::Suspect
    } else {
        KeepAlive::Healthy
    }
}

/// client-go gives up on a silent connection after this long.
const MAX_SILENCE: Duration = Duration::from_secs(45);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_is_blamed_only_while_its_backend_answers_on_another() {
        for (millis, other_pongs, expected) in [
            (500, 1, KeepAlive::Healthy),
            (1_000, 2, KeepAlive::Suspect),
            (2_400, 9, KeepAlive::Suspect),
            (2_500, 4, KeepAlive::Dead),
            (9_000, 3, KeepAlive::Suspect),
            (44_000, 1, KeepAlive::Healthy),
            (45_000, 0, KeepAlive::Dead),
        ] {
            let found = assess(Duration::from_millis(millis), other_pongs, Duration::from_millis(2_500));
            assert_eq!(found, expected, "{millis} ms, {other_pongs} pongs");
        }
    }
}
