//! The client's side of a request, up to the head of the response.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Response, StatusCode, Version, header, response};
use hyper::upgrade::OnUpgrade;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::call::Call;
use super::client::Client;
use super::refusal::Refusal;
use crate::callers::Meter;
use crate::io::{Chunk, PipeBody, Sink};
use crate::kube::deprecation::Deprecation;
use crate::kube::request_info::{RequestInfo, RequestKind, Verb};
use crate::kube::responses::AUDIT_ID;
use crate::policy::Listed;
use crate::telemetry::{Record, SeriesCache};

/// Where a response goes.
pub enum Reply {
    Http2(h2::server::SendResponse<Bytes>),
    Http1(oneshot::Sender<Response<PipeBody>>, Option<OnUpgrade>),
}

/// A `Reply` together with the `Record` that reports it to the metrics and the access log.
pub struct Responder {
    reply: Reply,
    record: Record,
    started: Instant,
    /// The response to a HEAD has no body, whatever its headers say.
    head_only: bool,
}

/// Why a request goes no further.
pub enum Stop {
    ClientGone,
    Refused(Refusal),
}

impl Responder {
    pub fn new(reply: Reply, record: Record, head_only: bool, now: Instant) -> Self {
        Self { reply, record, started: now, head_only }
    }

    /// Runs `work`, and cancels it if the client leaves first. `work` is passed pinned, because otherwise the task's
    /// future would need space for two copies of it.
    pub fn unless_client_gone<T>(
        &mut self,
        mut work: Pin<&mut impl Future<Output = Result<T, Refusal>>>,
    ) -> impl Future<Output = Result<T, Stop>> {
        poll_fn(move |cx| match self.poll_gone(cx) {
            Poll::Ready(()) => Poll::Ready(Err(Stop::ClientGone)),
            Poll::Pending => work.as_mut().poll(cx).map_err(Stop::Refused),
        })
    }

    pub fn stop(mut self, call: &Call, stop: Stop) {
        match stop {
            Stop::Refused(refusal) => self.refuse(&call.client, &call.info, &refusal),
            Stop::ClientGone => {
                // nginx established 499 as the code for a request that its client has abandoned.
                let code = StatusCode::from_u16(499).unwrap_or(StatusCode::BAD_REQUEST);
                self.record.answered(
                    &call.client.worker.unanswered,
                    &call.info,
                    code,
                    self.started.elapsed(),
                );
            }
        }
    }

    pub fn refuse(mut self, client: &Client, info: &RequestInfo, refusal: &Refusal) {
        self.record.meter.refused();
        client.metrics().refusals.with_label_values(&[refusal.as_str()]).inc();
        let (head, body) = refusal.response(info).into_parts();
        if let (Some(mut sink), mut record) = self.send_head(&client.worker.unanswered, info, head, false) {
            record.sent(body.len() as u64);
            // A client that has gone needs no answer.
            let _ = sink.send(Chunk::Last(body));
        }
    }

    pub fn meter(&mut self) -> &mut Meter {
        &mut self.record.meter
    }

    pub fn take_upgrade(&mut self) -> Option<OnUpgrade> {
        match &mut self.reply {
            Reply::Http1(_, upgrade) => upgrade.take(),
            Reply::Http2(_) => None,
        }
    }

    /// Sends the head of a backend's response. Returns no sink if the response has no body or the client has gone.
    pub fn begin(
        self,
        call: &Call,
        series: &SeriesCache,
        head: response::Parts,
        without_body: bool,
    ) -> (Option<Sink>, Record) {
        if let Some(deprecation) = Deprecation::find(&call.info, &head.headers) {
            self.record.meter.note_deprecation(deprecation);
        }
        let stays_open = call.info.kind != RequestKind::Plain && head.status.as_u16() < 300;
        let (sink, mut record) = self.send_head(series, &call.info, head, without_body);
        if stays_open {
            // Only the watch relay can see where initial events end.
            if call.info.kind != RequestKind::Watch && (call.info.verb != Verb::List || sink.is_none()) {
                record.meter.stop_clock(Instant::now());
                call.listing_done(Listed::default());
            }
            record.meter.stays_open();
        }
        (sink, record)
    }

    fn send_head(
        mut self,
        series: &SeriesCache,
        info: &RequestInfo,
        mut head: response::Parts,
        without_body: bool,
    ) -> (Option<Sink>, Record) {
        self.record.answered(series, info, head.status, self.started.elapsed());
        let without_body = without_body || self.head_only;
        head.version = Version::HTTP_11;
        let sink = match self.reply {
            Reply::Http2(mut stream) => {
                // A client hardly ever gets the same value of these twice. HPACK would fill each connection's table
                // with them, which takes memory, slows lookups and evicts useful entries.
                for name in [AUDIT_ID, header::DATE] {
                    if let Some(value) = head.headers.get_mut(name) {
                        value.set_sensitive(true);
                    }
                }
                let stream = stream.send_response(Response::from_parts(head, ()), without_body);
                stream.ok().filter(|_| !without_body).map(Sink::http2)
            }
            Reply::Http1(sender, _) => {
                let (sink, body) = (!without_body).then(Sink::http1).unzip();
                sender.send(Response::from_parts(head, body.unwrap_or_default())).ok().and(sink)
            }
        };
        (sink, self.record)
    }

    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match &mut self.reply {
            Reply::Http2(stream) => stream.poll_reset(cx).map(drop),
            Reply::Http1(sender, _) => sender.poll_closed(cx),
        }
    }
}
