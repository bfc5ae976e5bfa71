//! The server side of a client's TLS handshake: versions, cipher suites, and the choice of serving certificate.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{ServerConfig, SupportedCipherSuite};
use x509_parser::extensions::GeneralName;

use crate::auth::{Authorities, ProofOfKey};
use crate::config::{ServingTls, TlsVersion};
use crate::crypto::PROVIDER;

pub struct ServerConfigs {
    usual: Arc<ServerConfig>,
    /// A client that connects to an IP address sends no SNI name. It gets the certificate configured for that address.
    by_address: HashMap<IpAddr, Arc<ServerConfig>>,
}

/// Chooses a certificate as the apiserver does.
#[derive(Clone, Debug)]
struct Certificates {
    default: Arc<CertifiedKey>,
    /// The certificate for a client that sends no SNI name.
    unnamed: Arc<CertifiedKey>,
    by_name: Arc<ByName>,
    /// The certificates by every name that they contain. This is the fallback for a name that is not in `by_name`.
    by_content: Arc<ByName>,
}

type ByName = HashMap<String, Arc<CertifiedKey>>;

impl ServerConfigs {
    /// `named` holds one certificate and key for each entry of `settings.sni`, in the same order.
    pub(super) fn new(
        settings: &ServingTls,
        default: CertifiedKey,
        named: Vec<CertifiedKey>,
        clients: Option<&Authorities>,
    ) -> Result<Self, rustls::Error> {
        let certificates = Certificates::new(settings, default, named);
        let is_allowed = |suite: &SupportedCipherSuite| match (suite, settings.min_version) {
            (SupportedCipherSuite::Tls13(_), _) => true,
            (_, TlsVersion::Tls13) => false,
            _ => settings.cipher_suites.as_ref().is_none_or(|allowed| allowed.contains(&suite.suite())),
        };
        let mut provider = CryptoProvider::clone(&PROVIDER);
        provider.cipher_suites.retain(is_allowed);
        let has_suites =
            |version: &&_| provider.cipher_suites.iter().any(|suite| suite.version() == *version);
        let versions: Vec<_> = rustls::DEFAULT_VERSIONS.iter().copied().filter(has_suites).collect();
        let mut config = ServerConfig::builder_with_provider(Arc::new(provider))
            .with_protocol_versions(&versions)?
            .with_client_cert_verifier(Arc::new(ProofOfKey {
                issuers: clients.map(Authorities::subjects).unwrap_or_default(),
            }))
            .with_cert_resolver(Arc::new(certificates.clone()));
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        config.ignore_client_order = true;
        config.send_tls13_tickets = 1;

        let for_address = |(name, pair): (&String, &Arc<CertifiedKey>)| {
            let (address, mut config) = (name.parse().ok()?, config.clone());
            config.cert_resolver = Arc::new(Certificates { unnamed: pair.clone(), ..certificates.clone() });
            Some((address, Arc::new(config)))
        };
        let by_address = certificates.by_name.iter().filter_map(for_address).collect();
        Ok(Self { usual: Arc::new(config), by_address })
    }

    /// `local` is the address that the client has dialled.
    pub fn for_address(&self, local: IpAddr) -> Arc<ServerConfig> {
        self.by_address.get(&local.to_canonical()).unwrap_or(&self.usual).clone()
    }
}

impl Certificates {
    /// Names from the config take precedence over names found in certificates. Otherwise the earlier entry wins.
    fn new(settings: &ServingTls, default: CertifiedKey, named: Vec<CertifiedKey>) -> Self {
        let (default, named): (_, Vec<_>) = (Arc::new(default), named.into_iter().map(Arc::new).collect());
        let add = |map: &mut ByName, names: &[String], pair: &Arc<CertifiedKey>| {
            for name in names {
                map.entry(name.to_ascii_lowercase()).or_insert_with(|| pair.clone());
            }
        };
        let (mut by_name, mut by_content) = (ByName::new(), ByName::new());
        for (given, pair) in settings.sni.iter().zip(&named) {
            add(&mut by_name, &given.names, pair);
        }
        for (_, pair) in settings.sni.iter().zip(&named).filter(|(given, _)| given.names.is_empty()) {
            add(&mut by_name, &host_names(&pair.cert), pair);
        }
        for pair in [&default].into_iter().chain(&named) {
            add(&mut by_content, &host_names(&pair.cert), pair);
        }
        Self {
            unnamed: default.clone(),
            default,
            by_name: Arc::new(by_name),
            by_content: Arc::new(by_content),
        }
    }

    /// `name` is the client's SNI name, which rustls has already converted to lower case.
    fn choose(&self, name: Option<&str>) -> &Arc<CertifiedKey> {
        let Some(name) = name else { return &self.unnamed };
        if self.by_name.is_empty() {
            return &self.default;
        }
        let wildcard = name.split_once('.').map_or("*".into(), |(_, domain)| format!("*.{domain}"));
        let found = [&self.by_name, &self.by_content]
            .into_iter()
            .find_map(|map| map.get(name).or(map.get(&wildcard)));
        found.unwrap_or(&self.default)
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.choose(hello.server_name()).clone())
    }
}

/// Returns the names for which an apiserver would serve this chain: the leaf's DNS names, and its common name unless
/// that is an IP address.
pub fn host_names(chain: &[CertificateDer<'_>]) -> Vec<String> {
    let Some(Ok((_, leaf))) = chain.first().map(|der| x509_parser::parse_x509_certificate(der)) else {
        return Vec::new();
    };
    let common = leaf.subject().iter_common_name().last().and_then(|name| name.as_str().ok());
    let alternatives = leaf.subject_alternative_name().ok().flatten();
    let alternatives = alternatives.iter().flat_map(|extension| &extension.value.general_names);
    let dns = alternatives
        .filter_map(|name| if let GeneralName::DNSName(name) = name { Some(*name) } else { None });
    dns.chain(common.filter(|name| name.parse::<IpAddr>().is_err())).map(str::to_owned).collect()
}
