//! Checks that the cluster's own components go through the gateway.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use super::finding::{Check, Finding, NAME_THE_ENDPOINT};
use crate::cluster::resolve;
use crate::config::{BackendConfig, Endpoint};
use crate::files;
use crate::setup::host::is_this_host;
use crate::setup::{kubeadm, kubeconfig};

pub async fn examine(
    kubeconfigs: &[PathBuf],
    endpoint: Option<&Endpoint>,
    listen: SocketAddr,
    backends: &[BackendConfig],
    kubeadm_dir: &Path,
) -> Vec<Finding> {
    let mut check = Check::new("bypass");
    let gateway = [Some(listen.into()), endpoint.cloned()];
    // On a master, this host's own gateway is the better choice, because a shared address can move away.
    let manifest = kubeadm::Manifest::read(kubeadm_dir).unwrap_or_default();
    let own_host = manifest.values("advertise-address").last().filter(|_| listen.ip().is_unspecified());
    let own_gateway = own_host.map(|host| Endpoint { host: host.into(), port: listen.port() });
    let url = own_gateway.as_ref().or(endpoint);
    let url =
        url.map_or(format!("https://ADDRESS:{}", listen.port()), |gateway| format!("https://{gateway}"));
    let keepalived =
        files::read(&kubeadm_dir.with_file_name("keepalived/keepalived.conf")).unwrap_or_default();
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
        // host with the port that the apiserver uses on another of its addresses, and `is_one_of` would
        // confuse the two.
        let is_listed = backends.iter().any(|backend| backend.endpoint == server);
        if endpoint == Some(&server) && !is_listed {
            if own_gateway.is_some() && leaves_sockets_hanging(&keepalived, &server).await {
                let fault = format!(
                    "it names {server}, which keepalived moves. When that address leaves this host, the component's \
                     connections hang, and it loses its lease"
                );
                check.warn(
                    path.display(),
                    fault,
                    format!("{repoint}; or add the hooks of evenkeel's keepalived.conf"),
                );
            }
        } else if is_one_of(&server, backends.iter().map(|backend| &backend.endpoint)).await {
            let fault = format!(
                "it bypasses the gateway for the apiserver {server}, so its component puts all its load \
                 there and fails when that apiserver does"
            );
            check.warn(path.display(), fault, repoint);
        } else if !is_one_of(&server, gateway.iter().flatten()).await {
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

/// Whether this `keepalived.conf` manages the server's address, and has no hook that resets its sockets.
async fn leaves_sockets_hanging(config: &str, server: &Endpoint) -> bool {
    let lines = || config.lines().filter_map(|line| line.split(['#', '!']).next());
    let addresses = resolve(server).await.unwrap_or_default();
    let mut words = lines().flat_map(|line| line.split([' ', '\t', '/', '{', '}']));
    words.any(|word| word.parse().is_ok_and(|ip: IpAddr| addresses.iter().any(|address| address.ip() == ip)))
        && !lines().any(|line| {
            line.trim_start().starts_with("notify") && (line.contains(" -K") || line.contains("--kill"))
        })
}

/// Whether `server` is one of `candidates`, after resolving names. A server on this host usually listens on
/// all of the host's addresses, so those count as one.
pub async fn is_one_of(server: &Endpoint, candidates: impl Iterator<Item = &Endpoint>) -> bool {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_shared_address_needs_a_hook_that_resets_its_sockets() {
        let shipped = include_str!("../../deploy/keepalived.conf");
        let without_hooks = shipped.replace("    notify_", "    # notify_");
        for (config, server, hangs) in [
            (shipped, "10.0.0.10:8443", false),
            (&without_hooks, "10.0.0.10:8443", true),
            (&without_hooks, "10.0.0.100:8443", false),
            ("virtual_ipaddress {10.0.0.10/24 dev eth0}\r\n", "10.0.0.10:8443", true),
            (
                "virtual_ipaddress { fd00::10 }\nnotify \"/bin/ss -K src [fd00::10]\"",
                "[fd00::10]:8443",
                false,
            ),
            ("! 10.0.0.10", "10.0.0.10:8443", false),
            ("", "10.0.0.10:8443", false),
        ] {
            let server = Endpoint::parse(server).unwrap();
            assert_eq!(leaves_sockets_hanging(config, &server).await, hangs, "{server} in {config}");
        }
    }
}
