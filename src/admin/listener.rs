//! Accepts and serves the admin listener's connections.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use http::{HeaderValue, StatusCode, header};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tower::ServiceBuilder;
use tower_http::set_header::SetResponseHeaderLayer;
use tower_http::timeout::TimeoutLayer;

use super::routes::Admin;

/// Serves the admin listener until `closing` completes. Open connections then get a moment to finish.
pub async fn serve_admin(admin: Admin, listener: Rc<TcpListener>, closing: impl Future<Output = ()>) {
    let (mut connections, mut closing) = (JoinSet::new(), pin!(closing));
    loop {
        let accepted = tokio::select! {
            biased;
            () = &mut closing => break,
            accepted = listener.accept() => accepted,
        };
        let Ok((socket, peer)) = accepted else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        if connections.len() >= MAX_CONNECTIONS {
            // All connections are closed, so that a client that hoards them cannot lock out probes and
            // scrapes. A probe or a scrape that is cut off can try again.
            connections.shutdown().await;
        }
        let admin = admin.clone();
        let always = |name, value| SetResponseHeaderLayer::overriding(name, HeaderValue::from_static(value));
        let service = ServiceBuilder::new()
            .layer(always(header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
            .layer(always(header::CACHE_CONTROL, "no-store"))
            .layer(always(header::CONTENT_SECURITY_POLICY, SECURITY_POLICY))
            .layer(TimeoutLayer::with_status_code(StatusCode::GATEWAY_TIMEOUT, TIMEOUT))
            .service_fn(move |request| admin.clone().answer(request, peer.ip()));
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(TIMEOUT);
        connections
            .spawn_local(builder.serve_connection(TokioIo::new(socket), TowerToHyperService::new(service)));
    }
    drop(listener);
    let finished = async { while connections.join_next().await.is_some() {} };
    let _ = tokio::time::timeout(CLOSE_TIMEOUT, finished).await;
}

/// The Content-Security-Policy. The status page shows text that clients wrote, and even if that text became
/// markup, it could not run or load anything.
const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const MAX_CONNECTIONS: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(10);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
