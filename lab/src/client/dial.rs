//! The settings of a client's connection: the address, the protocol and the credentials.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::TlsConnector;

use super::{Client, Cut};
use crate::pki::{self, Credential, Pki};

pub type Stream = tokio_rustls::client::TlsStream<TcpStream>;

#[derive(Clone)]
pub struct Dial {
    pub address: SocketAddr,
    pub trusted: Vec<CertificateDer<'static>>,
    pub credential: Option<Credential>,
    pub token: Option<String>,
    pub protocol: Protocol,
    /// The TLS server name. If it is `None`, the server is addressed by IP and no SNI is sent.
    pub server_name: Option<&'static str>,
    pub source: Option<IpAddr>,
    /// Bytes to send before the TLS handshake, as a load balancer sends a PROXY header.
    pub prelude: Vec<u8>,
    pub tls12: bool,
    /// Each HTTP/2 stream's receive window.
    pub window: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http2,
    Http1,
    Http1WithoutAlpn,
}

impl Dial {
    /// Returns the settings for an anonymous HTTP/2 connection to `address`.
    pub fn to(address: SocketAddr, pki: &Pki) -> Self {
        Self {
            address,
            trusted: pki.ca.chain.clone(),
            credential: None,
            token: None,
            protocol: Protocol::Http2,
            // The lab's certificates list only loopback addresses, so any other address needs a server name.
            server_name: (!address.ip().is_loopback()).then_some("kubernetes.default.svc"),
            source: None,
            prelude: Vec::new(),
            tls12: false,
            window: 4 << 20,
        }
    }

    pub fn credential(self, credential: Credential) -> Self {
        Self { credential: Some(credential), ..self }
    }

    pub fn token(self, token: &str) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    pub fn protocol(self, protocol: Protocol) -> Self {
        Self { protocol, ..self }
    }

    pub fn client(self) -> Client {
        Client::new(self)
    }

    /// Builds a TLS configuration. Only connections that share one configuration resume each other's sessions.
    pub fn tls(&self) -> Arc<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.trusted.clone());
        let versions = if self.tls12 { &[&rustls::version::TLS12] } else { rustls::DEFAULT_VERSIONS };
        let builder = ClientConfig::builder_with_provider(pki::provider())
            .with_protocol_versions(versions)
            .unwrap()
            .with_root_certificates(roots);
        let mut config = match &self.credential {
            Some(credential) => builder.with_client_cert_resolver(credential.resolver()),
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = match self.protocol {
            Protocol::Http2 => vec![b"h2".to_vec()],
            Protocol::Http1 => vec![b"http/1.1".to_vec()],
            Protocol::Http1WithoutAlpn => Vec::new(),
        };
        Arc::new(config)
    }

    pub async fn connect(&self) -> Result<Stream, Cut> {
        self.connect_with(self.tls()).await
    }

    pub async fn connect_with(&self, tls: Arc<ClientConfig>) -> Result<Stream, Cut> {
        let connect = async {
            let socket = if self.address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            if let Some(source) = self.source {
                socket.bind((source, 0).into())?;
            }
            let mut socket = socket.connect(self.address).await?;
            tokio::io::AsyncWriteExt::write_all(&mut socket, &self.prelude).await?;
            socket.set_nodelay(true)?;
            let name =
                self.server_name.map_or(self.address.ip().into(), |name| ServerName::try_from(name).unwrap());
            TlsConnector::from(tls).connect(name, socket).await
        };
        connect.await.map_err(|error| Cut::NoConnection(error.to_string()))
    }
}
