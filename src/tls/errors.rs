//! Turns TLS errors into messages for operators. rustls prints many of its errors in Rust's debug format.

use rustls::{AlertDescription, CertificateError, Error};

/// Explains why a handshake failed, in a sentence whose subject is the peer.
pub fn explain(error: &Error) -> String {
    match error {
        Error::InvalidCertificate(error) => return explain_certificate(error),
        Error::InvalidMessage(_) => "it does not speak TLS",
        Error::PeerIncompatible(_)
        | Error::AlertReceived(
            AlertDescription::HandshakeFailure
            | AlertDescription::InsufficientSecurity
            | AlertDescription::ProtocolVersion,
        ) => "it has no TLS version, cipher suite or signature scheme in common with the gateway",
        Error::NoApplicationProtocol | Error::AlertReceived(AlertDescription::NoApplicationProtocol) => {
            "it speaks neither HTTP/2 nor HTTP/1.1"
        }
        Error::AlertReceived(
            AlertDescription::BadCertificate
            | AlertDescription::CertificateExpired
            | AlertDescription::CertificateRequired
            | AlertDescription::CertificateUnknown
            | AlertDescription::UnknownCA
            | AlertDescription::UnsupportedCertificate,
        ) => "it refuses the gateway's certificate",
        Error::AlertReceived(alert) => {
            return format!("it ends the handshake with TLS alert {}", u8::from(*alert));
        }
        Error::NoCertificatesPresented => "it shows no certificate",
        _ => "it violates the TLS protocol",
    }
    .into()
}

fn explain_certificate(error: &CertificateError) -> String {
    match error {
        CertificateError::NotValidForNameContext { expected, presented } => {
            // rustls formats each name as `DnsName("a")` or `IpAddress(10.0.0.1)`.
            let bare = |name: &'_ String| {
                name.split_once('(').map_or(&**name, |(_, n)| n.trim_matches(['"', ')'])).to_owned()
            };
            let presented = presented.iter().map(bare).collect::<Vec<_>>().join(", ");
            return format!("its certificate is for [{presented}], not {}", expected.to_str());
        }
        CertificateError::NotValidForName => "its certificate is for another name",
        CertificateError::UnknownIssuer => "its certificate does not come from the backend CA",
        CertificateError::BadSignature => "it does not prove that it holds its certificate's key",
        CertificateError::Expired => "its certificate, or an issuer's, has expired",
        CertificateError::NotValidYet => "its certificate, or an issuer's, is not valid yet",
        CertificateError::InvalidPurpose => "its certificate is not meant for a server",
        _ => {
            "its certificate is malformed, or has an algorithm or a critical extension that is not supported"
        }
    }
    .into()
}
