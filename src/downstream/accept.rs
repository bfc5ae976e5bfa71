//! A client connection, from accept to the end of the TLS handshake.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use futures_util::{pending, poll};
use rustls::ServerConfig;
use rustls::server::Acceptor;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio::task::spawn_local;
use tokio::time::timeout;
use tokio_rustls::{Accept, LazyConfigAcceptor, TlsAcceptor};

use super::arrival_queue::ArrivalQueue;
use super::client::Client;
use super::registry::ConnectionHandle;
use super::service::{Service, Services};
use super::socket::{ClientSocket, ClientStream};
use super::stalled_handshakes::{Evicted, HeldPlace};
use super::totals::WorkerTotals;
use super::{http1, http2, proxy_protocol};
use crate::io::ReadAhead;
use crate::limits::CountGuard;
use crate::tls;

/// A connection on its way from the listener to a worker.
pub struct AcceptedConnection {
    pub socket: std::net::TcpStream,
    pub address: SocketAddr,
    /// Counts the socket among its worker's connections until the socket is closed.
    pub counted: CountGuard,
}

/// What is known of a connection during its handshake.
struct Arrival<S> {
    address: SocketAddr,
    local: SocketAddr,
    /// The connection's cluster. It is chosen once, and nothing that the client sends later can change it.
    service: Option<Rc<S>>,
}

#[derive(Debug, thiserror::Error)]
enum AcceptError {
    #[error("the access settings exclude its address")]
    SourceDenied,
    #[error("no cluster has its server name, or it has sent none and no cluster is the default")]
    UnknownName,
    #[error("its cluster has all the connections that limits.connections allows it")]
    ClusterFull,
    #[error("it has left before its turn")]
    Abandoned,
    #[error(transparent)]
    Evicted(#[from] Evicted),
    #[error("{}", tls_error(.0).map_or_else(|| .0.to_string(), tls::explain))]
    Io(#[from] io::Error),
}

/// Completes the TLS handshake, then serves the connection in a new task. That task's future only needs memory for the
/// one HTTP version that the client speaks.
pub async fn serve_connection(services: Rc<impl Services>, accepted: AcceptedConnection) {
    let Ok((socket, local)) = ClientSocket::new(accepted.socket, accepted.counted) else { return };
    let mut arrival = Arrival { address: accepted.address, local, service: services.by_address(local) };
    let handshake = timeout(services.config().handshake_timeout, arrival.handshake(&*services, socket)).await;
    let (service, handle, stream) =
        match handshake.unwrap_or_else(|elapsed| Err(AcceptError::Io(elapsed.into()))) {
            Ok(accepted) => accepted,
            Err(error) => return arrival.report(&*services, &error),
        };
    let mut stream = Box::new(stream);
    let is_http2 = match stream.get_ref().1.alpn_protocol() {
        Some(protocol) => protocol == b"h2",
        // A client that does not use ALPN nearly always speaks HTTP/1.1, but may open with the HTTP/2 preface.
        None => match timeout(service.snapshot().config.timeouts.idle, stream.fill_buf()).await {
            Ok(Ok(first)) => first.starts_with(b"PRI "),
            _ => return,
        },
    };
    let client = Client::new(
        service.worker().clone(),
        handle,
        [arrival.address, local],
        stream.get_ref().1.peer_certificates(),
    );
    match is_http2 {
        true => spawn_local(http2::serve(service, client, stream)),
        false => spawn_local(http1::serve(service, client, stream)),
    };
}

impl<S: Service> Arrival<S> {
    async fn handshake(
        &mut self,
        services: &impl Services<Service = S>,
        mut socket: ClientSocket,
    ) -> Result<(Rc<S>, ConnectionHandle, ClientStream), AcceptError> {
        let stalled = &services.totals().stalled_handshakes;
        // Only trusted sources may send a PROXY header. If anyone else sends one, it is not valid TLS and the handshake
        // fails.
        let peer = self.address.ip().to_canonical();
        if services.config().proxy_protocol_from.iter().any(|range| range.contains(&peer)) {
            let header = stalled.unless_evicted(pin!(proxy_protocol::read_header(&mut socket))).await??;
            self.address = header.unwrap_or(self.address);
        }
        let Some(service) = self.service.clone() else {
            return Box::pin(self.handshake_by_name(services, socket)).await;
        };
        self.admit(&service)?;
        stalled.unless_evicted(pin!(socket.until_client_sends())).await??;
        let (tls, place) = self.wait_for_turn(&service).await?;
        // Thousands may wait above, so they hold no room for the state of a handshake.
        let accept = Box::pin(async {
            let mut socket = expect_tls(socket).await?;
            if socket.peek().await?.first() == Some(&HANDSHAKE_RECORD) && socket.get_ref().has_peer_closed() {
                return Err(AcceptError::Abandoned);
            }
            finish(services.totals(), &mut TlsAcceptor::from(tls).accept(socket)).await
        });
        register(service, accept.await?, &place)
    }

    async fn handshake_by_name(
        &mut self,
        services: &impl Services<Service = S>,
        socket: ClientSocket,
    ) -> Result<(Rc<S>, ConnectionHandle, ClientStream), AcceptError> {
        const UNRECOGNIZED_NAME_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 112];
        let stalled = &services.totals().stalled_handshakes;
        let read_hello =
            async { LazyConfigAcceptor::new(Acceptor::default(), expect_tls(socket).await?).await };
        let mut hello = stalled.unless_evicted(pin!(read_hello)).await??;
        self.service = services.by_hello(self.local, hello.client_hello().server_name());
        let Some(service) = self.service.clone() else {
            // A client that has gone needs no answer.
            let _ = hello.io.write_all(&UNRECOGNIZED_NAME_ALERT).await;
            return Err(AcceptError::UnknownName);
        };
        self.admit(&service)?;
        let (tls, place) = self.wait_for_turn(&service).await?;
        if hello.io.get_ref().has_peer_closed() {
            return Err(AcceptError::Abandoned);
        }
        register(service, finish(services.totals(), &mut hello.into_stream(tls)).await?, &place)
    }

    /// Refuses a connection before its handshake has cost anything.
    fn admit(&self, service: &S) -> Result<(), AcceptError> {
        if !service.snapshot().config.access.admits(self.address.ip()) {
            return Err(AcceptError::SourceDenied);
        }
        service.worker().shared.budgets.connections.charge(1).map(drop).ok_or(AcceptError::ClusterFull)
    }

    /// Returns the cluster's TLS settings. They hold its own store of sessions, so no other cluster resumes one.
    async fn wait_for_turn(&self, service: &S) -> Result<(Arc<ServerConfig>, HeldPlace), AcceptError> {
        let worker = service.worker();
        // A queued handshake cannot be evicted, so it counts towards its cluster's share. Otherwise a storm on one cluster
        // could take all of the gateway's connections.
        let queued = worker.shared.budgets.connections.charge(1).ok_or(AcceptError::ClusterFull)?;
        ArrivalQueue::wait_for_handshake_turn(&worker.arrival_queue, &worker.totals.arrival_queue).await;
        Ok((service.snapshot().pki.serving.for_address(self.local.ip()), HeldPlace::new(queued)))
    }

    fn report(&self, services: &impl Services, error: &AcceptError) {
        let metrics = self.service.as_ref().map(|service| &service.worker().shared.metrics);
        let (limit_hits, tls_failures) = match metrics {
            Some(metrics) => (&metrics.limit_hits, &metrics.tls_failures),
            None => (&services.metrics().limit_hits, &services.metrics().tls_failures),
        };
        match error {
            AcceptError::ClusterFull => limit_hits.with_label_values(&["cluster_connections"]),
            // The worker has counted this.
            AcceptError::Evicted(_) => return,
            AcceptError::Abandoned => tls_failures.with_label_values(&["client", "abandoned"]),
            AcceptError::SourceDenied => tls_failures.with_label_values(&["client", "source_denied"]),
            AcceptError::UnknownName => tls_failures.with_label_values(&["client", "unknown_name"]),
            AcceptError::Io(error) => tls_failures.with_label_values(&["client", cause(error)]),
        }
        .inc();
        let cluster = metrics.and_then(|metrics| metrics.cluster());
        tracing::debug!(cluster, client = %self.address, reason = error.to_string().as_str(), "TLS handshake failed");
    }
}

/// Answers the ClientHello, and reads the client's answer in a second turn. There is no third, so a client that sends its
/// bytes one by one cannot keep others from their turns.
async fn finish(
    totals: &WorkerTotals,
    accept: &mut Accept<ReadAhead<ClientSocket>>,
) -> Result<ClientStream, AcceptError> {
    if let Poll::Ready(outcome) = poll!(&mut *accept) {
        return Ok(outcome?);
    }
    // The socket wakes this task when the handshake can go on.
    totals.stalled_handshakes.unless_evicted(pin!(async { pending!() })).await?;
    totals.arrival_queue.wait_for_answer_turn().await;
    Ok(totals.stalled_handshakes.unless_evicted(Pin::new(accept)).await??)
}

/// A connection that has sent nothing, or whose place has lapsed, does not count as its cluster's. So a stalled handshake
/// takes from the cluster's share for only a second, and a balancer's TCP checks do not keep it from being idle.
fn register<S: Service>(
    service: Rc<S>,
    stream: ClientStream,
    place: &HeldPlace,
) -> Result<(Rc<S>, ConnectionHandle, ClientStream), AcceptError> {
    let shared = &service.worker().shared;
    let charge = place.take().or_else(|| shared.budgets.connections.charge(1));
    let handle = shared.connections.register(charge.ok_or(AcceptError::ClusterFull)?);
    Ok((service, handle, stream))
}

/// Answers a client that sent plain HTTP. A TLS handshake begins with `HANDSHAKE_RECORD`, and an HTTP request
/// with a capital letter. The message is the one that Go's server sends, because people search for it.
async fn expect_tls(socket: ClientSocket) -> io::Result<ReadAhead<ClientSocket>> {
    const ANSWER: &[u8] =
        b"HTTP/1.0 400 Bad Request\r\n\r\nClient sent an HTTP request to an HTTPS server.\n";
    let mut socket = ReadAhead::new(socket);
    if !socket.peek().await?.first().is_some_and(u8::is_ascii_uppercase) {
        return Ok(socket);
    }
    // A client that has gone needs no answer.
    let _ = socket.write_all(ANSWER).await;
    Err(io::Error::other(rustls::Error::from(rustls::InvalidMessage::InvalidContentType)))
}

fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

/// Returns the `reason` label of the metric for failed handshakes.
fn cause(error: &io::Error) -> &'static str {
    match (error.kind(), tls_error(error)) {
        (ErrorKind::TimedOut, _) => "timeout",
        (_, Some(rustls::Error::AlertReceived(_))) => "alert",
        (_, Some(rustls::Error::InvalidCertificate(_))) => "proof_of_key",
        (_, Some(rustls::Error::PeerIncompatible(_) | rustls::Error::NoApplicationProtocol)) => {
            "incompatible"
        }
        (_, Some(_)) => "malformed",
        (ErrorKind::InvalidData, None) => "proxy_header",
        (_, None) => "closed",
    }
}

/// The first byte of a TLS record that holds a handshake message.
const HANDSHAKE_RECORD: u8 = 22;
