//! Reads what a kubeadm master's `/etc/kubernetes` says about its apiserver.

use std::path::Path;

use super::draft::Draft;
use crate::config::Endpoint;
use crate::config::yaml::{self, Node};
use crate::files;

/// The command line of this master's apiserver.
#[derive(Default)]
pub struct Manifest {
    words: Vec<String>,
}

impl Manifest {
    pub fn read(dir: &Path) -> Result<Self, String> {
        let path = dir.join(MANIFEST);
        let manifest = yaml::parse_document(&path, &files::read(&path)?)?;
        let containers = manifest.at(&["spec", "containers"]).map_or(&[][..], Node::items);
        let lists = containers
            .iter()
            .flat_map(|container| ["command", "args"].map(|key| container.at(&[key])))
            .flatten();
        let words = lists.flat_map(Node::items).filter_map(|word| word.text_at(&[]));
        Ok(Self { words: words.map(str::to_owned).collect() })
    }

    /// Returns each value of a flag, whether it is written as `--name=value` or as two words.
    pub fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        self.words.iter().enumerate().filter_map(move |(index, word)| {
            match word.strip_prefix("--")?.strip_prefix(name)? {
                "" => self.words.get(index + 1).map(String::as_str),
                rest => rest.strip_prefix('='),
            }
        })
    }

    /// Copies the apiserver's `--tls-*` flags into the draft. Clients see only the gateway's handshake, so
    /// the gateway needs the same settings.
    pub fn carry_over_tls(&self, draft: &mut Draft) {
        if let Some(version) = self.values("tls-min-version").last().filter(|version| !version.is_empty()) {
            draft.set("tls", "minVersion", version);
        }
        let suites =
            self.values("tls-cipher-suites").flat_map(|list| list.split(',')).filter(|name| !name.is_empty());
        let lists: [(_, Vec<_>); 2] =
            [("cipherSuites", suites.collect()), ("sniCertKeys", self.values("tls-sni-cert-key").collect())];
        for (key, list) in lists.into_iter().filter(|(_, list)| !list.is_empty()) {
            draft.set("tls", key, list);
        }
    }
}

pub fn read(dir: &Path, knows_others: bool) -> Result<Draft, String> {
    let (manifest, path) = (Manifest::read(dir)?, dir.join(MANIFEST));
    let flag = |name| manifest.values(name).last();

    let host =
        flag("advertise-address").ok_or(format!("{} has no --advertise-address", path.display()))?.to_owned();
    let own = Endpoint { host, port: flag("secure-port").and_then(|port| port.parse().ok()).unwrap_or(6443) };
    let mut draft = Draft { backends: vec![own.to_string()], ..Draft::default() };
    draft.notes.extend(
        (!knows_others)
            .then(|| "only this master's apiserver is known; add the others with --backend".into()),
    );

    // The gateway listens on the port of controlPlaneEndpoint, which clients dial, unless this host's
    // apiserver uses it.
    let port = super::kubeconfig::endpoint(&dir.join("admin.conf"))
        .ok()
        .map(|endpoint| endpoint.port)
        .filter(|port| *port != own.port);
    draft.listen = format!("0.0.0.0:{}", port.unwrap_or(8443));
    draft.notes.extend(
        port.is_none()
            .then(|| "clients do not use port 8443 yet; `evenkeel kubeconfig` points them at it".into()),
    );

    for (name, key, usual) in [
        ("tls-cert-file", "servingCert", "apiserver.crt"),
        ("tls-private-key-file", "servingKey", "apiserver.key"),
        ("client-ca-file", "clientCA", "ca.crt"),
        ("proxy-client-cert-file", "frontProxyCert", "front-proxy-client.crt"),
        ("proxy-client-key-file", "frontProxyKey", "front-proxy-client.key"),
    ] {
        if let Some(file) = flag(name).filter(|file| Path::new(file) != dir.join("pki").join(usual)) {
            draft.set("pki", key, file);
        }
    }
    for (name, key, usual) in [
        ("requestheader-username-headers", "userHeader", "X-Remote-User"),
        ("requestheader-group-headers", "groupHeader", "X-Remote-Group"),
    ] {
        let headers: Vec<_> = flag(name).into_iter().flat_map(|list| list.split(',')).collect();
        if let Some(first) =
            headers.first().filter(|_| !headers.iter().any(|header| header.eq_ignore_ascii_case(usual)))
        {
            draft.set("identity", key, *first);
        }
    }
    manifest.carry_over_tls(&mut draft);
    Ok(draft)
}

/// Returns the value that a `ClusterConfiguration` gives one of the apiserver's flags. `extraArgs` is a map up to
/// v1beta3, and a list from v1beta4 on.
pub fn apiserver_argument(cluster_configuration: &str, name: &str) -> Option<String> {
    let root = yaml::parse_document(Path::new("ClusterConfiguration"), cluster_configuration).ok()?;
    let arguments = root.at(&["apiServer", "extraArgs"])?;
    let in_list =
        || arguments.items().iter().rfind(|item| item.text_at(&["name"]) == Some(name))?.text_at(&["value"]);
    arguments.text_at(&[name]).or_else(in_list).map(str::to_owned)
}

pub const MANIFEST: &str = "manifests/kube-apiserver.yaml";
