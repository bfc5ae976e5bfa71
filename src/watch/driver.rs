//! Feeds a watch's machine with what happens, and carries its actions out. No decision is made here.

use std::cell::OnceCell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use http::header;
use tokio::task::spawn_local;
use tokio::time::{Instant, Sleep, sleep_until};

use super::attempt::Opened;
use super::client_stream::ClientStream;
use super::initial_events::InitialEvents;
use super::machine::Finding;
use super::registry::{Command, Registration};
use super::session::{Watch, hash};
use super::stream::{Item, SharedEvents, Stream};
use super::watch_view::WatchView;
use super::watches::Watches;
use super::{attempt, lookup};
use crate::cluster::Watcher;
use crate::downstream::{Call, Responder};
use crate::kube::responses;
use crate::kube::watch::{Encoding, Event, EventKind, Start, WatchRequest};
use crate::policy::Listed;
use crate::upstream::{BackendResponse, InFlightGuard};
use crate::watch::machine::{
    Action, Actions, Attempt, AttemptError, Ending, FirstItem, Input, LookupError, Machine, MoveReason,
    Unresumable, WatchSpec,
};

/// A watch whose first request has been answered with 200.
pub struct OpenedWatch {
    pub call: Call,
    pub request: WatchRequest,
    pub started: Instant,
    pub response: BackendResponse,
    pub in_flight: InFlightGuard,
    /// Whether the request asked for bookmarks that the client does not want.
    pub added_bookmarks: bool,
    /// With these, the response is that of a watch from the version at which they end.
    pub shared_events: Option<SharedEvents>,
}

struct Driver {
    watch: Rc<Watch>,
    machine: Machine,
    client: ClientStream,
    stream: Option<Stream>,
    /// Tells the comparison of backends which events the stream's backend has delivered.
    watcher: Option<Watcher>,
    /// The attempt or the lookup. It is polled for as long as it exists, because it may hold a turn in a queue that
    /// other watches wait in.
    task: Option<LocalBoxFuture<'static, TaskOutput>>,
    initial_events: Option<Box<InitialEvents>>,
    registration: Registration,
}

enum TaskOutput {
    Attempt(Result<Opened, AttemptError>),
    Lookup(Result<Finding, LookupError>),
}

/// An error ends the watch.
type Flow<T> = Result<T, Ending>;

/// Sends the response's head to the client, and leaves the rest to a task of its own.
pub fn relay_watch(watches: Rc<Watches>, opened: OpenedWatch, responder: Responder) {
    let OpenedWatch { mut call, request, started, response, in_flight, added_bookmarks, shared_events } =
        opened;
    let BackendResponse { mut head, body } = response;
    head.headers.remove(header::CONTENT_LENGTH);
    let encoding = Encoding::of(&head.headers);
    let is_compressed = encoding.is_some() && head.headers.contains_key(header::CONTENT_ENCODING);
    let is_aggregated = responses::is_aggregated(&call.info, &head.headers);
    let unresumable = match encoding {
        None => Some(Unresumable::Unparsed),
        Some(_) => is_aggregated.then_some(Unresumable::Aggregated),
    };
    let content_type = hash(head.headers.get(header::CONTENT_TYPE));
    let priority_level = hash(head.headers.get(responses::PRIORITY_LEVEL));
    let (Some(sink), mut record) = responder.begin(&call, &in_flight.handle.series, head, false) else {
        return;
    };

    let resource = call.info.resource().unwrap_or_default();
    let random_timeout = || RANDOM_TIMEOUT_BASE.mul_f32(1.0 + fastrand::f32());
    let spec = WatchSpec {
        backend: in_flight.handle.backend.id,
        start: request.start,
        scope: request.scope(&call.head.uri, &resource),
        is_of_events: resource.is_events(),
        is_built_in: resource.is_built_in(),
        unresumable,
        wants_bookmarks: request.bookmarks,
        adds_bookmarks: added_bookmarks,
        has_shared_events: shared_events.is_some(),
        starts_on_bulk_lane: WatchRequest::lists_a_collection(&call.head.uri, &resource),
        has_timeout: request.timeout().is_some(),
        deadline: started + request.timeout().unwrap_or_else(random_timeout),
        jitter: fastrand::u8(..),
    };
    // The end of the initial events cannot be seen in a format that the gateway does not parse.
    let start = if encoding.is_some() { request.start } else { Start::InitialEvents };
    let is_apiserver_listing = record.meter.is_listing() && shared_events.is_none();
    let initial_events = is_apiserver_listing.then(|| InitialEvents::new(start, Instant::now()));
    if shared_events.is_some() {
        record.meter.stop_clock(Instant::now());
    }
    call.head.detach(&call.client);
    let release = in_flight.handle.state().release();
    let watch = Rc::new(Watch {
        watches,
        call,
        request,
        content_type,
        encoding,
        release,
        priority_level,
        object_type: OnceCell::new(),
    });
    let mut stream = Stream::new(encoding, &watch.call.client.event_quota, body, in_flight);
    match shared_events {
        Some(events) => stream.begin_with(events),
        None if is_compressed => stream.inflate(),
        None => {}
    }
    let view = WatchView { watch: &watch, stream: Some(&stream), is_client_blocked: false };
    let driver = Driver {
        machine: Machine::new(spec, &view, Instant::now()),
        client: ClientStream::new(sink, record, started, request.table && encoding.is_some(), is_compressed),
        watcher: (!is_aggregated).then(|| watcher_of(&watch, &stream)),
        stream: Some(stream),
        task: None,
        initial_events,
        registration: watch.watches.registry.register(spec.backend),
        watch,
    };
    spawn_local(driver.run());
}

fn watcher_of(watch: &Watch, stream: &Stream) -> Watcher {
    Watcher::new(stream.in_flight.handle.state().caches.of(&watch.resource()))
}

impl Driver {
    /// A watch spends its life in this future, so all that is rare is boxed.
    #[expect(clippy::manual_async_fn, reason = "an async fn would hold room for its argument twice")]
    fn run(mut self) -> impl Future<Output = ()> {
        async move {
            let mut timer = pin!(sleep_until(self.machine.deadline()));
            let ending = poll_fn(|cx| self.poll(cx, timer.as_mut())).await;
            self.end(ending);
        }
    }

    /// The client may be slow to take the end, and only its side is kept for that long.
    fn end(mut self, Ending { reason, finish }: Ending) {
        self.end_initial_events(false);
        let Self { watch, machine, client, .. } = self;
        watch.call.client.metrics().watch_ends.with_label_values(&[reason.as_str()]).inc();
        let deadline = machine.deadline();
        spawn_local(async move { client.end(finish, &watch, deadline).await });
    }

    fn poll(&mut self, cx: &mut Context<'_>, mut timer: Pin<&mut Sleep>) -> Poll<Ending> {
        loop {
            let read = self.read_stream(cx);
            self.client.flush();
            let is_reading = !self.client.is_blocked();
            if self.initial_events.as_mut().is_some_and(|events| is_reading && events.poll_silent(cx)) {
                self.end_initial_events(false);
            }
            match read.and_then(|()| self.take_one_input(cx, timer.as_mut())) {
                Ok(true) => {}
                Ok(false) => return Poll::Pending,
                Err(ending) => return Poll::Ready(ending),
            }
        }
    }

    /// Relays until the backend has no more, or the client has no room.
    fn read_stream(&mut self, cx: &mut Context<'_>) -> Flow<()> {
        if self.client.has_left(cx) {
            return self.step(Input::ClientLeft, Instant::now());
        }
        let now = Instant::now();
        while self.stream.is_some() {
            let room = self.client.poll_room(cx, &self.watch.call.client);
            if self.initial_events.is_some() {
                self.client.record.meter.set_client_ready(room.is_ready());
            }
            match room {
                Poll::Pending => break,
                Poll::Ready(Err(_)) => self.step(Input::ClientLeft, now)?,
                Poll::Ready(Ok(Some(waited))) => self.step(Input::ClientUnblocked { waited }, now)?,
                Poll::Ready(Ok(None)) => {}
            }
            let Some(Poll::Ready(item)) = self.stream.as_mut().map(|stream| stream.poll_item(cx)) else {
                break;
            };
            self.relay(item, now)?;
        }
        Ok(())
    }

    fn relay(&mut self, item: Item, now: Instant) -> Flow<()> {
        let (bytes, ends_event, actions) = match item {
            Item::Event(frame) => {
                let event = self.watch.parse(&frame);
                match (&event, &self.stream) {
                    (Some(event), Some(stream)) if event.kind == EventKind::Error => {
                        drop(self.watch.read_error(event, &stream.in_flight.handle))
                    }
                    (Some(event), _) => self.watch.learn_type(event),
                    (None, _) => {}
                }
                let is_live =
                    |event: &Event<'_>| matches!(event.kind, EventKind::Modified | EventKind::Deleted);
                if self.initial_events.is_some() && event.as_ref().is_some_and(is_live) {
                    self.end_initial_events(false);
                }
                let is_change = event
                    .as_ref()
                    .is_some_and(|event| !matches!(event.kind, EventKind::Bookmark | EventKind::Error));
                let (cursor, input) = (
                    self.machine.cursor(),
                    event.map_or(Input::Unreadable { is_whole_event: true }, |event| Input::Event {
                        event,
                        frame: &frame,
                    }),
                );
                let actions = self.decide(input, now);
                // A cursor that a change has raised is that change's version. A bookmark's may belong to no event.
                if let (Some(watcher), Some(version)) = (&self.watcher, self.machine.cursor())
                    && is_change
                    && Some(version) > cursor
                {
                    watcher.note_event(version);
                }
                (frame, true, actions)
            }
            Item::Fragment { bytes, last } => {
                (bytes, last, self.decide(Input::Fragment { is_last: last }, now))
            }
            Item::Raw(bytes) => (bytes, false, self.decide(Input::Unreadable { is_whole_event: false }, now)),
            Item::Filler(bytes) => {
                self.client.send_filler(bytes);
                return Ok(());
            }
            Item::End => return self.step(Input::StreamEnded, now),
            Item::Broken => return self.step(Input::StreamBroken, now),
        };
        if let Some(events) = &mut self.initial_events {
            events.add(bytes.len(), now);
        }
        match actions.first() {
            Some(Action::Forward) => self.client.send(bytes, self.watch.encoding.filter(|_| ends_event)),
            _ => self.client.skip(&bytes),
        }
        self.carry_out(actions, None)
    }

    /// Returns whether there was an input.
    fn take_one_input(&mut self, cx: &mut Context<'_>, mut timer: Pin<&mut Sleep>) -> Flow<bool> {
        let input = if let Poll::Ready(command) = self.registration.poll_command(cx) {
            match command {
                Command::Drain(at) => Input::GatewayDraining(at),
                Command::End => Input::GatewayExiting,
                Command::ClusterChanged if self.watch.is_blocked() => Input::Blocked,
                Command::ClusterChanged => Input::ClusterChanged,
                Command::Rebalance => Input::Rebalance,
            }
        } else if let Some(Poll::Ready(output)) = self.task.as_mut().map(|task| task.as_mut().poll(cx)) {
            self.drop_task();
            match output {
                TaskOutput::Attempt(Ok(opened)) => return self.on_attempt_opened(opened).map(|()| true),
                TaskOutput::Attempt(Err(error)) => Input::AttemptFailed(error),
                TaskOutput::Lookup(result) => Input::LookupDone(result),
            }
        } else {
            let Some(alarm) = self.machine.alarm() else { return Ok(false) };
            if timer.deadline() != alarm {
                timer.as_mut().reset(alarm);
            }
            match timer.poll(cx) {
                Poll::Ready(()) => Input::Alarm,
                Poll::Pending => return Ok(false),
            }
        };
        self.step(input, Instant::now()).map(|()| true)
    }

    fn on_attempt_opened(&mut self, Opened { stream, first }: Opened) -> Flow<()> {
        let first_item = match &first {
            None => FirstItem::Silence,
            Some(Item::Event(frame)) => {
                self.watch.parse(frame).map_or(FirstItem::Unreadable, FirstItem::Event)
            }
            Some(_) => FirstItem::Unreadable,
        };
        let now = Instant::now();
        let actions = self.decide(Input::AttemptOpened(first_item), now);
        let is_accepted = actions.iter().any(|action| matches!(action, Action::Switch(_)));
        self.carry_out(actions, Some(stream))?;
        match first {
            Some(item) if is_accepted && self.stream.is_some() => self.relay(item, now),
            _ => Ok(()),
        }
    }

    fn step(&mut self, input: Input<'_>, now: Instant) -> Flow<()> {
        let actions = self.decide(input, now);
        self.carry_out(actions, None)
    }

    fn decide(&mut self, input: Input<'_>, now: Instant) -> Actions {
        let view = WatchView {
            watch: &self.watch,
            stream: self.stream.as_ref(),
            is_client_blocked: self.client.is_blocked(),
        };
        self.machine.step(input, &view, now)
    }

    /// `opened` is the stream that an attempt has just opened.
    fn carry_out(&mut self, actions: Actions, mut opened: Option<Stream>) -> Flow<()> {
        for action in actions {
            match action {
                // `relay` has sent the bytes, which come before any other action.
                Action::Forward => {}
                Action::InitialEventsDone => self.end_initial_events(true),
                Action::CloseStream => self.set_stream(None),
                Action::Open(attempt) => self.open(attempt),
                Action::CancelTask => self.drop_task(),
                Action::Switch(reason) => {
                    self.set_stream(opened.take());
                    self.report_move(reason);
                }
                Action::StartLookup { lookup, cursor, delay } => {
                    let own = self.stream.as_ref().map(|stream| stream.in_flight.handle.clone());
                    let run = |own| {
                        lookup::run(self.watch.clone(), own, lookup, cursor, delay).map(TaskOutput::Lookup)
                    };
                    self.task = own.map(|own| run(own).boxed_local());
                }
                Action::End(ending) => return Err(ending),
            }
        }
        Ok(())
    }

    /// `is_whole` says that their end has been seen, and is not only inferred.
    fn end_initial_events(&mut self, is_whole: bool) {
        let events = self.initial_events.take();
        self.watch
            .call
            .listing_done(Listed { bytes: events.as_ref().map_or(0, |events| events.bytes), is_whole });
        if let Some(events) = events {
            self.client.record.meter.stop_clock(events.last_data);
        }
    }

    /// The watch counts against its target from now on, so that later picks see the new load.
    fn open(&mut self, attempt: Attempt) {
        if let Some(stream) = &mut self.stream {
            stream.in_flight.stop_counting();
        }
        let view = WatchView { watch: &self.watch, stream: None, is_client_blocked: false };
        self.task = Some(match view.handle(attempt.backend).map(InFlightGuard::watch) {
            Some(in_flight) => attempt::open(self.watch.clone(), in_flight, attempt, self.machine.deadline())
                .map(TaskOutput::Attempt)
                .boxed_local(),
            None => std::future::ready(TaskOutput::Attempt(Err(AttemptError::NoAnswer))).boxed_local(),
        });
    }

    /// The watch counts against its own backend again, which undoes what `open` did.
    fn drop_task(&mut self) {
        self.task = None;
        if let Some(stream) = &mut self.stream {
            stream.in_flight = InFlightGuard::watch(stream.in_flight.handle.clone());
        }
    }

    fn set_stream(&mut self, stream: Option<Stream>) {
        self.client.stream_closed();
        self.registration.set_backend(stream.as_ref().map(|stream| stream.in_flight.handle.backend.id));
        self.watcher = stream.as_ref().map(|stream| watcher_of(&self.watch, stream));
        self.stream = stream;
    }

    fn report_move(&mut self, reason: MoveReason) {
        let (Some(stream), call) = (&self.stream, &self.watch.call) else { return };
        if reason != MoveReason::LaneChange {
            let handle = &stream.in_flight.handle;
            call.client.metrics().watch_moves.with_label_values(&[reason.as_str()]).inc();
            tracing::debug!(
                cluster = self.watch.call.client.metrics().cluster(),
                path = call.info.path(),
                to = &*handle.backend.name,
                reason = reason.as_str(),
                "watch moved"
            );
            self.client.record.moved(&handle.series, &call.info);
        }
    }
}

/// An apiserver's default timeout for a watch is a random 30 to 60 minutes. Moves never extend it.
const RANDOM_TIMEOUT_BASE: Duration = Duration::from_mins(30);

#[cfg(test)]
mod tests {
    use super::*;

    /// tokio adds 104 bytes for the task, and 96 for a timer, which is larger in tests. The allocator's next size is 896, and a
    /// cluster of 15,000 nodes has 300,000 of these.
    #[test]
    fn an_open_watch_fits_a_task_of_768_bytes() {
        fn size<F>(_: fn(Driver) -> F) -> usize {
            size_of::<F>()
        }
        let own = size(Driver::run) - size_of::<Sleep>();
        assert!(own <= 768 - 104 - 96, "{own}");
    }
}
