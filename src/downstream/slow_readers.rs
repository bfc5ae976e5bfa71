//! Limits the number of responses that wait for clients that have stopped reading.
//!
//! Each such response holds up to one backend stream window and one send buffer of memory. There is no timeout, because
//! `kubectl logs -f | less` may pause for hours. When there are too many, the connection that has the most loses its
//! oldest.

use std::cell::RefCell;
use std::collections::HashMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use slab::Slab;
use tokio::time::Instant;

use crate::io::{Broken, Sink};
use crate::limits::{CountGuard, Counter};

pub struct SlowReaders {
    entries: Rc<RefCell<Slab<Entry>>>,
    /// Counts the entries of all clusters on this worker.
    total: Counter,
}

struct Entry {
    /// The id of the client connection.
    owner: usize,
    since: Instant,
    waker: Waker,
    is_cut: bool,
    _counted: CountGuard,
}

/// Registers one response as stalled until it is dropped.
pub struct Stall {
    entries: Rc<RefCell<Slab<Entry>>>,
    key: usize,
}

impl SlowReaders {
    pub fn new(total: Counter) -> Self {
        Self { entries: Rc::default(), total }
    }

    pub fn len(&self) -> usize {
        self.entries.borrow().len()
    }

    /// Calls `Sink::poll_ready`, and records the wait in `stall`. It also fails if `sweep` has cut the response off.
    pub fn poll_room(
        &self,
        cx: &mut Context<'_>,
        sink: &mut Sink,
        owner: usize,
        stall: &mut Option<Stall>,
    ) -> Poll<Result<(), Broken>> {
        self.note(sink.poll_ready(cx), cx, owner, stall)
    }

    /// Waits until a complete body has been written, and aborts the response if `sweep` cuts it off first.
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
            (Poll::Pending, Some(stall)) if self.entries.borrow()[stall.key].is_cut => {
                return Poll::Ready(Err(Broken));
            }
            (Poll::Pending, Some(_)) => {}
            (Poll::Pending, None) => {
                let entry = Entry {
                    owner,
                    since: Instant::now(),
                    waker: cx.waker().clone(),
                    is_cut: false,
                    _counted: self.total.increment(),
                };
                *stall = Some(Stall {
                    key: self.entries.borrow_mut().insert(entry),
                    entries: self.entries.clone(),
                });
            }
        }
        room
    }

    /// Cuts off stalled responses until at most `max` remain in total and `max_each` on any connection. Returns how
    /// many it has cut off.
    pub fn sweep(&self, max: usize, max_each: usize, now: Instant) -> usize {
        let mut entries = self.entries.borrow_mut();
        if entries.len() <= max.min(max_each) {
            return 0;
        }
        let mut by_owner: HashMap<usize, Vec<&mut Entry>> = HashMap::new();
        for (_, entry) in
            entries.iter_mut().filter(|(_, entry)| !entry.is_cut && now - entry.since >= STALLED_AFTER)
        {
            by_owner.entry(entry.owner).or_default().push(entry);
        }
        // An entry's rank is the number of newer entries on its connection. The highest ranks are cut off first.
        let mut ranked = Vec::new();
        for mut owned in by_owner.into_values() {
            owned.sort_by_key(|entry| std::cmp::Reverse(entry.since));
            ranked.extend(owned.into_iter().enumerate());
        }
        // Within a rank the newest is cut off first, so that a flood of new stalls cannot evict a reader that paused
        // earlier.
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

/// A response counts as stalled after this long. Any progress restarts the clock, so a slow link is not a stall.
const STALLED_AFTER: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns those of the `(owner, seconds stalled)` pairs that are cut off.
    fn cut(stalled: &[(usize, u64)], max: usize, max_each: usize) -> Vec<(usize, u64)> {
        let (slow_readers, now) =
            (SlowReaders::new(Counter::default()), Instant::now() + Duration::from_secs(1000));
        for (owner, seconds) in stalled {
            let since = now - Duration::from_secs(*seconds);
            slow_readers.entries.borrow_mut().insert(Entry {
                owner: *owner,
                since,
                waker: Waker::noop().clone(),
                is_cut: false,
                _counted: slow_readers.total.increment(),
            });
        }
        slow_readers.sweep(max, max_each, now);
        slow_readers
            .entries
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
