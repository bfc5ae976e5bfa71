//! A backend as one worker sees it.

use std::cell::{Cell, Ref, RefCell};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::exchange::BackendResponse;
use super::failure::Failure;
use super::lanes::{Lanes, Outbound, Traffic};
use crate::cluster::{Abandon, Backend, BackendState, ClusterSnapshot, DialError};
use crate::io::Upload;
use crate::telemetry::SeriesCache;

pub struct BackendHandle {
    pub backend: Arc<Backend>,
    state: RefCell<BackendState>,
    lanes: Lanes,
    pub series: SeriesCache,
    pub(super) in_flight: Cell<u64>,
    /// The router's counter when it last picked this backend. It breaks ties in round-robin order.
    pub last_turn: Cell<u64>,
    abandon: Cell<Abandon>,
    on_abandon: Notify,
}

impl BackendHandle {
    pub fn new(state: &BackendState, snapshot: &ClusterSnapshot) -> Rc<Self> {
        Rc::new(Self {
            backend: state.backend.clone(),
            state: RefCell::new(state.clone()),
            lanes: Lanes::new(state.backend.clone(), snapshot),
            series: SeriesCache::new(state.backend.metrics.requests.clone()),
            in_flight: Cell::new(0),
            last_turn: Cell::new(0),
            abandon: Cell::default(),
            on_abandon: Notify::new(),
        })
    }

    /// Applies a new snapshot. A backend that is missing from it has been removed, and may finish its open requests.
    pub fn update(&self, snapshot: &ClusterSnapshot) {
        let state = snapshot.state_of(self.backend.id);
        match state {
            Some(state) => *self.state.borrow_mut() = state.clone(),
            None => {
                let mut state = self.state.borrow_mut();
                (state.usable, state.removed) = (false, state.removed.or(Some(Instant::now())));
            }
        }
        self.lanes.update(snapshot, state);
        self.abandon.set(state.map_or(Abandon::Nothing, |state| state.abandon));
        if self.abandon.get() != Abandon::Nothing {
            self.on_abandon.notify_waiters();
        }
    }

    pub fn retire_connections(&self) {
        self.lanes.retire_all();
    }

    pub fn state(&self) -> Ref<'_, BackendState> {
        self.state.borrow()
    }

    pub fn in_flight(&self) -> u64 {
        self.in_flight.get()
    }

    /// Sends a request and waits for the response head, with no deadline. It gives up only if the backend's `Abandon`
    /// level reaches `abandon_level`.
    pub async fn send(
        &self,
        outbound: Outbound,
        traffic: Traffic,
        upload: &mut Upload,
        abandon_level: Abandon,
    ) -> Result<BackendResponse, Failure> {
        let unsent = || Failure::Unreachable(Box::new(DialError::TimedOut));
        let reserved = self
            .unless_abandoned(Abandon::Repeatable, pin!(self.lanes.request_slot(outbound, traffic)))
            .await;
        let (request_slot, request) = reserved.ok_or_else(unsent)??;
        self.unless_abandoned(abandon_level, pin!(request_slot.exchange(request, upload)))
            .await
            .ok_or(Failure::Lost)?
    }

    /// Runs `work`, or returns `None` once the backend's `Abandon` level reaches `abandon_level`. The caller pins
    /// `work`, because passing it by value would store it twice in the task's future.
    pub async fn unless_abandoned<T>(
        &self,
        abandon_level: Abandon,
        work: Pin<&mut impl Future<Output = T>>,
    ) -> Option<T> {
        let abandoned = async {
            while self.abandon.get() < abandon_level {
                self.on_abandon.notified().await;
            }
        };
        tokio::select! {
            biased;
            done = work => Some(done),
            () = abandoned => None,
        }
    }
}
