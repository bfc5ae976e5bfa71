//! The client's side of a watch: what it is sent, and how its stream ends.

use std::future::poll_fn;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;

use super::cursor::{Cursor, Unresumable};
use super::session::Watch;
use crate::io::{Chunk, Sink};
use crate::kube::status::Status;
use crate::kube::watch::Encoding;
use crate::telemetry::Record;

pub struct Outlet {
    pub sink: Sink,
    pub record: Record,
    /// Whether a JSON event's newline has yet to be sent. Some clients read by lines.
    owes_newline: bool,
    /// Whether the client holds part of an event, after which nothing else can be sent.
    pub mid_event: bool,
}

pub enum Ending {
    ClientLeft,
    /// As it would have on a direct connection: at its timeout, or because the apiserver ended it.
    Natural(&'static str),
    /// The gateway cannot go on, for this reason.
    Forced(&'static str),
    /// The gateway is draining, and the backend has sent all that it had.
    Drained,
    /// With this 410.
    Expired(Bytes),
}

impl Outlet {
    pub fn new(sink: Sink, record: Record) -> Self {
        Self { sink, record, owes_newline: false, mid_event: false }
    }

    /// The relay finds out from the sink if the client has gone.
    pub fn send(&mut self, bytes: Bytes) {
        self.owes_newline = false;
        self.record.sent(bytes.len() as u64);
        let _ = self.sink.send(Chunk::Data(bytes));
    }

    /// For bytes with which an event ends.
    pub fn send_event(&mut self, bytes: Bytes, encoding: Option<Encoding>) {
        let lacks_newline = encoding == Some(Encoding::Json) && bytes.last() != Some(&b'\n');
        self.send(bytes);
        self.owes_newline = lacks_newline;
    }

    /// White space goes out only where it finishes an event that went out.
    pub fn send_filler(&mut self, bytes: Bytes) {
        if self.owes_newline {
            self.send(bytes);
        }
    }

    /// For when the stream that would have sent the newline is gone.
    pub fn finish_line(&mut self) {
        self.send_filler(Bytes::from_static(b"\n"));
    }

    /// Never a reset where it can be helped: that makes a reflector relist, and a clean end does not.
    pub(super) async fn end(mut self, ending: Ending, watch: &Watch, cursor: &Cursor) {
        let reason = match &ending {
            Ending::ClientLeft => "client",
            Ending::Natural(reason) | Ending::Forced(reason) => reason,
            Ending::Drained => "drain",
            Ending::Expired(_) => "expired",
        };
        watch.call.client.metrics().watch_ends.with_label_values(&[reason]).inc();
        let loses_objects = matches!(ending, Ending::Forced(_)) && cursor.may_be_midway();
        match (ending, watch.encoding) {
            (Ending::ClientLeft, _) => return,
            _ if self.mid_event && loses_objects => return self.sink.abort(),
            (Ending::Expired(event), _) => self.send_last(event),
            (_, Some(encoding)) if loses_objects => {
                let message =
                    "evenkeel: the watch was interrupted at a point from which it cannot be continued";
                self.send_last(encoding.error_event(&Status::new(StatusCode::GONE, message)));
            }
            (Ending::Natural(_), _) => {}
            (Ending::Forced(_) | Ending::Drained, _) => {
                self.send_bookmark(watch, cursor);
                let old_enough = tokio::time::sleep_until((watch.started + MIN_AGE).min(watch.deadline));
                tokio::select! {
                    () = old_enough => {}
                    () = poll_fn(|cx| self.sink.poll_closed(cx)) => {}
                }
            }
        }
        if self.sink.send(Chunk::END).is_ok() {
            watch.call.client.flush(self.sink).await;
        }
    }

    /// Tells the client the cursor, which may be newer than anything that it has seen.
    pub(super) fn send_bookmark(&mut self, watch: &Watch, cursor: &Cursor) {
        if let (Some(encoding), Some(Some(object_type)), Some(version)) =
            (watch.encoding, watch.object_type.get(), cursor.bookmark())
        {
            self.send_last(encoding.bookmark_event(object_type, version));
        }
    }

    fn send_last(&mut self, event: Bytes) {
        if !self.mid_event {
            self.finish_line();
            self.send(event);
        }
    }
}

impl From<Unresumable> for Ending {
    fn from(why: Unresumable) -> Self {
        if why == Unresumable::Errored { Self::Natural(why.as_str()) } else { Self::Forced(why.as_str()) }
    }
}

/// A reflector takes a watch that ends within a second, with no event, for a fault and relists.
const MIN_AGE: Duration = Duration::from_secs(2);
