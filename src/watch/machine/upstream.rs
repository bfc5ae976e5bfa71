//! What the machine knows of a watch's stream from a backend.

use std::time::Duration;

use tokio::time::Instant;

use super::action::EndReason;
use crate::balance::BackendId;

/// The current backend stream, or the last one.
#[derive(Debug)]
pub struct UpstreamState {
    pub backend: BackendId,
    pub phase: Phase,
    pub kind: StreamKind,
    pub opened_at: Instant,
    /// When it last gave data, or the client last became able to take some.
    active_at: Instant,
    /// Until the stream is this many seconds old, a clean end counts as caused by a slow client.
    blames_client_until: u32,
    /// The low bits of the outage count when it was opened.
    pub outages: u16,
    pub had_event: bool,
    pub is_on_bulk_lane: bool,
    /// Whether the gateway has put initial events from its own memory in front of it.
    pub has_shared_events: bool,
    /// How often the watch has failed to leave a backend that is out of use.
    pub failed_evacuations: u8,
    /// How often a rebalance, a failback or a lane change has failed.
    pub failed_optional_moves: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Open,
    /// The backend has ended the stream, perhaps because it is stopping. If it is still healthy at `review_at`, the
    /// watch ends for this reason, as it would on a direct connection.
    Ending(EndReason),
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamKind {
    First,
    Resumed,
    /// It began with the current state of the one watched object, which the client did not ask for.
    ResumedFromObject,
}

impl UpstreamState {
    pub fn new(
        backend: BackendId,
        kind: StreamKind,
        is_on_bulk_lane: bool,
        outages: u64,
        now: Instant,
    ) -> Self {
        Self {
            backend,
            phase: Phase::Open,
            kind,
            opened_at: now,
            active_at: now,
            blames_client_until: 0,
            outages: outages as u16,
            had_event: false,
            is_on_bulk_lane,
            has_shared_events: false,
            failed_evacuations: 0,
            failed_optional_moves: 0,
        }
    }

    pub fn record_data(&mut self, now: Instant) {
        if self.is_silent(now) {
            self.blames_client_until = 0;
        }
        self.active_at = now;
        self.had_event = true;
    }

    pub fn record_client_unblocked(&mut self, waited: Duration, now: Instant) {
        if waited > SLOW_CLIENT {
            self.blames_client_until = (now - self.opened_at + BLAME_PERIOD).as_secs() as u32;
        }
        self.active_at = now;
    }

    pub fn is_silent(&self, now: Instant) -> bool {
        now - self.active_at >= SILENCE
    }

    /// An end that the client's slowness has caused arrives right behind the events that were waiting.
    pub fn is_end_due_to_client(&self, now: Instant) -> bool {
        !self.is_silent(now) && (now - self.opened_at).as_secs() < self.blames_client_until.into()
    }
}

/// A healthy apiserver does not pause this long within the initial events, or among Events that expire together.
pub const SILENCE: Duration = Duration::from_millis(500);
/// An apiserver ends the watch of a reader that keeps it waiting about this long.
const SLOW_CLIENT: Duration = Duration::from_millis(100);
/// After a client has stalled, the end of its stream is put down to that stall for this long. The end arrives behind the
/// buffered events, for which this allows two seconds. One more is added because the stream's age is rounded down.
const BLAME_PERIOD: Duration = Duration::from_secs(3);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_is_forgotten_even_on_a_stream_that_is_never_silent() {
        let start = Instant::now();
        let mut stream = UpstreamState::new(BackendId(1), StreamKind::First, false, 0, start);
        stream.record_client_unblocked(Duration::from_secs(1), start);
        for tick in 1..50 {
            let now = start + Duration::from_millis(100) * tick;
            stream.record_data(now);
            assert_eq!(stream.is_end_due_to_client(now), tick < 30, "{tick}");
        }
    }
}
