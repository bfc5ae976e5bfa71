//! What the client connections of one worker share.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::shared_state::SharedState;
use super::slow_readers::SlowReaders;
use crate::callers::Tally;
use crate::limits::Counter;
use crate::telemetry::SeriesCache;

pub struct WorkerState {
    pub shared: Arc<SharedState>,
    /// The request metrics for requests that no backend has answered.
    pub unanswered: SeriesCache,
    pub slow_readers: SlowReaders,
    pub(super) tally: Arc<Tally>,
    pub stage: Cell<Stage>,
    pub(super) open_requests: Cell<usize>,
    /// The open requests, other than watches, that began in `Stage::Serving`.
    pub(super) unfinished_requests: Counter,
}

/// How far the gateway has got with stopping. The stages come in this order, and some may be skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Serving,
    /// The gateway serves as ever, and waits for the requests that were open before.
    FinishingRequests,
    RefusingWatches,
    /// The port is closed, and watches end one by one within this period.
    EndingWatches(Duration),
    /// The remaining watches end at once. A client that has ignored its GOAWAY is served no more.
    RefusingRequests,
}

impl WorkerState {
    pub fn new(shared: Arc<SharedState>, unfinished_requests: Counter) -> Rc<Self> {
        Rc::new(Self {
            unanswered: SeriesCache::new(shared.metrics.requests.of_backend("none")),
            slow_readers: SlowReaders::default(),
            tally: shared.ledger.new_tally(),
            stage: Cell::new(Stage::Serving),
            open_requests: Cell::new(0),
            unfinished_requests,
            shared,
        })
    }
}
