//! Serves a client that speaks HTTP/2.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use h2::server::{Builder, SendResponse};
use h2::{Reason, RecvStream};
use http::{Request, Response, StatusCode, header};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::io::InspectReader;

use super::client::Client;
use super::flood::FloodGuard;
use super::go_client::GoDetector;
use super::head::MAX_HEADER_BYTES;
use super::registry::GoawayReason;
use super::reply::Reply;
use super::service::Service;
use super::socket::ClientStream;
use crate::config::ClusterConfig;
use crate::io::{Buffer, Cork, FrameLimit, FrameScanner, ReadLimit, ReadLimiter, Source};

pub async fn serve(service: Rc<impl Service>, client: Rc<Client>, stream: Box<ClientStream>) {
    let config = service.snapshot().config.clone();
    let flooded = Rc::new(Notify::new());
    let (cork, stream) = Cork::new(stream, ReadLimiter::new(FrameScanner::for_client(), READ_LIMIT));
    let stream = FloodGuard::new(InspectReader::new(stream, recognise_go(&client)), flooded.clone());
    let preface = Box::pin(timeout(config.process.handshake_timeout, settings(&config).handshake(stream)));
    let Ok(Ok(mut connection)) = cork.drive(preface).await else { return };
    let period = config.timeouts.idle / IDLE_CHECKS;
    drop(config);

    let (mut check, mut idle_checks) = (pin!(sleep(period)), 0);
    let (mut retired, mut going_away) = (pin!(client.handle.retired()), false);
    let mut flood = pin!(flooded.notified());
    loop {
        tokio::select! {
            biased;
            // This branch comes first, so that a client receives the GOAWAY before the end of a watch.
            reason = &mut retired, if !going_away => {
                // h2 sends both GOAWAY frames of a graceful shutdown. Requests that are under way when the first
                // arrives are served, and the connection closes only after its last stream.
                connection.graceful_shutdown();
                going_away = true;
                service.worker().shared.metrics.goaways.with_label_values(&[reason.as_str()]).inc();
            }
            () = service.worker().until_closed(), if going_away => return,
            () = &mut flood => break,
            accepted = poll_fn(|cx| cork.poll(cx, |cx| connection.poll_accept(cx))) => match accepted {
                Some(Ok((request, reply))) => {
                    idle_checks = 0;
                    start(&service, &client, request, reply);
                }
                Some(Err(error)) => {
                    return tracing::debug!(cluster = client.metrics().cluster(), client = %client.address, reason = error.to_string().as_str(), "connection failed");
                }
                None => return,
            },
            () = &mut check => {
                check.as_mut().reset(Instant::now() + period);
                idle_checks = if connection.has_streams() { 0 } else { idle_checks + 1 };
                if idle_checks > 2 * IDLE_CHECKS {
                    // The client has not even acknowledged the GOAWAY.
                    return;
                } else if idle_checks > IDLE_CHECKS {
                    client.handle.retire(GoawayReason::Idle);
                }
            }
        }
    }
    // Only a flood leads here. An await within `select!` would make every connection's task hold room for its output.
    service.worker().shared.metrics.limit_hits.with_label_values(&["frames"]).inc();
    connection.abrupt_shutdown(Reason::ENHANCE_YOUR_CALM);
    let told = timeout(Duration::from_secs(1), poll_fn(|cx| connection.poll_closed(cx)));
    drop(cork.drive(Box::pin(told)).await);
}

/// Returns a callback that inspects the client's bytes until its SETTINGS frame is complete, which is before its first
/// request.
fn recognise_go(client: &Client) -> impl FnMut(&[u8]) {
    let mut detector = Some(GoDetector::default());
    move |bytes| {
        if let Some(is_go) = detector.as_mut().and_then(|detector| detector.read(bytes)) {
            detector = None;
            if !is_go {
                client.handle.set_may_fail_on_goaway();
            }
        }
    }
}

fn start(
    service: &Rc<impl Service>,
    client: &Rc<Client>,
    request: Request<RecvStream>,
    mut reply: SendResponse<Bytes>,
) {
    if request
        .headers()
        .get(header::EXPECT)
        .is_some_and(|expect| expect.as_bytes().eq_ignore_ascii_case(b"100-continue"))
    {
        let mut go_on = Response::new(());
        *go_on.status_mut() = StatusCode::CONTINUE;
        // If the stream is gone, the request's own task finds that out.
        let _ = reply.send_informational(go_on);
    }
    service.serve(client, request.map(Source::Http2), Reply::Http2(reply));
}

fn settings(config: &ClusterConfig) -> Builder {
    let streams = config.limits.streams_per_connection;
    let mut builder = Builder::new();
    builder
        .max_concurrent_streams(streams)
        // A controller that stops cancels all its requests in one burst.
        .max_pending_accept_reset_streams(2 * streams as usize)
        .initial_window_size(UPLOAD_WINDOW)
        .initial_connection_window_size(CONNECTION_UPLOAD_WINDOW)
        .max_header_list_size(MAX_HEADER_BYTES as u32)
        .max_send_buffer_size(SEND_BUFFER);
    builder
}

/// Requests are read one at a time. Otherwise h2 would keep memory, for each of thousands of clients, for as many
/// requests as that client ever sent at once.
const READ_LIMIT: ReadLimit = ReadLimit { bytes: Buffer::SIZE, frame_limit: FrameLimit::Request };
/// The apiserver uses the same stream window.
const UPLOAD_WINDOW: u32 = 256 * 1024;
/// It takes 32 stalled uploads to block a client's other uploads.
const CONNECTION_UPLOAD_WINDOW: u32 = 32 * UPLOAD_WINDOW;
/// How much h2 may buffer for each stream, beyond what the socket has accepted.
const SEND_BUFFER: usize = 64 * 1024;
const IDLE_CHECKS: u32 = 4;
