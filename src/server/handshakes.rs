//! The connections of a worker that have yet to finish their TLS handshakes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tokio::task::AbortHandle;

/// The oldest is first.
#[derive(Default)]
pub struct Handshakes {
    tasks: VecDeque<(Instant, AbortHandle)>,
    tidy_at: usize,
}

impl Handshakes {
    pub fn add(&mut self, task: AbortHandle, now: Instant) {
        if self.tasks.len() >= self.tidy_at {
            self.tasks.retain(|(_, task)| !task.is_finished());
            self.tidy_at = 2 * self.tasks.len() + 16;
        }
        self.tasks.push_back((now, task));
    }

    /// Closes the connection that has stalled longest, so that such connections cannot shut others out.
    pub fn make_room(&mut self, now: Instant) -> bool {
        while self.tasks.pop_front_if(|(_, task)| task.is_finished()).is_some() {}
        self.tasks.pop_front_if(|(since, _)| now - *since >= STALLED).map(|(_, task)| task.abort()).is_some()
    }
}

const STALLED: Duration = Duration::from_secs(1);
