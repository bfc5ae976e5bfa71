//! The connections of a worker that have yet to finish their TLS handshakes.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tokio::time::Instant;

/// The tasks of a worker's unfinished handshakes, oldest first.
#[derive(Default)]
pub struct Handshakes {
    tasks: VecDeque<(Instant, AbortHandle)>,
    tidy_at: usize,
}

/// Limits how many handshakes begin in one pass of the worker's event loop. A handshake costs as much as fifty
/// requests, so a storm of new clients would otherwise delay the Lease renewals of connected clients and the dials to
/// backends.
pub struct HandshakeLimiter(Semaphore);

impl Default for HandshakeLimiter {
    fn default() -> Self {
        Self(Semaphore::new(PER_TURN))
    }
}

impl HandshakeLimiter {
    /// Waits until a handshake may begin. The permit is held only until the runtime polls this task again, so a slow
    /// peer cannot keep it. A handshake waits among its cluster's first, so that a storm on one cluster takes only a few
    /// places in the worker's queue.
    pub async fn wait(of_cluster: &Self, of_worker: &Self) {
        let _turns = (of_cluster.0.acquire().await, of_worker.0.acquire().await);
        tokio::task::yield_now().await;
    }
}

impl Handshakes {
    pub fn add(&mut self, task: AbortHandle, now: Instant) {
        if self.tasks.len() >= self.tidy_at {
            self.tasks.retain(|(_, task)| !task.is_finished());
            self.tidy_at = 2 * self.tasks.len() + 16;
        }
        self.tasks.push_back((now, task));
    }

    /// Closes the connection whose handshake has stalled longest, so that such connections cannot shut others out.
    /// Returns whether there was one to close.
    pub fn evict_stalled(&mut self, now: Instant) -> bool {
        while self.tasks.pop_front_if(|(_, task)| task.is_finished()).is_some() {}
        self.tasks.pop_front_if(|(since, _)| now - *since >= STALLED).map(|(_, task)| task.abort()).is_some()
    }
}

const STALLED: Duration = Duration::from_secs(1);
const PER_TURN: usize = 16;
