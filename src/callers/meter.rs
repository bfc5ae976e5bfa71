//! Books one request to its caller's account, and works out its cost.
//!
//! The cost is the time of a list or of a watch's initial events, plus a fixed amount for each request, event and byte.
//! The time of other requests is left out, because they mostly wait for etcd or a webhook, and because an overload
//! would otherwise make its victims look costly.

use std::rc::Rc;
use std::sync::Arc;

use http::StatusCode;
use tokio::time::Instant;

use super::account::Account;
use super::tally::{Entry, Operation};
use crate::kube::deprecation::Deprecation;

pub struct Meter {
    account: Rc<Account>,
    /// It is known once the request has been answered.
    operation: Option<Arc<Operation>>,
    /// It is set while an apiserver is working on the request.
    busy_since: Option<Instant>,
    /// The events that are booked with the next bytes.
    new_events: u32,
    work: Work,
    is_open: bool,
    was_held: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    /// The apiserver reads and encodes a collection.
    Listing,
    Other,
}

impl Meter {
    pub fn new(account: Rc<Account>) -> Self {
        Self {
            account,
            operation: None,
            busy_since: None,
            new_events: 0,
            work: Work::Other,
            is_open: false,
            was_held: false,
        }
    }

    pub fn account(&self) -> &Account {
        &self.account
    }

    pub fn note_held(&mut self) {
        self.was_held = true;
    }

    pub fn dispatched(&mut self, work: Work, now: Instant) {
        self.work = work;
        self.busy_since = Some(now);
    }

    /// The gateway answers by itself, so the request has cost the apiservers nothing.
    pub fn refused(&mut self) {
        self.busy_since = None;
    }

    pub fn answered(&mut self, operation: &Arc<Operation>, status: StatusCode) {
        self.operation = Some(operation.clone());
        self.update(|Entry { usage, .. }| {
            usage.requests += 1;
            usage.held += u32::from(self.was_held);
            if self.busy_since.is_some() {
                usage.cost += REQUEST_COST;
            }
            match status.as_u16() {
                429 => usage.throttled += 1,
                400.. => usage.errors += 1,
                _ => {}
            }
        });
    }

    pub fn note_deprecation(&self, deprecation: Deprecation) {
        self.account.tally.add_deprecated_call(&self.account.origin, deprecation);
    }

    /// Counts the request as an open watch, log or tunnel until it is dropped. Only a watch's initial events keep the
    /// clock running.
    pub fn stays_open(&mut self) {
        if !self.is_listing() {
            self.stop_clock(Instant::now());
        }
        self.is_open = true;
        self.update(|entry| entry.opened += 1);
    }

    /// An open watch has gone to another backend.
    pub fn moved(&mut self, operation: &Arc<Operation>) {
        self.update(|entry| entry.opened -= 1);
        self.operation = Some(operation.clone());
        self.update(|entry| entry.opened += 1);
    }

    /// The clock stands still while the client is not reading, because the apiserver then does no work either.
    pub fn set_client_ready(&mut self, is_ready: bool) {
        match (is_ready, self.busy_since) {
            (true, None) => self.resume_clock(Instant::now()),
            (false, Some(_)) => self.stop_clock(Instant::now()),
            _ => {}
        }
    }

    pub fn is_listing(&self) -> bool {
        self.work == Work::Listing
    }

    pub fn resume_clock(&mut self, now: Instant) {
        self.busy_since.get_or_insert(now);
    }

    pub fn stop_clock(&mut self, now: Instant) {
        let Some(since) = self.busy_since.take() else { return };
        let seconds = now.saturating_duration_since(since).as_secs_f64();
        self.update(|Entry { usage, .. }| {
            usage.apiserver_seconds += seconds;
            if self.work == Work::Listing {
                usage.cost += seconds;
            }
        });
    }

    pub fn count_event(&mut self) {
        self.new_events += 1;
    }

    pub fn sent(&mut self, bytes: u64) {
        let events = u64::from(std::mem::take(&mut self.new_events));
        self.update(|Entry { usage, .. }| {
            usage.bytes += bytes;
            usage.events += events;
            usage.cost += bytes as f64 * BYTE_COST + events as f64 * EVENT_COST;
        });
    }

    pub fn received(&self, bytes: u64) {
        self.update(|Entry { usage, .. }| {
            usage.received_bytes += bytes;
            usage.cost += bytes as f64 * BYTE_COST;
        });
    }

    fn update(&self, change: impl FnOnce(&mut Entry)) {
        if let Some(operation) = &self.operation {
            self.account.tally.update(&self.account.origin, operation, change);
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.busy_since.is_some() {
            self.stop_clock(Instant::now());
        }
        if self.is_open {
            self.update(|entry| entry.opened -= 1);
        }
    }
}

/// These are in seconds, and are of the order of an apiserver's CPU time.
const REQUEST_COST: f64 = 1e-3;
const EVENT_COST: f64 = 20e-6;
const BYTE_COST: f64 = 10e-9;
