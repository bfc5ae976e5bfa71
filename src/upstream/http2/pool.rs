//! A pool of HTTP/2 connections that grows before it is full.
//!
//! h2 would queue requests beyond the backend's stream limit without bound, and behind watches that
//! can take minutes. So the pool counts streams itself.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::connection::{Connection, StreamSlot, handshake};
use crate::cluster::DialError;
use crate::io::BUSY_ROUND;
use crate::upstream::dialer::{Credential, Dialer};
use crate::upstream::tuning::Tuning;

pub struct Http2Pool {
    dialer: Rc<Dialer>,
    credential: Credential,
    tuning: Tuning,
    /// Streams go to the first with room, so that later ones fall idle and close.
    connections: RefCell<Vec<Rc<Connection>>>,
    dialing: Cell<bool>,
    /// Served in order, so that a crowd is not woken again and again for each connection.
    waiting: RefCell<VecDeque<oneshot::Sender<Result<StreamSlot, DialError>>>>,
    /// Goes up with each `retire_all`, to catch a connection that was being dialled at the time.
    generation: Cell<u64>,
}

impl Http2Pool {
    pub fn new(dialer: Rc<Dialer>, credential: Credential, tuning: Tuning) -> Rc<Self> {
        Rc::new(Self {
            dialer,
            credential,
            tuning,
            connections: RefCell::default(),
            dialing: Cell::new(false),
            waiting: RefCell::default(),
            generation: Cell::new(0),
        })
    }

    /// Waits only for dials, which are bounded, and for a few of the worker's rounds.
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
        let connections = self.connections.borrow();
        let mut with_room = connections.iter().filter(|connection| connection.room() > 0);
        let connection = with_room.next()?;
        let slot = StreamSlot::take(connection);
        if connection.is_nearly_full() && with_room.next().is_none() {
            self.grow();
        }
        Some(slot)
    }

    /// The task ends with its connection, and that ends once the pool has let go of it.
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

async fn let_others_run(rounds: usize) {
    for _ in 0..rounds {
        let start = Instant::now();
        tokio::task::yield_now().await;
        if start.elapsed() > BUSY_ROUND {
            return;
        }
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
