//! Issues a gateway its own certificates from a cluster's CAs.

use std::net::IpAddr;
use std::path::Path;

use rcgen::{
    CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, Issuer, KeyPair, KeyUsagePurpose,
    PublicKeyData,
};
use rustls::pki_types::CertificateDer;
use time::{Duration, OffsetDateTime};
use x509_parser::extensions::GeneralName;

use crate::files;
use crate::tls::pem;

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    not_after: OffsetDateTime,
}

/// A newly issued certificate and its key, both in PEM.
pub struct Issued {
    pub certificate: String,
    pub key: String,
}

impl Authority {
    /// Loads a CA from `STEM.crt` and `STEM.key` in `dir`.
    pub fn load(dir: &Path, stem: &str) -> Result<Self, String> {
        let (certificate_path, key_path) = (dir.join(format!("{stem}.crt")), dir.join(format!("{stem}.key")));
        let key = pem::private_key_der(files::read(&key_path)?.as_bytes())
            .map_err(|unusable| unusable.at(&key_path))?;
        let key = KeyPair::try_from(&key)
            .map_err(|error| format!("{} cannot sign: {error}", key_path.display()))?;
        // During a CA rotation the file holds several certificates. The one that matches the key is used.
        for der in certificates(&certificate_path)? {
            let Ok((_, certificate)) = x509_parser::parse_x509_certificate(&der) else { continue };
            if certificate.public_key().raw == key.subject_public_key_info() {
                let not_after = certificate.validity().not_after.to_datetime();
                if not_after <= OffsetDateTime::now_utc() {
                    return Err(format!("{} has expired", certificate_path.display()));
                }
                let issuer = Issuer::from_ca_cert_der(&der, key)
                    .map_err(|error| format!("{}: {error}", certificate_path.display()))?;
                return Ok(Self { issuer, not_after });
            }
        }
        Err(format!("{} is not the key of {}", key_path.display(), certificate_path.display()))
    }

    /// Issues a server certificate for `names`, or a client certificate if `names` is empty. It never
    /// outlasts the CA.
    pub fn issue(&self, common_name: &str, names: Vec<String>, days: u16) -> Result<Issued, rcgen::Error> {
        let usage = if names.is_empty() {
            ExtendedKeyUsagePurpose::ClientAuth
        } else {
            ExtendedKeyUsagePurpose::ServerAuth
        };
        let (mut params, key, now) =
            (CertificateParams::new(names)?, KeyPair::generate()?, OffsetDateTime::now_utc());
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, common_name);
        (params.key_usages, params.extended_key_usages) =
            (vec![KeyUsagePurpose::DigitalSignature], vec![usage]);
        params.use_authority_key_identifier_extension = true;
        // The certificate is backdated, for hosts whose clocks are a little behind.
        (params.not_before, params.not_after) =
            (now - Duration::minutes(5), self.not_after.min(now + Duration::days(days.into())));
        Ok(Issued { certificate: params.signed_by(&key, &self.issuer)?.pem(), key: key.serialize_pem() })
    }
}

/// Returns the DNS names and IP addresses of a file's first certificate.
pub fn names_in(path: &Path) -> Result<Vec<String>, String> {
    let chain = certificates(path)?;
    let leaf = chain.first().and_then(|der| x509_parser::parse_x509_certificate(der).ok());
    let name = |name: &GeneralName<'_>| match *name {
        GeneralName::DNSName(name) => Some(name.to_owned()),
        GeneralName::IPAddress(octets) => {
            let ip = <[u8; 4]>::try_from(octets)
                .map(IpAddr::from)
                .or(<[u8; 16]>::try_from(octets).map(IpAddr::from));
            ip.ok().map(|ip| ip.to_string())
        }
        _ => None,
    };
    let names = leaf.as_ref().and_then(|(_, leaf)| leaf.subject_alternative_name().ok()?);
    Ok(names.iter().flat_map(|names| &names.value.general_names).filter_map(name).collect())
}

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    pem::certificates(files::read(path)?.as_bytes()).map_err(|unusable| unusable.at(path))
}
