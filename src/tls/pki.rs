//! Validates the certificate and key files, and builds the TLS configurations from them.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::digest;
use http::HeaderValue;
use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use super::backend::BackendVerifier;
use super::pem::{self, PemError};
use super::serving::ServerConfigs;
use crate::auth::{AssertionMethod, Authorities, ChainError};
use crate::clock::{UnixSeconds, date, unix_now};
use crate::config::{
    BackendConfig, Endpoint, GatewayCredential, KeyPair, Origin, PkiFile, PkiFiles, Problems,
};
use crate::crypto::PROVIDER;
use crate::files;

/// The files' contents at one moment.
pub struct KeyFiles<'a> {
    names: &'a PkiFiles,
    contents: HashMap<&'a Path, std::io::Result<Vec<u8>>>,
}

/// One consistent set of key material. A reload makes a new one.
pub struct Pki {
    pub serving: ServerConfigs,
    /// This and `assertion_method` are `None` in `tokens-only` mode.
    pub client_authorities: Option<Arc<Authorities>>,
    pub assertion_method: Option<AssertionMethod>,
    front_proxy: BackendTls,
    backend_pairs: Vec<(Endpoint, BackendTls)>,
    /// The configuration for backend connections that present no client certificate.
    pub without_certificate: BackendTls,
    /// A hash of the backend CA and the gateway's credentials. When it changes, backend connections have to be replaced.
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
        let mut contents = HashMap::new();
        for file in names.all() {
            contents.entry(&*file.path).or_insert_with(|| files::read_limited(&file.path));
        }
        Self { names, contents }
    }

    /// Returns a hash that changes whenever any of the files does, or the backend that a pair is for.
    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint_of(self.names.all())
    }

    fn fingerprint_of(&self, files: impl Iterator<Item = &'a PkiFile>) -> Fingerprint {
        let contents = files.map(|file| self.contents[&*file.path].as_deref().unwrap_or_default());
        let backends: Vec<_> = self.names.backend_pairs.iter().map(|pair| pair.backend.to_string()).collect();
        let mut digest = digest::Context::new(&digest::SHA256);
        for part in contents.chain(backends.iter().map(String::as_bytes)) {
            digest.update(&part.len().to_le_bytes());
            digest.update(part);
        }
        Fingerprint(digest.finish().as_ref().to_vec())
    }

    pub fn load(&self) -> Result<Pki, Problems> {
        let (names, mut problems) = (self.names, Problems::default());
        let serving = self.pair(&names.serving, &mut problems);
        let clients = names.client_ca.as_ref().and_then(|file| self.authorities(file, &mut problems));
        let backends = self.authorities(&names.backend_ca, &mut problems);
        let own_pair = names.credential.pair().and_then(|files| self.pair(files, &mut problems));
        let token = names.credential.token().and_then(|file| self.parse(file, bearer_token, &mut problems));
        let backend_pairs: Vec<_> =
            names.backend_pairs.iter().filter_map(|pair| self.pair(&pair.files, &mut problems)).collect();
        let named: Vec<_> =
            names.tls.sni.iter().filter_map(|named| self.pair(&named.files, &mut problems)).collect();
        let (Some(serving), Some(backends), true) = (serving, backends, problems.is_empty()) else {
            return Err(problems);
        };
        let has_foreign_serving_certificate = clients.iter().chain([&backends]).all(|authorities| {
            authorities.verify_server(&serving.cert[0], &serving.cert[1..], unix_now())
                == Err(ChainError::Untrusted)
        });
        let verifier = Arc::new(BackendVerifier(Arc::new(backends)));
        let build = || {
            let backend_pairs = names.backend_pairs.iter().zip(backend_pairs).map(|(files, pair)| {
                BackendTls::new(verifier.clone(), Some(pair)).map(|tls| (files.backend.clone(), tls))
            });
            Ok(Pki {
                serving: ServerConfigs::new(&names.tls, serving, named, clients.as_ref())?,
                client_authorities: clients.map(Arc::new),
                assertion_method: match names.credential {
                    GatewayCredential::FrontProxy(_) => Some(AssertionMethod::FrontProxy),
                    GatewayCredential::ImpersonatorCertificate(_)
                    | GatewayCredential::ImpersonatorToken(_) => {
                        Some(AssertionMethod::Impersonation { token })
                    }
                    GatewayCredential::None => None,
                },
                front_proxy: BackendTls::new(verifier.clone(), own_pair)?,
                backend_pairs: backend_pairs.collect::<Result<_, _>>()?,
                without_certificate: BackendTls::new(verifier, None)?,
                backend_fingerprint: self.fingerprint_of(names.for_backends()),
                expiries: self.expiries(),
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

    /// If several certificates have the same role, the metric shows the last in this list, which expires first.
    fn expiries(&self) -> Vec<Expiry> {
        let names = self.names;
        let own_role = if matches!(names.credential, GatewayCredential::FrontProxy(_)) {
            "front_proxy"
        } else {
            "impersonator"
        };
        let leaves = [("serving", &names.serving)]
            .into_iter()
            .chain(names.credential.pair().map(|pair| (own_role, pair)))
            .chain(names.backend_pairs.iter().map(|pair| (own_role, &pair.files)))
            .chain(names.tls.sni.iter().map(|named| ("sni", &named.files)));
        let bundles =
            names.client_ca.iter().map(|file| ("client_ca", file)).chain([("backend_ca", &names.backend_ca)]);
        let expiry = |role, file: &PkiFile, count| {
            let mut certificates =
                self.parse(file, pem::certificates, &mut Problems::default()).unwrap_or_default();
            certificates.truncate(count);
            Expiry { role, not_after: last_expiry(&certificates), file: file.clone() }
        };
        let mut expiries: Vec<_> = leaves.map(|(role, pair)| expiry(role, &pair.cert, 1)).collect();
        expiries.extend(bundles.map(|(role, file)| expiry(role, file, usize::MAX)));
        expiries.sort_by_key(|expiry| std::cmp::Reverse(expiry.not_after));
        expiries
    }

    fn pair(&self, files: &KeyPair, problems: &mut Problems) -> Option<CertifiedKey> {
        let chain = self.parse(&files.cert, pem::certificates, problems);
        let key = self.parse(&files.key, pem::private_key, problems);
        let (chain, key) = (chain?, key?);
        // `CertifiedKey::keys_match` would refuse an X.509 v1 certificate.
        let (_, leaf) = x509_parser::parse_x509_certificate(&chain[0]).ok()?;
        if key.public_key().is_some_and(|public| *public != *leaf.public_key().raw) {
            let [certificate, key] = files.both();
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

    fn authorities(&self, file: &PkiFile, problems: &mut Problems) -> Option<Authorities> {
        let unusable =
            |_| PemError { fault: "holds a certificate that cannot serve as a CA", remedy: "remove it" };
        self.parse(file, |text| Authorities::new(pem::certificates(text)?).map_err(unusable), problems)
    }

    fn parse<T>(
        &self,
        file: &PkiFile,
        read: impl Fn(&[u8]) -> Result<T, PemError>,
        problems: &mut Problems,
    ) -> Option<T> {
        let path = file.path.display();
        let (fault, remedy) = match self.contents[&*file.path].as_deref().map(read) {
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
    /// Returns the configuration for connections to this backend on which the gateway vouches for users.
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

/// Returns the value of an `Authorization` header.
fn bearer_token(file: &[u8]) -> Result<HeaderValue, PemError> {
    let text = String::from_utf8_lossy(file);
    let token = text.trim_start_matches('\u{feff}').trim();
    let is_token =
        (1..=MAX_TOKEN_LENGTH).contains(&token.len()) && token.bytes().all(|byte| byte.is_ascii_graphic());
    let mut value =
        HeaderValue::try_from(format!("Bearer {token}")).ok().filter(|_| is_token).ok_or(PemError {
            fault: "does not hold one token of up to 64 KiB",
            remedy: "save only the token in it, as UTF-8 and without `Bearer`",
        })?;
    value.set_sensitive(true);
    Ok(value)
}

/// Returns the latest expiry time, because a bundle is usable until its last certificate expires.
fn last_expiry(certificates: &[CertificateDer<'_>]) -> UnixSeconds {
    let parsed = certificates.iter().filter_map(|der| x509_parser::parse_x509_certificate(der).ok());
    parsed.map(|(_, certificate)| certificate.validity().not_after.timestamp()).max().unwrap_or(0)
}

const MAX_TOKEN_LENGTH: usize = 64 * 1024;
