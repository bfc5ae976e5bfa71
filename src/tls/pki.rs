//! Validates the certificate and key files, and builds the TLS configurations from them.

use std::ops::Range;
use std::sync::Arc;

use aws_lc_rs::digest;
use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use super::backend::BackendVerifier;
use super::pem::{self, PemError};
use super::serving::ServerConfigs;
use crate::auth::{Authorities, ChainError};
use crate::clock::{UnixSeconds, date, unix_now};
use crate::config::{BackendConfig, Endpoint, Origin, PkiFile, PkiFiles, Problems};
use crate::crypto::PROVIDER;

/// The files' contents at one moment.
pub struct KeyFiles<'a> {
    names: &'a PkiFiles,
    /// `files` and `contents` are both in the order of `PkiFiles::all`.
    files: Vec<&'a PkiFile>,
    contents: Vec<std::io::Result<Vec<u8>>>,
}

/// One consistent set of key material. A reload makes a new one.
pub struct Pki {
    pub serving: ServerConfigs,
    pub client_authorities: Arc<Authorities>,
    front_proxy: BackendTls,
    backend_pairs: Vec<(Endpoint, BackendTls)>,
    /// The configuration for backend connections that present no client certificate.
    pub without_certificate: BackendTls,
    /// A hash of the backend CA and the front-proxy pairs. When it changes, backend connections have to be replaced.
    pub backend_fingerprint: Fingerprint,
    pub expiries: Vec<Expiry>,
    /// Whether the serving certificate comes from none of the CAs that the gateway knows.
    pub has_foreign_serving_certificate: bool,
}

pub struct BackendTls {
    pub http1: Arc<ClientConfig>,
    pub http2: Arc<ClientConfig>,
}

pub struct Expiry {
    /// The certificate's role, which is the label of the expiry metric.
    pub role: &'static str,
    pub not_after: UnixSeconds,
    file: PkiFile,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fingerprint(Vec<u8>);

impl<'a> KeyFiles<'a> {
    pub fn read(names: &'a PkiFiles) -> Self {
        let files: Vec<_> = names.all().collect();
        Self { names, contents: files.iter().map(|file| std::fs::read(&file.path)).collect(), files }
    }

    /// Returns a hash that changes whenever any of the files does, or the backend that a pair is for.
    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint_of(0..self.contents.len())
    }

    fn fingerprint_of(&self, files: Range<usize>) -> Fingerprint {
        let contents = self.contents[files].iter().map(|file| file.as_deref().unwrap_or_default());
        let backends: Vec<_> = self.names.backend_pairs.iter().map(|pair| pair.backend.to_string()).collect();
        let digests = contents
            .chain(backends.iter().map(String::as_bytes))
            .map(|part| digest::digest(&digest::SHA256, part));
        Fingerprint(digests.flat_map(|digest| digest.as_ref().to_vec()).collect())
    }

    pub fn load(&self) -> Result<Pki, Problems> {
        let mut problems = Problems::default();
        let serving = self.pair(0, &mut problems);
        let clients = self.authorities(2, &mut problems);
        let backends = self.authorities(3, &mut problems);
        let front_proxy = self.pair(4, &mut problems);
        let further: Vec<_> =
            (6..self.files.len()).step_by(2).map(|index| self.pair(index, &mut problems)).collect();
        let (Some(serving), Some(clients), Some(backends), Some(front_proxy), Some(mut own_pairs)) =
            (serving, clients, backends, front_proxy, further.into_iter().collect::<Option<Vec<_>>>())
        else {
            return Err(problems);
        };
        let named = own_pairs.split_off(self.names.backend_pairs.len());
        let own_pairs: Vec<_> = self.names.backend_pairs.iter().zip(own_pairs).collect();
        let expiry = |role, file: &PkiFile, not_after| Expiry { role, not_after, file: file.clone() };
        let mut expiries = vec![
            expiry("serving", &self.names.serving_cert, last_expiry(&serving.cert[..1])),
            expiry("client_ca", &self.names.client_ca, clients.1),
            expiry("backend_ca", &self.names.backend_ca, backends.1),
            expiry("front_proxy", &self.names.front_proxy_cert, last_expiry(&front_proxy.cert[..1])),
        ];
        let named_expiries = self.names.tls.sni.iter().zip(&named);
        expiries.extend(
            named_expiries.map(|(files, pair)| expiry("sni", &files.cert, last_expiry(&pair.cert[..1]))),
        );
        expiries.extend(
            own_pairs
                .iter()
                .map(|(files, pair)| expiry("front_proxy", &files.cert, last_expiry(&pair.cert[..1]))),
        );
        // If several certificates have the same role, the metric shows the last in this list, which expires first.
        expiries.sort_by_key(|expiry| std::cmp::Reverse(expiry.not_after));
        let has_foreign_serving_certificate = [&clients.0, &backends.0].iter().all(|authorities| {
            authorities.verify_server(&serving.cert[0], &serving.cert[1..], unix_now())
                == Err(ChainError::Untrusted)
        });
        let backend_fingerprint = self.fingerprint_of(3..6 + 2 * own_pairs.len());
        let verifier = Arc::new(BackendVerifier(Arc::new(backends.0)));
        let build = || {
            let backend_pairs = own_pairs.into_iter().map(|(files, pair)| {
                BackendTls::new(verifier.clone(), Some(pair)).map(|tls| (files.backend.clone(), tls))
            });
            Ok(Pki {
                serving: ServerConfigs::new(&self.names.tls, serving, named, &clients.0)?,
                client_authorities: Arc::new(clients.0),
                front_proxy: BackendTls::new(verifier.clone(), Some(front_proxy))?,
                backend_pairs: backend_pairs.collect::<Result<_, _>>()?,
                without_certificate: BackendTls::new(verifier, None)?,
                backend_fingerprint,
                expiries,
                has_foreign_serving_certificate,
            })
        };
        build().map_err(|error: rustls::Error| {
            problems.add(
                &Origin::CommandLine,
                "pki",
                format!("TLS cannot be set up: {error}"),
                "report this as a bug",
            );
            problems
        })
    }

    /// Loads the certificate chain in file `index` and its key in file `index + 1`.
    fn pair(&self, index: usize, problems: &mut Problems) -> Option<CertifiedKey> {
        let chain = self.parse(index, pem::certificates, problems);
        let key = self.parse(index + 1, pem::private_key, problems);
        let (chain, key) = (chain?, key?);
        // `CertifiedKey::keys_match` would refuse an X.509 v1 certificate.
        let (_, leaf) = x509_parser::parse_x509_certificate(&chain[0]).ok()?;
        if key.public_key().is_some_and(|public| *public != *leaf.public_key().raw) {
            let [certificate, key] = [index, index + 1].map(|index| self.files[index]);
            let fault = format!("{} is not the key of {}", key.path.display(), certificate.path.display());
            problems.add(
                &key.origin,
                key.key,
                fault,
                "give the two files that were issued together, leaf first",
            );
            return None;
        }
        Some(CertifiedKey::new(chain, key))
    }

    fn authorities(&self, index: usize, problems: &mut Problems) -> Option<(Authorities, UnixSeconds)> {
        let read = |file: &[u8]| {
            let certificates = pem::certificates(file)?;
            let not_after = last_expiry(&certificates);
            let unusable =
                PemError { fault: "holds a certificate that cannot serve as a CA", remedy: "remove it" };
            Ok((Authorities::new(certificates).map_err(|_| unusable)?, not_after))
        };
        self.parse(index, read, problems)
    }

    fn parse<T>(
        &self,
        index: usize,
        read: impl Fn(&[u8]) -> Result<T, PemError>,
        problems: &mut Problems,
    ) -> Option<T> {
        let file = self.files[index];
        let path = file.path.display();
        let (fault, remedy) = match self.contents[index].as_deref().map(read) {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(PemError { fault, remedy })) => (format!("{path} {fault}"), remedy),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => (
                format!("{path} does not exist"),
                "check the path; if kubeadm has yet to make it, only `run` with --wait-for-pki can wait for it",
            ),
            Err(error) => (format!("cannot read {path}: {error}"), "name a file that this user may read"),
        };
        problems.add(&file.origin, file.key, fault, remedy);
        None
    }
}

impl Pki {
    /// Returns the configuration for connections to this backend that present a front-proxy certificate.
    pub fn front_proxy(&self, backend: &BackendConfig) -> &BackendTls {
        let own = self.backend_pairs.iter().find(|(endpoint, _)| *endpoint == backend.endpoint);
        own.map_or(&self.front_proxy, |(_, tls)| tls)
    }

    /// Reports the certificates that have expired. The gateway still starts with them, and serves the clients that it
    /// can.
    pub fn expired(&self, now: UnixSeconds) -> Problems {
        let mut problems = Problems::default();
        for Expiry { not_after, file, .. } in self.expiries.iter().filter(|expiry| expiry.not_after < now) {
            let fault = format!("{} expired at {}", file.path.display(), date(*not_after));
            problems.add(&file.origin, file.key, fault, "renew it, for instance with `kubeadm certs renew`");
        }
        problems
    }
}

impl BackendTls {
    fn new(verifier: Arc<BackendVerifier>, identity: Option<CertifiedKey>) -> Result<Self, rustls::Error> {
        let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(verifier);
        let mut config = match identity {
            Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
            None => builder.with_no_client_auth(),
        };
        // Resumption is off because rustls stores sessions by server name, and all backends share one name.
        config.resumption = rustls::client::Resumption::disabled();
        let speaking = |protocols: &[&[u8]]| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
            Arc::new(config)
        };
        Ok(Self { http1: speaking(&[b"http/1.1"]), http2: speaking(&[b"h2", b"http/1.1"]) })
    }
}

/// Returns the latest expiry time, because a bundle is usable until its last certificate expires.
fn last_expiry(certificates: &[CertificateDer<'_>]) -> UnixSeconds {
    let parsed = certificates.iter().filter_map(|der| x509_parser::parse_x509_certificate(der).ok());
    parsed.map(|(_, certificate)| certificate.validity().not_after.timestamp()).max().unwrap_or(0)
}
