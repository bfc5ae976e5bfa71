//! A backend as one worker sees it.

use std::cell::{Cell, Ref, RefCell};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::{Notify, Semaphore};
use tokio::time::Instant;

use super::exchange::Answer;
use super::failure::Failure;
use super::lanes::{Lanes, Outbound, Traffic};
use crate::cluster::{Abandon, Backend, DialError, Member, Roster};
use crate::io::Upload;
use crate::limits::Allowance;
use crate::telemetry::SeriesCache;

pub struct Target {
    pub backend: Arc<Backend>,
    member: RefCell<Member>,
    lanes: Lanes,
    pub series: SeriesCache,
    pub(super) in_flight: Cell<u64>,
    pub last_turn: Cell<u64>,
    abandon: Cell<Abandon>,
    on_abandon: Notify,
    /// Paces the watches that arrive here together: each takes a seat in the apiserver while it starts.
    pub resumes: Semaphore,
    pub refreshes: RefCell<Allowance>,
}

impl Target {
    pub fn new(member: &Member, roster: &Roster) -> Rc<Self> {
        Rc::new(Self {
            backend: member.backend.clone(),
            member: RefCell::new(member.clone()),
            lanes: Lanes::new(member.backend.clone(), roster),
            series: SeriesCache::new(member.backend.metrics.requests.clone()),
            in_flight: Cell::new(0),
            last_turn: Cell::new(0),
            abandon: Cell::default(),
            on_abandon: Notify::new(),
            resumes: Semaphore::new(MOST_RESUMES),
            refreshes: RefCell::new(Allowance::new(10, 1, Instant::now())),
        })
    }

    /// A backend that the roster lacks has been removed, and finishes what it has.
    pub fn update(&self, roster: &Roster) {
        let member = roster.member(self.backend.id);
        match member {
            Some(member) => *self.member.borrow_mut() = member.clone(),
            None => {
                let mut member = self.member.borrow_mut();
                (member.usable, member.removed) = (false, member.removed.or(Some(Instant::now())));
            }
        }
        self.lanes.update(roster, member);
        let per_worker = roster.config.watches.refresh_rate.div_ceil(roster.config.workers as u32);
        self.refreshes.borrow_mut().set_rate(per_worker);
        self.abandon.set(member.map_or(Abandon::Nothing, |member| member.abandon));
        if self.abandon.get() != Abandon::Nothing {
            self.on_abandon.notify_waiters();
        }
    }

    pub fn member(&self) -> Ref<'_, Member> {
        self.member.borrow()
    }

    pub fn in_flight(&self) -> u64 {
        self.in_flight.get()
    }

    /// Waits as long as the backend takes, unless the backend's requests are abandoned up to `give_up_at`.
    pub async fn send(
        &self,
        outbound: Outbound,
        traffic: Traffic,
        upload: &mut Upload,
        give_up_at: Abandon,
    ) -> Result<Answer, Failure> {
        let unsent = || Failure::Unreachable(Box::new(DialError::TimedOut));
        let linked =
            self.unless_abandoned(Abandon::Repeatable, pin!(self.lanes.link(outbound, traffic))).await;
        let (link, request) = linked.ok_or_else(unsent)??;
        self.unless_abandoned(give_up_at, pin!(link.exchange(request, upload))).await.ok_or(Failure::Lost)?
    }

    /// `work` comes pinned, or the task would hold room for it twice.
    pub async fn unless_abandoned<T>(
        &self,
        give_up_at: Abandon,
        work: Pin<&mut impl Future<Output = T>>,
    ) -> Option<T> {
        let abandoned = async {
            while self.abandon.get() < give_up_at {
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

const MOST_RESUMES: usize = 32;
