//! Serves a client that speaks HTTP/1.1.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use http::{HeaderValue, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::oneshot;

use super::client::Client;
use super::head::MAX_HEADER_BYTES;
use super::reply::Reply;
use super::service::Service;
use super::socket::ClientStream;
use super::worker_state::Stage;
use crate::io::{Broken, PipeBody, Source};

pub async fn serve(service: Rc<impl Service>, client: Rc<Client>, stream: Box<ClientStream>) {
    let mut builder = Builder::new();
    builder
        .timer(TokioTimer::new())
        // hyper starts this timer as soon as it waits for a request, so it is the idle timeout too.
        .header_read_timeout(service.snapshot().config.timeouts.idle)
        .max_buf_size(MAX_HEADER_BYTES)
        .max_header_size(MAX_HEADER_BYTES)
        .max_headers(MAX_HEADERS)
        .title_case_headers(true);
    let hyper_service = service_fn(|request| answer(&service, &client, request));
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), hyper_service).with_upgrades());
    // Closing an idle connection races with the client's next request. So a drain waits a moment, in which a busy
    // client gets `Connection: close` in a response.
    let drained = async {
        service.until_draining().await;
        let grace_period = match service.worker().stage() {
            Stage::EndingWatches(period) => DRAIN_GRACE_PERIOD.min(period / 2),
            _ => Duration::ZERO,
        };
        tokio::time::sleep(grace_period).await;
    };
    let outcome = tokio::select! {
        outcome = connection.as_mut() => outcome,
        () = drained => {
            connection.as_mut().graceful_shutdown();
            tokio::select! {
                outcome = connection => outcome,
                () = service.worker().until_closed() => return,
            }
        }
    };
    if let Err(error) = outcome {
        tracing::debug!(cluster = client.metrics().cluster(), client = %client.address, reason = error.to_string().as_str(), "connection failed");
    }
}

async fn answer(
    service: &Rc<impl Service>,
    client: &Rc<Client>,
    mut request: Request<Incoming>,
) -> Result<Response<PipeBody>, Broken> {
    let (sender, response) = oneshot::channel();
    let upgrade = request.extensions_mut().remove::<OnUpgrade>();
    service.serve(client, request.map(Source::Http1), Reply::Http1(sender, upgrade));
    let mut response = response.await.map_err(|_| Broken)?;
    // `Connection: close` is the HTTP/1.1 equivalent of a GOAWAY.
    if let Some(reason) =
        client.handle.goaway_reason().filter(|_| response.status() != StatusCode::SWITCHING_PROTOCOLS)
    {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        service.worker().shared.metrics.goaways.with_label_values(&[reason.as_str()]).inc();
    }
    Ok(response)
}

/// kubectl sends one header for each `--as-group`.
const MAX_HEADERS: usize = 4096;
const DRAIN_GRACE_PERIOD: Duration = Duration::from_secs(2);
