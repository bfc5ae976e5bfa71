//! Paces the further requests that one worker's watches make to one backend.
//!
//! No user's requests wait behind more than a few of another's. Every wait can be cancelled, and takes nothing from
//! those behind it.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::{Mutex, Semaphore, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::kube::version::ResourceVersion;
use crate::limits::{TokenBucket, WeakMap};
use crate::watch::machine::{LookupError, QuietSpan};

#[derive(Default)]
pub struct BackendQueues {
    user_turns: WeakMap<u64, Semaphore>,
    level_turns: WeakMap<u64, Semaphore>,
    pub refreshes: Pacer,
    /// Refreshes that are probably not needed wait in this slower queue first.
    pub speculative_refreshes: Pacer,
    pub failbacks: Pacer,
    /// Watches of one priority level share the lookups of one resource, which are keyed by a hash of the level, the question
    /// and the resource.
    pub shared_lookups: WeakMap<u64, Mutex<Option<SharedResult>>>,
    /// These are keyed by priority level, and by the path and query without a position.
    pub identical_watches: WeakMap<(u64, String), IdenticalWatches>,
}

#[derive(Clone, Copy)]
pub struct SharedResult {
    pub asked_at: Instant,
    pub result: Result<ResourceVersion, LookupError>,
}

/// The watches with one path and the same selectors that wait for a refresh.
#[derive(Default)]
pub struct IdenticalWatches {
    /// The lowest cursor of those that have arrived since the last refresh began.
    pub lowest_cursor: Cell<Option<ResourceVersion>>,
    /// The result of the last refresh that succeeded.
    pub span: watch::Sender<Option<QuietSpan>>,
    /// It is locked during a refresh.
    pub refreshing: Mutex<()>,
}

/// Lets requests go at a steady rate, and serves the users that are waiting in turn.
pub struct Pacer {
    users: WeakMap<u64, Mutex<()>>,
    bucket: Mutex<TokenBucket>,
}

impl BackendQueues {
    /// Runs `request` in its turn. A watch takes a seat in Priority and Fairness while it starts, so only a few of each
    /// user and of each priority level start at once. A request that hangs gives its turn up after a second.
    pub async fn in_turn<F: Future>(
        &self,
        user: u64,
        priority_level: u64,
        request: impl FnOnce() -> F,
    ) -> F::Output {
        let user = self.user_turns.get_or_insert_with(user, || Semaphore::new(TURNS_PER_USER));
        let level = self.level_turns.get_or_insert_with(priority_level, || Semaphore::new(TURNS_PER_LEVEL));
        let turns = (user.acquire().await, level.acquire().await);
        // Tens of thousands may wait above, so they hold no room for the request.
        let mut request = Box::pin(request());
        if let Ok(output) = timeout(MAX_TURN, &mut request).await {
            return output;
        }
        drop(turns);
        request.await
    }
}

impl Pacer {
    pub async fn wait(&self, user: u64, per_second: f64) {
        let user = self.users.get_or_insert_with(user, Mutex::default);
        let _first_of_user = user.lock().await;
        let mut bucket = self.bucket.lock().await;
        bucket.set_rate(per_second);
        let wait = bucket.reserve(Instant::now());
        if !wait.is_zero() {
            Box::pin(sleep(wait)).await;
        }
    }
}

impl Default for Pacer {
    fn default() -> Self {
        Self { users: WeakMap::default(), bucket: Mutex::new(TokenBucket::new(BURST, 1, Instant::now())) }
    }
}

const TURNS_PER_USER: usize = 16;
const TURNS_PER_LEVEL: usize = 32;
const MAX_TURN: Duration = Duration::from_secs(1);
const BURST: u32 = 10;

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use futures_util::future::join_all;

    use super::*;

    /// How long `own` takes while `crowd`, which is polled first, goes on.
    async fn wait_beside(crowd: impl Future, own: impl Future) -> Duration {
        let start = Instant::now();
        tokio::select! {
            biased;
            _ = crowd => panic!("the crowd has finished first"),
            _ = own => start.elapsed(),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn requests_that_hang_hold_up_neither_another_user_nor_another_level() {
        let queues = BackendQueues::default();
        let one_user = join_all((0..1000).map(|_| queues.in_turn(1, 1, pending::<()>)));
        assert_eq!(wait_beside(one_user, queues.in_turn(2, 1, || ready(()))).await, Duration::ZERO);
        let one_level = join_all((10..1000).map(|user| queues.in_turn(user, 1, pending::<()>)));
        assert_eq!(wait_beside(one_level, queues.in_turn(2, 2, || ready(()))).await, Duration::ZERO);
    }

    #[tokio::test(start_paused = true)]
    async fn a_pacer_keeps_its_rate_and_serves_users_in_turn() {
        let (pacer, start) = (Pacer::default(), Instant::now());
        join_all((0..BURST + 20).map(|_| pacer.wait(1, 10.0))).await;
        assert_eq!(start.elapsed().as_secs(), 2);
        let crowd = join_all((0..1000).map(|_| pacer.wait(1, 10.0)));
        assert!(wait_beside(crowd, pacer.wait(2, 10.0)).await < Duration::from_millis(250));
    }
}
