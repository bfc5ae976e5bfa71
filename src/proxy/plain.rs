//! Relays a request whose answer the gateway does not look into.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, ready};

use super::dispatch::Delivery;
use super::reply::Responder;
use super::{Call, Proxy};
use crate::api::call::Kind;
use crate::backend::Download;
use crate::body::{Broken, Sink, Upload};
use crate::telemetry::Record;

pub async fn forward(proxy: Rc<Proxy>, call: Call, mut upload: Upload, mut responder: Responder) {
    match responder.unless_gone(proxy.dispatch(&call, || call.head.request(), None, &mut upload)).await {
        None => responder.abandoned(&proxy, &call.api),
        Some(Err(refusal)) => responder.refuse(&proxy, &call.api, &refusal),
        Some(Ok(delivery)) => relay(&proxy, &call, delivery, upload, responder).await,
    }
}

pub async fn relay(proxy: &Proxy, call: &Call, delivery: Delivery, mut upload: Upload, responder: Responder) {
    let Delivery { head, mut held, rest, mut load } = delivery;
    upload.commit();
    // From here the client sets the pace, and a slow one says nothing about the backend.
    load.lift();
    let rest = rest.filter(|rest| !held.pieces.is_empty() || !rest.is_finished());
    let empty = rest.is_none()
        && held.pieces.iter().all(|piece| matches!(piece, crate::body::Piece::Last(data) if data.is_empty()));
    let (sink, mut record) = responder.begin(proxy, &call.api, Some(&load.target.backend.name), head, empty);
    if let Some(mut sink) = sink {
        record.sent(held.pieces.iter().map(|piece| piece.data().len() as u64).sum());
        let sent = held.pieces.drain(..).try_for_each(|piece| sink.send(piece));
        drop(held);
        if let (Ok(()), Some(rest)) = (sent, rest) {
            let copy = copy(rest, &mut sink, &mut upload, &mut record);
            let copied = match call.api.kind {
                Kind::Plain => load.target.unless_severed(copy).await,
                // A log cannot be picked up elsewhere, so it stays even with a backend that is out.
                _ => Some(copy.await),
            };
            if copied != Some(Ok(())) {
                // A list or a log that is cut short must not look complete.
                sink.abort();
            }
        }
    }
    record.received(upload.bytes_received());
}

/// It has no deadline: the apiserver times out what it should, and a followed log may be silent for days.
async fn copy(
    mut body: Download,
    sink: &mut Sink,
    upload: &mut Upload,
    record: &mut Record,
) -> Result<(), Broken> {
    poll_fn(|cx| {
        if sink.poll_closed(cx).is_ready() {
            return Poll::Ready(Err(Broken));
        }
        body.keep_uploading(cx, upload);
        loop {
            ready!(sink.poll_ready(cx))?;
            let piece = ready!(body.poll_piece(cx))?;
            let is_end = piece.is_end();
            record.sent(piece.data().len() as u64);
            sink.send(piece)?;
            if is_end {
                return Poll::Ready(Ok(()));
            }
        }
    })
    .await
}
