//! Whether a Go program would send its calls to the endpoint through an HTTP proxy.

use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;

use super::finding::{Check, Finding};
use super::{NAME_THE_ENDPOINT, NO_ENDPOINT};
use crate::config::Endpoint;
use crate::config::yaml::{self, Node};
use crate::setup::files;

pub fn examine(endpoint: Option<&Endpoint>, kubeadm_dir: &Path) -> Vec<Finding> {
    let mut check = Check::new("proxy-variables");
    check_one(&mut check, "this shell", endpoint, |name| std::env::var(name).ok());
    // kubeadm copies its own proxy variables into the manifests that it writes.
    for component in ["kube-controller-manager", "kube-scheduler"] {
        let path = kubeadm_dir.join(format!("manifests/{component}.yaml"));
        let manifest = match files::read(&path).and_then(|text| yaml::parse_alone(&path, &text)) {
            Ok(manifest) => manifest,
            Err(why) => {
                path.exists().then(|| check.not_made(path.display(), why, "run this as root"));
                continue;
            }
        };
        let containers = manifest.at(&["spec", "containers"]).map_or(&[][..], Node::items);
        check_one(&mut check, &path.display().to_string(), endpoint, |name| {
            let mut variables =
                containers.iter().filter_map(|container| container.at(&["env"])).flat_map(Node::items);
            variables
                .rfind(|variable| variable.text_at(&["name"]) == Some(name))?
                .text_at(&["value"])
                .map(str::to_owned)
        });
    }
    check.or_passed("no proxy variable stands between this host's clients and the endpoint")
}

/// A proxy's URL may hold a password, and is not shown.
fn check_one(
    check: &mut Check,
    place: &str,
    endpoint: Option<&Endpoint>,
    get: impl Fn(&str) -> Option<String>,
) {
    let either_case = |name: &str| {
        [name.to_owned(), name.to_lowercase()]
            .into_iter()
            .find_map(|name| get(&name).filter(|value| !value.is_empty()).map(|value| (name, value)))
    };
    let (proxy, effect) = match (either_case("HTTPS_PROXY"), either_case("HTTP_PROXY")) {
        (Some((name, _)), _) => (name, "calls go to the proxy, and `kubeadm init` waits for ever"),
        (None, Some((name, _))) => (
            name,
            "current Go programs use it only for http://, but older ones and some others send calls to the proxy",
        ),
        (None, None) => return,
    };
    let (list_name, list) = either_case("NO_PROXY").unwrap_or(("NO_PROXY".into(), String::new()));
    match endpoint {
        None => check.not_made(place, format!("{proxy} is set, and {NO_ENDPOINT}"), NAME_THE_ENDPOINT),
        Some(endpoint) if is_exempt(endpoint, &list) => {}
        Some(endpoint) => check.warn(
            place,
            format!("{proxy} is set and {list_name} misses {endpoint}: {effect}"),
            format!("add {} to {list_name}, after a comma", endpoint.host),
        ),
    }
}

/// By the rules of golang.org/x/net/http/httpproxy, which looks no name up.
fn is_exempt(endpoint: &Endpoint, no_proxy: &str) -> bool {
    let (host, ip) = (endpoint.host.as_str(), endpoint.host.parse::<IpAddr>().ok());
    let covers = |entry: &str| {
        if let Ok(range) = entry.parse::<IpNet>() {
            return ip.is_some_and(|ip| range.contains(&ip));
        }
        let (name, port) = match entry.rsplit_once(':') {
            Some((name, port)) if name.ends_with(']') => (name.trim_matches(['[', ']']), port),
            Some((name, port)) if !name.contains(':') => (name, port),
            _ => (entry, ""),
        };
        let is_named = match (ip, name.strip_prefix('*').filter(|rest| rest.starts_with('.')).unwrap_or(name))
        {
            (Some(ip), name) => name.parse() == Ok(ip),
            (None, suffix) if suffix.starts_with('.') => host.ends_with(suffix),
            (None, name) => !name.is_empty() && (host == name || host.ends_with(&format!(".{name}"))),
        };
        entry == "*" || (is_named && (port.is_empty() || port == endpoint.port.to_string()))
    };
    host == "localhost"
        || ip.is_some_and(|ip| ip.is_loopback())
        || no_proxy.to_lowercase().split(',').map(str::trim).any(covers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        for (endpoint, no_proxy, exempt) in [
            ("127.0.0.9:1", "", true),
            ("localhost:1", "", true),
            ("10.0.0.1:1", "", false),
            ("10.0.0.1:1", "a, * ", true),
            ("10.0.0.1:1", "10.0.0.7/24", true),
            ("10.0.0.1:1", "10.0.1.0/24,10.0.0.10", false),
            ("10.0.0.1:1", "10.0.0.*,10.0.0.,.0.0.1,0.1", false),
            ("10.0.0.1:1", "10.0.0.1:1", true),
            ("10.0.0.1:1", "10.0.0.1:2", false),
            ("10.0.0.1:1", "a 10.0.0.1,b;10.0.0.1,https://10.0.0.1", false),
            ("[fd00::1]:1", "fd00:0::1", true),
            ("[fd00::1]:1", "[fd00::1]:1", true),
            ("[fd00::1]:1", "[fd00::1]", false),
            ("lb.example:1", "LB.example", true),
            ("lb.example:1", "example", true),
            ("lb.example:1", "*.example:1", true),
            ("lb.example:1", ".lb.example,*.lb.example", false),
            ("lb.example:1", "b.example,*example,,10.0.0.0/8", false),
        ] {
            assert_eq!(
                is_exempt(&Endpoint::parse(endpoint).unwrap(), no_proxy),
                exempt,
                "{endpoint} with {no_proxy:?}"
            );
        }
    }
}
