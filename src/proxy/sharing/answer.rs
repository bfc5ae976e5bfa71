//! Sends an authorised caller the head of its own response, and a snapshot as the body.

use std::future::poll_fn;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::authorization::{Authorization, Check};
use super::snapshot::Reader;
use crate::callers::Work;
use crate::downstream::{Call, Responder};
use crate::io::{Broken, Chunk, Sink};
use crate::kube::watch::WatchRequest;
use crate::proxy::pending_response::PendingResponse;
use crate::telemetry::Record;
use crate::upstream::BackendResponse;
use crate::watch::{OpenedWatch, Watches, relay_watch};

/// `fetch_time` is how long the apiservers have worked on fetches in this caller's name. The caller is charged that and its
/// check, and not its wait for another's fetch.
pub async fn answer(
    authorization: Authorization,
    reader: Reader,
    fetch_time: Duration,
    watches: &Rc<Watches>,
) {
    let (check, sent_at, cost) =
        (authorization.check(), authorization.sent_at, authorization.took + fetch_time);
    let (call, mut responder, mut response) = authorization.into_parts();
    let now = Instant::now();
    responder.meter().dispatched(Work::Listing, now.checked_sub(cost).unwrap_or(now));
    reader.describe(&mut response.head.headers);
    let metrics = &call.client.metrics().sharing;
    metrics.requests.with_label_values(&["shared"]).inc();
    if reader.saves_a_fetch {
        metrics.saved_fetches.inc();
    }
    match (check, response.rest.take()) {
        (Check::Watch(_), Some(body)) => {
            let opened = OpenedWatch {
                request: WatchRequest::parse(&call.head.uri, &call.head.headers),
                call,
                started: sent_at,
                response: BackendResponse { head: response.head, body },
                in_flight: response.in_flight,
                added_bookmarks: false,
                shared_events: Some(Box::new(reader)),
            };
            relay_watch(watches.clone(), opened, responder);
        }
        _ => send_list(&call, responder, response, reader).await,
    }
}

async fn send_list(call: &Call, responder: Responder, response: PendingResponse, reader: Reader) {
    let PendingResponse { head, in_flight, .. } = response;
    let (sink, mut record) = responder.begin(call, &in_flight.handle.series, head, false);
    record.meter.stop_clock(Instant::now());
    drop(in_flight);
    let Some(mut sink) = sink else { return };
    match copy(call, reader, &mut sink, &mut record).await {
        Ok(()) => call.client.flush(sink).await,
        // A list that is cut short must not look complete.
        Err(Broken) => sink.abort(),
    }
}

async fn copy(call: &Call, reader: Reader, sink: &mut Sink, record: &mut Record) -> Result<(), Broken> {
    for block in reader {
        let mut stall = None;
        timeout(MAX_STALL, poll_fn(|cx| call.client.poll_room(cx, sink, &mut stall)))
            .await
            .map_err(|_| Broken)??;
        record.sent(block.len() as u64);
        sink.send(Chunk::Data(block))?;
    }
    sink.send(Chunk::END)
}

/// A reader that has stopped keeps its snapshot in the budget. An apiserver would have cut its list off by this time too.
const MAX_STALL: Duration = Duration::from_secs(60);
