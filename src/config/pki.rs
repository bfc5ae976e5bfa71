//! The key files, and the identity mode that decides which of them are needed.

use std::fmt;

use super::backend::Endpoint;
use super::reader::Reader;
use super::tls::{KeyPair, PkiFile, ServingTls, read_serving_tls};
use super::value;

#[derive(Clone, Debug, PartialEq)]
pub struct PkiFiles {
    pub wait: bool,
    pub serving: KeyPair,
    /// It is `None` in `tokens-only` mode, where no client certificate is verified.
    pub client_ca: Option<PkiFile>,
    pub backend_ca: PkiFile,
    pub credential: GatewayCredential,
    /// The backends that have a front-proxy pair of their own.
    pub backend_pairs: Vec<BackendPair>,
    /// These settings are loaded and reloaded together with the keys.
    pub tls: ServingTls,
}

/// What the gateway shows to a backend in order to vouch for a user.
#[derive(Clone, Debug, PartialEq)]
pub enum GatewayCredential {
    FrontProxy(KeyPair),
    ImpersonatorCertificate(KeyPair),
    ImpersonatorToken(PkiFile),
    None,
}

#[derive(Clone, Debug, PartialEq)]
pub struct BackendPair {
    pub backend: Endpoint,
    pub files: KeyPair,
}

/// How a backend learns who a client with a certificate is.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum IdentityMode {
    /// The gateway vouches for them with the front-proxy key
    #[default]
    FrontProxy,
    /// The gateway has no credential, and serves only tokens and anonymous requests
    TokensOnly,
    /// The gateway impersonates them
    Impersonate,
}

impl PkiFiles {
    pub fn mode(&self) -> IdentityMode {
        match self.credential {
            GatewayCredential::FrontProxy(_) => IdentityMode::FrontProxy,
            GatewayCredential::ImpersonatorCertificate(_) | GatewayCredential::ImpersonatorToken(_) => {
                IdentityMode::Impersonate
            }
            GatewayCredential::None => IdentityMode::TokensOnly,
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &PkiFile> {
        let named = self.tls.sni.iter().flat_map(|named| named.files.both());
        self.serving.both().into_iter().chain(&self.client_ca).chain(self.for_backends()).chain(named)
    }

    /// Returns the files that connections to backends depend on.
    pub fn for_backends(&self) -> impl Iterator<Item = &PkiFile> {
        let pairs =
            self.credential.pair().into_iter().chain(self.backend_pairs.iter().map(|pair| &pair.files));
        [&self.backend_ca].into_iter().chain(self.credential.token()).chain(pairs.flat_map(KeyPair::both))
    }
}

impl GatewayCredential {
    pub fn pair(&self) -> Option<&KeyPair> {
        match self {
            Self::FrontProxy(pair) | Self::ImpersonatorCertificate(pair) => Some(pair),
            Self::ImpersonatorToken(_) | Self::None => None,
        }
    }

    pub fn token(&self) -> Option<&PkiFile> {
        if let Self::ImpersonatorToken(file) = self { Some(file) } else { None }
    }
}

impl fmt::Display for IdentityMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}

pub(super) fn read_identity_mode(reader: &mut Reader) -> IdentityMode {
    let modes = [
        ("front-proxy", IdentityMode::FrontProxy),
        ("tokens-only", IdentityMode::TokensOnly),
        ("impersonate", IdentityMode::Impersonate),
    ];
    reader.get("identity.mode", value::one_of(&modes)).unwrap_or_default()
}

/// The front-proxy files are not read in another mode, and `tokens-only` does not read the client CA either.
pub(super) fn read_pki(
    reader: &mut Reader,
    mode: IdentityMode,
    backend_pairs: Vec<BackendPair>,
) -> Option<PkiFiles> {
    reject_conflicting_credentials(reader, mode);
    let (dir, has_token) = (reader.path("pki.dir"), reader.node(TOKEN_KEY).is_some());
    let mut unset = Vec::new();
    let mut file = |key, name| {
        let in_dir = || dir.as_ref().map(|(dir, origin)| (dir.join(name), origin.clone()));
        let found = reader.path(key).or_else(in_dir).map(|(path, origin)| PkiFile { path, key, origin });
        unset.extend(found.is_none().then_some(key));
        found
    };
    let pair = |cert: Option<_>, key: Option<_>| Some(KeyPair { cert: cert?, key: key? });
    let serving = pair(file("pki.servingCert", "apiserver.crt"), file("pki.servingKey", "apiserver.key"));
    let client_ca = (mode != IdentityMode::TokensOnly).then(|| file("pki.clientCA", "ca.crt"));
    let backend_ca = file("pki.backendCA", "ca.crt");
    let credential = match mode {
        IdentityMode::FrontProxy => pair(
            file("pki.frontProxyCert", "front-proxy-client.crt"),
            file("pki.frontProxyKey", "front-proxy-client.key"),
        )
        .map(GatewayCredential::FrontProxy),
        IdentityMode::Impersonate if has_token => {
            file(TOKEN_KEY, "token").map(GatewayCredential::ImpersonatorToken)
        }
        IdentityMode::Impersonate => {
            pair(file("pki.backendCert", "impersonator.crt"), file("pki.backendKey", "impersonator.key"))
                .map(GatewayCredential::ImpersonatorCertificate)
        }
        IdentityMode::TokensOnly => Some(GatewayCredential::None),
    };
    if !unset.is_empty() && reader.node("pki.dir").is_none() {
        let remedy =
            format!("set pki.dir or --pki-dir to kubeadm's /etc/kubernetes/pki, or set {}", unset.join(", "));
        reader.missing("pki.dir", &remedy);
    }
    Some(PkiFiles {
        tls: read_serving_tls(reader),
        wait: reader.get("pki.wait", value::boolean).unwrap_or(false),
        serving: serving?,
        client_ca: match client_ca {
            Some(needed) => Some(needed?),
            None => None,
        },
        backend_ca: backend_ca?,
        credential: credential?,
        backend_pairs: if mode == IdentityMode::FrontProxy { backend_pairs } else { Vec::new() },
    })
}

/// An operator who names a credential for impersonation must not get the front-proxy key used in its place.
fn reject_conflicting_credentials(reader: &mut Reader, mode: IdentityMode) {
    for key in ["pki.backendCert", "pki.backendKey", TOKEN_KEY] {
        let Some(node) = reader.node(key) else { continue };
        if mode != IdentityMode::Impersonate {
            let fault = format!("the identity mode {mode} does not use it");
            reader.problems.add(&node.origin, key, fault, "set identity.mode or --identity to impersonate");
        } else if key != TOKEN_KEY && reader.node(TOKEN_KEY).is_some() {
            reader.problems.add(&node.origin, key, format!("{TOKEN_KEY} is set too"), "choose one");
        }
    }
}

const TOKEN_KEY: &str = "pki.backendTokenFile";
