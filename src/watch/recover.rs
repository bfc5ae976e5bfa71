//! What a watch does when its flow of events stops: stay, move or end.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep_until};

use super::cursor::{Resume, Unresumable};
use super::ending::Ending;
use super::refresh::Refresher;
use super::registry::Mail;
use super::relay::{Interruption, Leg, Relay};
use super::search::{NotFound, Search};
use super::session::Watch;
use super::stream::Stream;
use crate::cluster::{Abandon, Condition, DialError};
use crate::config::Mode;
use crate::routing::PickConstraints;
use crate::upstream::InFlightGuard;

type Recovery<'a> = Pin<Box<dyn Future<Output = Result<Stream, Ending>> + 'a>>;

impl Relay {
    /// Returns the stream to go on with, which may be the same one. A third of a cluster's watches come here
    /// at once, so each way is boxed by itself, and takes no more memory than it needs.
    pub(super) fn recover(&mut self, interruption: Interruption, stream: Stream) -> Recovery<'_> {
        match interruption {
            Interruption::ClientLeft => at_once(Err(Ending::ClientLeft)),
            Interruption::Rewound => at_once(Err(Ending::Forced("rewound"))),
            Interruption::Timer => self.review(Mail::default(), stream),
            Interruption::Mail(mail) => self.review(mail, stream),
            Interruption::Broken => self.fail_over(stream, "broken"),
            Interruption::Ended => Box::pin(self.after_early_end(stream)),
            Interruption::Expired(event) => Box::pin(self.after_410(stream, event)),
        }
    }

    fn review(&mut self, mail: Mail, stream: Stream) -> Recovery<'_> {
        let now = Instant::now();
        self.end_at = self.end_at.or(mail.end_at);
        if now >= self.last_moment() {
            self.outlet.send_bookmark(&self.watch, &self.cursor);
            return at_once(Err(Ending::Natural("timeout")));
        }
        if self.end_at.is_some_and(|end| now >= end)
            && let Err(ending) = self.drain(now, &stream)
        {
            return at_once(Err(ending));
        }
        self.refresher.review(&self.watch);
        self.leg.retry_at.take_if(|retry| now >= *retry);
        let may_stay = stream.load.handle.state().keeps_its_watches();
        match may_stay {
            false => self.evacuate(stream),
            true if mail.rebalance => Box::pin(self.rebalance(stream)),
            true => at_once(Ok(stream)),
        }
    }

    /// Where a clean end might lose something, a moment of silence from a healthy backend has to show
    /// first that it would not.
    fn drain(&mut self, now: Instant, stream: &Stream) -> Result<(), Ending> {
        let was_silent = self.leg.is_silent() && !stream.may_be_queued() && stream.load.handle.state().usable;
        if !self.cursor.may_be_midway() || was_silent {
            return Err(Ending::Drained);
        }
        self.leg.listens += 1;
        if self.leg.listens > MAX_LISTENS {
            return Err(Ending::Forced("drain"));
        }
        (self.leg.silent, self.end_at) = (true, Some(now + LISTEN));
        Ok(())
    }

    fn evacuate(&mut self, stream: Stream) -> Recovery<'_> {
        let condition = stream.load.handle.state().condition.clone();
        // A stopping apiserver waits a minute for its watches, so they leave even with nowhere to go.
        let is_exiting = condition == Condition::Down(DialError::Refused);
        // A drain has to end too.
        let may_stay = !is_exiting && !stream.load.handle.state().drained;
        if may_stay && self.watch.watches.router.eligible(&self.watch.call).is_empty() {
            return at_once(Ok(stream));
        }
        // A reload ends nothing, so a watch that cannot leave a removed backend stays there.
        let has_to_go =
            self.leg.failed_moves >= MAX_FAILED_MOVES && stream.load.handle.state().removed.is_none();
        let is_stuck = stream.load.handle.state().abandon != Abandon::Nothing;
        if is_exiting || is_stuck || has_to_go {
            return self.fail_over(stream, "unready");
        }
        Box::pin(self.move_as_planned(stream))
    }

    /// The old stream still delivers, so there is time for a snapshot to end or a cursor to catch up.
    async fn move_as_planned(&mut self, stream: Stream) -> Result<Stream, Ending> {
        if let (Ok(resume), None) = (self.cursor.resume(), self.leg.retry_at) {
            let watch = self.watch.clone();
            let mut search = search(&watch, resume, &stream);
            let found = self.await_search(pin!(search.ask_each()), PLANNED).await?;
            if let Ok(next) = found {
                return Ok(self.switch_to(next, resume, "drained"));
            }
        }
        if self.leg.retry_at.is_none() {
            self.leg.failed_moves = self.leg.failed_moves.saturating_add(1);
            let pause = if self.leg.failed_moves > MAX_FAILED_MOVES { 30 } else { 1 };
            self.leg.retry_at = Some(Instant::now() + Duration::from_secs(pause));
        }
        Ok(stream)
    }

    /// The old stream is kept, unread, until the new one has proved itself.
    async fn rebalance(&mut self, mut stream: Stream) -> Result<Stream, Ending> {
        let (watch, own) = (self.watch.clone(), stream.load.handle.clone());
        let Ok(resume @ Resume::After(cursor)) = self.cursor.resume() else { return Ok(stream) };
        let wish = PickConstraints { excluded: &[], cursor: Some(cursor), rebalancing: true };
        let by_source = watch.watches.view.snapshot().config.balance.mode == Mode::Source;
        let is_better = |load: &InFlightGuard| {
            load.handle.backend.id != own.backend.id
                && (by_source || load.handle.backend.watch_count() < own.backend.watch_count())
        };
        let Some(load) = watch.watches.router.route(&watch.call, wish, Instant::now()).filter(is_better)
        else {
            return Ok(stream);
        };
        stream.load.stop_counting();
        let search = search(&watch, resume, &stream);
        let found = self.await_search(pin!(search.ask(load)), PLANNED).await?;
        match found {
            Ok(next) => Ok(self.switch_to(next, resume, "rebalance")),
            Err(_) => {
                stream.load = InFlightGuard::watch(own);
                Ok(stream)
            }
        }
    }

    fn fail_over(&mut self, stream: Stream, reason: &'static str) -> Recovery<'_> {
        let (watch, resume) = (self.watch.clone(), self.resume_after(&stream));
        // Only the connection may have failed, and then the watch stays where it was.
        let own = Some(stream.load.handle.clone()).filter(|own| own.state().usable);
        let Stream { release, outages, .. } = stream;
        Box::pin(async move {
            let (resume, window) = (resume?, watch.watches.view.snapshot().config.watches.resume_window);
            let mut search =
                Search { watch: &watch, resume, excluded: Vec::new(), expired: None, release, outages };
            let find = async {
                if let Some(own) = own
                    && let Ok(next) = search.ask(InFlightGuard::watch(own)).await
                {
                    return Ok(next);
                }
                search.persist().await
            };
            let found = self.await_search(pin!(find), window).await??;
            Ok(self.switch_to(found, resume, reason))
        })
    }

    /// An apiserver ends a watch early when it stops, when its cache is reset, and when the reader is slow.
    async fn after_early_end(&mut self, stream: Stream) -> Result<Stream, Ending> {
        if Instant::now() >= self.watch.deadline {
            return Err(Ending::Natural("timeout"));
        }
        // Without a timeout of the client's, the apiserver draws one from its `--min-request-timeout`, which the
        // gateway cannot know. A clean end from a healthy backend is then taken for that.
        let may_be_drawn =
            self.watch.request.timeout().is_none() && stream.opened.elapsed() >= MIN_DRAWN_TIMEOUT;
        match self.cursor.resume() {
            Err(Unresumable::Errored) => Err(Unresumable::Errored.into()),
            _ if self.leg.client_was_slow() => Err(Ending::Forced("slow_client")),
            _ if may_be_drawn && stays_healthy(&stream).await => Err(Ending::Natural("timeout")),
            Ok(_) => self.fail_over(stream, "ended").await,
            // An aggregated server may end a watch when it likes.
            Err(_) if !self.watch.resource().is_built_in() && stays_healthy(&stream).await => {
                Err(Ending::Natural("backend"))
            }
            Err(why) => Err(why.into()),
        }
    }

    /// A version that has truly expired gets its 410 after one look at each other backend.
    async fn after_410(&mut self, stream: Stream, event: Bytes) -> Result<Stream, Ending> {
        let watch = self.watch.clone();
        let Ok(resume) = self.resume_after(&stream) else { return Err(Ending::Expired(event)) };
        let excluded = vec![stream.load.handle.backend.id];
        let mut search = Search { excluded, expired: Some(event), ..search(&watch, resume, &stream) };
        drop(stream);
        let found = self.await_search(pin!(search.persist()), PLANNED).await??;
        Ok(self.switch_to(found, resume, "expired"))
    }

    /// Where to go on from, unless streams keep ending as soon as they are opened.
    fn resume_after(&mut self, stream: &Stream) -> Result<Resume, Ending> {
        self.short_streams = if stream.opened.elapsed() < SHORT { self.short_streams + 1 } else { 0 };
        if self.short_streams > MAX_SHORT_STREAMS {
            return Err(Ending::Forced("unstable"));
        }
        Ok(self.cursor.resume()?)
    }

    /// Gives a search up after `max_wait`, and the watch if its client leaves or its time is over.
    async fn await_search(
        &mut self,
        search: Pin<&mut impl Future<Output = Result<Stream, NotFound>>>,
        max_wait: Duration,
    ) -> Result<Result<Stream, NotFound>, Ending> {
        self.refresher.interrupt();
        tokio::select! {
            biased;
            () = poll_fn(|cx| self.outlet.sink.poll_closed(cx)) => Err(Ending::ClientLeft),
            () = sleep_until(self.watch.deadline) => Err(Ending::Forced("timeout")),
            found = search => Ok(found),
            () = tokio::time::sleep(max_wait) => Ok(Err(NotFound::Unavailable)),
        }
    }

    fn switch_to(&mut self, stream: Stream, resume: Resume, reason: &'static str) -> Stream {
        let backend = &stream.load.handle.backend;
        self.watch.call.client.metrics().watch_moves.with_label_values(&[reason]).inc();
        tracing::debug!(
            path = self.watch.call.info.path(),
            to = &*backend.name,
            after = if let Resume::After(version) = resume { Some(version.0) } else { None },
            reason,
            "watch moved"
        );
        self.outlet.finish_line();
        self.outlet.record.moved(&stream.load.handle.series, &self.watch.call.info);
        self.registration.moved_to(backend.id);
        self.cursor.resumed(resume);
        (self.leg, self.refresher) = (Leg::resumed(), Refresher::default());
        stream
    }
}

impl From<NotFound> for Ending {
    fn from(not_found: NotFound) -> Self {
        match not_found {
            NotFound::Expired(event) => Self::Expired(event),
            NotFound::Refused => Self::Forced("refused"),
            NotFound::Unavailable => Self::Forced("no_backend"),
        }
    }
}

/// An apiserver that has ended a watch because it is stopping soon shows that.
async fn stays_healthy(stream: &Stream) -> bool {
    tokio::time::sleep(Duration::from_millis(250)).await;
    stream.load.handle.state().keeps_its_watches()
}

fn at_once<'a>(outcome: Result<Stream, Ending>) -> Recovery<'a> {
    Box::pin(std::future::ready(outcome))
}

fn search<'a>(watch: &'a Rc<Watch>, resume: Resume, from: &Stream) -> Search<'a> {
    Search {
        watch,
        resume,
        excluded: Vec::new(),
        expired: None,
        release: from.release,
        outages: from.outages,
    }
}

/// How long a move may take when the client has another way forward.
const PLANNED: Duration = Duration::from_secs(5);
/// `--min-request-timeout` is a second at least, and the apiserver starts its clock a little before the gateway.
const MIN_DRAWN_TIMEOUT: Duration = Duration::from_millis(750);
const MAX_FAILED_MOVES: u8 = 5;
const LISTEN: Duration = Duration::from_millis(500);
const MAX_LISTENS: u8 = 3;
const SHORT: Duration = Duration::from_secs(2);
const MAX_SHORT_STREAMS: u8 = 8;
