//! Sends an authorised caller the head of its own response, and a snapshot as the body.

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, header};
use tokio::time::Instant;

use super::{Blocks, Snapshot};
use crate::callers::Work;
use crate::downstream::{Call, Responder};
use crate::io::{Broken, Chunk, Sink};
use crate::kube::watch::WatchRequest;
use crate::proxy::pending_response::PendingResponse;
use crate::proxy::sharing::authorization::{Authorization, Check};
use crate::proxy::sharing::shareable::Shareable;
use crate::telemetry::Record;
use crate::upstream::BackendResponse;
use crate::watch::{OpenedWatch, Watches, relay_watch};

/// A snapshot together with the authorisation that covers it. It can only be sent, and only to the client that was checked.
pub struct Answer {
    authorization: Authorization,
    snapshot: Arc<Snapshot>,
}

/// Yields a snapshot's blocks in order, or `Broken` once they have expired.
struct Reader {
    blocks: Arc<Blocks>,
    next: usize,
}

impl Answer {
    /// Gives the call back if the authorisation is for another request, or if the caller's own answer would have been different.
    pub fn new(authorization: Authorization, snapshot: Arc<Snapshot>) -> Result<Self, Box<Shareable>> {
        let Snapshot { key, origin, format, check, blocks, .. } = &*snapshot;
        let is_covered = *authorization.shareable().request() == key.request
            && authorization.check() == *check
            && authorization.still_holds_at(origin.answered_at);
        let is_same = authorization.release() == origin.release
            && authorization.content_type() == format.content_type.as_ref()
            && key.source.is_none_or(|source| source == origin.backend);
        let is_expired = blocks.unexpired().is_none();
        match is_covered && is_same && !is_expired {
            true => Ok(Self { authorization, snapshot }),
            false => Err(Box::new(authorization.into_shareable())),
        }
    }

    /// `fetch_time` is how long the apiservers have worked on fetches in this caller's name. The caller is charged that and its
    /// check, and not its wait for another's fetch.
    pub async fn send(self, fetch_time: Duration, watches: &Rc<Watches>) {
        let Self { authorization, snapshot } = self;
        let (check, sent_at, cost) =
            (authorization.check(), authorization.sent_at(), authorization.took() + fetch_time);
        let (call, mut responder, mut response) = authorization.into_parts();
        let now = Instant::now();
        responder.meter().dispatched(Work::Listing, now.checked_sub(cost).unwrap_or(now));
        let metrics = &call.client.metrics().sharing;
        metrics.requests.with_label_values(&["shared"]).inc();
        if snapshot.has_answered.swap(true, Relaxed) {
            metrics.saved_fetches.inc();
        }

        // The check has asked for no compression.
        let headers = &mut response.head.headers;
        headers.remove(header::CONTENT_LENGTH);
        if let Some(encoding) = &snapshot.format.content_encoding {
            headers.insert(header::CONTENT_ENCODING, encoding.clone());
            headers.append(header::VARY, HeaderValue::from_static("Accept-Encoding"));
        }
        let reader = Reader { blocks: snapshot.blocks.clone(), next: 0 };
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

/// This has no deadline. `limits.stalledStreams` bounds the readers that have stopped, and the blocks expire.
async fn copy(call: &Call, mut reader: Reader, sink: &mut Sink, record: &mut Record) -> Result<(), Broken> {
    loop {
        let mut stall = None;
        poll_fn(|cx| call.client.poll_room(cx, sink, &mut stall)).await?;
        let Some(block) = reader.next().transpose()? else { return sink.send(Chunk::END) };
        record.sent(block.len() as u64);
        sink.send(Chunk::Data(block))?;
    }
}

impl Iterator for Reader {
    type Item = Result<Bytes, Broken>;

    fn next(&mut self) -> Option<Self::Item> {
        let block = self.blocks.unexpired().as_ref().map(|blocks| blocks.get(self.next).cloned());
        self.next += 1;
        block.ok_or(Broken).transpose()
    }
}

#[cfg(test)]
mod tests {
    use http::HeaderMap;

    use super::super::{BLOCK_SIZE, MAX_AGE, SnapshotBuilder};
    use super::*;
    use crate::limits::Budget;

    #[tokio::test(start_paused = true)]
    async fn a_reader_that_has_stopped_loses_the_blocks_and_never_sees_a_clean_end() {
        let budget = Arc::<Budget>::default();
        budget.set_limit(10 * BLOCK_SIZE);
        let mut builder = SnapshotBuilder::new(budget.clone(), &HeaderMap::new());
        let fits = [0; 6].map(|_| builder.append(&[0; BLOCK_SIZE]).is_ok());
        assert_eq!(fits, [true, true, true, true, true, false]);
        let mut reader = Reader { blocks: Blocks::new(builder.blocks), next: 0 };
        let queued = reader.next();
        tokio::time::sleep(MAX_AGE - Duration::from_secs(1)).await;
        assert_eq!(budget.used(), 5 * BLOCK_SIZE);
        tokio::time::sleep(Duration::from_secs(2)).await;
        assert_eq!((budget.used(), reader.next()), (BLOCK_SIZE, Some(Err(Broken))));
        drop(queued);
        assert_eq!(budget.used(), 0);
    }
}
