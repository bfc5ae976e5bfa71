//! Bounds the responses that wait for clients who have stopped reading.
//!
//! Each holds up to a backend stream's window and a send buffer. There is no timeout, because
//! `kubectl logs -f | less` may rest for hours. When there are too many, the connection that has the
//! most loses its oldest.

use std::cell::RefCell;
use std::collections::HashMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use slab::Slab;
use tokio::time::Instant;

use crate::io::{Broken, Sink};

#[derive(Default)]
pub struct SlowReaders(Rc<RefCell<Slab<Entry>>>);

struct Entry {
    /// The id of the client connection.
    owner: usize,
    since: Instant,
    waker: Waker,
    is_cut: bool,
}

/// One response's place among the stalled, for as long as it is.
pub struct Stall {
    entries: Rc<RefCell<Slab<Entry>>>,
    key: usize,
}

impl SlowReaders {
    /// `Sink::poll_ready`, with a record of the wait in `stall`. The error may mean that it has been cut.
    pub fn poll_room(
        &self,
        cx: &mut Context<'_>,
        sink: &mut Sink,
        owner: usize,
        stall: &mut Option<Stall>,
    ) -> Poll<Result<(), Broken>> {
        self.note(sink.poll_ready(cx), cx, owner, stall)
    }

    /// Waits for a finished body to leave, and throws it away if it is cut first.
    pub async fn flush(&self, mut sink: Sink, owner: usize) {
        let mut stall = None;
        if poll_fn(|cx| self.note(sink.poll_flushed(cx), cx, owner, &mut stall)).await.is_err() {
            sink.abort();
        }
    }

    fn note(
        &self,
        room: Poll<Result<(), Broken>>,
        cx: &Context<'_>,
        owner: usize,
        stall: &mut Option<Stall>,
    ) -> Poll<Result<(), Broken>> {
        match (&room, &stall) {
            (Poll::Ready(_), _) => *stall = None,
            (Poll::Pending, Some(stall)) if self.0.borrow()[stall.key].is_cut => {
                return Poll::Ready(Err(Broken));
            }
            (Poll::Pending, Some(_)) => {}
            (Poll::Pending, None) => {
                let entry = Entry { owner, since: Instant::now(), waker: cx.waker().clone(), is_cut: false };
                *stall = Some(Stall { key: self.0.borrow_mut().insert(entry), entries: self.0.clone() });
            }
        }
        room
    }

    /// Returns how many were cut to leave `max` in all and `max_each` on a connection.
    pub fn sweep(&self, max: usize, max_each: usize, now: Instant) -> usize {
        let mut entries = self.0.borrow_mut();
        if entries.len() <= max.min(max_each) {
            return 0;
        }
        let mut by_owner: HashMap<usize, Vec<&mut Entry>> = HashMap::new();
        for (_, entry) in
            entries.iter_mut().filter(|(_, entry)| !entry.is_cut && now - entry.since >= STALLED_AFTER)
        {
            by_owner.entry(entry.owner).or_default().push(entry);
        }
        // An entry's rank is how many newer ones its connection has, so the highest go first.
        let mut ranked = Vec::new();
        for mut owned in by_owner.into_values() {
            owned.sort_by_key(|entry| std::cmp::Reverse(entry.since));
            ranked.extend(owned.into_iter().enumerate());
        }
        // Among equals the newcomer goes, so that a crowd cannot push out a reader who was resting first.
        ranked.sort_by_key(|(rank, entry)| (*rank, entry.since));
        let kept = ranked.partition_point(|(rank, _)| *rank < max_each).min(max);
        for (_, entry) in &mut ranked[kept..] {
            entry.is_cut = true;
            entry.waker.wake_by_ref();
        }
        ranked.len() - kept
    }
}

impl Stall {
    pub fn since(&self) -> Instant {
        self.entries.borrow()[self.key].since
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        self.entries.borrow_mut().remove(self.key);
    }
}

/// Any progress starts the count again, so a slow link is not a stall.
const STALLED_AFTER: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of these `(owner, seconds stalled)` are cut.
    fn cut(stalled: &[(usize, u64)], max: usize, max_each: usize) -> Vec<(usize, u64)> {
        let (slow_readers, now) = (SlowReaders::default(), Instant::now() + Duration::from_secs(1000));
        for (owner, seconds) in stalled {
            let since = now - Duration::from_secs(*seconds);
            slow_readers.0.borrow_mut().insert(Entry {
                owner: *owner,
                since,
                waker: Waker::noop().clone(),
                is_cut: false,
            });
        }
        slow_readers.sweep(max, max_each, now);
        slow_readers
            .0
            .borrow()
            .iter()
            .filter(|(_, entry)| entry.is_cut)
            .map(|(key, _)| stalled[key])
            .collect()
    }

    #[test]
    fn the_connection_with_the_most_loses_its_oldest() {
        let stalled = [(1, 900), (2, 5), (2, 6), (2, 7), (2, 0), (3, 0)];
        assert_eq!(cut(&stalled, 4, 3), []);
        assert_eq!(cut(&stalled, 4, 2), [(2, 7)]);
        assert_eq!(cut(&stalled, 2, 9), [(2, 6), (2, 7)]);
        assert_eq!(cut(&stalled, 1, 9), [(2, 5), (2, 6), (2, 7)]);
    }
}
