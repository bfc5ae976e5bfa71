//! One HTTP/2 connection to a backend, and the count of its streams.

use std::cell::{Cell, OnceCell, RefCell};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use h2::{Ping, PingPong, Reason};
use http::Request;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::keep_alive::{self, KeepAlive};
use crate::auth::ProbedHeaders;
use crate::cluster::{Backend, BackendStream, DialError};
use crate::io::{Cork, Corked, FrameScanner, ReadLimiter, Sink, Source};
use crate::telemetry::GaugeGuard;
use crate::upstream::dialer::Dialer;
use crate::upstream::failure::{Failure, ResponseResult};
use crate::upstream::tuning::Tuning;

#[derive(Debug)]
pub struct Connection {
    sender: RefCell<SendRequest<Bytes>>,
    streams: Cell<usize>,
    /// The number of slots taken since the connection's task last ran.
    burst: Cell<u8>,
    /// The backend's stream limit, as of the last frame read.
    limit: Cell<usize>,
    /// Whether frames have arrived that h2 has not been given yet.
    behind: Cell<bool>,
    retired: Cell<bool>,
    used_lately: Cell<bool>,
    /// Whether bytes have arrived since `until_dead` last checked.
    received: Cell<bool>,
    probed_headers: OnceCell<Rc<ProbedHeaders>>,
    /// The number of streams that were cancelled before their response began, in the current `IDLE_PERIOD`.
    cancelled: Cell<usize>,
    /// This is notified when the connection is retired and its last stream has ended.
    done: Notify,
}

/// One of a connection's streams.
#[derive(Debug)]
pub struct StreamSlot {
    connection: Rc<Connection>,
    /// The slot's position among those taken since the connection's task last ran.
    pub place: u8,
    /// Whether a request has been sent and its answer has not begun.
    pub awaiting: bool,
}

pub struct Driver {
    h2: h2::client::Connection<Corked<BackendStream>, Bytes>,
    cork: Cork<BackendStream>,
}

pub async fn handshake(
    stream: BackendStream,
    tuning: Tuning,
) -> Result<(Rc<Connection>, Driver, PingPong), DialError> {
    if stream.get_ref().1.alpn_protocol() != Some(b"h2") {
        return Err(DialError::Tls(
            "it does not offer HTTP/2; start it without --disable-http2-serving".into(),
        ));
    }
    let (cork, stream) = Cork::new(stream, ReadLimiter::new(FrameScanner::for_server(), tuning.read_limit));
    let (sender, mut driver) = h2::client::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_header_list_size(tuning.max_header_bytes())
        .max_send_buffer_size(STREAM_WINDOW as usize)
        .max_frame_size(tuning.largest_frame)
        .header_table_size(tuning.header_table)
        .enable_push(false)
        // These two h2 protections are off, because they would close a connection that many clients share when one
        // client cancels many watches, or does not read a log of short lines.
        .max_local_error_reset_streams(None)
        .data_frame_budget(usize::MAX)
        .handshake(stream)
        .await
        .map_err(broken)?;
    let mut pings = driver.ping_pong().ok_or(DialError::Refused)?;
    // The answer to a ping comes after the backend's SETTINGS, which hold its stream limit.
    tokio::select! {
        pong = pings.ping(Ping::opaque()) => pong.map(|_| ()).map_err(broken)?,
        closed = cork.drive(&mut driver) => return Err(closed.map_or_else(broken, |()| DialError::Refused)),
    }
    let connection = Connection {
        limit: Cell::new(sender.current_max_send_streams().min(MAX_STREAMS as usize)),
        sender: RefCell::new(sender),
        streams: Cell::new(0),
        burst: Cell::new(0),
        behind: Cell::new(false),
        retired: Cell::new(false),
        used_lately: Cell::new(true),
        received: Cell::new(false),
        probed_headers: OnceCell::new(),
        cancelled: Cell::new(0),
        done: Notify::new(),
    };
    match connection.room() > 0 && !connection.is_going_away() {
        true => Ok((Rc::new(connection), Driver { h2: driver, cork }, pings)),
        false => Err(DialError::Refused),
    }
}

/// Converts the error to readable text. h2 would print a GOAWAY's data, or a rustls error, in Rust's debug format.
fn broken(error: h2::Error) -> DialError {
    DialError::Broken(match (error.reason(), error.get_io()) {
        (Some(reason), _) => reason.description().into(),
        (None, Some(error)) => error.kind().to_string(),
        (None, None) => error.to_string(),
    })
}

impl Connection {
    /// Drives the connection until it closes, is found dead, or is retired and has no streams left.
    pub async fn run(&self, driver: &mut Driver, pings: PingPong, dialer: &Dialer, ping_after: Duration) {
        let backend = &*dialer.backend;
        let _counted = GaugeGuard::new(&backend.metrics.connections);
        tokio::select! {
            biased;
            () = poll_fn(|cx| self.poll_driver(driver, backend, cx)) => {}
            () = self.done.notified() => {}
            () = self.until_dead(pings, dialer, ping_after) => {}
            () = self.retire_when_idle() => {}
        }
        if !self.retired.replace(true) {
            backend.probe_now.notify_one();
        }
    }

    pub fn is_retired(&self) -> bool {
        self.retired.get()
    }

    pub fn is_nearly_full(&self) -> bool {
        self.room() <= self.limit.get() / 20
    }

    pub fn room(&self) -> usize {
        if self.retired.get() { 0 } else { self.limit.get().saturating_sub(self.streams.get()) }
    }

    pub fn retire(&self) {
        self.retired.set(true);
        if self.streams.get() == 0 {
            self.done.notify_one();
        }
    }

    fn is_going_away(&self) -> bool {
        matches!(
            self.sender.borrow_mut().poll_ready(&mut Context::from_waker(Waker::noop())),
            Poll::Ready(Err(_))
        )
    }

    fn poll_driver(&self, driver: &mut Driver, backend: &Backend, cx: &mut Context<'_>) -> Poll<()> {
        self.burst.set(0);
        let outcome = driver.cork.poll(cx, |cx| Pin::new(&mut driver.h2).poll(cx));
        if !self.retired.get() && !matches!(outcome, Poll::Ready(Err(_))) && self.is_going_away() {
            self.retire();
            backend.metrics.goaways.inc();
            // The backend may be shutting down, so it is probed now. `/readyz` alone would never show that.
            backend.probe_now.notify_one();
        }
        if driver.cork.take_received() {
            self.received.set(true);
            backend.heartbeat.note_received();
        }
        self.behind.set(driver.cork.has_unread());
        self.limit.set(driver.h2.max_concurrent_send_streams().min(MAX_STREAMS as usize));
        outcome.map(drop)
    }

    /// Returns when this connection has gone silent. The health probes use their own connections and would not notice.
    async fn until_dead(&self, mut pings: PingPong, dialer: &Dialer, ping_after: Duration) {
        let backend = &*dialer.backend;
        loop {
            sleep(ping_after).await;
            if self.received.replace(false) || self.streams.get() == 0 {
                continue;
            }
            let mut pong = pin!(pings.ping(Ping::opaque()));
            let (mut silent_for, mut pongs_before) = (Duration::ZERO, backend.heartbeat.pongs());
            // This counts steps instead of elapsed time, so that a stall of this worker is not blamed on the
            // connection.
            while timeout(SILENCE_STEP, &mut pong).await.is_err() {
                silent_for += SILENCE_STEP;
                if self.received.replace(false) {
                    (silent_for, pongs_before) = (Duration::ZERO, backend.heartbeat.pongs());
                }
                match keep_alive::assess(
                    silent_for,
                    backend.heartbeat.pongs() - pongs_before,
                    dialer.ping_timeout(),
                ) {
                    KeepAlive::Healthy => {}
                    KeepAlive::Suspect => self.retire(),
                    KeepAlive::Dead => {
                        backend.metrics.dead_connections.inc();
                        return tracing::warn!(
                            cluster = backend.cluster(),
                            backend = &*backend.name,
                            streams = self.streams.get(),
                            "a connection to the backend has gone silent; closing it"
                        );
                    }
                }
            }
        }
    }

    /// Retires the connection when it is idle. This never returns, because a retired connection closes only after its
    /// last stream.
    async fn retire_when_idle(&self) {
        loop {
            sleep(IDLE_PERIOD).await;
            self.cancelled.set(0);
            if !self.used_lately.replace(false) && self.streams.get() == 0 {
                self.retire();
            }
        }
    }
}

impl StreamSlot {
    pub fn take(connection: &Rc<Connection>) -> Self {
        connection.streams.update(|streams| streams + 1);
        connection.used_lately.set(true);
        let place = connection.burst.replace(connection.burst.get().saturating_add(1));
        Self { connection: connection.clone(), place, awaiting: false }
    }

    pub fn probed_headers(&self) -> Rc<ProbedHeaders> {
        self.connection.probed_headers.get_or_init(Rc::default).clone()
    }

    pub fn has_unread(&self) -> bool {
        self.connection.behind.get()
    }

    pub fn send(
        &self,
        request: Request<()>,
        without_body: bool,
    ) -> Result<(impl Future<Output = ResponseResult> + use<>, Option<Sink>), Failure> {
        // An h2 `SendRequest` that has reached the stream limit refuses further requests until it is polled. A fresh
        // clone always accepts one.
        let mut sender = self.connection.sender.borrow().clone();
        let (mut response, stream) =
            sender.send_request(request, without_body).map_err(|_| Failure::Refused)?;
        let response = poll_fn(move |cx| {
            Pin::new(&mut response).poll(cx).map_ok(|response| response.map(Source::Http2)).map_err(|error| {
                // h2 fails a stream with the peer's GOAWAY only if its id is above the last one served.
                match (error.is_remote(), error.is_go_away(), error.reason()) {
                    (true, true, Some(Reason::NO_ERROR)) | (true, false, Some(Reason::REFUSED_STREAM)) => {
                        Failure::Refused
                    }
                    // This request may have caused the GOAWAY, so it is not sent to the same backend again.
                    (true, true, _) => broken(error).into(),
                    (true, false, Some(Reason::PROTOCOL_ERROR)) => Failure::Malformed,
                    _ => Failure::Lost,
                }
            })
        });
        Ok((response, (!without_body).then(|| Sink::http2(stream))))
    }
}

impl Drop for StreamSlot {
    fn drop(&mut self) {
        let connection = &self.connection;
        connection.streams.update(|streams| streams - 1);
        connection.cancelled.update(|cancelled| cancelled + usize::from(self.awaiting));
        // Go closes a connection once the cancelled handlers that have piled up on it reach four times its stream
        // limit. The connection is retired at half of that.
        if connection.retired.get() || connection.cancelled.get() >= 2 * connection.limit.get() {
            connection.retire();
        }
    }
}

const MAX_STREAMS: u32 = 1000;
/// The most data that the gateway buffers for one stream whose client has stopped reading.
const STREAM_WINDOW: u32 = 256 * 1024;
/// Every stream can fill its window without starving the others on the connection.
const CONNECTION_WINDOW: u32 = 2 * MAX_STREAMS * STREAM_WINDOW;
/// An idle connection is retired within two of these periods, which is before the apiserver's 90 s idle timeout.
const IDLE_PERIOD: Duration = Duration::from_secs(30);
const SILENCE_STEP: Duration = Duration::from_millis(250);
