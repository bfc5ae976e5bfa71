//! What one cluster's client connections share on one worker.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::arrival_queue::ArrivalQueue;
use super::shared_state::SharedState;
use super::slow_readers::SlowReaders;
use super::totals::WorkerTotals;
use crate::callers::Tally;
use crate::config::{ClusterConfig, Limits};
use crate::limits::Share;
use crate::telemetry::SeriesCache;

pub struct WorkerState {
    pub shared: Arc<SharedState>,
    /// The request metrics for requests that no backend has answered.
    pub unanswered: SeriesCache,
    pub(super) slow_readers: SlowReaders,
    pub(super) tally: Arc<Tally>,
    stage: Cell<Stage>,
    closed: Notify,
    pub(super) open_requests: Cell<usize>,
    pub arrival_queue: Rc<ArrivalQueue>,
    pub(super) totals: Rc<WorkerTotals>,
}

/// How far the gateway has got with stopping, or with removing the cluster. The stages come in this order, and some may be skipped.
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
    /// The cluster has been removed, and its connections and tunnels are closed.
    Closed,
}

impl WorkerState {
    pub fn new(shared: Arc<SharedState>, totals: Rc<WorkerTotals>) -> Rc<Self> {
        Rc::new(Self {
            unanswered: SeriesCache::new(shared.metrics.requests.of_backend("none")),
            slow_readers: SlowReaders::new(totals.stalled_streams.clone()),
            tally: shared.ledger.new_tally(),
            stage: Cell::new(Stage::Serving),
            open_requests: Cell::new(0),
            closed: Notify::new(),
            arrival_queue: Rc::default(),
            totals,
            shared,
        })
    }

    pub fn stage(&self) -> Stage {
        self.stage.get()
    }

    pub fn enter(&self, stage: Stage) {
        self.stage.set(stage);
        if stage == Stage::Closed {
            self.closed.notify_waiters();
        }
    }

    pub async fn until_closed(&self) {
        if self.stage() != Stage::Closed {
            self.closed.notified().await;
        }
    }

    /// Whether the cluster holds all that `limits.requests` allows it on this worker.
    pub(super) fn is_full(&self, config: &ClusterConfig) -> bool {
        let (own, total) = (self.open_requests.get(), self.totals.open_requests.get());
        // Each connection may have some requests past the limit, and a flood's must not use up the others' quarter.
        let unreserved = config.process.limits.requests.div_ceil(config.process.workers) * 3 / 4;
        own >= self.allowance(config, |limits| limits.requests, unreserved.min(total - own))
    }

    /// Enforces `limits.stalledStreams`.
    pub fn cut_slow_readers(&self, config: &ClusterConfig, now: Instant) {
        let of_others = self.totals.stalled_streams.get() - self.slow_readers.len();
        let max = self.allowance(config, |limits| limits.stalled_streams, of_others);
        let cut = self.slow_readers.sweep(max, config.limits.stalled_streams.div_ceil(4), now);
        if cut > 0 {
            self.shared.metrics.limit_hits.with_label_values(&["stalled_streams"]).inc_by(cut as u64);
        }
    }

    /// Returns the cluster's share of a limit that is divided evenly among the workers.
    fn allowance(&self, config: &ClusterConfig, limit: fn(&Limits) -> usize, used_by_others: usize) -> usize {
        let [own_limit, total_limit] = [&config.limits, &config.process.limits]
            .map(|limits| limit(limits).div_ceil(config.process.workers));
        Share { own_limit, total_limit, used_by_others, clusters: self.shared.budgets.connections.sharers() }
            .allowance()
    }
}
