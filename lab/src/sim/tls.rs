//! TLS for the lab's own servers.

use std::sync::Arc;

use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use crate::pki::{Credential, provider};

/// Builds a TLS acceptor. A client certificate is optional, but one that is presented must come from `client_ca`.
pub fn acceptor(serving: &Credential, client_ca: &Credential) -> TlsAcceptor {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(client_ca.chain.clone());
    let verifier = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider())
        .allow_unauthenticated()
        .build()
        .unwrap();
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(serving.resolver());
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    TlsAcceptor::from(Arc::new(config))
}
