//! Relays a watch event by event, and carries it on elsewhere when its backend fails.
//!
//! A watch stays on the backend that it started on for as long as that backend is usable. Only
//! `--rebalance-watches` moves it otherwise.

use std::cell::OnceCell;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use tokio::sync::SemaphorePermit;
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout};

use super::cursor::{Cursor, Unresumable};
use super::relay::Relay;
use super::stream::Stream;
use crate::downstream::{Refusal, Responder, Stop};
use crate::io::Upload;
use crate::kube::request_info::Resource;
use crate::kube::responses;
use crate::kube::watch::{Encoding, Event, ObjectType, Start, WatchRequest};
use crate::proxy::{Call, Proxy, relay_response};

/// What stays the same for the whole of a client's watch.
pub(super) struct Watch {
    pub proxy: Rc<Proxy>,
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

/// A watch that awaits its first answer.
struct Starting<'a> {
    _counted: Rc<()>,
    _turn: Option<SemaphorePermit<'a>>,
}

/// A watch takes three times the memory while it starts, and a seat in the apiserver. So when a whole cluster
/// connects at once, each client's watches start a few at a time. They wait only for that client's own.
pub fn start_watch(proxy: Rc<Proxy>, mut call: Call, mut responder: Responder) {
    if Rc::strong_count(&proxy.watches.starting) <= CROWD {
        let starting = Starting { _counted: proxy.watches.starting.clone(), _turn: None };
        return drop(spawn_local(Box::pin(open(proxy, call, responder, starting))));
    }
    call.head.detach(&call.client);
    spawn_local(async move {
        let client = call.client.clone();
        let waited =
            responder.unless_gone(pin!(timeout(MAX_WAIT, client.watch_turns.acquire()).map(Ok))).await;
        let Ok(turn) = waited else { return responder.stop(&proxy, &call, Stop::Abandoned) };
        let starting =
            Starting { _counted: proxy.watches.starting.clone(), _turn: turn.ok().and_then(Result::ok) };
        Box::pin(open(proxy, call, responder, starting)).await;
    });
}

/// Opens the watch, then leaves it to a task of its own, which is much smaller than this one.
async fn open(proxy: Rc<Proxy>, mut call: Call, mut responder: Responder, starting: Starting<'_>) {
    if proxy.watches.is_ending() {
        return responder.refuse(&proxy, &call.info, &Refusal::Draining);
    }
    let (request, started) = (WatchRequest::parse(&call.head.uri, &call.head.headers), Instant::now());
    let with_bookmarks = request.first_target(&call.head.uri).and_then(|target| call.head.get(&target));
    let first = || with_bookmarks.clone().unwrap_or_else(|| call.head.request());
    let from = if let Start::After(version) = request.start { Some(version) } else { None };
    let sent = responder.unless_gone(pin!(proxy.dispatch(&call, first, from, &mut Upload::none()))).await;
    drop(starting);
    let mut delivery = match sent {
        Ok(delivery) => delivery,
        Err(stop) => return responder.stop(&proxy, &call, stop),
    };
    let Some(body) = delivery.rest.take_if(|_| delivery.head.status == StatusCode::OK) else {
        return relay_response(&proxy, &call, delivery, Upload::none(), responder).await;
    };

    let (mut head, load) = (delivery.head, delivery.load);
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
    let (Some(sink), record) = responder.begin(&proxy, &call, &load.target, head, false) else {
        return;
    };
    let drawn = || DRAWN_TIMEOUT.start + (DRAWN_TIMEOUT.end - DRAWN_TIMEOUT.start).mul_f32(fastrand::f32());
    let deadline = started + request.timeout().unwrap_or_else(drawn);
    call.head.detach(&call.client);
    let watch = Rc::new(Watch {
        proxy,
        call,
        request,
        content_type,
        encoding,
        object_type: OnceCell::new(),
        started,
        deadline,
    });
    let stream = Stream::new(&watch, body, load, with_bookmarks.is_some());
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
        self.call.client.is_still_valid(&self.call.caller, &self.proxy.snapshot().pki)
    }
}

/// Watches that are starting on a worker. Only a storm comes near it.
const CROWD: usize = 1000;
/// For a client whose earlier watches hang, as on an aggregated server that is down. A watch's timeout counts
/// from the end of the wait, as it does after a wait for Priority and Fairness.
const MAX_WAIT: Duration = Duration::from_secs(10);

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
