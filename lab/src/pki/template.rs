//! Describes the contents of a certificate, and encodes and signs it.

use std::net::IpAddr;
use std::sync::Arc;

use rcgen::{KeyPair, PublicKeyData, RsaKeySize, SigningKey};
use time::{Duration, OffsetDateTime};

use super::Credential;
use super::der::{self, oid, sequence, tagged};

#[derive(Clone, Debug)]
pub struct Template {
    /// Each inner list is one RDN.
    pub subject: Vec<Vec<Attribute>>,
    pub key: KeyKind,
    /// Whether the certificate is X.509 v1, which has no extensions at all.
    pub v1: bool,
    pub is_ca: bool,
    pub path_length: Option<u8>,
    pub usage: Usage,
    /// The subject alternative names, which are DNS names and IP addresses.
    pub names: Vec<String>,
    pub unknown_critical_extension: bool,
    /// The certificate policy extensions. Each is marked as critical.
    pub policy_extensions: Vec<PolicyExtension>,
    /// The validity period, in seconds from now.
    pub valid: std::ops::Range<i64>,
}

#[derive(Clone, Debug)]
pub enum Attribute {
    Name(String),
    Group(String),
    Uid(String),
}

/// A certificate policy extension. A `u32` identifies a policy, and 0 is anyPolicy. A `u8` is the number of
/// certificates after which a constraint applies.
#[derive(Clone, Debug)]
pub enum PolicyExtension {
    Policies(Vec<u32>),
    Mapping { from: u32, to: u32 },
    Constraints { require_explicit: u8, inhibit_mapping: Option<u8> },
    InhibitAny(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    P256,
    P384,
    P521,
    Ed25519,
    Rsa2048,
    Rsa3072,
    Rsa4096,
}

/// The extended key usage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Client,
    Server,
    Any,
    Unstated,
}

impl Template {
    pub fn user(name: &str, groups: &[&str]) -> Self {
        let groups = groups.iter().map(|group| vec![Attribute::Group((*group).into())]);
        Self {
            subject: groups.chain([vec![Attribute::Name(name.into())]]).collect(),
            key: KeyKind::P256,
            v1: false,
            is_ca: false,
            path_length: None,
            usage: Usage::Client,
            names: Vec::new(),
            unknown_critical_extension: false,
            policy_extensions: Vec::new(),
            valid: -3600..86_400,
        }
    }

    pub fn authority(name: &str) -> Self {
        Self { is_ca: true, usage: Usage::Unstated, ..Self::user(name, &[]) }
    }

    pub fn server(names: &[&str]) -> Self {
        Self {
            usage: Usage::Server,
            names: names.iter().map(|name| (*name).into()).collect(),
            ..Self::user("server", &[])
        }
    }

    pub fn apiserver() -> Self {
        Self::server(&["kubernetes.default.svc", "localhost", "127.0.0.1", "::1"])
    }

    pub fn self_signed(&self) -> Credential {
        self.sign(None)
    }

    /// Signs the certificate. `issuer` is the issuer's name in DER and its key, or `None` to self-sign.
    pub(super) fn sign(&self, issuer: Option<(&[u8], &KeyPair)>) -> Credential {
        let (key, subject) = (self.key.generate(), self.subject_der());
        let (issuer, signer) = issuer.unwrap_or((&subject, &key));
        let moment = |seconds| der::time(OffsetDateTime::now_utc() + Duration::seconds(seconds));
        let v3 = |part: Vec<u8>| if self.v1 { Vec::new() } else { part };
        let signed = sequence(&[
            v3(tagged(0xa0, &tagged(2, &[2]))),
            tagged(2, &(fastrand::u64(..) >> 2 | 1 << 62).to_be_bytes()),
            algorithm(signer),
            issuer.to_vec(),
            sequence(&[moment(self.valid.start), moment(self.valid.end)]),
            subject.clone(),
            key.subject_public_key_info(),
            v3(tagged(0xa3, &sequence(&self.extensions()))),
        ]);
        let signature = tagged(3, &[&[0], &signer.sign(&signed).unwrap()[..]].concat());
        Credential {
            chain: vec![sequence(&[signed, algorithm(signer), signature]).into()],
            key: Arc::new(key),
        }
    }

    fn subject_der(&self) -> Vec<u8> {
        let attribute = |attribute: &Attribute| {
            let (arcs, text): (&[u32], _) = match attribute {
                Attribute::Name(text) => (&[2, 5, 4, 3], text),
                Attribute::Group(text) => (&[2, 5, 4, 10], text),
                Attribute::Uid(text) => (&[1, 3, 6, 1, 4, 1, 57683, 2], text),
            };
            sequence(&[oid(arcs), tagged(12, text.as_bytes())])
        };
        let rdn = |attributes: &Vec<Attribute>| {
            tagged(0x31, &attributes.iter().flat_map(attribute).collect::<Vec<_>>())
        };
        sequence(&self.subject.iter().map(rdn).collect::<Vec<_>>())
    }

    fn extensions(&self) -> Vec<Vec<u8>> {
        let yes = |flag: bool| if flag { tagged(1, &[0xff]) } else { Vec::new() };
        let extension =
            |arcs: &[u32], critical, value: Vec<u8>| sequence(&[oid(arcs), yes(critical), tagged(4, &value)]);
        let path_length = self.path_length.map(|length| tagged(2, &[length])).unwrap_or_default();
        let mut extensions =
            vec![extension(&[2, 5, 29, 19], true, sequence(&[yes(self.is_ca), path_length]))];
        let purpose: Option<&[u32]> = match self.usage {
            Usage::Client => Some(&[1, 3, 6, 1, 5, 5, 7, 3, 2]),
            Usage::Server => Some(&[1, 3, 6, 1, 5, 5, 7, 3, 1]),
            Usage::Any => Some(&[2, 5, 29, 37, 0]),
            Usage::Unstated => None,
        };
        extensions
            .extend(purpose.map(|purpose| extension(&[2, 5, 29, 37], false, sequence(&[oid(purpose)]))));
        let name = |name: &String| match name.parse() {
            Ok(IpAddr::V4(ip)) => tagged(0x87, &ip.octets()),
            Ok(IpAddr::V6(ip)) => tagged(0x87, &ip.octets()),
            Err(_) => tagged(0x82, name.as_bytes()),
        };
        if !self.names.is_empty() {
            extensions.push(extension(
                &[2, 5, 29, 17],
                false,
                sequence(&self.names.iter().map(name).collect::<Vec<_>>()),
            ));
        }
        extensions.extend(self.policy_extensions.iter().map(|policy| {
            let (arc, value) = policy.encode();
            extension(&[2, 5, 29, arc], true, value)
        }));
        // The OID arc 2.999 is reserved for examples.
        extensions
            .extend(self.unknown_critical_extension.then(|| extension(&[2, 999, 1], true, tagged(5, &[]))));
        extensions
    }
}

impl PolicyExtension {
    /// Returns the last arc of the extension's OID, and the extension's value.
    fn encode(&self) -> (u32, Vec<u8>) {
        let id =
            |policy: &u32| if *policy == 0 { oid(&[2, 5, 29, 32, 0]) } else { oid(&[2, 999, 2, *policy]) };
        match self {
            Self::Policies(policies) => {
                (32, sequence(&policies.iter().map(|policy| sequence(&[id(policy)])).collect::<Vec<_>>()))
            }
            Self::Mapping { from, to } => (33, sequence(&[sequence(&[id(from), id(to)])])),
            Self::Constraints { require_explicit, inhibit_mapping } => {
                let inhibit = inhibit_mapping.map(|count| tagged(0x81, &[count])).unwrap_or_default();
                (36, sequence(&[tagged(0x80, &[*require_explicit]), inhibit]))
            }
            Self::InhibitAny(count) => (54, tagged(2, &[*count])),
        }
    }
}

impl KeyKind {
    pub fn generate(self) -> KeyPair {
        match self {
            Self::P256 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256),
            Self::P384 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384),
            Self::P521 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P521_SHA512),
            Self::Ed25519 => KeyPair::generate_for(&rcgen::PKCS_ED25519),
            Self::Rsa2048 => KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, RsaKeySize::_2048),
            Self::Rsa3072 => KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, RsaKeySize::_3072),
            Self::Rsa4096 => KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, RsaKeySize::_4096),
        }
        .unwrap()
    }
}

/// Returns the signature algorithm identifier for `signer`. The lab's CAs have only P-256 or RSA keys.
fn algorithm(signer: &KeyPair) -> Vec<u8> {
    if signer.is_compatible(&rcgen::PKCS_ECDSA_P256_SHA256) {
        return sequence(&[oid(&[1, 2, 840, 10045, 4, 3, 2])]);
    }
    assert!(signer.is_compatible(&rcgen::PKCS_RSA_SHA256));
    sequence(&[oid(&[1, 2, 840, 113_549, 1, 1, 11]), tagged(5, &[])])
}
