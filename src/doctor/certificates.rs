//! Checks the gateway's own key files.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use rustls::client::verify_server_name;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::ParsedCertificate;

use super::finding::{Check, Finding, NAME_THE_ENDPOINT, NO_ENDPOINT};
use crate::auth::{Authorities, ChainError};
use crate::clock::{date, unix_now};
use crate::config::{Endpoint, IdentityMode, PkiFiles, ServingTls};
use crate::setup::certificates::{certificates, names_in};
use crate::tls::{KeyFiles, Pki};

/// Returns the findings, and also the loaded keys if they are good enough to call the apiservers with.
pub fn examine(files: &PkiFiles, endpoint: Option<&Endpoint>) -> (Vec<Finding>, Option<Arc<Pki>>) {
    let mut check = Check::new("certificates");
    let pki = KeyFiles::read(files).load().or_else(|problems| {
        problems.iter().for_each(|problem| check.error(&problem.key, &problem.fault, &problem.remedy));
        // A bad serving certificate or key need not block the other checks, so the gateway's own pair stands in for it.
        let serving = files.credential.pair().ok_or(problems)?.clone();
        KeyFiles::read(&PkiFiles { serving, tls: ServingTls::default(), ..files.clone() }).load()
    });
    let read = |path: &Path| certificates(path).unwrap_or_default();
    let named = files.tls.sni.iter().map(|named| &named.files);
    let pairs = [&files.serving].into_iter().chain(files.credential.pair()).chain(named);
    for leaf in pairs.map(|pair| &pair.cert.path) {
        // Every certificate of a chain has to be valid, so each is checked alone.
        read(leaf).chunks(1).for_each(|link| check_dates(&mut check, &leaf.display(), link));
    }
    let mut bundles =
        Vec::from_iter(files.client_ca.iter().chain([&files.backend_ca]).map(|file| &file.path));
    bundles.dedup();
    bundles.iter().for_each(|bundle| check_dates(&mut check, &bundle.display(), &read(bundle)));

    let roots = Authorities::new(bundles.iter().flat_map(|bundle| read(bundle)).collect());
    if let ([leaf, intermediates @ ..], Ok(roots)) = (&read(&files.serving.cert.path)[..], roots) {
        check_serving(&mut check, files, leaf, intermediates, &roots, endpoint);
    }
    let passed = format!("they match their keys, fit the endpoint, and last more than {SOON_DAYS} days");
    (check.or_passed(passed), pki.ok().map(Arc::new))
}

/// Checks the validity period of the certificate in `bundle` that expires last, since a bundle is usable until then.
pub fn check_dates(check: &mut Check, subject: &impl Display, bundle: &[CertificateDer<'_>]) {
    const RENEW: &str = "renew it, for instance with `kubeadm certs renew` or `evenkeel certs --force`";
    let parsed = bundle.iter().filter_map(|der| x509_parser::parse_x509_certificate(der).ok());
    let periods = parsed.map(|(_, parsed)| [parsed.validity().not_after, parsed.validity().not_before]);
    match (periods.map(|period| period.map(|time| time.timestamp())).max(), unix_now()) {
        (Some([end, _]), now) if end < now => {
            check.error(subject, format!("it expired at {}", date(end)), RENEW)
        }
        (Some([_, start]), now) if start > now => {
            check.error(
                subject,
                format!("it is not valid before {}", date(start)),
                "check this host's clock",
            );
        }
        (Some([end, _]), now) if end < now + SOON_DAYS * 86_400 => {
            check.warn(subject, format!("it expires soon, at {}", date(end)), RENEW);
        }
        _ => {}
    }
}

fn check_serving(
    check: &mut Check,
    files: &PkiFiles,
    leaf: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
    roots: &Authorities,
    endpoint: Option<&Endpoint>,
) {
    const REISSUE: &str = "issue one with `evenkeel certs`";
    let path = &files.serving.cert.path;
    let Ok(parsed) = ParsedCertificate::try_from(leaf) else {
        return check.error(
            path.display(),
            "it is not an X.509 v3 certificate that a server can use",
            REISSUE,
        );
    };
    match roots.verify_server(leaf, intermediates, unix_now()) {
        // `check_dates` has already reported any problem with the dates.
        Ok(()) | Err(ChainError::Expired | ChainError::NotYetValid) => {}
        Err(ChainError::Untrusted) => {
            let fault = format!("it comes from another CA than {}", files.backend_ca.path.display());
            match files.mode() {
                IdentityMode::FrontProxy => check.error(path.display(), fault, REISSUE),
                _ => check.warn(
                    path.display(),
                    fault,
                    "put that other CA into the kubeconfigs that name the gateway",
                ),
            }
        }
        Err(ChainError::WrongUsage) => check.error(path.display(), "it is not meant for a server", REISSUE),
        Err(error @ ChainError::Malformed) => check.error(path.display(), error, REISSUE),
    }
    let Some(Endpoint { host, .. }) = endpoint else {
        return check.skip(format!("the names in {}", path.display()), NO_ENDPOINT, NAME_THE_ENDPOINT);
    };
    let is_for_host = |parsed: &ParsedCertificate<'_>| {
        ServerName::try_from(host.as_str()).is_ok_and(|name| verify_server_name(parsed, &name).is_ok())
    };
    let mut named = files
        .tls
        .sni
        .iter()
        .filter_map(|named| certificates(&named.files.cert.path).ok()?.into_iter().next());
    if !is_for_host(&parsed)
        && !named.any(|leaf| ParsedCertificate::try_from(&leaf).is_ok_and(|leaf| is_for_host(&leaf)))
    {
        check.error(
            path.display(),
            format!("it lacks the name {host}, and is for [{}]", names_in(path).unwrap_or_default().join(", ")),
            format!("add it to kubeadm's apiServer.certSANs and issue it again, or use `evenkeel certs --san {host}`; \
                 if clients use another name, give that with --endpoint"),
        );
    }
}

const SOON_DAYS: i64 = 30;
