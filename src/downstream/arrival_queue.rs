//! Decides whose turn it is when many clients arrive at once.
//!
//! A handshake costs as much as fifty requests, and so do a kubelet's watches. Only a few of either begin in each pass of a
//! worker's event loop, so that a storm of new clients does not delay the Lease renewals of connected ones, or the dials to
//! backends. Handshakes go first, because a node stays ready without its watches, and not without its Lease.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

/// A worker has one queue for each cluster, and one for all of them. A handshake needs a permit from both, so a storm on one
/// cluster takes only a few places in the common queue. Watches wait only in their cluster's queue, and clients' answers only
/// in the common one.
#[derive(Default)]
pub struct ArrivalQueue {
    /// These handshakes have been signed for, and their clients have answered.
    answers: RefCell<Waiting>,
    handshakes: RefCell<Waiting>,
    watches: RefCell<Waiting>,
    permits_taken: Cell<usize>,
    was_last_a_watch: Cell<bool>,
}

/// The oldest is in front.
type Waiting = VecDeque<(Instant, oneshot::Sender<Permit>)>;

/// The right to run in this pass of the event loop. Dropping it passes it on to the next in the queue.
struct Permit(Option<Rc<ArrivalQueue>>);

#[derive(Debug, PartialEq, Eq)]
enum Next {
    OldestHandshake,
    NewestHandshake,
    OldestWatch,
}

impl ArrivalQueue {
    /// Waits until a handshake may begin. A permit is held only until the runtime polls this task again, so a slow peer
    /// cannot keep it.
    pub async fn wait_for_handshake_turn(of_cluster: &Rc<Self>, of_worker: &Rc<Self>) {
        let _permits = (
            of_cluster.permit(&of_cluster.handshakes, Instant::now()).await,
            of_worker.permit(&of_worker.handshakes, Instant::now()).await,
        );
        tokio::task::yield_now().await;
    }

    /// A handshake takes a second turn when its client answers, because thousands of answers can arrive together, each with
    /// its first requests. These turns come before all others.
    pub async fn wait_for_answer_turn(self: &Rc<Self>) {
        self.wait_for_turn(&self.answers, Instant::now()).await;
    }

    /// `since` is when the watch arrived.
    pub async fn wait_for_watch_turn(self: &Rc<Self>, since: Instant) {
        self.wait_for_turn(&self.watches, since).await;
    }

    /// Whether anything waits for a turn.
    pub fn is_backed_up(&self) -> bool {
        [&self.answers, &self.handshakes, &self.watches].iter().any(|waiting| !waiting.borrow().is_empty())
    }

    async fn wait_for_turn(self: &Rc<Self>, waiting: &RefCell<Waiting>, since: Instant) {
        let _permit = self.permit(waiting, since).await;
        tokio::task::yield_now().await;
    }

    async fn permit(self: &Rc<Self>, waiting: &RefCell<Waiting>, since: Instant) -> Option<Permit> {
        if self.permits_taken.get() < PERMITS {
            self.permits_taken.update(|taken| taken + 1);
            return Some(Permit(Some(self.clone())));
        }
        let (sender, receiver) = oneshot::channel();
        waiting.borrow_mut().push_back((since, sender));
        receiver.await.ok()
    }

    fn pop(&self, now: Instant) -> Option<oneshot::Sender<Permit>> {
        if let Some((_, sender)) = self.answers.borrow_mut().pop_front() {
            return Some(sender);
        }
        let (mut handshakes, mut watches) = (self.handshakes.borrow_mut(), self.watches.borrow_mut());
        let longest_wait = |waiting: &Waiting| waiting.front().map(|(since, _)| now - *since);
        let next = next(longest_wait(&handshakes), longest_wait(&watches), self.was_last_a_watch.get())?;
        self.was_last_a_watch.set(next == Next::OldestWatch);
        let popped = match next {
            Next::OldestHandshake => handshakes.pop_front(),
            Next::NewestHandshake => handshakes.pop_back(),
            Next::OldestWatch => watches.pop_front(),
        };
        popped.map(|(_, sender)| sender)
    }
}

/// `handshake` and `watch` are the longest waits of each.
///
/// Handshakes are served in order of arrival until the oldest is about to give up. Serving it then would make every later
/// client wait until it is about to give up too, so the newest goes first. An even older one has left, which costs nothing
/// to find, or has a longer timeout.
fn next(handshake: Option<Duration>, watch: Option<Duration>, was_last_a_watch: bool) -> Option<Next> {
    match (handshake, watch) {
        (_, Some(waited)) if waited >= WATCH_OVERDUE && !was_last_a_watch => Some(Next::OldestWatch),
        (Some(waited), _) if ABOUT_TO_GIVE_UP.contains(&waited) => Some(Next::NewestHandshake),
        (Some(_), _) => Some(Next::OldestHandshake),
        (None, watch) => watch.map(|_| Next::OldestWatch),
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let Some(queue) = self.0.take() else { return };
        while let Some(next) = queue.pop(Instant::now()) {
            match next.send(Self(Some(queue.clone()))) {
                Ok(()) => return,
                Err(mut unwanted) => drop(unwanted.0.take()),
            }
        }
        queue.permits_taken.update(|taken| taken - 1);
    }
}

const PERMITS: usize = 16;
/// client-go gives a handshake 10 s. Its clock starts earlier than the gateway's, by seconds if the listen queue was full.
const ABOUT_TO_GIVE_UP: Range<Duration> = Duration::from_secs(5)..Duration::from_secs(10);
/// One core gets through the handshakes of 15,000 nodes in about this time. Watches that have waited longer take every other
/// turn, so that neither they nor the handshakes starve in a longer storm.
const WATCH_OVERDUE: Duration = Duration::from_secs(20);

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn handshakes_go_first_until_a_watch_is_overdue() {
        for (handshake, watch, was_last_a_watch, expected) in [
            (None, None, false, None),
            (None, Some(0), true, Some(Next::OldestWatch)),
            (Some(0), Some(19), false, Some(Next::OldestHandshake)),
            (Some(4), None, false, Some(Next::OldestHandshake)),
            (Some(5), Some(19), false, Some(Next::NewestHandshake)),
            (Some(10), None, false, Some(Next::OldestHandshake)),
            (Some(9), Some(20), false, Some(Next::OldestWatch)),
            (Some(0), Some(20), true, Some(Next::OldestHandshake)),
            (None, Some(20), true, Some(Next::OldestWatch)),
        ] {
            let [handshake, watch] = [handshake, watch].map(|waited| waited.map(Duration::from_secs));
            assert_eq!(next(handshake, watch, was_last_a_watch), expected, "{handshake:?} {watch:?}");
        }
    }

    /// A capital letter is a handshake, a small one is a watch, and `!` is a client's answer.
    #[tokio::test(start_paused = true)]
    async fn a_permit_goes_on_to_the_next_that_still_waits() {
        for (seconds, expected) in [(1, "!ACvw"), (6, "!CAvw"), (21, "!vAwC")] {
            let queue = Rc::<ArrivalQueue>::default();
            let permit = |name: char| {
                let waiting = match name {
                    'A'..='Z' => &queue.handshakes,
                    'a'..='z' => &queue.watches,
                    _ => &queue.answers,
                };
                queue.permit(waiting, Instant::now())
            };
            let mut taken: Vec<_> = (0..PERMITS).map(|_| permit('T').now_or_never().unwrap()).collect();
            assert!(!queue.is_backed_up());
            let mut waiting: Vec<_> = "vwABC!".chars().map(|name| (name, Box::pin(permit(name)))).collect();
            assert!(waiting.iter_mut().all(|(_, permit)| permit.now_or_never().is_none()));
            assert!(queue.is_backed_up());
            // A client whose handshake has timed out takes no permit with it.
            drop(waiting.remove(3));
            tokio::time::advance(Duration::from_secs(seconds)).await;
            let mut order = String::new();
            for _ in 0..5 {
                taken.remove(0);
                waiting.retain_mut(|(name, permit)| {
                    permit.now_or_never().map(|permit| (order.push(*name), taken.push(permit))).is_none()
                });
            }
            assert_eq!(order, expected);
            drop(taken);
            assert_eq!((queue.permits_taken.get(), queue.is_backed_up()), (0, false));
        }
    }
}
