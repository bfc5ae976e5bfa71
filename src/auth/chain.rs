//! Decides whether Go would accept a certificate chain, either a client's chain at an apiserver or an apiserver's chain
//! at a client.
//!
//! webpki builds the path wherever it can, but Go is both stricter and more lenient. Go also checks the root and the
//! certificate policies, so every path must pass Go's rules too. Go allows X.509 v1, a CA certificate as the leaf, the
//! "any" extended key usage and critical policy extensions, so such chains use a fallback path builder.

use std::cell::Cell;
use std::time::Duration;

use rustls::DistinguishedName;
use rustls::pki_types::{CertificateDer, SubjectPublicKeyInfoDer, TrustAnchor, UnixTime};
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::{ExtendedKeyUsage, ParsedExtension};
use x509_parser::x509::{X509Name, X509Version};

use super::certificate_policies;
use crate::clock::UnixSeconds;
use crate::crypto::PROVIDER;

/// A bundle of trusted certificates.
#[derive(Debug)]
pub struct Authorities {
    certificates: Vec<CertificateDer<'static>>,
    anchors: Vec<TrustAnchor<'static>>,
}

/// Proof that a chain was verified. Only `Authorities::verify` makes one.
pub struct VerifiedChain<'a> {
    leaf: X509Certificate<'a>,
    der: &'a [u8],
    not_after: UnixSeconds,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChainError {
    #[error("it or its issuer has expired")]
    Expired,
    #[error("it or its issuer is not valid yet")]
    NotYetValid,
    #[error("it does not come from the client CA")]
    Untrusted,
    #[error("it is not meant for client authentication")]
    WrongUsage,
    #[error("it is malformed or has a critical extension that is not understood")]
    Malformed,
}

/// The purpose for which a chain is verified, and the time at which it must be valid.
#[derive(Clone, Copy)]
struct VerifyContext {
    role: Role,
    now: UnixSeconds,
}

#[derive(Clone, Copy)]
enum Role {
    Client,
    Server,
}

impl Authorities {
    pub(crate) fn new(certificates: Vec<CertificateDer<'static>>) -> Result<Self, webpki::Error> {
        let anchor = |der| webpki::anchor_from_trusted_cert(der).map(|anchor| anchor.to_owned());
        let anchors = certificates.iter().map(anchor).collect::<Result<_, _>>()?;
        Ok(Self { certificates, anchors })
    }

    pub fn subjects(&self) -> Vec<DistinguishedName> {
        self.anchors.iter().map(|anchor| DistinguishedName::in_sequence(&anchor.subject)).collect()
    }

    /// Verifies the chain that a client has presented, leaf first.
    pub fn verify<'a>(
        &self,
        chain: &'a [CertificateDer<'a>],
        now: UnixSeconds,
    ) -> Result<VerifiedChain<'a>, ChainError> {
        let (der, intermediates) = chain.split_first().ok_or(ChainError::Malformed)?;
        let leaf = parse(der)?;
        let not_after =
            self.find_path(der, &leaf, intermediates, VerifyContext { role: Role::Client, now })?;
        Ok(VerifiedChain { leaf, der, not_after })
    }

    /// Verifies a server's chain. The caller must check the server's name.
    pub fn verify_server(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixSeconds,
    ) -> Result<(), ChainError> {
        self.find_path(leaf, &parse(leaf)?, intermediates, VerifyContext { role: Role::Server, now })
            .map(drop)
    }

    /// Finds a valid path to a root, and returns its expiry time. A leaf that is itself in the bundle, byte for byte,
    /// is a complete path.
    fn find_path(
        &self,
        der: &CertificateDer<'_>,
        leaf: &X509Certificate<'_>,
        intermediates: &[CertificateDer<'_>],
        context: VerifyContext,
    ) -> Result<UnixSeconds, ChainError> {
        let intermediates = &intermediates[..intermediates.len().min(MAX_INTERMEDIATES)];
        let not_after = check_path(&[leaf], context)?;
        if self.certificates.contains(der) {
            return Ok(not_after);
        }
        self.with_webpki(der, leaf, intermediates, context)
            .unwrap_or_else(|| self.without_webpki(leaf, intermediates, context))
    }

    /// Builds the path with webpki. Returns `None` if webpki rejects something that Go allows.
    fn with_webpki(
        &self,
        der: &CertificateDer<'_>,
        leaf: &X509Certificate<'_>,
        intermediates: &[CertificateDer<'_>],
        context: VerifyContext,
    ) -> Option<Result<UnixSeconds, ChainError>> {
        let result = Cell::new(None);
        let check_go_rules = |path: &webpki::VerifiedPath<'_>| {
            let root = self.anchors.iter().position(|anchor| std::ptr::eq(anchor, path.anchor()));
            let root = self.certificates[root.ok_or(webpki::Error::UnknownIssuer)?].clone();
            let issuers: Vec<_> =
                path.intermediate_certificates().map(|issuer| issuer.der()).chain([root]).collect();
            let issuers: Result<Vec<_>, _> = issuers.iter().map(|der| parse(der)).collect();
            let checked = issuers.and_then(|issuers| {
                check_path(&[leaf].into_iter().chain(&issuers).collect::<Vec<_>>(), context)
            });
            result.set(Some(checked));
            checked.map(drop).map_err(|_| webpki::Error::UnknownIssuer)
        };
        let outcome = webpki::EndEntityCert::try_from(der).and_then(|end_entity| {
            let time = UnixTime::since_unix_epoch(Duration::from_secs(context.now.max(0) as u64));
            let algorithms = PROVIDER.signature_verification_algorithms.all;
            let usage = match context.role {
                Role::Client => webpki::KeyUsage::client_auth(),
                Role::Server => webpki::KeyUsage::server_auth(),
            };
            let verified = end_entity.verify_for_usage(
                algorithms,
                &self.anchors,
                intermediates,
                time,
                usage,
                None,
                Some(&check_go_rules),
            );
            verified.map(drop)
        });
        use webpki::Error::*;
        match outcome {
            Ok(()) => Some(result.get().unwrap_or(Err(ChainError::Untrusted))),
            Err(
                UnsupportedCertVersion
                | UnsupportedCriticalExtension
                | CaUsedAsEndEntity
                | RequiredEkuNotFoundContext(_),
            ) => None,
            Err(CertExpired { .. }) => Some(Err(ChainError::Expired)),
            Err(CertNotValidYet { .. }) => Some(Err(ChainError::NotYetValid)),
            Err(_) => Some(Err(result.get().and_then(Result::err).unwrap_or(ChainError::Untrusted))),
        }
    }

    /// Builds the path downwards from the roots, so that no signature is ever checked with an untrusted key.
    fn without_webpki(
        &self,
        leaf: &X509Certificate<'_>,
        intermediates: &[CertificateDer<'_>],
        context: VerifyContext,
    ) -> Result<UnixSeconds, ChainError> {
        let roots: Vec<_> = self.certificates.iter().filter_map(|der| parse(der).ok()).collect();
        let presented: Vec<_> = intermediates.iter().filter_map(|der| parse(der).ok()).collect();
        let mut unplaced: Vec<_> = presented.iter().collect();
        let mut paths: Vec<Vec<_>> = roots.iter().map(|root| vec![root]).collect();
        let mut result = Err(ChainError::Untrusted);
        while let Some(path) = paths.pop() {
            let issuer = path[0];
            // Only webpki can apply name constraints.
            if !may_issue(issuer) || !matches!(issuer.name_constraints(), Ok(None)) {
                continue;
            }
            if is_signed_by(leaf, issuer) {
                result = result.or(check_path(&[&[leaf], &path[..]].concat(), context));
            }
            let children = unplaced.extract_if(.., |child| is_signed_by(child, issuer));
            paths.extend(children.map(|child| [&[child], &path[..]].concat()));
        }
        result
    }
}

impl VerifiedChain<'_> {
    pub fn subject(&self) -> &X509Name<'_> {
        self.leaf.subject()
    }

    pub fn leaf_der(&self) -> &[u8] {
        self.der
    }

    /// Returns the earliest expiry time of the certificates on the path.
    pub fn not_after(&self) -> UnixSeconds {
        self.not_after
    }
}

/// Applies Go's rules to a path, leaf first, whose signatures have been verified. Returns the path's expiry time.
fn check_path(
    path: &[&X509Certificate<'_>],
    VerifyContext { role, now }: VerifyContext,
) -> Result<UnixSeconds, ChainError> {
    let mut not_after = UnixSeconds::MAX;
    for (height, certificate) in path.iter().enumerate() {
        not_after = not_after.min(certificate.validity().not_after.timestamp());
        if now > not_after {
            return Err(ChainError::Expired);
        }
        if now < certificate.validity().not_before.timestamp() {
            return Err(ChainError::NotYetValid);
        }
        if certificate.extensions().iter().any(|e| e.critical && !is_understood(e.parsed_extension())) {
            return Err(ChainError::Malformed);
        }
        let usage = certificate.extended_key_usage().map_err(|_| ChainError::Malformed)?;
        let fits = |usage: &ExtendedKeyUsage<'_>| match role {
            Role::Client => usage.any || usage.client_auth,
            Role::Server => usage.any || usage.server_auth,
        };
        if usage.is_some_and(|usage| !fits(usage.value)) {
            return Err(ChainError::WrongUsage);
        }
        let constraints = certificate.basic_constraints().map_err(|_| ChainError::Malformed)?;
        let max_path_len = constraints.and_then(|constraints| constraints.value.path_len_constraint);
        // A v1 certificate cannot state that it is a CA, so it may be an issuer only if it is the root.
        let is_root = height == path.len() - 1;
        let is_valid_issuer = may_issue(certificate) && (is_root || certificate.version() == X509Version::V3);
        if height > 0 && (!is_valid_issuer || max_path_len.is_some_and(|max| height - 1 > max as usize)) {
            return Err(ChainError::Untrusted);
        }
    }
    if certificate_policies::permit(path) { Ok(not_after) } else { Err(ChainError::Untrusted) }
}

fn may_issue(certificate: &X509Certificate<'_>) -> bool {
    let signs =
        certificate.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()));
    signs && (certificate.is_ca() || certificate.version() == X509Version::V1)
}

fn is_understood(extension: &ParsedExtension<'_>) -> bool {
    matches!(
        extension,
        ParsedExtension::BasicConstraints(_)
            | ParsedExtension::KeyUsage(_)
            | ParsedExtension::ExtendedKeyUsage(_)
            | ParsedExtension::SubjectAlternativeName(_)
            | ParsedExtension::NameConstraints(_)
            | ParsedExtension::CertificatePolicies(_)
            | ParsedExtension::PolicyConstraints(_)
            | ParsedExtension::PolicyMappings(_)
            | ParsedExtension::InhibitAnyPolicy(_)
            | ParsedExtension::CRLDistributionPoints(_)
    )
}

fn is_signed_by(child: &X509Certificate<'_>, issuer: &X509Certificate<'_>) -> bool {
    let public_key = SubjectPublicKeyInfoDer::from(issuer.public_key().raw);
    let (signed, signature) = (child.tbs_certificate.as_ref(), &child.signature_value.data);
    child.issuer().as_raw() == issuer.subject().as_raw()
        && webpki::RawPublicKeyEntity::try_from(&public_key).is_ok_and(|key| {
            let mut algorithms = PROVIDER.signature_verification_algorithms.all.iter();
            algorithms.any(|algorithm| key.verify_signature(*algorithm, signed, signature).is_ok())
        })
}

fn parse(der: &[u8]) -> Result<X509Certificate<'_>, ChainError> {
    match x509_parser::parse_x509_certificate(der) {
        Ok(([], certificate)) => Ok(certificate),
        _ => Err(ChainError::Malformed),
    }
}

/// Bounds the signatures that one handshake can make the gateway check.
const MAX_INTERMEDIATES: usize = 8;
