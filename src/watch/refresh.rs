//! Keeps a quiet watch's cursor high enough for every other backend to accept it.
//!
//! An apiserver answers 410 to any version from before its cache started, even if nothing has changed
//! since. A quiet watch's cursor is as old as its last bookmark, so after one server restarts, such a
//! watch could not move there when the next one does.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::cursor::{Cursor, Resume};
use super::session::Watch;
use super::warm::LookupError;
use crate::kube::version::ResourceVersion;
use crate::kube::watch::WatchRequest;
use crate::upstream::BackendHandle;

/// It never ends a watch: a cursor that stays stale costs a relist at worst, and only after a failure.
#[derive(Default)]
pub struct Refresher {
    /// The roster's `joins` that has been seen to.
    joins: Option<u64>,
    rounds_left: u8,
    round: Option<Pin<Box<dyn Future<Output = Outcome>>>>,
}

enum Outcome {
    /// The cursor is high enough, or as high as it can be made.
    Fresh,
    /// No event lies between the cursor that the round began with and `version`.
    Advanced { version: ResourceVersion, enough: bool },
    /// An event came first, or something failed.
    Stale,
}

impl Refresher {
    /// Call it when the roster may have changed.
    pub(super) fn review(&mut self, watch: &Watch) {
        let snapshot = watch.watches.view.snapshot();
        // Events are served from etcd, where an old version works until the next compaction.
        if snapshot.config.watches.refresh
            && !watch.resource().is_events()
            && self.joins != Some(snapshot.joins)
        {
            (self.joins, self.rounds_left) = (Some(snapshot.joins), ROUNDS);
        }
    }

    /// A round that is not being polled could sit on a lock that others are waiting for.
    pub(super) fn interrupt(&mut self) {
        self.rounds_left = (self.rounds_left + u8::from(self.round.take().is_some())).min(ROUNDS);
    }

    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        watch: &Rc<Watch>,
        target: &Rc<BackendHandle>,
        cursor: &mut Cursor,
    ) {
        loop {
            if self.round.is_none() {
                let (1.., Ok(Resume::After(from))) = (self.rounds_left, cursor.resume()) else { return };
                // Later rounds wait longer, which gives a failing call some 20 s to come right.
                let pause = Duration::from_millis(100) * u32::from(ROUNDS - self.rounds_left).pow(2);
                self.rounds_left -= 1;
                self.round = Some(Box::pin(round(watch.clone(), target.clone(), from, pause)));
            }
            let Some(Poll::Ready(outcome)) = self.round.as_mut().map(|round| round.as_mut().poll(cx)) else {
                return;
            };
            self.round = None;
            if let (Outcome::Advanced { version, .. }, Ok(Resume::After(_))) = (&outcome, cursor.resume()) {
                cursor.adopt(*version);
            }
            // A join during the round has set the count back, and calls for a round of its own.
            if matches!(outcome, Outcome::Fresh | Outcome::Advanced { enough: true, .. })
                && self.rounds_left < ROUNDS
            {
                self.rounds_left = 0;
            }
        }
    }
}

/// When a backend joins, every quiet watch waits in one of these for its turn, so its calls are boxed.
async fn round(
    watch: Rc<Watch>,
    own: Rc<BackendHandle>,
    cursor: ResourceVersion,
    pause: Duration,
) -> Outcome {
    if !pause.is_zero() {
        sleep(pause).await;
    }
    let (floor, untold) = highest_floor(&watch, &own).await;
    match untold {
        None if cursor >= floor => return Outcome::Fresh,
        Some(LookupError::Transient) if cursor >= floor => return Outcome::Stale,
        // With no way to list, the next best is to wait for etcd to report its progress by itself.
        Some(LookupError::Permanent) => sleep(ETCD_PROGRESS).await,
        // A bookmark is only as new as the cache that sends it.
        _ => drop(watch.current_version(&own, floor).await),
    }
    let turn = own.refreshes.borrow_mut().reserve(Instant::now());
    sleep(turn).await;
    let path = WatchRequest::refresh_target(&watch.call.head.uri, cursor);
    let bookmark = timeout(Duration::from_secs(5), Box::pin(watch.first_bookmark(&own, &path)))
        .await
        .unwrap_or(Err(LookupError::Transient));
    let result = if bookmark.is_ok_and(|version| version >= floor) { "fresh" } else { "stale" };
    watch.call.client.metrics().watch_refreshes.with_label_values(&[result]).inc();
    match bookmark {
        Ok(version) => {
            Outcome::Advanced { version, enough: untold != Some(LookupError::Transient) && version >= floor }
        }
        Err(LookupError::Transient) => Outcome::Stale,
        Err(LookupError::Permanent) => Outcome::Fresh,
    }
}

/// Warms the other backends where need be. It also says why one of them has not told its floor.
async fn highest_floor(watch: &Watch, own: &BackendHandle) -> (ResourceVersion, Option<LookupError>) {
    let (mut highest, mut untold, resource) = (ResourceVersion(0), None, watch.resource());
    for other in watch.watches.router.eligible(&watch.call) {
        // A built-in cache that has run since before the gateway started is taken to be old enough.
        if other.backend.id == own.backend.id || (resource.is_built_in() && other.state().joined.is_none()) {
            continue;
        }
        let cache = other.state().caches.of(&resource);
        let floor = match cache.floor() {
            Some(known) => Ok(known),
            None => watch
                .current_version(&other, ResourceVersion(0))
                .await
                .map(|listed| cache.assume_floor(listed)),
        };
        highest = highest.max(floor.unwrap_or(highest));
        untold = untold.or(floor.err());
    }
    (highest, untold)
}

/// A little more than kubeadm's interval.
const ETCD_PROGRESS: Duration = Duration::from_secs(6);
const ROUNDS: u8 = 9;
