//! Relays exec, attach, port-forward and any other upgrade, WebSocket and SPDY alike.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use http::StatusCode;
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::dispatcher::Dispatcher;
use super::forward::relay_response;
use super::pending_response::PendingResponse;
use crate::downstream::{Call, Refusal, Responder};
use crate::io::Upload;
use crate::telemetry::{GaugeGuard, Record};

pub async fn tunnel(dispatcher: Rc<Dispatcher>, call: Call, mut upload: Upload, mut responder: Responder) {
    let sent = responder
        .unless_client_gone(pin!(dispatcher.dispatch(&call, || call.head.request(), None, &mut upload)))
        .await;
    let response = match sent {
        Ok(response) => response,
        Err(stop) => return responder.stop(&call, stop),
    };
    // Without a 101 the backend still reads HTTP requests on this connection, which may be authenticated with the
    // front-proxy certificate. A client that was handed the connection could claim to be any user.
    if response.head.status != StatusCode::SWITCHING_PROTOCOLS {
        return relay_response(&call, response, upload, responder).await;
    }
    let PendingResponse { mut head, rest: _slot, mut in_flight, .. } = response;
    in_flight.stop_counting();
    let (Some(client), Some(backend)) = (responder.take_upgrade(), head.extensions.remove::<OnUpgrade>())
    else {
        return responder.refuse(
            &call.client,
            &call.info,
            &Refusal::BadRequest("an upgrade needs HTTP/1.1 and an Upgrade header"),
        );
    };
    let (_, mut record) = responder.begin(&call, &in_flight.handle.series, head, true);
    if let Ok((client, backend)) = tokio::try_join!(client, backend) {
        let _counted = GaugeGuard::new(&call.client.metrics().tunnels);
        tokio::select! {
            () = splice(client, backend, &mut record) => {}
            () = call.client.worker.until_closed() => {}
        }
    }
}

/// Copies bytes both ways. Each direction ends on its own, so that a half-close gets through. There is no idle timeout.
async fn splice(client: Upgraded, backend: Upgraded, record: &mut Record) {
    let (from_client, to_client) = tokio::io::split(TokioIo::new(client));
    let (from_backend, to_backend) = tokio::io::split(TokioIo::new(backend));
    let (mut received, mut sent) = (0, 0);
    {
        let mut up = Box::pin(copy(from_client, to_backend, &mut received));
        let mut down = Box::pin(copy(from_backend, to_client, &mut sent));
        tokio::select! {
            () = &mut up => down.await,
            () = &mut down => drop(tokio::time::timeout(LINGER, up).await),
        }
    }
    record.received(received);
    record.sent(sent);
}

/// Copies one direction. An error is treated like the end of the stream, because many peers close without a TLS alert.
async fn copy(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin, count: &mut u64) {
    let mut buffer = vec![0; 16 * 1024];
    while let Ok(length @ 1..) = from.read(&mut buffer).await {
        *count += length as u64;
        if to.write_all(&buffer[..length]).await.is_err() || to.flush().await.is_err() {
            break;
        }
    }
    let _ = to.shutdown().await;
}

/// How long a client may go on sending after the backend has finished.
const LINGER: Duration = Duration::from_secs(60);
