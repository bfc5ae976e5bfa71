//! The client's side of a watch: what it is sent, and how its stream ends.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use tokio::time::{Instant, timeout_at};

use super::gzip;
use super::session::Watch;
use crate::downstream::{Client, Stall};
use crate::io::{Broken, Chunk, Sink};
use crate::kube::status::Status;
use crate::kube::watch::{Encoding, table};
use crate::telemetry::Record;
use crate::watch::machine::Finish;

pub struct ClientStream {
    sink: Sink,
    pub record: Record,
    requested_at: Instant,
    /// It is present while the client has no room.
    stall: Option<Stall>,
    /// Whether a JSON event's newline has yet to be sent. Some clients read by lines.
    owes_newline: bool,
    rewrites: Option<Box<Rewrites>>,
}

/// Few watches need either of these.
struct Rewrites {
    /// For a compressed response, this holds the bytes that have yet to be compressed and sent.
    uncompressed: Option<Vec<u8>>,
    columns: Columns,
}

/// A Table's columns come with the first event of a stream, even if that is a bookmark that the client must not see.
enum Columns {
    NotSeen,
    Withheld(Box<[u8]>),
    Sent,
}

impl ClientStream {
    pub fn new(
        sink: Sink,
        record: Record,
        requested_at: Instant,
        is_table: bool,
        is_compressed: bool,
    ) -> Self {
        let rewrites = (is_table || is_compressed).then(|| {
            let columns = if is_table { Columns::NotSeen } else { Columns::Sent };
            Box::new(Rewrites { uncompressed: is_compressed.then(Vec::new), columns })
        });
        Self { sink, record, requested_at, stall: None, owes_newline: false, rewrites }
    }

    pub fn has_left(&mut self, cx: &mut Context<'_>) -> bool {
        self.sink.poll_closed(cx).is_ready()
    }

    /// Gives the time for which the client has had no room, if it has had to be waited for.
    pub fn poll_room(
        &mut self,
        cx: &mut Context<'_>,
        client: &Client,
    ) -> Poll<Result<Option<Duration>, Broken>> {
        let blocked_since = self.stall.as_ref().map(Stall::since);
        client
            .poll_room(cx, &mut self.sink, &mut self.stall)
            .map_ok(|()| blocked_since.map(|since| since.elapsed()))
    }

    pub fn is_blocked(&self) -> bool {
        self.stall.is_some()
    }

    /// Sends an event, or a part of one. `ends_event` gives the encoding if an event ends with these bytes.
    pub fn send(&mut self, mut bytes: Bytes, ends_event: Option<Encoding>) {
        if let Some(rewrites) = &mut self.rewrites
            && let Columns::Withheld(columns) = std::mem::replace(&mut rewrites.columns, Columns::Sent)
            && let Some(with_columns) = table::with_columns(&bytes, &columns)
        {
            bytes = with_columns.into();
        }
        self.owes_newline = ends_event == Some(Encoding::Json) && bytes.last() != Some(&b'\n');
        if ends_event.is_some() {
            self.record.meter.count_event();
        }
        self.write(bytes);
    }

    /// Takes note of an event that the client is not sent.
    pub fn skip(&mut self, event: &[u8]) {
        if let Some(Rewrites { columns: columns @ Columns::NotSeen, .. }) = self.rewrites.as_deref_mut()
            && let Some(found) = table::columns(event)
        {
            *columns = Columns::Withheld(found.into());
        }
    }

    /// White space goes out only where it finishes an event that went out.
    pub fn send_filler(&mut self, bytes: Bytes) {
        if std::mem::take(&mut self.owes_newline) {
            self.write(bytes);
        }
    }

    /// The backend's stream is gone, and so is any wait for room for its data.
    pub fn stream_closed(&mut self) {
        self.send_filler(Bytes::from_static(b"\n"));
        self.stall = None;
    }

    /// Sends what has been gathered for compression. It is called whenever no further event is at hand.
    pub fn flush(&mut self) {
        if let Some(Rewrites { uncompressed: Some(bytes), .. }) = self.rewrites.as_deref_mut()
            && !bytes.is_empty()
        {
            let member = gzip::compress_member(&std::mem::take(bytes));
            self.write_to_sink(member.into());
        }
    }

    pub async fn end(mut self, finish: Finish, watch: &Watch, deadline: Instant) {
        self.stream_closed();
        match (finish, watch.encoding) {
            (Finish::Nothing, _) => return,
            (Finish::Reset, _) | (Finish::Gone(None), None) => return self.sink.abort(),
            (Finish::Gone(Some(event)), _) => self.write(event),
            (Finish::Gone(None), Some(encoding)) => {
                let message =
                    "evenkeel: the watch was interrupted at a point from which it cannot be continued";
                self.write(encoding.error_event(&Status::new(StatusCode::GONE, message)));
            }
            (Finish::Clean { bookmark, is_early }, encoding) => {
                if let (Some(version), Some(encoding), Some(object_type)) =
                    (bookmark, encoding, watch.object_type.get())
                {
                    self.write(encoding.bookmark_event(object_type, version));
                }
                if is_early {
                    self.flush();
                    let old_enough = (self.requested_at + MIN_AGE).min(deadline);
                    let _ = timeout_at(old_enough, poll_fn(|cx| self.sink.poll_closed(cx))).await;
                }
            }
        }
        self.flush();
        if self.sink.send(Chunk::END).is_ok() {
            watch.call.client.flush(self.sink).await;
        }
    }

    fn write(&mut self, bytes: Bytes) {
        let Some(Rewrites { uncompressed: Some(gathered), .. }) = self.rewrites.as_deref_mut() else {
            return self.write_to_sink(bytes);
        };
        gathered.extend_from_slice(&bytes);
        if gathered.len() >= MAX_UNCOMPRESSED {
            self.flush();
        }
    }

    fn write_to_sink(&mut self, bytes: Bytes) {
        self.record.sent(bytes.len() as u64);
        // The driver learns from `has_left` that the client has gone.
        let _ = self.sink.send(Chunk::Data(bytes));
    }
}

/// A reflector takes a watch that ends within a second, with no event, for a fault, and relists.
/// Its clock starts before the request is sent, and so before the gateway's.
pub const MIN_AGE: Duration = Duration::from_millis(1250);
const MAX_UNCOMPRESSED: usize = 128 * 1024;
