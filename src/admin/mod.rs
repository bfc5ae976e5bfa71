//! The admin listener: `/metrics`, `/livez` and `/readyz`, in plain HTTP.

use std::cell::{Cell, OnceCell};
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tower::ServiceBuilder;
use tower_http::set_header::SetResponseHeaderLayer;
use tower_http::timeout::TimeoutLayer;

use crate::backend::Roster;
use crate::proxy::Shared;

pub struct Admin {
    shared: Arc<Shared>,
    /// Unset while the gateway waits for its key files.
    pub serving: OnceCell<Serving>,
    pub draining: Cell<bool>,
}

pub struct Serving {
    pub roster: watch::Receiver<Arc<Roster>>,
    pub workers: Vec<Handle>,
}

impl Admin {
    pub fn new(shared: Arc<Shared>) -> Rc<Self> {
        Rc::new(Self { shared, serving: OnceCell::new(), draining: Cell::new(false) })
    }

    /// Dropping the future closes its connections.
    pub async fn serve(self: Rc<Self>, listener: Rc<TcpListener>) {
        let mut connections = JoinSet::new();
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            while connections.try_join_next().is_some() {}
            if connections.len() >= MOST_CONNECTIONS {
                // A probe or a scrape can try again; those that hoard connections must not shut it out.
                connections.shutdown().await;
            }
            let admin = self.clone();
            let service = ServiceBuilder::new()
                .layer(SetResponseHeaderLayer::overriding(
                    header::X_CONTENT_TYPE_OPTIONS,
                    HeaderValue::from_static("nosniff"),
                ))
                .layer(SetResponseHeaderLayer::overriding(
                    header::CACHE_CONTROL,
                    HeaderValue::from_static("no-store"),
                ))
                .layer(TimeoutLayer::with_status_code(StatusCode::GATEWAY_TIMEOUT, TIMEOUT))
                .service_fn(move |request| admin.clone().answer(request));
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(TIMEOUT);
            connections.spawn_local(
                builder.serve_connection(TokioIo::new(socket), TowerToHyperService::new(service)),
            );
        }
    }

    async fn answer(self: Rc<Self>, request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
        Ok(match (request.method(), request.uri().path()) {
            (&Method::GET | &Method::HEAD, "/livez") => text(StatusCode::OK, "ok"),
            (&Method::GET | &Method::HEAD, "/readyz") => match self.unreadiness() {
                None => text(StatusCode::OK, "ok"),
                Some(why) => text(StatusCode::SERVICE_UNAVAILABLE, why),
            },
            (&Method::GET | &Method::HEAD, "/metrics") => self.metrics().await,
            (_, "/livez" | "/readyz" | "/metrics") => {
                text(StatusCode::METHOD_NOT_ALLOWED, "only GET is served here")
            }
            _ => text(StatusCode::NOT_FOUND, "try /metrics, /livez or /readyz"),
        })
    }

    fn unreadiness(&self) -> Option<String> {
        match self.serving.get().map(|serving| serving.roster.borrow()) {
            _ if self.draining.get() => Some("shutting down".into()),
            None => Some("waiting for the key files".into()),
            Some(roster) => {
                (!roster.can_serve()).then(|| format!("no backend can serve: {}", roster.trouble()))
            }
        }
    }

    async fn metrics(&self) -> Response<Full<Bytes>> {
        let (shared, metrics) = (&self.shared, self.shared.metrics.clone());
        for (name, budget) in [
            ("header", &shared.header_budget),
            ("replay", &shared.replay_budget),
            ("event", &shared.event_budget),
        ] {
            metrics.buffer_bytes.with_label_values(&[name]).set(budget.used() as i64);
        }
        let workers = self.serving.get().into_iter().flat_map(|serving| &serving.workers);
        metrics.tasks.set(workers.map(|worker| worker.metrics().num_alive_tasks() as i64).sum());
        // Off this thread, where the probes run.
        let Ok(Ok(rendered)) = tokio::task::spawn_blocking(move || metrics.render()).await else {
            return text(StatusCode::INTERNAL_SERVER_ERROR, "the metrics could not be encoded");
        };
        let mut response = Response::new(Full::from(rendered));
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, HeaderValue::from_static(prometheus::TEXT_FORMAT));
        response
    }
}

fn text(status: StatusCode, line: impl Into<String>) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::from(line.into() + "\n"));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response
}

const MOST_CONNECTIONS: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(10);
