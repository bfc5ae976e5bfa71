//! The handshakes of a worker that wait for their clients. Those that wait for the gateway are not among them.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::limits::Charge;

#[derive(Default)]
pub struct StalledHandshakes {
    /// The oldest is in front. An entry's channel is closed once its wait is over.
    waits: RefCell<VecDeque<(Instant, oneshot::Sender<()>)>>,
    tidy_at: Cell<usize>,
}

#[derive(Debug, thiserror::Error)]
#[error("it has stalled, and the gateway is near limits.connections")]
pub struct Evicted;

impl StalledHandshakes {
    /// Runs one `step` of a handshake, which waits for the client.
    pub async fn unless_evicted<T>(&self, step: Pin<&mut impl Future<Output = T>>) -> Result<T, Evicted> {
        let evicted = self.add(Instant::now());
        tokio::select! {
            biased;
            _ = evicted => Err(Evicted),
            done = step => Ok(done),
        }
    }

    /// Closes the connection whose handshake has stalled longest, so that such connections cannot shut others out.
    /// Returns whether there was one to close.
    pub fn evict_one(&self, now: Instant) -> bool {
        let mut waits = self.waits.borrow_mut();
        while waits.pop_front_if(|(_, wait)| wait.is_closed()).is_some() {}
        waits.pop_front_if(|(since, _)| now - *since >= STALLED).is_some()
    }

    fn add(&self, now: Instant) -> oneshot::Receiver<()> {
        let (mut waits, (sender, receiver)) = (self.waits.borrow_mut(), oneshot::channel());
        if waits.len() >= self.tidy_at.get() {
            waits.retain(|(_, wait)| !wait.is_closed());
            self.tidy_at.set(2 * waits.len() + 16);
        }
        waits.push_back((now, sender));
        receiver
    }
}

/// A handshake's place in its cluster's share of connections, which lapses if the handshake stalls. Without it, new clients
/// would take the places of those that have just been signed for, and a full cluster would let nobody in.
pub struct HeldPlace {
    charge: Rc<Cell<Option<Charge>>>,
    /// The timer has a task of its own, because a handshake takes any wake-up of its task for its client's answer.
    _timer: JoinSet<()>,
}

impl HeldPlace {
    pub fn new(charge: Charge) -> Self {
        let (charge, mut timer) = (Rc::new(Cell::new(Some(charge))), JoinSet::new());
        let lapsing = charge.clone();
        timer.spawn_local(async move {
            sleep(STALLED).await;
            lapsing.set(None);
        });
        Self { charge, _timer: timer }
    }

    pub fn take(&self) -> Option<Charge> {
        self.charge.take()
    }
}

impl Drop for HeldPlace {
    /// The timer's task lives until the runtime next polls it, and the place has to be free at once.
    fn drop(&mut self) {
        self.charge.set(None);
    }
}

const STALLED: Duration = Duration::from_secs(1);
