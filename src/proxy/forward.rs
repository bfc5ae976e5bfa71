//! Relays a request whose answer the gateway does not look into.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Poll, ready};

use super::dispatcher::Delivery;
use super::serve::{Call, Proxy};
use crate::cluster::Abandon;
use crate::downstream::Responder;
use crate::io::{Broken, Piece, Upload};
use crate::kube::request_info::Kind;

pub async fn forward(proxy: Rc<Proxy>, call: Call, mut upload: Upload, mut responder: Responder) {
    let sent =
        responder.unless_gone(pin!(proxy.dispatch(&call, || call.head.request(), None, &mut upload))).await;
    match sent {
        Ok(delivery) => relay_response(&proxy, &call, delivery, upload, responder).await,
        Err(stop) => responder.stop(&proxy, &call, stop),
    }
}

pub async fn relay_response(
    proxy: &Proxy,
    call: &Call,
    delivery: Delivery,
    mut upload: Upload,
    responder: Responder,
) {
    let Delivery { head, mut held, rest, mut load } = delivery;
    upload.commit();
    // From here the client sets the pace, and a slow one says nothing about the backend.
    load.lift();
    let is_empty = match (&held.pieces[..], &rest) {
        ([], Some(rest)) => rest.is_finished(),
        ([Piece::Last(data)], _) => data.is_empty(),
        _ => false,
    };
    let (sink, mut record) = responder.begin(proxy, call, &load.target, head, is_empty);
    if let Some(mut sink) = sink {
        // A log cannot be picked up elsewhere, so it stays even with a backend that is out.
        let gives_up_with_backend = rest.is_some() && call.api.kind == Kind::Plain;
        let (mut pieces, mut rest, mut stall) = (held.pieces.drain(..), rest, None);
        // It has no deadline: the apiserver times out what it should, and a log may be silent for days.
        let copy = poll_fn(|cx| {
            rest.iter_mut().for_each(|rest| rest.keep_uploading(cx, &mut upload));
            loop {
                ready!(proxy.stalls.poll_room(cx, &mut sink, &call.client, &mut stall))?;
                let piece = match (pieces.next(), &mut rest) {
                    (Some(piece), _) => piece,
                    (None, Some(rest)) => match rest.poll_piece(cx) {
                        Poll::Ready(piece) => piece?,
                        Poll::Pending => return sink.poll_closed(cx).map(|()| Err(Broken)),
                    },
                    (None, None) => Piece::END,
                };
                let is_end = piece.is_end();
                record.sent(piece.data().len() as u64);
                sink.send(piece)?;
                if is_end {
                    return Poll::Ready(Ok(()));
                }
            }
        });
        let copied = if gives_up_with_backend {
            load.target.unless_abandoned(Abandon::Everything, pin!(copy)).await
        } else {
            Some(copy.await)
        };
        drop((rest, stall));
        match copied {
            Some(Ok(())) => proxy.stalls.flush(sink, &call.client).await,
            // A list or a log that is cut short must not look complete.
            _ => sink.abort(),
        }
    }
    record.received(upload.bytes_received());
}
