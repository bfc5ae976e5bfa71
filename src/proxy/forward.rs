//! Relays a request whose response the gateway does not parse.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Poll, ready};

use http::StatusCode;
use tokio::time::Instant;

use super::dispatcher::Dispatcher;
use super::pending_response::PendingResponse;
use crate::cluster::Abandon;
use crate::downstream::{Call, Responder};
use crate::io::{Broken, Chunk, Upload};
use crate::kube::request_info::RequestKind;
use crate::kube::responses::UncompressedSize;
use crate::policy::Listed;

pub async fn forward(dispatcher: Rc<Dispatcher>, call: Call, mut upload: Upload, mut responder: Responder) {
    let sent = responder
        .unless_client_gone(pin!(dispatcher.dispatch(&call, || call.head.request(), None, &mut upload)))
        .await;
    match sent {
        Ok(response) => relay_response(&call, response, upload, responder).await,
        Err(stop) => responder.stop(&call, stop),
    }
}

pub async fn relay_response(
    call: &Call,
    response: PendingResponse,
    mut upload: Upload,
    responder: Responder,
) {
    let PendingResponse { head, mut buffered, rest, mut in_flight, at_backend: _at_backend } = response;
    upload.discard_replay_copy();
    // From here on the client sets the pace, and a slow client says nothing about the backend's load.
    in_flight.stop_counting();
    let is_empty = match (&buffered.chunks[..], &rest) {
        ([], Some(rest)) => rest.is_finished(),
        ([Chunk::Last(data)], _) => data.is_empty(),
        _ => false,
    };
    // Only a call with a grant reports its size.
    let mut size = call.grant.is_some().then(|| UncompressedSize::new(&head.headers));
    let is_ok = head.status == StatusCode::OK;
    let (sink, mut record) = responder.begin(call, &in_flight.handle.series, head, is_empty);
    if let Some(mut sink) = sink {
        // A log stream cannot be resumed on another backend, so it continues even if its backend is taken out of use.
        let gives_up_with_backend = rest.is_some() && call.info.kind == RequestKind::Plain;
        let (mut chunks, mut rest, mut stall) = (buffered.chunks.drain(..), rest, None);
        // The copy has no deadline. The apiserver enforces its own timeouts, and a log may be silent for days.
        let copy = poll_fn(|cx| {
            if let Some(rest) = &mut rest {
                rest.keep_uploading(cx, &mut upload);
            }
            loop {
                let room = call.client.poll_room(cx, &mut sink, &mut stall);
                if call.info.kind == RequestKind::Plain {
                    record.meter.set_client_ready(room.is_ready());
                }
                ready!(room)?;
                let chunk = match (chunks.next(), &mut rest) {
                    (Some(chunk), _) => chunk,
                    (None, Some(rest)) => match rest.poll_chunk(cx) {
                        Poll::Ready(chunk) => chunk?,
                        Poll::Pending => return sink.poll_closed(cx).map(|()| Err(Broken)),
                    },
                    (None, None) => Chunk::END,
                };
                let is_end = chunk.is_end();
                record.sent(chunk.data().len() as u64);
                if let Some(size) = &mut size {
                    size.add(chunk.data());
                }
                sink.send(chunk)?;
                if is_end {
                    return Poll::Ready(Ok(()));
                }
            }
        });
        let copied = if gives_up_with_backend {
            in_flight.handle.unless_abandoned(Abandon::Everything, pin!(copy)).await
        } else {
            Some(copy.await)
        };
        drop((rest, stall));
        record.meter.stop_clock(Instant::now());
        if let Some(size) = size {
            let is_complete = copied == Some(Ok(()));
            call.listing_done(Listed { bytes: size.total(is_complete), is_whole: is_ok && is_complete });
        }
        match copied {
            Some(Ok(())) => call.client.flush(sink).await,
            // A list or a log that is cut short must not look complete.
            _ => sink.abort(),
        }
    }
    record.received(upload.bytes_received());
}
