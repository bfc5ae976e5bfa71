//! Checks which front proxies and which client CAs each apiserver trusts.
//!
//! The ConfigMap that the apiservers publish is merged over all of them and over time, so it cannot say which
//! one is at fault. If a CA's key is available, each apiserver is therefore tested with a trial certificate.
//! That certificate has no group, and its key never leaves this process's memory.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use futures_util::future::join_all;
use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use super::agreement::compare;
use super::finding::{Check, FIX_OTHERS_FIRST, Finding, fault_and_remedy};
use super::server::{Server, first_answer};
use crate::auth::{AUTHENTICATION_CONFIG_MAP, Authorities, ChainError, CheckError, User};
use crate::clock::unix_now;
use crate::cluster::FrontProxyTrust;
use crate::config::ClusterConfig;
use crate::kube::objects::ConfigMap;
use crate::setup::certificates::{Authority, certificates};
use crate::text::quoted_list;
use crate::tls::pem;

pub async fn acceptance(config: &ClusterConfig, servers: &mut [Server]) -> Vec<Finding> {
    let mut check = Check::new("front-proxy");
    let results = join_all(servers.iter().map(async |server| match server.unreadable {
        Some(why) => Err(CheckError::Inconclusive(why.into())),
        None => FrontProxyTrust::establish(&server.backend, config, &server.pki, None).await.map(drop),
    }));
    let mut rejected = BTreeSet::new();
    for (result, server) in results.await.into_iter().zip(servers.iter_mut()) {
        match result {
            Ok(()) => {}
            Err(CheckError::Inconclusive(why) | CheckError::Unanswered(why)) => {
                check.skip(server.name(), why, FIX_OTHERS_FIRST)
            }
            Err(CheckError::Rejected(why)) => {
                let (fault, remedy) = fault_and_remedy(&why, "check its --requestheader-* flags");
                let path = front_proxy_certificate(config, server);
                check.error(server.name(), format!("{fault} ({})", path.display()), remedy);
                server.unreadable = Some("it does not accept the front proxy");
                rejected.insert(path);
            }
        }
    }
    for path in rejected.into_iter().filter(|path| is_from_the_ca_beside_it(path) == Some(false)) {
        let fault =
            format!("it comes from another CA than {}", path.with_file_name(FRONT_PROXY_CA).display());
        check.error(path.display(), fault, "issue one with `evenkeel certs`");
    }
    check.or_passed("every apiserver accepts the front-proxy certificate")
}

pub async fn safety(config: &ClusterConfig, servers: &[Server]) -> Vec<Finding> {
    const SHARED: &str = "its front-proxy CA and its client CA overlap, so a certificate that was issued to a user can act as anyone";
    const NO_NAMES: &str =
        "it has no allowed names, so any certificate from the front-proxy CA can act as anyone";
    const SEPARATE: &str = "give --requestheader-client-ca-file a CA of its own, as kubeadm does";
    const NAME_THEM: &str = "set --requestheader-allowed-names, for instance to front-proxy-client";
    let mut check = Check::new("front-proxy-safety");
    let paths: BTreeSet<_> = servers.iter().map(|server| front_proxy_certificate(config, server)).collect();
    let trials: BTreeMap<_, _> =
        paths.into_iter().map(|path| (path, FalseProxies::issue(config, path, servers))).collect();
    let lacks_namesake = trials.values().any(|trial| trial.namesake.is_none());
    let lacks_stranger = trials.values().any(|trial| trial.stranger.is_none());
    for server in servers {
        let FalseProxies { namesake, stranger } = &trials[front_proxy_certificate(config, server)];
        let is_believed = async |trial: &Option<Arc<ClientConfig>>| match trial {
            Some(tls) => Ok(server.authenticated_user(tls, Some(User::gateway())).await?.as_deref()
                == Some(User::GATEWAY_NAME)),
            None => Ok::<_, String>(false),
        };
        let faults = async {
            server.unreadable.map_or(Ok(()), Err)?;
            let is_a_user = server.authenticated_user(server.front_proxy(), None).await?.is_some();
            Ok::<_, String>((is_a_user || is_believed(namesake).await?, is_believed(stranger).await?))
        };
        match faults.await {
            Err(why) => check.skip(server.name(), why, FIX_OTHERS_FIRST),
            Ok((shared, no_names)) => {
                shared.then(|| check.error(server.name(), SHARED, SEPARATE));
                no_names.then(|| check.error(server.name(), NO_NAMES, NAME_THEM));
            }
        }
    }
    if lacks_namesake || lacks_stranger {
        match Published::read(servers).await {
            Err(why) => check.skip(PUBLISHED, why, FIX_OTHERS_FIRST),
            Ok(published) => {
                if lacks_namesake
                    && published.front_proxy_cas.iter().any(|ca| published.client_cas.contains(ca))
                {
                    check.error(
                        PUBLISHED,
                        format!("this ConfigMap shows a fault in some apiserver: {SHARED}"),
                        format!("{SEPARATE}. {IF_ALREADY_FIXED}"),
                    );
                }
                match (lacks_stranger, published.has_allowed_names) {
                    (true, false) => check.error(
                        PUBLISHED,
                        format!("this ConfigMap shows a fault in every apiserver: {NO_NAMES}"),
                        NAME_THEM,
                    ),
                    (true, true) => {
                        check.skip(
                            "each apiserver's allowed names",
                            "this needs front-proxy-ca.key",
                            ON_A_MASTER,
                        );
                    }
                    _ => {}
                }
            }
        }
    }
    check.or_passed("the front proxy has a CA of its own, and only allowed names can use it")
}

pub async fn client_authorities(config: &ClusterConfig, servers: &[Server]) -> Vec<Finding> {
    const SAME_BUNDLE: &str =
        "give every apiserver's --client-ca-file and the gateway's pki.clientCA the same bundle";
    let Some(path) = config.pki.client_ca.as_ref().map(|file| &file.path) else { return Vec::new() };
    let mut check = Check::new("client-ca");
    let issuers = async |server: &Server| {
        server.unreadable.map_or(Ok(()), Err)?;
        let mut issuers = server.acceptable_issuers().await?;
        // With a front-proxy pair for some backends, their front-proxy CAs are meant to differ.
        if !config.pki.backend_pairs.is_empty() {
            let own = issuer(front_proxy_certificate(config, server));
            issuers.retain(|issuer| Some(issuer) != own.as_ref());
        }
        Ok(issuers)
    };
    for (odd, usual) in compare(&mut check, servers, issuers).await {
        let fault = format!(
            "it takes certificates from the CAs {}, and {} from {}",
            quoted_list(&odd.value),
            usual.name,
            quoted_list(&usual.value)
        );
        check.error(
            odd.name,
            fault,
            "give all apiservers the same --client-ca-file and --requestheader-client-ca-file",
        );
    }
    let user = trial(path, TRIAL_USER, servers);
    for (server, tls) in servers.iter().filter(|server| server.unreadable.is_none()).zip(user.iter().cycle())
    {
        match server.authenticated_user(tls, None).await {
            Ok(Some(name)) if name == TRIAL_USER => {}
            Ok(_) => {
                check.error(server.name(), format!("its client CA is not {}", path.display()), SAME_BUNDLE)
            }
            Err(why) => check.skip(server.name(), why, FIX_OTHERS_FIRST),
        }
    }
    match (Published::read(servers).await, certificates(path).unwrap_or_default()) {
        (Err(why), _) => check.skip(PUBLISHED, why, FIX_OTHERS_FIRST),
        (Ok(published), own) if own.iter().any(|ca| !published.client_cas.contains(ca)) => check.error(
            path.display(),
            "it holds a CA that no apiserver trusts, and the gateway would vouch for that CA's users",
            SAME_BUNDLE,
        ),
        (Ok(published), own) if published.client_cas.iter().any(|ca| !own.contains(ca)) => check.warn(
            PUBLISHED,
            format!(
                "it shows that some apiserver trusts, or once trusted, a client CA that {} lacks",
                path.display()
            ),
            format!("{SAME_BUNDLE}. {IF_ALREADY_FIXED}"),
        ),
        _ => {}
    }
    check.or_passed("the apiservers and the gateway trust the same client CAs")
}

/// Two trial certificates that no apiserver should trust as a front proxy. Each is `None` without its CA's key.
struct FalseProxies {
    /// It comes from the client CA, and has the front proxy's name.
    namesake: Option<Arc<ClientConfig>>,
    /// It comes from the front-proxy CA, and has another name.
    stranger: Option<Arc<ClientConfig>>,
}

impl FalseProxies {
    /// `path` is the real front-proxy certificate.
    fn issue(config: &ClusterConfig, path: &Path, servers: &[Server]) -> Self {
        Self {
            namesake: common_name(path)
                .and_then(|name| trial(&config.pki.client_ca.as_ref()?.path, &name, servers)),
            stranger: trial(&path.with_file_name(FRONT_PROXY_CA), TRIAL_USER, servers)
                .filter(|_| is_from_the_ca_beside_it(path) == Some(true)),
        }
    }
}

/// The CAs and allowed names that the apiservers publish in the `extension-apiserver-authentication` ConfigMap.
struct Published {
    client_cas: Vec<CertificateDer<'static>>,
    front_proxy_cas: Vec<CertificateDer<'static>>,
    has_allowed_names: bool,
}

impl Published {
    async fn read(servers: &[Server]) -> Result<Self, String> {
        let config_map: ConfigMap = first_answer(servers, AUTHENTICATION_CONFIG_MAP).await?;
        let text = |key: &str| config_map.data.get(key).map_or("", String::as_str);
        let bundle = |key| pem::certificates(text(key).as_bytes()).unwrap_or_default();
        let names: Vec<String> =
            serde_json::from_str(text("requestheader-allowed-names")).unwrap_or_default();
        Ok(Self {
            client_cas: bundle("client-ca-file"),
            front_proxy_cas: bundle("requestheader-client-ca-file"),
            has_allowed_names: !names.is_empty(),
        })
    }
}

/// Returns a TLS config with a trial client certificate for `name`, or `None` if the CA's key is not in the
/// same folder as its certificate.
fn trial(authority: &Path, name: &str, servers: &[Server]) -> Option<Arc<ClientConfig>> {
    let authority = Authority::load(authority.parent()?, authority.file_stem()?.to_str()?).ok()?;
    let issued = authority.issue(name, Vec::new(), 1).ok()?;
    let chain = pem::certificates(issued.certificate.as_bytes()).ok()?;
    let identity = CertifiedKey::new(chain, pem::private_key(issued.key.as_bytes()).ok()?);
    let mut tls = ClientConfig::clone(&servers.first()?.pki.without_certificate.http1);
    tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    Some(Arc::new(tls))
}

fn front_proxy_certificate<'a>(config: &'a ClusterConfig, server: &Server) -> &'a Path {
    let own = config.pki.backend_pairs.iter().find(|pair| pair.backend == server.backend.config.endpoint);
    own.map(|pair| &pair.files).or(config.pki.credential.pair()).map_or(Path::new(""), |pair| &pair.cert.path)
}

fn issuer(path: &Path) -> Option<String> {
    let chain = certificates(path).ok()?;
    Some(x509_parser::parse_x509_certificate(chain.last()?).ok()?.1.issuer().to_string())
}

fn common_name(path: &Path) -> Option<String> {
    let chain = certificates(path).ok()?;
    let (_, leaf) = x509_parser::parse_x509_certificate(chain.first()?).ok()?;
    leaf.subject().iter_common_name().last()?.as_str().ok().map(str::to_owned)
}

fn is_from_the_ca_beside_it(path: &Path) -> Option<bool> {
    let authorities = Authorities::new(certificates(&path.with_file_name(FRONT_PROXY_CA)).ok()?).ok()?;
    let result = authorities.verify(&certificates(path).ok()?, unix_now()).map(drop);
    Some(result != Err(ChainError::Untrusted))
}

const FRONT_PROXY_CA: &str = "front-proxy-ca.crt";
const TRIAL_USER: &str = "evenkeel:doctor";
const PUBLISHED: &str = "kube-system/extension-apiserver-authentication";
const IF_ALREADY_FIXED: &str =
    "Old entries stay in this ConfigMap until it is deleted; the apiservers then write it anew";
const ON_A_MASTER: &str = "run this once on a master, with --pki-dir /etc/kubernetes/pki";
