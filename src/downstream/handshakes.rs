//! The connections of a worker that have yet to finish their TLS handshakes.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tokio::time::Instant;

/// The oldest is first.
#[derive(Default)]
pub struct Handshakes {
    tasks: VecDeque<(Instant, AbortHandle)>,
    tidy_at: usize,
}

/// A handshake costs as much as fifty requests. So only a few begin before all other tasks have had a turn,
/// and a storm of clients cannot hold up the Leases of those that are in, or the dials to backends.
#[derive(Clone)]
pub struct HandshakeLimiter(Rc<Semaphore>);

impl Default for HandshakeLimiter {
    fn default() -> Self {
        Self(Rc::new(Semaphore::new(PER_TURN)))
    }
}

impl HandshakeLimiter {
    /// No peer can prolong a turn: it ends when the runtime comes round again.
    pub async fn wait(&self) {
        let _turn = self.0.acquire().await;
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

    /// Closes the connection that has stalled longest, so that such connections cannot shut others out.
    pub fn make_room(&mut self, now: Instant) -> bool {
        while self.tasks.pop_front_if(|(_, task)| task.is_finished()).is_some() {}
        self.tasks.pop_front_if(|(since, _)| now - *since >= STALLED).map(|(_, task)| task.abort()).is_some()
    }
}

const STALLED: Duration = Duration::from_secs(1);
const PER_TURN: usize = 16;
