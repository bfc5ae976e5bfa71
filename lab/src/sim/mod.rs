//! A simulated apiserver, for faults and loads that a real one cannot produce.
//!
//! It answers the gateway's health checks by itself, and passes all other requests to a script, which is a
//! closure that the test supplies.

mod answers;
mod cluster;
mod store;
mod tls;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

pub use answers::{Answer, Feed, early, expired, feed, json, status, text};
use bytes::Bytes;
pub use cluster::SimCluster;
use futures_util::future::BoxFuture;
use http::{Request, request};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::json;
pub use store::Store;
pub use tls::acceptor;
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use crate::pki::{Credential, Pki};
use crate::sandbox::Port;

pub struct Sim {
    pub port: Port,
    pub acceptor: TlsAcceptor,
    state: Arc<State>,
    tasks: JoinSet<()>,
}

/// A request, as the script gets it.
pub struct Seen {
    pub head: request::Parts,
    pub body: Bytes,
    /// Whether the request's connection has a client certificate.
    pub certified: bool,
    pub connection: Connection,
}

/// The connection that a request came on.
#[derive(Clone, Default)]
pub struct Connection(Arc<(Notify, Notify)>);

/// The answer that `/readyz` gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    Ready,
    /// The named check fails.
    Failing(&'static str),
}

type Script = Box<dyn Fn(Seen) -> BoxFuture<'static, Answer> + Send + Sync>;

struct State {
    script: Script,
    readiness: watch::Sender<Readiness>,
    /// The method and target of each request that went to the script.
    log: Mutex<Vec<String>>,
    keeps_log: bool,
    connections: AtomicUsize,
}

impl Sim {
    /// Creates a server that listens at once.
    pub fn start<F>(pki: &Pki, script: impl Fn(Seen) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Answer> + Send + 'static,
    {
        let mut sim = Self::stopped(pki, true, script);
        sim.listen();
        sim
    }

    /// Creates a server that does not listen yet. Under a heavy load, turn the request log off with `keeps_log`.
    pub fn stopped<F>(pki: &Pki, keeps_log: bool, script: impl Fn(Seen) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Answer> + Send + 'static,
    {
        let state = State {
            script: Box::new(move |seen| Box::pin(script(seen))),
            readiness: watch::Sender::new(Readiness::Ready),
            log: Mutex::default(),
            keeps_log,
            connections: AtomicUsize::new(0),
        };
        let acceptor = acceptor(&Credential::load(&pki.dir, "apiserver"), &pki.front_proxy_ca);
        Self { port: Port::reserve(), acceptor, state: Arc::new(state), tasks: JoinSet::new() }
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub fn listen(&mut self) {
        let (listener, acceptor, state) = (self.port.listen(), self.acceptor.clone(), self.state.clone());
        self.tasks.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(serve(socket, acceptor.clone(), state.clone()));
            }
        });
    }

    /// Closes the listener and every connection, as SIGKILL would.
    pub async fn kill(&mut self) {
        self.tasks.shutdown().await;
    }

    pub fn set_readiness(&self, readiness: Readiness) {
        self.state.readiness.send_replace(readiness);
    }

    /// Returns how many of the script's requests have a method and target that begin with `prefix`, such as
    /// `POST /api`.
    pub fn count(&self, prefix: &str) -> usize {
        self.state.log.lock().unwrap().iter().filter(|line| line.starts_with(prefix)).count()
    }

    pub fn accepted_connections(&self) -> usize {
        self.state.connections.load(SeqCst)
    }
}

impl Seen {
    pub fn path(&self) -> &str {
        self.head.uri.path()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.get(name).map(|value| str::from_utf8(value.as_bytes()).unwrap())
    }

    /// Returns the value of a query parameter, without percent-decoding it.
    pub fn query(&self, key: &str) -> Option<&str> {
        self.head.uri.query()?.split('&').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
    }
}

impl PartialEq for Connection {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Connection {
    /// Closes the connection abruptly, without a GOAWAY.
    pub fn kill(&self) {
        self.0.0.notify_one();
    }

    /// Sends a GOAWAY.
    pub fn retire(&self) {
        self.0.1.notify_one();
    }
}

async fn serve(socket: TcpStream, acceptor: TlsAcceptor, state: Arc<State>) {
    let _ = socket.set_nodelay(true);
    state.connections.fetch_add(1, SeqCst);
    let Ok(stream) = acceptor.accept(socket).await else { return };
    let (tls, connection) = (stream.get_ref().1, Connection::default());
    let (certified, is_http2) = (tls.peer_certificates().is_some(), tls.alpn_protocol() == Some(b"h2"));
    let (killed, retired) = &*connection.0;
    let handle = connection.clone();
    let service =
        hyper::service::service_fn(move |request| answer(state.clone(), request, certified, handle.clone()));
    let served = async {
        if !is_http2 {
            return http1::Builder::new()
                .max_headers(5000)
                .serve_connection(TokioIo::new(stream), service)
                .with_upgrades()
                .await;
        }
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .max_concurrent_streams(100)
            .max_header_list_size(1 << 20)
            .max_pending_accept_reset_streams(400);
        builder
            .initial_stream_window_size(256 << 10)
            .initial_connection_window_size(25 << 20)
            .max_local_error_reset_streams(None);
        let mut served = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            outcome = served.as_mut() => return outcome,
            () = retired.notified() => served.as_mut().graceful_shutdown(),
        }
        served.await
    };
    tokio::select! {
        biased;
        () = killed.notified() => {}
        _ = served => {}
    }
}

async fn answer(
    state: Arc<State>,
    request: Request<Incoming>,
    certified: bool,
    connection: Connection,
) -> hyper::Result<Answer> {
    let (head, body) = request.into_parts();
    let seen = Seen { head, body: body.collect().await?.to_bytes(), certified, connection };
    let is_the_gateways = seen.header("user-agent").is_some_and(|agent| agent.starts_with("evenkeel/"));
    let checks = ["/readyz", "/version", "/selfsubjectreviews", "/extension-apiserver-authentication"];
    let is_check = checks.iter().any(|end| seen.path().ends_with(end))
        || seen.head.uri.to_string().contains("evenkeel:probe")
        || seen.path().ends_with("/v1")
        || seen.path().ends_with("/namespaces/evenkeel/configmaps");
    if !is_the_gateways || !is_check {
        if state.keeps_log {
            state.log.lock().unwrap().push(format!(
                "{} {}",
                seen.head.method,
                seen.head.uri.path_and_query().unwrap()
            ));
        }
        return Ok((state.script)(seen).await);
    }
    Ok(answer_the_gateway(&seen.head, *state.readiness.borrow()))
}

/// Answers a request that the gateway makes on its own behalf, such as a health check.
pub fn answer_the_gateway(head: &request::Parts, readiness: Readiness) -> Answer {
    let either = |names: [&str; 2]| names.iter().find_map(|name| head.headers.get(*name));
    let user = either(["x-remote-user", "impersonate-user"]).map(|user| user.to_str().unwrap());
    match (head.uri.path().rsplit('/').next().unwrap(), readiness) {
        ("readyz", Readiness::Ready) => text(200, "ok"),
        ("readyz", Readiness::Failing(check)) => {
            text(500, format!("[+]ping ok\n[-]{check} failed: reason withheld\n"))
        }
        ("version", _) => json(200, &json!({"major": "1", "minor": "34"})),
        ("selfsubjectreviews", _) => json(201, &json!({"status": {"userInfo": {"username": user}}})),
        _ if either(["x-remote-group", "impersonate-group"]).is_none() => {
            let user = user.unwrap_or("system:anonymous");
            json(403, &status(403, &format!("configmaps is forbidden: User \"{user}\" cannot get resource")))
        }
        ("extension-apiserver-authentication", _) => {
            json(200, &json!({"data": {"requestheader-username-headers": "[\"X-Remote-User\"]"}}))
        }
        // The rest is the comparison of backends, which all simulated ones pass.
        ("v1", _) => {
            let stored = |(name, namespaced)| json!({"name": name, "namespaced": namespaced, "verbs": ["list"], "storageVersionHash": "sim"});
            json(
                200,
                &json!({"resources": ([("namespaces", false), ("configmaps", true), ("pods", true)].map(stored))}),
            )
        }
        _ if head.uri.query().is_none() => json(404, &status(404, "the object is not found")),
        _ => json(200, &json!({"metadata": {"resourceVersion": "1"}, "items": []})),
    }
}
