//! Checks that the cluster's own components go through the gateway.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;

use super::finding::{Check, Finding, NAME_THE_ENDPOINT};
use crate::cluster::resolve;
use crate::config::{BackendConfig, Endpoint};
use crate::setup::host::is_this_host;
use crate::setup::kubeconfig;

pub async fn examine(
    kubeconfigs: &[PathBuf],
    endpoint: Option<&Endpoint>,
    listen: SocketAddr,
    backends: &[BackendConfig],
) -> Vec<Finding> {
    let mut check = Check::new("bypass");
    let gateway = [Some(listen.into()), endpoint.cloned()];
    let url = endpoint
        .map_or(format!("https://ADDRESS:{}", listen.port()), |endpoint| format!("https://{endpoint}"));
    for path in kubeconfigs {
        let server = match kubeconfig::endpoint(path) {
            Ok(server) => server,
            Err(why) => {
                check.skip(
                    path.display(),
                    why,
                    "run this as root on each master, or give --kubeadm-dir or --kubeconfig",
                );
                continue;
            }
        };
        let repoint = format!(
            "run `evenkeel kubeconfig {} --server {url} --in-place`, and restart the component that uses it",
            path.display()
        );
        // An exact match with the endpoint is tested first. The gateway can listen on a virtual IP of this
        // host with the port that the apiserver uses on another of its addresses, and `is_goaway_eligible` would
        // confuse the two.
        let is_listed = backends.iter().any(|backend| backend.endpoint == server);
        if endpoint == Some(&server) && !is_listed {
            continue;
        } else if is_goaway_eligible(&server, backends.iter().map(|backend| &backend.endpoint)).await {
            let fault = format!(
                "it bypasses the gateway for the apiserver {server}, so its component puts all its load \
                 there and fails when that apiserver does"
            );
            check.warn(path.display(), fault, repoint);
        } else if !is_goaway_eligible(&server, gateway.iter().flatten()).await {
            let fault = format!("it names {server}, which is not known to be the gateway");
            check.warn(
                path.display(),
                fault,
                format!("{repoint}; or if that is the gateway, {NAME_THE_ENDPOINT}"),
            );
        }
    }
    check.or_passed(format!("{} kubeconfigs lead to the gateway", kubeconfigs.len()))
}

/// Whether `server` is one of `candidates`, after resolving names. A server on this host usually listens on
/// all of the host's addresses, so those count as one.
pub async fn is_goaway_eligible(server: &Endpoint, candidates: impl Iterator<Item = &Endpoint>) -> bool {
    let places = async |endpoint: &Endpoint| -> BTreeSet<_> {
        let addresses = resolve(endpoint).await.unwrap_or_default();
        addresses.iter().map(|address| Some(address.ip()).filter(|ip| !is_this_host(*ip))).collect()
    };
    for candidate in candidates.filter(|candidate| candidate.port == server.port) {
        if candidate == server || !places(candidate).await.is_disjoint(&places(server).await) {
            return true;
        }
    }
    false
}
