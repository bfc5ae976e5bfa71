//! Reads certificates and keys from PEM files, and tolerates the changes that editors and copying often make to them.

use std::sync::Arc;

use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::SigningKey;

use crate::crypto::PROVIDER;

/// A problem with a file, and its remedy. Neither text quotes the file, because it may contain a key.
#[derive(Debug)]
pub struct PemError {
    pub fault: &'static str,
    pub remedy: &'static str,
}

impl PemError {
    pub fn at(&self, path: &std::path::Path) -> String {
        format!("{} {}; {}", path.display(), self.fault, self.remedy)
    }
}

const DAMAGED: PemError =
    PemError { fault: "has a PEM block that is cut short or damaged", remedy: "copy the file again" };

/// Returns the file's certificates. Fails if there are none, or if any of them does not parse.
pub fn certificates(file: &[u8]) -> Result<Vec<CertificateDer<'static>>, PemError> {
    let certificates: Vec<_> =
        CertificateDer::pem_slice_iter(&tidy(file)).collect::<Result<_, _>>().map_err(|_| DAMAGED)?;
    if certificates.is_empty() {
        return Err(PemError {
            fault: "holds no certificate",
            remedy: "give a PEM file with a BEGIN CERTIFICATE block",
        });
    }
    match certificates.iter().all(|der| x509_parser::parse_x509_certificate(der).is_ok()) {
        true => Ok(certificates),
        false => Err(DAMAGED),
    }
}

/// Returns the file's first private key, which may be in PKCS#1, SEC1 or PKCS#8 format.
pub fn private_key_der(file: &[u8]) -> Result<PrivateKeyDer<'static>, PemError> {
    let encrypted = ["BEGIN ENCRYPTED PRIVATE KEY", "Proc-Type: 4,ENCRYPTED"];
    if encrypted.iter().any(|mark| memchr::memmem::find(file, mark.as_bytes()).is_some()) {
        return Err(PemError { fault: "is encrypted", remedy: "remove the passphrase with `openssl pkey`" });
    }
    PrivateKeyDer::from_pem_slice(&tidy(file)).map_err(|error| match error {
        pem::Error::NoItemsFound => PemError {
            fault: "holds no private key",
            remedy: "give a PEM file with a PKCS#1, SEC1 or PKCS#8 key",
        },
        _ => DAMAGED,
    })
}

pub fn private_key(file: &[u8]) -> Result<Arc<dyn SigningKey>, PemError> {
    PROVIDER.key_provider.load_private_key(private_key_der(file)?).map_err(|_| PemError {
        fault: "holds a key that cannot be used",
        remedy: "use RSA of 2048 bits or more, ECDSA on P-256, P-384 or P-521, or Ed25519",
    })
}

/// Removes byte-order marks and the whitespace around lines. The PEM parser would otherwise take such a block for a
/// comment, and silently leave a CA out of its bundle.
fn tidy(file: &[u8]) -> Vec<u8> {
    let text =
        String::from_utf8_lossy(file).replace('\u{feff}', "").replace("----------BEGIN", "-----\n-----BEGIN");
    text.split(['\r', '\n']).flat_map(|line| [line.trim(), "\n"]).collect::<String>().into_bytes()
}
