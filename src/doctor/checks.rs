//! Runs every check, in order.

use std::path::PathBuf;
use std::sync::Arc;

use super::finding::{Check, Finding};
use super::server::{Server, first_answer};
use super::{agreement, backends, bypass, certificates, impersonation, proxy_variables, service, tls, trust};
use crate::cluster::{ready_addresses, resolve, slices_path};
use crate::config::{
    BackendConfig, ClusterConfig, DiscoverySource, Endpoint, IdentityMode, MAX_BACKENDS, Problems,
};
use crate::telemetry::Metrics;

pub struct Installation {
    pub config: Arc<ClusterConfig>,
    /// The address at which clients reach the gateway, if it is known.
    pub endpoint: Option<Endpoint>,
    pub kubeadm_dir: PathBuf,
    pub kubeconfigs: Vec<PathBuf>,
}

pub async fn run_checks(installation: &Installation) -> prometheus::Result<Vec<Finding>> {
    let (config, endpoint, metrics) =
        (&*installation.config, installation.endpoint.as_ref(), Metrics::new(None)?);
    let (mut findings, pki) = certificates::examine(&config.pki, endpoint);
    let mut backends = config.backends.clone();
    let mut check = Check::new("backends");
    let mut servers = Vec::new();
    if let Some(pki) = &pki {
        let server = |backend: &BackendConfig| Server::new(backend.clone(), config, pki, &metrics);
        servers.extend(backends.iter().map(server));
        let discovered = discover(&mut check, config, &servers).await;
        servers.extend(discovered.iter().map(server));
        backends.extend(discovered);
    }
    match (&pki, backends.first()) {
        (Some(pki), Some(BackendConfig { server_name, .. })) => {
            findings.extend(backends::readiness(check, &mut servers).await);
            findings.extend(backends::redundancy(&servers));
            findings.extend(tls::examine(pki, &servers, endpoint, &installation.kubeadm_dir).await);
            let server_at = |endpoint| {
                Server::new(
                    BackendConfig { endpoint, server_name: server_name.clone() },
                    config,
                    pki,
                    &metrics,
                )
            };
            findings.extend(checks_with_a_credential(config, &mut servers, server_at).await);
        }
        _ => findings.extend(check.skip_all(
            "everything about the apiservers",
            "there is no backend, or the key files are unusable",
        )),
    }
    findings.extend(proxy_variables::examine(endpoint, &installation.kubeadm_dir));
    // The components have certificates, which `tokens-only` does not serve. A managed cluster's cannot be seen.
    let has_components = match config.pki.mode() {
        IdentityMode::FrontProxy => true,
        IdentityMode::Impersonate => installation.kubeconfigs.iter().any(|path| path.exists()),
        IdentityMode::TokensOnly => false,
    };
    if has_components {
        let (kubeconfigs, kubeadm_dir) = (&installation.kubeconfigs, &installation.kubeadm_dir);
        findings
            .extend(bypass::examine(kubeconfigs, endpoint, config.listen(), &backends, kubeadm_dir).await);
    }
    Ok(findings)
}

async fn checks_with_a_credential(
    config: &ClusterConfig,
    servers: &mut [Server],
    server_at: impl Fn(Endpoint) -> Server,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    match config.pki.mode() {
        IdentityMode::FrontProxy => {
            findings.extend(trust::acceptance(config, servers).await);
            findings.extend(trust::safety(config, servers).await);
        }
        IdentityMode::Impersonate => findings.extend(impersonation::examine(config, servers).await),
        IdentityMode::TokensOnly => {
            return Check::new("tokens-only").left_out(
                "whether the apiservers agree on the cluster, its service-account keys, its version and its APIs",
                "this takes a credential",
                "if you run the apiservers yourself, run this once on a master with --identity front-proxy",
            );
        }
    }
    findings.extend(trust::client_authorities(config, servers).await);
    findings.extend(agreement::cluster(servers).await);
    findings.extend(agreement::service_account_keys(servers).await);
    findings.extend(agreement::versions(servers).await);
    findings.extend(agreement::served_apis(servers).await);
    findings.extend(service::endpoints(config, servers, server_at).await);
    findings.extend(service::publishing(config, servers).await);
    findings
}

/// Reports the problems of a cluster's file in `clustersDir`.
pub fn config_findings(problems: &Problems) -> Vec<Finding> {
    let mut check = Check::new("config");
    for problem in problems.iter() {
        check.error(
            format!("{} {}", problem.origin, problem.key).trim_end(),
            &problem.fault,
            &problem.remedy,
        );
    }
    check.or_passed("the file is valid")
}

/// Returns the backends that discovery adds to the static list.
async fn discover(check: &mut Check, config: &ClusterConfig, seeds: &[Server]) -> Vec<BackendConfig> {
    let Some(discovery) = &config.discovery else { return Vec::new() };
    let found = match &discovery.source {
        DiscoverySource::Dns(name) => resolve(name).await,
        DiscoverySource::Slices { namespace, service } => {
            first_answer(seeds, &slices_path(namespace, service)).await.map(|list| ready_addresses(&list))
        }
    };
    let found =
        found.and_then(|found| if found.is_empty() { Err("the answer is empty".into()) } else { Ok(found) });
    let found = found
        .inspect_err(|why| check.error("discovery", why, "check the name, or the Service"))
        .unwrap_or_default();
    found
        .into_iter()
        .take(MAX_BACKENDS)
        .map(|address| BackendConfig { endpoint: address.into(), server_name: discovery.server_name.clone() })
        .filter(|backend| config.backends.iter().all(|known| known.endpoint != backend.endpoint))
        .collect()
}
