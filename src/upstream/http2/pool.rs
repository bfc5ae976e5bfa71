//! A pool of HTTP/2 connections that grows before it is full.
//!
//! h2 would queue requests beyond the backend's stream limit without bound, and a request that is queued behind watches
//! can wait for minutes. So the pool counts streams itself.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::connection::{Connection, StreamSlot, handshake};
use crate::cluster::DialError;
use crate::io::MAX_BATCHING_DELAY;
use crate::upstream::dialer::{Credential, Dialer};
use crate::upstream::tuning::Tuning;

pub struct Http2Pool {
    dialer: Rc<Dialer>,
    credential: Credential,
    tuning: Tuning,
    connections: RefCell<Vec<Rc<Connection>>>,
    /// New streams use this connection until it is full, and then the first that has room, so that the others become idle
    /// and close. A large cluster has a thousand connections, which is too many to search for each stream.
    filling: RefCell<Weak<Connection>>,
    dialing: Cell<bool>,
    /// The requests that are waiting for a slot. They are served in order, so that each new connection does not wake
    /// all of them.
    waiting: RefCell<VecDeque<oneshot::Sender<Result<StreamSlot, DialError>>>>,
    /// A counter that `retire_all` increments, so that a connection that was being dialled at the time is discarded
    /// too.
    generation: Cell<u64>,
}

impl Http2Pool {
    pub fn new(dialer: Rc<Dialer>, credential: Credential, tuning: Tuning) -> Rc<Self> {
        Rc::new(Self {
            dialer,
            credential,
            tuning,
            connections: RefCell::default(),
            filling: RefCell::default(),
            dialing: Cell::new(false),
            waiting: RefCell::default(),
            generation: Cell::new(0),
        })
    }

    /// Reserves a stream. It needs no deadline, because it waits only for dials, which have timeouts, and for a few
    /// passes of the worker's event loop.
    pub async fn slot(self: &Rc<Self>) -> Result<StreamSlot, DialError> {
        loop {
            let slot = match self.free_slot() {
                Some(slot) => slot,
                None => {
                    let (sender, slot) = oneshot::channel();
                    self.waiting.borrow_mut().push_back(sender);
                    self.grow();
                    slot.await.unwrap_or(Err(DialError::Refused))?
                }
            };
            let generation = self.generation.get();
            let_others_run(usize::from(slot.place) / self.tuning.opened_at_once).await;
            if self.generation.get() == generation {
                return Ok(slot);
            }
        }
    }

    pub fn retire_all(&self) {
        self.generation.update(|generation| generation + 1);
        self.connections.take().iter().for_each(|connection| connection.retire());
    }

    fn free_slot(self: &Rc<Self>) -> Option<StreamSlot> {
        let (connections, mut filling) = (self.connections.borrow(), self.filling.borrow_mut());
        let with_room = || connections.iter().filter(|connection| connection.room() > 0);
        let connection = filling.upgrade().filter(|connection| connection.room() > 0);
        let connection = connection.or_else(|| with_room().next().cloned())?;
        *filling = Rc::downgrade(&connection);
        let slot = StreamSlot::take(&connection);
        if connection.is_nearly_full() && with_room().all(|other| Rc::ptr_eq(other, &connection)) {
            self.grow();
        }
        Some(slot)
    }

    /// Starts a task that opens and drives a new connection, unless a dial is in progress. The task ends with its
    /// connection, which closes after the pool has retired it.
    fn grow(self: &Rc<Self>) {
        if !self.dialing.replace(true) {
            let generation = self.generation.get();
            tokio::task::spawn_local(run(
                Rc::downgrade(self),
                self.dialer.clone(),
                self.credential,
                self.tuning,
                generation,
            ));
        }
    }

    fn finish_dial(self: &Rc<Self>, outcome: Result<(), DialError>) {
        self.connections.borrow_mut().retain(|connection| !connection.is_retired());
        self.dialing.set(false);
        let mut waiting = self.waiting.borrow_mut();
        while let Some(waiter) = waiting.pop_front() {
            match (waiter.is_closed(), &outcome) {
                (true, _) => {}
                _ if let Some(slot) = self.free_slot() => drop(waiter.send(Ok(slot))),
                (_, Err(error)) => drop(waiter.send(Err(error.clone()))),
                (_, Ok(())) => {
                    waiting.push_front(waiter);
                    return self.grow();
                }
            }
        }
    }
}

impl Drop for Http2Pool {
    fn drop(&mut self) {
        self.retire_all();
    }
}

/// Yields for this many passes of the event loop, or for fewer if they are slow. Most requests need none, and read no clock.
async fn let_others_run(passes: usize) {
    let mut since = None;
    for _ in 0..passes {
        if since.get_or_insert_with(Instant::now).elapsed() > MAX_BATCHING_DELAY {
            return;
        }
        tokio::task::yield_now().await;
    }
}

async fn run(
    pool: Weak<Http2Pool>,
    dialer: Rc<Dialer>,
    credential: Credential,
    tuning: Tuning,
    generation: u64,
) {
    let dialed = Box::pin(dialer.connect(
        credential,
        |tls| &tls.http2,
        async |stream| handshake(stream, tuning).await,
    ))
    .await;
    let Some(owner) = pool.upgrade() else { return };
    let (connection, mut driver, pings) = match dialed {
        Ok(_) if owner.generation.get() != generation => return owner.finish_dial(Ok(())),
        Ok(dialed) => dialed,
        Err(error) => return owner.finish_dial(Err(error)),
    };
    owner.connections.borrow_mut().push(connection.clone());
    owner.finish_dial(Ok(()));
    drop(owner);

    connection.run(&mut driver, pings, &dialer, tuning.ping_after).await;
    if let Some(pool) = pool.upgrade() {
        pool.connections.borrow_mut().retain(|connection| !connection.is_retired());
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::time::Duration;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_stream_waits_for_its_passes_unless_they_are_slow() {
        for (passes, pass, expected) in [
            (0, Duration::ZERO, 0),
            (9, Duration::ZERO, 9),
            (9, MAX_BATCHING_DELAY / 2, 3),
            (9, MAX_BATCHING_DELAY * 2, 1),
        ] {
            let (mut wait, mut waited) = (pin!(let_others_run(passes)), 0);
            while wait.as_mut().now_or_never().is_none() {
                waited += 1;
                tokio::time::advance(pass).await;
            }
            assert_eq!(waited, expected, "{passes} passes of {pass:?}");
        }
    }
}
