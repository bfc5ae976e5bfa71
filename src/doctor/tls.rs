//! Checks that the gateway's TLS handshake is as strict as the apiservers', and that it has every certificate
//! that they serve.
//!
//! Clients see only the gateway's handshake, so an apiserver's `--tls-*` flag silently has no effect unless
//! the gateway has the same setting. Each test ClientHello is sent to the apiservers and, in memory, to the
//! gateway's own TLS settings. No handshake is finished.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, CipherSuite, ClientConfig, DigitallySignedStruct, SignatureScheme};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::finding::{Check, FIX_OTHERS_FIRST, Finding};
use super::server::Server;
use crate::config::{Endpoint, SniValue};
use crate::crypto::PROVIDER;
use crate::setup::certificates::certificates;
use crate::setup::kubeadm::Manifest;
use crate::tls::{Pki, host_names};

/// What a test client offers in its ClientHello.
#[derive(Clone, Default)]
struct TestHello {
    /// If this is set, the client offers only TLS 1.2 with these suites. Otherwise it offers all that it supports.
    suites: Option<[CipherSuite; 2]>,
    name: Option<ServerName<'static>>,
}

/// The certificate that a server presents, or `None` if it refuses the ClientHello.
type ServedCertificate = Option<CertificateDer<'static>>;

pub async fn examine(
    pki: &Pki,
    servers: &[Server],
    endpoint: Option<&Endpoint>,
    kubeadm_dir: &Path,
) -> Vec<Finding> {
    let (mut check, names) = (Check::new("tls"), names_to_try(endpoint, kubeadm_dir));
    for server in servers {
        let compared = async {
            compare_suites(&mut check, pki, server).await?;
            compare_certificates(&mut check, pki, server, &names).await
        };
        if let Err(why) = compared.await {
            check.skip(server.name(), why, FIX_OTHERS_FIRST);
        }
    }
    check.or_passed(
        "the gateway allows no TLS version or cipher that an apiserver refuses, and lacks no certificate",
    )
}

async fn compare_suites(check: &mut Check, pki: &Pki, server: &Server) -> Result<(), String> {
    let (mut only_gateway, mut has_tls12) = (Vec::new(), false);
    for (cipher, suites) in CIPHERS {
        let hello = TestHello { suites: Some(suites), name: None };
        let is_accepted = hello.to_backend(server).await?.is_some();
        has_tls12 |= is_accepted;
        if !is_accepted && hello.to_gateway(pki).await?.is_some() {
            only_gateway.push(cipher);
        }
    }
    match (only_gateway.is_empty(), has_tls12) {
        (true, _) => {}
        (false, false) => check.error(
            server.name(),
            "it refuses TLS 1.2, and the gateway allows it",
            "set tls.minVersion to the apiserver's --tls-min-version",
        ),
        (false, true) => check.error(
            server.name(),
            format!("it refuses TLS 1.2 with {}, and the gateway allows that", only_gateway.join(" and ")),
            "set tls.cipherSuites to the apiserver's --tls-cipher-suites",
        ),
    }
    Ok(())
}

async fn compare_certificates(
    check: &mut Check,
    pki: &Pki,
    server: &Server,
    names: &BTreeSet<String>,
) -> Result<(), String> {
    let unnamed = TestHello::default();
    let (backend_default, gateway_default) =
        (unnamed.to_backend(server).await?, unnamed.to_gateway(pki).await?);
    for name in names {
        let Ok(sent @ ServerName::DnsName(_)) = ServerName::try_from(name.replace('*', "any")) else {
            continue;
        };
        let hello = TestHello { suites: None, name: Some(sent) };
        let (backend, gateway) = (hello.to_backend(server).await?, hello.to_gateway(pki).await?);
        if backend != backend_default && gateway == gateway_default && gateway != backend {
            check.error(
                server.name(),
                format!("it has a certificate of its own for {name}, and the gateway has none"),
                "add the apiserver's --tls-sni-cert-key to tls.sniCertKeys",
            );
        }
    }
    Ok(())
}

/// Returns the SNI names to test. An apiserver does not list its names, so they come from the endpoint and
/// from this master's apiserver manifest.
fn names_to_try(endpoint: Option<&Endpoint>, kubeadm_dir: &Path) -> BTreeSet<String> {
    let manifest = Manifest::read(kubeadm_dir).unwrap_or_default();
    let named = manifest.values("tls-sni-cert-key").filter_map(|value| SniValue::parse(value).ok());
    let names = named.flat_map(|SniValue { cert, names, .. }| match names.is_empty() {
        true => host_names(&certificates(&cert).unwrap_or_default()),
        false => names,
    });
    names.chain(endpoint.map(|endpoint| endpoint.host.clone())).collect()
}

impl TestHello {
    async fn to_backend(&self, server: &Server) -> Result<ServedCertificate, String> {
        let Endpoint { host, port } = &server.backend.config.endpoint;
        let handshake = async {
            let socket = TcpStream::connect((host.as_str(), *port)).await;
            self.send(socket.map_err(|_| "it cannot be reached")?).await
        };
        tokio::time::timeout(TIMEOUT, handshake).await.map_err(|_| "it does not answer")?
    }

    async fn to_gateway(&self, pki: &Pki) -> Result<ServedCertificate, String> {
        let (client, server) = tokio::io::duplex(64 * 1024);
        tokio::join!(self.send(client), TlsAcceptor::from(pki.serving.for_address(NO_ADDRESS)).accept(server))
            .0
    }

    async fn send(&self, stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<ServedCertificate, String> {
        let (mut provider, recorder) =
            (CryptoProvider::clone(&PROVIDER), Arc::<CertificateRecorder>::default());
        provider
            .cipher_suites
            .retain(|suite| self.suites.is_none_or(|suites| suites.contains(&suite.suite())));
        let versions =
            if self.suites.is_some() { &[&rustls::version::TLS12] } else { rustls::DEFAULT_VERSIONS };
        let config = ClientConfig::builder_with_provider(Arc::new(provider))
            .with_protocol_versions(versions)
            .map_err(|_| "the handshake cannot be set up")?
            .dangerous()
            .with_custom_certificate_verifier(recorder.clone())
            .with_no_client_auth();
        // A client that dials an IP address sends no SNI name.
        let name = self.name.clone().unwrap_or(NO_ADDRESS.into());
        let failure = TlsConnector::from(Arc::new(config)).connect(name, stream).await.err();
        let cause = failure.as_ref().and_then(|error| error.get_ref()?.downcast_ref());
        match (recorder.0.get(), cause) {
            (Some(certificate), _) => Ok(Some(certificate.clone())),
            (None, Some(rustls::Error::AlertReceived(_))) => Ok(None),
            (None, _) => Err("it breaks the handshake off".into()),
        }
    }
}

/// A verifier that records the server's certificate and then rejects it, whatever it is.
#[derive(Debug, Default)]
struct CertificateRecorder(OnceLock<CertificateDer<'static>>);

impl ServerCertVerifier for CertificateRecorder {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.0.get_or_init(|| leaf.clone().into_owned());
        Err(CertificateError::ApplicationVerificationFailure.into())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(CertificateError::ApplicationVerificationFailure.into())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(CertificateError::ApplicationVerificationFailure.into())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}

/// The ciphers to test. Each is offered for both ECDSA and RSA keys, since the gateway's key may be of
/// another type than an apiserver's.
const CIPHERS: [(&str, [CipherSuite; 2]); 3] = [
    (
        "AES-128-GCM",
        [
            CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
            CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
        ],
    ),
    (
        "AES-256-GCM",
        [
            CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
            CipherSuite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
        ],
    ),
    (
        "ChaCha20-Poly1305",
        [
            CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
            CipherSuite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256,
        ],
    ),
];
const NO_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);
const TIMEOUT: Duration = Duration::from_secs(5);
