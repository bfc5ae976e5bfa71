//! Relays a watch event by event, and carries it on elsewhere when its backend fails.
//!
//! A watch stays on the backend that it started on for as long as that backend is usable. Only
//! `--rebalance-watches` moves it otherwise.

use std::cell::OnceCell;
use std::rc::Rc;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, header};
use tokio::task::spawn_local;
use tokio::time::Instant;

use super::cursor::{Cursor, Unresumable};
use super::relay::Relay;
use super::stream::Stream;
use super::watches::Watches;
use crate::downstream::{Call, Responder};
use crate::kube::request_info::Resource;
use crate::kube::responses;
use crate::kube::watch::{Encoding, Event, ObjectType, WatchRequest};
use crate::upstream::{BackendResponse, InFlightGuard};

/// What stays the same for the whole of a client's watch.
pub(super) struct Watch {
    pub watches: Rc<Watches>,
    pub call: Call,
    pub request: WatchRequest,
    /// A new stream has to match it to the byte.
    pub content_type: Option<Box<[u8]>>,
    pub encoding: Option<Encoding>,
    /// What a bookmark of the gateway's own has to say, if the client wants bookmarks.
    pub object_type: OnceCell<Option<ObjectType>>,
    pub started: Instant,
    pub deadline: Instant,
}

/// A watch whose first request has been answered with 200.
pub struct OpenedWatch {
    pub call: Call,
    pub request: WatchRequest,
    pub started: Instant,
    pub response: BackendResponse,
    pub in_flight: InFlightGuard,
    /// Whether the request asked for bookmarks that the client does not want.
    pub added_bookmarks: bool,
}

pub fn relay_watch(watches: Rc<Watches>, opened: OpenedWatch, responder: Responder) {
    let OpenedWatch { mut call, request, started, response, in_flight: load, added_bookmarks } = opened;
    let BackendResponse { mut head, body } = response;
    head.headers.remove(header::CONTENT_LENGTH);
    let encoding = Encoding::of(&head.headers);
    let mut cursor =
        Cursor::new(request.start, call.info.resource().is_some_and(|resource| resource.is_events()));
    if encoding.is_none() {
        cursor.give_up(Unresumable::Unparsed);
    } else if responses::is_aggregated(&call.info, &head.headers) {
        cursor.give_up(Unresumable::Aggregated);
    }
    // A copy, because the original would keep all the response's headers alive.
    let content_type = head.headers.get(header::CONTENT_TYPE).map(|value| value.as_bytes().into());
    let (Some(sink), record) = responder.begin(&call, &load.handle.series, head, false) else {
        return;
    };
    let drawn = || DRAWN_TIMEOUT.start + (DRAWN_TIMEOUT.end - DRAWN_TIMEOUT.start).mul_f32(fastrand::f32());
    let deadline = started + request.timeout().unwrap_or_else(drawn);
    call.head.detach(&call.client);
    let watch = Rc::new(Watch {
        watches,
        call,
        request,
        content_type,
        encoding,
        object_type: OnceCell::new(),
        started,
        deadline,
    });
    let stream = Stream::new(&watch, body, load, added_bookmarks);
    spawn_local(Relay::new(watch, cursor, &stream, sink, record).run(stream));
}

impl Watch {
    pub fn resource(&self) -> Resource<'_> {
        self.call.info.resource().unwrap_or_default()
    }

    pub fn has_content_type_of(&self, answer: &HeaderMap) -> bool {
        answer.get(header::CONTENT_TYPE).map(HeaderValue::as_bytes) == self.content_type.as_deref()
    }

    pub fn learn_type(&self, event: &Event<'_>) {
        if self.request.bookmarks && !self.request.table {
            self.object_type.get_or_init(|| event.object_type());
        }
    }

    /// To be asked before every further request in the caller's name.
    pub fn caller_is_current(&self) -> bool {
        self.call.client.is_still_valid(&self.call.caller, &self.watches.view.snapshot().pki)
    }
}

/// What an apiserver draws by default for a watch that has no timeout. No series of moves makes one last longer.
const DRAWN_TIMEOUT: std::ops::Range<Duration> = Duration::from_mins(30)..Duration::from_mins(60);

#[cfg(test)]
mod tests {
    use super::*;

    /// With its `Rc`'s 16 bytes, the next step up is 448.
    #[test]
    fn what_a_watch_keeps_fits_384_bytes() {
        assert!(size_of::<Watch>() <= 384 - 16, "{}", size_of::<Watch>());
    }
}
