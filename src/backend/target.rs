//! A backend as one worker sees it.

use std::cell::{Cell, Ref, RefCell};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use tokio::sync::{Notify, Semaphore};

use super::lanes::Lanes;
use super::{Answer, Backend, DialError, Failure, Member, Outbound, Roster, Traffic};
use crate::balance::allowance::Allowance;
use crate::body::Upload;

pub struct Target {
    pub backend: Arc<Backend>,
    member: RefCell<Member>,
    lanes: Lanes,
    in_flight: Cell<u64>,
    pub last_turn: Cell<u64>,
    severed: Cell<bool>,
    on_sever: Notify,
    /// Paces the watches that arrive here together: each takes a seat in the apiserver while it starts.
    pub resumes: Semaphore,
    pub refreshes: RefCell<Allowance>,
}

/// Counts a request or a watch against a backend for as long as it lives.
pub struct Load {
    pub target: Rc<Target>,
    share: Share,
}

enum Share {
    Request,
    Watch,
    Nothing,
}

impl Target {
    pub fn new(member: &Member, roster: &Roster) -> Rc<Self> {
        Rc::new(Self {
            backend: member.backend.clone(),
            member: RefCell::new(member.clone()),
            lanes: Lanes::new(member.backend.clone(), roster),
            in_flight: Cell::new(0),
            last_turn: Cell::new(0),
            severed: Cell::new(false),
            on_sever: Notify::new(),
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
        self.severed.set(member.is_some_and(|member| !member.usable && member.condition.is_stuck()));
        if self.severed.get() {
            self.on_sever.notify_waiters();
        }
    }

    pub fn member(&self) -> Ref<'_, Member> {
        self.member.borrow()
    }

    pub fn in_flight(&self) -> u64 {
        self.in_flight.get()
    }

    /// Waits as long as the backend takes, unless it is taken out as stuck.
    pub async fn send(
        &self,
        outbound: Outbound,
        traffic: Traffic,
        upload: &mut Upload,
    ) -> Result<Answer, Failure> {
        let unsent = || Failure::Unreachable(Box::new(DialError::TimedOut));
        let (link, request) =
            self.unless_severed(pin!(self.lanes.link(outbound, traffic))).await.ok_or_else(unsent)??;
        self.unless_severed(pin!(link.exchange(request, upload))).await.ok_or(Failure::Lost)?
    }

    /// `work` comes pinned, or the task would hold room for it twice.
    pub async fn unless_severed<T>(&self, work: Pin<&mut impl Future<Output = T>>) -> Option<T> {
        tokio::select! {
            biased;
            done = work => Some(done),
            () = self.on_sever.notified(), if !self.severed.get() => None,
            () = std::future::ready(()), if self.severed.get() => None,
        }
    }
}

impl Load {
    pub fn request(target: Rc<Target>) -> Self {
        target.in_flight.update(|count| count + 1);
        target.backend.requests.fetch_add(1, Relaxed);
        Self::new(target, Share::Request)
    }

    pub fn watch(target: Rc<Target>) -> Self {
        target.backend.metrics.watches.inc();
        Self::new(target, Share::Watch)
    }

    /// For a call of the gateway's own, which must not sway the balancing.
    pub fn weightless(target: Rc<Target>) -> Self {
        Self::new(target, Share::Nothing)
    }

    fn new(target: Rc<Target>, share: Share) -> Self {
        target.backend.metrics.open_requests.inc();
        Self { target, share }
    }

    /// Stops weighing on the balancing. A followed log says nothing about how busy its backend is.
    pub fn lift(&mut self) {
        match std::mem::replace(&mut self.share, Share::Nothing) {
            Share::Request => self.target.in_flight.update(|count| count - 1),
            Share::Watch => self.target.backend.metrics.watches.dec(),
            Share::Nothing => {}
        }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.lift();
        self.target.backend.metrics.open_requests.dec();
    }
}

const MOST_RESUMES: usize = 32;
