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

/// A worker has one queue for each cluster, and one for all. A storm on one cluster so takes only a few places in the latter.
#[derive(Default)]
pub struct ArrivalQueue {
    handshakes: RefCell<Waiting>,
    watches: RefCell<Waiting>,
    turns: Cell<usize>,
}

/// The oldest is in front.
type Waiting = VecDeque<(Instant, oneshot::Sender<Turn>)>;

/// It goes to the next in the queue when it is dropped.
struct Turn(Option<Rc<ArrivalQueue>>);

#[derive(Debug, PartialEq, Eq)]
enum Next {
    OldestHandshake,
    NewestHandshake,
    OldestWatch,
}

impl ArrivalQueue {
    /// Waits until a handshake may begin. A turn is held only until the runtime polls this task again, so a slow peer
    /// cannot keep it.
    pub async fn wait_to_shake_hands(of_cluster: &Rc<Self>, of_worker: &Rc<Self>) {
        let _turns = (
            of_cluster.turn(&of_cluster.handshakes, Instant::now()).await,
            of_worker.turn(&of_worker.handshakes, Instant::now()).await,
        );
        tokio::task::yield_now().await;
    }

    /// `since` is when the watch arrived.
    pub async fn wait_to_watch(self: &Rc<Self>, since: Instant) {
        let _turn = self.turn(&self.watches, since).await;
        tokio::task::yield_now().await;
    }

    /// Whether anything waits for a turn.
    pub fn is_backed_up(&self) -> bool {
        !self.handshakes.borrow().is_empty() || !self.watches.borrow().is_empty()
    }

    async fn turn(self: &Rc<Self>, waiting: &RefCell<Waiting>, since: Instant) -> Option<Turn> {
        if self.turns.get() < TURNS {
            self.turns.update(|turns| turns + 1);
            return Some(Turn(Some(self.clone())));
        }
        let (sender, receiver) = oneshot::channel();
        waiting.borrow_mut().push_back((since, sender));
        receiver.await.ok()
    }

    fn pop(&self, now: Instant) -> Option<oneshot::Sender<Turn>> {
        let (mut handshakes, mut watches) = (self.handshakes.borrow_mut(), self.watches.borrow_mut());
        let longest_wait = |waiting: &Waiting| waiting.front().map(|(since, _)| now - *since);
        let popped = match next(longest_wait(&handshakes), longest_wait(&watches))? {
            Next::OldestHandshake => handshakes.pop_front(),
            Next::NewestHandshake => handshakes.pop_back(),
            Next::OldestWatch => watches.pop_front(),
        };
        popped.map(|(_, sender)| sender)
    }
}

/// The arguments are the longest waits of a handshake and of a watch.
///
/// Handshakes are served in order of arrival until the oldest is about to give up. Serving it then would make every later
/// client wait until it is about to give up too, so the newest goes first. An even older one has left, which costs nothing
/// to find, or has a longer timeout.
fn next(handshake: Option<Duration>, watch: Option<Duration>) -> Option<Next> {
    match (handshake, watch) {
        (_, Some(waited)) if waited >= MAX_WATCH_DELAY => Some(Next::OldestWatch),
        (Some(waited), _) if ABOUT_TO_GIVE_UP.contains(&waited) => Some(Next::NewestHandshake),
        (Some(_), _) => Some(Next::OldestHandshake),
        (None, watch) => watch.map(|_| Next::OldestWatch),
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let Some(queue) = self.0.take() else { return };
        while let Some(next) = queue.pop(Instant::now()) {
            match next.send(Self(Some(queue.clone()))) {
                Ok(()) => return,
                Err(mut unwanted) => drop(unwanted.0.take()),
            }
        }
        queue.turns.update(|turns| turns - 1);
    }
}

const TURNS: usize = 16;
/// client-go gives a handshake 10 s. Its clock starts earlier than the gateway's, by seconds if the listen queue was full.
const ABOUT_TO_GIVE_UP: Range<Duration> = Duration::from_secs(5)..Duration::from_secs(10);
/// One core gets through the handshakes of 15,000 nodes in this time. A flood that never ends delays a watch no longer.
const MAX_WATCH_DELAY: Duration = Duration::from_secs(20);

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn handshakes_go_first_until_a_watch_has_waited_too_long() {
        for (handshake, watch, expected) in [
            (None, None, None),
            (None, Some(0), Some(Next::OldestWatch)),
            (Some(0), Some(19), Some(Next::OldestHandshake)),
            (Some(4), None, Some(Next::OldestHandshake)),
            (Some(5), Some(19), Some(Next::NewestHandshake)),
            (Some(10), None, Some(Next::OldestHandshake)),
            (Some(9), Some(20), Some(Next::OldestWatch)),
        ] {
            let [handshake, watch] = [handshake, watch].map(|waited| waited.map(Duration::from_secs));
            assert_eq!(next(handshake, watch), expected, "{handshake:?} {watch:?}");
        }
    }

    /// A capital letter is a handshake, and `w` is a watch.
    #[tokio::test(start_paused = true)]
    async fn a_turn_goes_on_to_the_next_that_still_waits() {
        for (seconds, expected) in [(1, "ACw"), (6, "CAw"), (21, "wAC")] {
            let queue = Rc::<ArrivalQueue>::default();
            let turn = |name: char| {
                queue.turn(if name == 'w' { &queue.watches } else { &queue.handshakes }, Instant::now())
            };
            let mut taken: Vec<_> = (0..TURNS).map(|_| turn('T').now_or_never().unwrap()).collect();
            assert!(!queue.is_backed_up());
            let mut waiting: Vec<_> = "wABC".chars().map(|name| (name, Box::pin(turn(name)))).collect();
            assert!(
                waiting.iter_mut().all(|(_, turn)| turn.now_or_never().is_none()) && queue.is_backed_up()
            );
            // A client whose handshake has timed out takes no turn with it.
            drop(waiting.remove(2));
            tokio::time::advance(Duration::from_secs(seconds)).await;
            let mut order = String::new();
            for _ in 0..3 {
                taken.remove(0);
                waiting.retain_mut(|(name, turn)| {
                    turn.now_or_never().map(|turn| (order.push(*name), taken.push(turn))).is_none()
                });
            }
            assert_eq!(order, expected);
            drop(taken);
            assert_eq!((queue.turns.get(), queue.is_backed_up()), (0, false));
        }
    }
}
