//! Makes certificates for tests, including unusual and invalid ones.

mod der;
mod template;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::prelude::*;
pub use rcgen::KeyPair;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
pub use template::{Attribute, KeyKind, PolicyExtension, Template, Usage};

/// A chain, leaf first, with the leaf's key.
#[derive(Clone)]
pub struct Credential {
    pub chain: Vec<CertificateDer<'static>>,
    pub key: Arc<KeyPair>,
}

/// A folder of keys and certificates in kubeadm's layout.
#[derive(Clone)]
pub struct Pki {
    pub dir: PathBuf,
    pub ca: Credential,
    pub front_proxy_ca: Credential,
}

impl Pki {
    /// Generates the keys without kubeadm, which may not be installed when the apiservers are simulated.
    pub fn generate(dir: PathBuf) -> Self {
        std::fs::create_dir_all(&dir).unwrap();
        let [ca, front_proxy_ca] =
            ["kubernetes", "front-proxy-ca"].map(|name| Template::authority(name).self_signed());
        ca.save(&dir, "ca");
        front_proxy_ca.save(&dir, "front-proxy-ca");
        ca.issue(&Template::apiserver()).save(&dir, "apiserver");
        front_proxy_ca.issue(&Template::user("front-proxy-client", &[])).save(&dir, "front-proxy-client");
        Self { dir, ca, front_proxy_ca }
    }

    pub fn load(dir: PathBuf) -> Self {
        Self {
            ca: Credential::load(&dir, "ca"),
            front_proxy_ca: Credential::load(&dir, "front-proxy-ca"),
            dir,
        }
    }

    /// Copies the keys to another folder, where a test can change them without affecting the apiservers.
    pub fn copy_to(&self, dir: PathBuf) -> Self {
        std::fs::create_dir_all(&dir).unwrap();
        for file in
            std::fs::read_dir(&self.dir).unwrap().map(Result::unwrap).filter(|file| file.path().is_file())
        {
            std::fs::copy(file.path(), dir.join(file.file_name())).unwrap();
        }
        Self { dir, ..self.clone() }
    }

    pub fn user(&self, name: &str, groups: &[&str]) -> Credential {
        self.ca.issue(&Template::user(name, groups))
    }

    pub fn admin(&self) -> Credential {
        self.user("admin", &["system:masters"])
    }
}

impl Credential {
    pub fn load(dir: &Path, stem: &str) -> Self {
        let chain = CertificateDer::pem_file_iter(dir.join(format!("{stem}.crt")))
            .unwrap()
            .map(Result::unwrap)
            .collect();
        let key = KeyPair::try_from(&PrivateKeyDer::from_pem_file(dir.join(format!("{stem}.key"))).unwrap())
            .unwrap();
        Self { chain, key: Arc::new(key) }
    }

    /// Writes `STEM.crt` and `STEM.key`. Each file is replaced atomically, by a rename.
    pub fn save(&self, dir: &Path, stem: &str) {
        replace(&dir.join(format!("{stem}.crt")), &self.chain_pem());
        replace(&dir.join(format!("{stem}.key")), &self.key.serialize_pem());
    }

    pub fn chain_pem(&self) -> String {
        self.chain.iter().map(|der| pem("CERTIFICATE", der)).collect()
    }

    /// Issues a certificate. The result includes this issuer's chain, unless the issuer is a root.
    pub fn issue(&self, template: &Template) -> Credential {
        let (_, own) = x509_parser::parse_x509_certificate(&self.chain[0]).unwrap();
        let mut issued = template.sign(Some((own.subject().as_raw(), &self.key)));
        issued.chain.extend(self.chain.iter().filter(|_| own.subject() != own.issuer()).cloned());
        issued
    }

    /// Returns a rustls resolver. It does not check that the key matches the certificate, so that a test can
    /// present a mismatched pair.
    pub fn resolver(&self) -> Arc<SingleCertAndKey> {
        let key = PrivateKeyDer::try_from(self.key.serialize_der()).unwrap();
        let key = rustls::crypto::aws_lc_rs::sign::any_supported_type(&key).unwrap();
        Arc::new(CertifiedKey::new(self.chain.clone(), key).into())
    }
}

pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

pub fn pem(label: &str, der: &[u8]) -> String {
    let lines: Vec<_> = der.chunks(48).map(|chunk| BASE64_STANDARD.encode(chunk)).collect();
    format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", lines.join("\n"))
}

/// Replaces a file atomically, by writing a new one beside `path` and renaming it.
pub fn replace(path: &Path, contents: &str) {
    let fresh = path.with_extension("fresh");
    std::fs::write(&fresh, contents).unwrap();
    std::fs::rename(fresh, path).unwrap();
}
