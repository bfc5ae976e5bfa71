//! The life of a watch once it is open.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use tokio::time::{Instant, Sleep, sleep_until};

use super::cursor::{Cursor, Step, Unresumable};
use super::ending::Outlet;
use super::refresh::Refresher;
use super::registry::{Mail, Registration};
use super::session::Watch;
use super::stream::{Item, Stream};
use crate::downstream::Stall;
use crate::io::Sink;
use crate::kube::watch::{Event, EventKind};
use crate::telemetry::Record;

pub struct Relay {
    pub(super) watch: Rc<Watch>,
    pub(super) cursor: Cursor,
    pub(super) outlet: Outlet,
    pub(super) registration: Registration,
    pub(super) refresher: Refresher,
    pub(super) leg: Leg,
    /// When a draining gateway ends this watch.
    pub(super) end_at: Option<Instant>,
    /// Streams in a row that have ended soon after they were opened.
    pub(super) short_streams: u8,
}

/// What has happened on the current stream.
#[derive(Default)]
pub(super) struct Leg {
    pub resumed: bool,
    pub had_event: bool,
    /// Present while the client has no room.
    stall: Option<Stall>,
    /// When it last had none for long.
    slow_at: Option<Instant>,
    /// Planned moves away from it that have failed, and when to try the next.
    pub failed_moves: u8,
    pub retry_at: Option<Instant>,
    /// Cleared by any data. A drain sets it to listen for silence, and counts how often.
    pub silent: bool,
    pub listens: u8,
}

/// What stops the flow of events.
pub(super) enum Interruption {
    Mail(Mail),
    Timer,
    ClientLeft,
    Ended,
    Broken,
    /// A 410 before any event. Another backend may have the history.
    Expired(Bytes),
    Rewound,
}

impl Relay {
    pub(super) fn new(watch: Rc<Watch>, cursor: Cursor, stream: &Stream, sink: Sink, record: Record) -> Self {
        Self {
            registration: watch.watches.registry.register(stream.load.handle.backend.id),
            watch,
            cursor,
            outlet: Outlet::new(sink, record),
            refresher: Refresher::default(),
            leg: Leg::default(),
            end_at: None,
            short_streams: 0,
        }
    }

    /// A watch spends its life in this future, so all that is rare is boxed.
    #[expect(clippy::manual_async_fn, reason = "an async fn would hold room for its arguments twice")]
    pub fn run(mut self, mut stream: Stream) -> impl Future<Output = ()> {
        async move {
            let mut timer = pin!(sleep_until(self.next_alarm()));
            let ending = loop {
                let interruption = poll_fn(|cx| self.poll_events(cx, &mut stream, timer.as_mut())).await;
                match self.recover(interruption, stream).await {
                    Ok(next) => stream = next,
                    Err(ending) => break ending,
                }
                timer.as_mut().reset(self.next_alarm());
            };
            Box::pin(self.outlet.end(ending, &self.watch, &self.cursor)).await;
        }
    }

    /// The first stream has the client's own timeout, and the apiserver is left to end it.
    pub(super) fn last_moment(&self) -> Instant {
        let backend_ends_it = !self.leg.resumed && self.watch.request.timeout().is_some();
        self.watch.deadline + if backend_ends_it { GRACE } else { Duration::ZERO }
    }

    fn next_alarm(&self) -> Instant {
        [self.end_at, self.leg.retry_at].into_iter().flatten().fold(self.last_moment(), Instant::min)
    }

    fn poll_events(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut Stream,
        timer: Pin<&mut Sleep>,
    ) -> Poll<Interruption> {
        if self.outlet.sink.poll_closed(cx).is_ready() {
            return Poll::Ready(Interruption::ClientLeft);
        }
        if let Poll::Ready(interruption) = self.poll_stream(cx, stream) {
            return Poll::Ready(interruption);
        }
        if let Poll::Ready(mail) = self.registration.poll_mail(cx) {
            return Poll::Ready(Interruption::Mail(mail));
        }
        self.refresher.poll(cx, &self.watch, &stream.load.handle, &mut self.cursor);
        timer.poll(cx).map(|()| Interruption::Timer)
    }

    fn poll_stream(&mut self, cx: &mut Context<'_>, stream: &mut Stream) -> Poll<Interruption> {
        loop {
            let client = &self.watch.call.client;
            let blocked_since = self.leg.stall.as_ref().map(Stall::since);
            if ready!(client.poll_room(cx, &mut self.outlet.sink, &mut self.leg.stall)).is_err() {
                return Poll::Ready(Interruption::ClientLeft);
            }
            if blocked_since.is_some_and(|since| since.elapsed() > SLOW) {
                self.leg.slow_at = Some(Instant::now());
            }
            let item = ready!(stream.poll_item(cx));
            self.leg.silent = false;
            match item {
                Item::Event(frame) => {
                    if let Some(interruption) = self.pass_on(frame, stream) {
                        return Poll::Ready(interruption);
                    }
                }
                Item::Filler(bytes) => self.outlet.send_filler(bytes),
                Item::Fragment { bytes, last } => {
                    self.cursor.skip();
                    (self.leg.had_event, self.outlet.mid_event) = (true, !last);
                    self.outlet.send_event(bytes, self.watch.encoding.filter(|_| last));
                }
                Item::Raw(bytes) => {
                    self.cursor.give_up(Unresumable::Unparsed);
                    self.outlet.mid_event = true;
                    self.outlet.send(bytes);
                }
                Item::End => return Poll::Ready(Interruption::Ended),
                Item::Broken => return Poll::Ready(Interruption::Broken),
            }
        }
    }

    fn pass_on(&mut self, frame: Bytes, stream: &Stream) -> Option<Interruption> {
        let watch = &*self.watch;
        let is_first = !std::mem::replace(&mut self.leg.had_event, true);
        let Some(event) = watch.encoding.and_then(|encoding| Event::parse(encoding, &frame)) else {
            self.cursor.give_up(Unresumable::Unparsed);
            self.outlet.send_event(frame, watch.encoding);
            return None;
        };
        if event.kind == EventKind::Error {
            let expired = watch
                .error_in(&frame, &stream.load.handle)
                .is_some_and(|status| status.code == StatusCode::GONE);
            if expired && is_first && self.cursor.resume().is_ok() {
                return Some(Interruption::Expired(frame));
            }
        } else {
            watch.learn_type(&event);
        }
        match self.cursor.advance(&event) {
            Step::Rewound => return Some(Interruption::Rewound),
            Step::Drop => {}
            Step::Forward if event.kind == EventKind::Bookmark && stream.hides_bookmarks => {}
            Step::Forward => self.outlet.send_event(frame, watch.encoding),
        }
        None
    }
}

impl Leg {
    /// An end that the client's slowness caused arrives right behind the events that were waiting.
    pub fn client_was_slow(&self) -> bool {
        self.slow_at.is_some_and(|at| at.elapsed() < Duration::from_secs(2))
    }

    pub fn is_silent(&self) -> bool {
        self.silent && self.stall.is_none()
    }

    pub fn resumed() -> Self {
        Self { resumed: true, ..Self::default() }
    }
}

/// How long after its timeout an apiserver may end a watch. Priority and Fairness may have queued it.
const GRACE: Duration = Duration::from_secs(20);
/// An apiserver ends the watch of a reader that keeps it waiting about this long.
const SLOW: Duration = Duration::from_millis(100);

#[cfg(test)]
mod tests {
    use super::*;

    /// With tokio's own 104 bytes, the next step up is 896. The largest cluster has 100,000 of these.
    #[test]
    fn an_open_watch_fits_a_task_of_768_bytes() {
        fn size<F>(_: fn(Relay, Stream) -> F) -> usize {
            size_of::<F>()
        }
        assert!(size(Relay::run) <= 768 - 104, "{}", size(Relay::run));
    }
}
