//! An apiserver that does nothing but answer, with a real one's HTTP/2 settings and response headers.

use std::convert::Infallible;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::{HeaderValue, Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use super::objects::{Encoding, LIST_BLOCK, OBJECT, next_version, time_of};
use crate::pki::{Credential, Pki};
use crate::sandbox::Port;
use crate::sim::{Readiness, acceptor, answer_the_gateway};

/// A running stand-in apiserver. Dropping it closes every connection abruptly, as SIGKILL would.
pub struct StandIn {
    port: Port,
    state: Arc<State>,
    _listening: JoinSet<()>,
}

#[derive(Default)]
struct State {
    watch_start: Duration,
    starting: AtomicUsize,
    most_starting: AtomicUsize,
}

impl StandIn {
    /// Starts a stand-in on the current runtime. Each watch takes `watch_start` to begin.
    pub fn start(pki: &Pki, watch_start: Duration) -> Self {
        // The client CA is trusted too, because behind a TCP balancer the stand-in sees the clients' own certificates.
        let trusted =
            Credential { chain: [&pki.ca.chain[..], &pki.front_proxy_ca.chain].concat(), ..pki.ca.clone() };
        let acceptor = acceptor(&Credential::load(&pki.dir, "apiserver"), &trusted);
        let (port, state) = (Port::reserve(), Arc::new(State { watch_start, ..State::default() }));
        let (listener, shared) = (port.listen(), state.clone());
        let listen = async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(serve(socket, acceptor.clone(), shared.clone()));
            }
        };
        Self { port, state, _listening: JoinSet::from_iter([listen]) }
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Returns the peak number of watches that were starting at the same time, since the last call.
    pub fn take_peak_starting(&self) -> usize {
        self.state.most_starting.swap(0, Relaxed)
    }
}

async fn serve(socket: TcpStream, acceptor: TlsAcceptor, state: Arc<State>) -> Option<()> {
    socket.set_nodelay(true).ok()?;
    let stream = acceptor.accept(socket).await.ok()?;
    let tls = stream.get_ref().1;
    if tls.alpn_protocol() != Some(b"h2") {
        let answer = hyper::service::service_fn(async |request: Request<_>| {
            let (head, body) = request.into_parts();
            let _ = http_body_util::BodyExt::collect(body).await;
            Ok::<_, Infallible>(answer_the_gateway(&head, Readiness::Ready))
        });
        return hyper::server::conn::http1::Builder::new()
            .serve_connection(TokioIo::new(stream), answer)
            .await
            .ok();
    }
    assert_eq!(tls.negotiated_cipher_suite()?.suite(), rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
    let subject =
        x509_parser::parse_x509_certificate(tls.peer_certificates()?.first()?).ok()?.1.subject().to_string();
    let is_front_proxy = subject.contains("front-proxy");
    let mut builder = h2::server::Builder::new();
    builder.max_concurrent_streams(100).max_frame_size(256 << 10).max_pending_accept_reset_streams(400);
    builder
        .initial_window_size(256 << 10)
        .initial_connection_window_size(25 << 20)
        .max_local_error_reset_streams(None);
    let mut connection = builder.handshake(stream).await.ok()?;
    loop {
        let (request, reply) = connection.accept().await?.ok()?;
        tokio::spawn(answer(request, reply, is_front_proxy, state.clone()));
    }
}

async fn answer(
    request: Request<RecvStream>,
    mut reply: SendResponse<Bytes>,
    is_front_proxy: bool,
    state: Arc<State>,
) -> Option<()> {
    let (head, mut body) = request.into_parts();
    let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or("");
    // A node names itself in its user agent, which a proxy does not touch.
    let node = header("user-agent").rsplit(' ').next()?;
    // Envoy forwards the whole subject, not only the common name.
    let user = header("x-remote-user").trim_start_matches("CN=").split(',').next()?;
    let is_vouched_for =
        user.strip_prefix("system:node:") == Some(node) && header("x-remote-group") == "system:nodes";
    let mut received = Vec::new();
    while let Some(data) = body.data().await {
        let data = data.ok()?;
        body.flow_control().release_capacity(data.len()).ok()?;
        received.extend_from_slice(&data);
    }
    if (is_front_proxy && !is_vouched_for) || (head.method == "PUT" && received != *OBJECT) {
        return reply.send_response(Response::builder().status(400).body(()).unwrap(), true).ok().map(drop);
    }
    let number = |key: &str| {
        head.uri
            .query()?
            .split('&')
            .find_map(|pair| pair.strip_prefix(key)?.strip_prefix('=')?.parse::<u64>().ok())
    };
    if let Some(after) = number("resourceVersion") {
        let encoding =
            if header("accept").contains("protobuf") { Encoding::Protobuf } else { Encoding::Json };
        let schedule = [after, number("period")?, number("phase")?];
        drop(head);
        watch(reply, encoding, schedule, &state).await
    } else if let Some(size) = number("size") {
        list(reply.send_response(response("application/json"), false).ok()?, size as usize).await
    } else {
        let mut response = response("application/json");
        response.headers_mut().insert("content-length", OBJECT.len().into());
        reply.send_response(response, false).ok()?.send_data(OBJECT.clone(), true).ok()
    }
}

async fn watch(
    mut reply: SendResponse<Bytes>,
    encoding: Encoding,
    [mut version, period, phase]: [u64; 3],
    state: &State,
) -> Option<()> {
    if !state.watch_start.is_zero() {
        state.most_starting.fetch_max(state.starting.fetch_add(1, Relaxed) + 1, Relaxed);
        tokio::time::sleep(state.watch_start).await;
        state.starting.fetch_sub(1, Relaxed);
    }
    let mut stream = reply.send_response(response(encoding.content_type()), false).ok()?;
    loop {
        version = next_version(version, period, phase);
        tokio::select! {
            () = tokio::time::sleep_until(time_of(version)) => stream.send_data(encoding.event(version).into(), false).ok()?,
            _ = poll_fn(|cx| stream.poll_reset(cx)) => return None,
        }
    }
}

async fn list(mut stream: SendStream<Bytes>, size: usize) -> Option<()> {
    for left in (0..size / LIST_BLOCK.len()).rev() {
        stream.reserve_capacity(1);
        while stream.capacity() == 0 {
            poll_fn(|cx| stream.poll_capacity(cx)).await?.ok()?;
        }
        stream.send_data(LIST_BLOCK.clone(), left == 0).ok()?;
    }
    Some(())
}

fn response(content_type: &'static str) -> Response<()> {
    let id = format!("{:08x}-1c2b-4c1e-9d57-{:012x}", fastrand::u32(..), fastrand::u64(..1 << 48));
    let date = httpdate::fmt_http_date(SystemTime::now());
    let mut response = Response::builder().header("audit-id", id).header("date", date);
    for (name, value) in [
        ("cache-control", "no-cache, private"),
        ("content-type", content_type),
        ("x-kubernetes-pf-flowschema-uid", "0b6c3f52-7d0a-4a51-8f0e-5f2d9c1b7a34"),
        ("x-kubernetes-pf-prioritylevel-uid", "c2a9e7d1-3b48-4f6c-a1d5-9e8b7f604c12"),
    ] {
        response = response.header(name, HeaderValue::from_static(value));
    }
    response.body(()).unwrap()
}
