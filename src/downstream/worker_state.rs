//! What the client connections of one worker share.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use super::shared_state::SharedState;
use super::slow_readers::SlowReaders;
use crate::telemetry::SeriesCache;

pub struct WorkerState {
    pub shared: Arc<SharedState>,
    /// The request metrics for requests that no backend has answered.
    pub unanswered: SeriesCache,
    pub slow_readers: SlowReaders,
    pub(super) open_requests: Cell<usize>,
}

impl WorkerState {
    pub fn new(shared: Arc<SharedState>) -> Rc<Self> {
        Rc::new(Self {
            unanswered: SeriesCache::new(shared.metrics.requests.of_backend("none")),
            slow_readers: SlowReaders::default(),
            open_requests: Cell::new(0),
            shared,
        })
    }
}
