//! The TLS settings for client connections. Their values are spelled as in the apiserver's flags.

use std::path::PathBuf;

use rustls::CipherSuite;

use super::keys;
use super::problem::Origin;
use super::reader::Reader;
use super::value::{self, Parsed};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServingTls {
    pub min_version: TlsVersion,
    /// The suites that TLS 1.2 may use, if they are restricted. As in Go, the TLS 1.3 suites cannot be restricted.
    pub cipher_suites: Option<Vec<CipherSuite>>,
    pub sni: Vec<SniCertKey>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TlsVersion {
    #[default]
    Tls12,
    Tls13,
}

/// An additional serving certificate, for clients that ask for one of its names by SNI.
#[derive(Clone, Debug, PartialEq)]
pub struct SniCertKey {
    pub files: KeyPair,
    /// The names to serve it for. If the list is empty, the names in the certificate are used.
    pub names: Vec<String>,
}

/// One value of `--tls-sni-cert-key`.
#[derive(Debug, PartialEq, Eq)]
pub struct SniValue {
    pub cert: PathBuf,
    pub key: PathBuf,
    pub names: Vec<String>,
}

/// A key file's path, with the setting that named it, so that an error about the file can point to that setting.
#[derive(Clone, Debug, PartialEq)]
pub struct PkiFile {
    pub path: PathBuf,
    pub key: &'static str,
    pub origin: Origin,
}

/// A certificate's file and its key's.
#[derive(Clone, Debug, PartialEq)]
pub struct KeyPair {
    pub cert: PkiFile,
    pub key: PkiFile,
}

impl KeyPair {
    pub fn both(&self) -> [&PkiFile; 2] {
        [&self.cert, &self.key]
    }
}

pub(super) fn read_serving_tls(reader: &mut Reader) -> ServingTls {
    // rustls supports nothing older than TLS 1.2, so the two older versions are treated as TLS 1.2.
    let versions = [
        ("VersionTLS10", TlsVersion::Tls12),
        ("VersionTLS11", TlsVersion::Tls12),
        ("VersionTLS12", TlsVersion::Tls12),
        ("VersionTLS13", TlsVersion::Tls13),
    ];
    let suites = reader.list("tls.cipherSuites", cipher_suites);
    ServingTls {
        min_version: reader.get("tls.minVersion", value::one_of(&versions)).unwrap_or_default(),
        cipher_suites: (!suites.is_empty()).then(|| suites.concat()),
        sni: read_sni_cert_keys(reader),
    }
}

fn read_sni_cert_keys(reader: &mut Reader) -> Vec<SniCertKey> {
    const KEY: &str = "tls.sniCertKeys";
    let items = reader.items(KEY);
    if let Some(surplus) = items.get(MAX_SNI_CERTIFICATES) {
        reader.problems.add(
            &surplus.origin,
            KEY,
            "there are too many",
            format!("list at most {MAX_SNI_CERTIFICATES}"),
        );
        return Vec::new();
    }
    let read = |(index, item)| {
        let SniValue { cert, key, names } =
            reader.scalar(&format!("{KEY}[{index}]"), item, SniValue::parse)?;
        let origin = &item.origin;
        let file = |path| PkiFile { path: origin.folder().join(path), key: KEY, origin: origin.clone() };
        Some(SniCertKey { files: KeyPair { cert: file(cert), key: file(key) }, names })
    };
    items.iter().enumerate().filter_map(read).collect()
}

impl SniValue {
    pub fn parse(text: &str) -> Parsed<Self> {
        let (files, names) = text.split_once(':').map_or((text, None), |(files, names)| (files, Some(names)));
        let files: Vec<_> = files.split(',').map(str::trim).collect();
        let names: Vec<_> =
            names.iter().flat_map(|names| names.split(',')).map(|name| name.trim().to_owned()).collect();
        match files[..] {
            [cert, key] if !files.contains(&"") && !names.iter().any(String::is_empty) => {
                Ok(Self { cert: cert.into(), key: key.into(), names })
            }
            _ => Err("write \"CERT,KEY\" or \"CERT,KEY:NAME,NAME\", in quotes".into()),
        }
    }
}

/// Parses a comma-separated list of suite names, and returns the TLS 1.2 suites among them that rustls supports.
fn cipher_suites(text: &str) -> Parsed<Vec<CipherSuite>> {
    let mut suites = Vec::new();
    for name in text.split(',').map(str::trim) {
        match SUPPORTED_SUITES.iter().find(|(known, _)| *known == name) {
            Some((_, suite)) => suites.push(*suite),
            None if OTHER_SUITES.contains(&name) => {}
            None => {
                let known = SUPPORTED_SUITES.iter().map(|(name, _)| *name).chain(OTHER_SUITES);
                let nearest = keys::nearest(name, known).unwrap_or_default();
                return Err(format!("the apiserver has no suite \"{name}\"; did you mean {nearest}?"));
            }
        }
    }
    Ok(suites)
}

const SUPPORTED_SUITES: [(&str, CipherSuite); 8] = [
    ("TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256", CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256),
    ("TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384", CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384),
    ("TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305", CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256),
    (
        "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256",
        CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
    ),
    ("TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256),
    ("TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384", CipherSuite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384),
    ("TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305", CipherSuite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256),
    ("TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256", CipherSuite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256),
];

/// Further names that the apiserver accepts. The first three belong to TLS 1.3, and rustls lacks the rest.
const OTHER_SUITES: [&str; 19] = [
    "TLS_AES_128_GCM_SHA256",
    "TLS_AES_256_GCM_SHA384",
    "TLS_CHACHA20_POLY1305_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_RC4_128_SHA",
    "TLS_ECDHE_RSA_WITH_3DES_EDE_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_256_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_RC4_128_SHA",
    "TLS_RSA_WITH_3DES_EDE_CBC_SHA",
    "TLS_RSA_WITH_AES_128_CBC_SHA",
    "TLS_RSA_WITH_AES_128_CBC_SHA256",
    "TLS_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_RSA_WITH_AES_256_CBC_SHA",
    "TLS_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_RSA_WITH_RC4_128_SHA",
];

/// The number is limited because each certificate's files are read twice a second, to notice a rotation.
const MAX_SNI_CERTIFICATES: usize = 256;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_named_certificate_is_read_as_the_apiserver_reads_it() {
        let value = |names: &[&str]| {
            Ok(SniValue {
                cert: "a.crt".into(),
                key: "a.key".into(),
                names: names.iter().map(|name| (*name).into()).collect(),
            })
        };
        assert_eq!(SniValue::parse("a.crt,a.key"), value(&[]));
        assert_eq!(
            SniValue::parse("a.crt, a.key : *.b.example, fd00::1"),
            value(&["*.b.example", "fd00::1"])
        );
        for bad in ["a.crt", "a.crt,", "a.crt,a.key,b", "a.crt,a.key:", "a.crt,a.key:b,,c", ""] {
            assert!(SniValue::parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn suites_that_rustls_lacks_are_left_out_and_a_misspelt_one_is_named() {
        assert_eq!(
            cipher_suites("TLS_RSA_WITH_AES_128_CBC_SHA, TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305"),
            Ok(vec![CipherSuite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256])
        );
        let error = cipher_suites("TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA348").unwrap_err();
        assert!(error.ends_with("did you mean TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384?"), "{error}");
    }
}
