//! What the clusters hold together, against the limits of the whole gateway.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use super::arrival_queue::ArrivalQueue;
use super::stalled_handshakes::StalledHandshakes;
use crate::config::Limits;
use crate::limits::{Budget, Counter};

/// The gateway has one set of these, and each cluster has a part of it.
#[derive(Default)]
pub struct Budgets {
    pub connections: Arc<Budget>,
    pub header: Arc<Budget>,
    pub replay: Arc<Budget>,
    pub event: Arc<Budget>,
    pub shared_list: Arc<Budget>,
}

/// What one worker holds for all clusters.
#[derive(Default)]
pub struct WorkerTotals {
    pub(super) open_requests: Cell<usize>,
    pub(super) stalled_streams: Counter,
    /// The open requests, other than watches, that began in `Stage::Serving`.
    pub(super) unfinished_requests: Counter,
    pub(super) arrival_queue: Rc<ArrivalQueue>,
    pub stalled_handshakes: StalledHandshakes,
}

impl Budgets {
    pub fn new_part(&self) -> Self {
        Self {
            connections: self.connections.new_part(),
            header: self.header.new_part(),
            replay: self.replay.new_part(),
            event: self.event.new_part(),
            shared_list: self.shared_list.new_part(),
        }
    }

    pub fn configure(&self, limits: &Limits) {
        self.connections.set_limit(limits.connections);
        self.header.set_limit(limits.header_buffer);
        self.replay.set_limit(limits.replay_buffer);
        self.event.set_limit(limits.event_buffer);
        self.shared_list.set_limit(limits.shared_list_buffer);
    }
}

impl WorkerTotals {
    pub fn new(unfinished_requests: Counter) -> Self {
        Self { unfinished_requests, ..Self::default() }
    }
}
