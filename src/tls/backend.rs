//! Verifies a backend's certificate by the rules of a Go client, so that what works with kubectl works here.
//!
//! rustls's own verifier refuses a CA certificate as the leaf, and a leaf that is itself the trusted root.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, SignatureScheme};

use crate::auth::{Authorities, ChainError};
use crate::clock::UnixSeconds;
use crate::crypto::PROVIDER;

#[derive(Debug)]
pub(super) struct BackendVerifier(pub Arc<Authorities>);

impl ServerCertVerifier for BackendVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.0.verify_server(leaf, intermediates, now.as_secs() as UnixSeconds).map_err(
            |error| match error {
                ChainError::Expired => CertificateError::Expired,
                ChainError::NotYetValid => CertificateError::NotValidYet,
                ChainError::Untrusted => CertificateError::UnknownIssuer,
                ChainError::WrongUsage => CertificateError::InvalidPurpose,
                ChainError::Malformed => CertificateError::BadEncoding,
            },
        )?;
        rustls::client::verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        rustls::crypto::verify_tls12_signature(
            message,
            leaf,
            signed,
            &PROVIDER.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        rustls::crypto::verify_tls13_signature(
            message,
            leaf,
            signed,
            &PROVIDER.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}
