//! Opens a TLS connection to a backend. It is always direct: `HTTP_PROXY` and the like play no part.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use rustls::{CertificateError, ClientConfig};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::backend::Backend;
use crate::io::ReadAhead;

pub type BackendStream = TlsStream<ReadAhead<TcpStream>>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DialError {
    #[error("it refuses connections")]
    Refused,
    #[error("it has not passed the front-proxy check")]
    NotTrusted,
    #[error("it does not answer")]
    TimedOut,
    #[error("it accepted a connection, and did not finish the handshake")]
    HandshakeStalled,
    #[error("it cannot be reached: {0}")]
    Network(String),
    #[error("its connection broke: {0}")]
    Broken(String),
    #[error("{0}")]
    Tls(String),
    #[error("too many anonymous requests, or requests with unverified tokens, are waiting for it")]
    QueueTimeout,
    #[error("it answers the SubjectAccessReview for the request's Impersonate-* headers with status {}", .0.as_u16())]
    ReviewFailed(http::StatusCode),
    /// The fault is with this host, and says nothing about the backend.
    #[error("the gateway cannot open a socket: {0}")]
    Local(String),
}

/// `connect_timeout` applies to the TCP connect to each address. The caller must set a deadline for the handshake.
pub async fn open_tls(
    backend: &Backend,
    tls: Arc<ClientConfig>,
    connect_timeout: Duration,
) -> Result<BackendStream, DialError> {
    let socket = connect(backend, connect_timeout).await?;
    socket.set_nodelay(true)?;
    // Without TCP keepalive, an idle tunnel would never learn that its backend's host is gone.
    let keepalive =
        TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));
    SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
    let handshake =
        TlsConnector::from(tls).connect(backend.config.server_name.clone(), ReadAhead::new(socket));
    handshake.await.inspect(|_| backend.heartbeat.note_received()).map_err(|error| {
        match error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
            Some(error) => {
                backend.metrics.tls_failures.inc();
                DialError::Tls(explain(error))
            }
            None => error.into(),
        }
    })
}

async fn connect(backend: &Backend, limit: Duration) -> Result<TcpStream, DialError> {
    let addresses = timeout(limit, backend.addresses.get(&backend.config.endpoint)).await;
    let addresses = addresses.map_err(|_| DialError::Network("the resolver does not answer".into()))??;
    let mut failure = DialError::TimedOut;
    for address in addresses {
        match timeout(limit, TcpStream::connect(address)).await {
            Ok(Ok(socket)) => {
                backend.addresses.prefer(address);
                return Ok(socket);
            }
            Ok(Err(error)) => failure = error.into(),
            Err(_) => {}
        }
    }
    Err(failure)
}

impl DialError {
    /// Whether the error is only a delay. The backend may be healthy, so the request should be retried and not fail.
    pub fn is_delay(&self) -> bool {
        matches!(self, Self::HandshakeStalled | Self::QueueTimeout)
    }
}

impl From<io::Error> for DialError {
    fn from(error: io::Error) -> Self {
        use rustix::io::Errno;
        let exhausted = [Errno::MFILE, Errno::NFILE, Errno::NOBUFS, Errno::NOMEM, Errno::ADDRNOTAVAIL];
        match error.kind() {
            // A listener that closes resets the connections that it has not accepted yet.
            ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof => {
                Self::Refused
            }
            ErrorKind::TimedOut => Self::TimedOut,
            _ if Errno::from_io_error(&error).is_some_and(|e| exhausted.contains(&e)) => {
                Self::Local(error.to_string())
            }
            _ => Self::Network(error.to_string()),
        }
    }
}

fn explain(error: &rustls::Error) -> String {
    let remedy = match error {
        rustls::Error::InvalidCertificate(CertificateError::NotValidForNameContext { .. }) => {
            "; set serverName for this backend"
        }
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer) => "; check pki.backendCA",
        rustls::Error::InvalidMessage(_) => "; check the port",
        _ => "",
    };
    crate::tls::explain(error) + remedy
}
