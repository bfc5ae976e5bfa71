//! Reads one named cluster, from an entry of `clusters` or from a file of its own.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use super::folder;
use super::keys::{CLUSTER_KEYS, KEYS, PROCESS_KEYS};
use super::problem::Problems;
use super::read::{read_api_version, read_cluster};
use super::reader::Reader;
use super::selection::{ClusterName, Selector, covers, read_selection};
use super::settings::{self, Settings};
use super::types::{ClusterConfig, ProcessConfig};
use super::yaml::{self, Node};

/// The names and the selectors that clusters have.
#[derive(Default)]
pub(super) struct Claims {
    names: HashSet<Option<ClusterName>>,
    selectors: HashSet<Selector>,
    /// The addresses among `selectors`, which can overlap without being equal.
    addresses: HashSet<SocketAddr>,
}

pub(super) fn parse_entry(
    entry: Node,
    defaults: &Settings,
    process: &Arc<ProcessConfig>,
) -> Result<Arc<ClusterConfig>, Problems> {
    read(reader_of(entry, Problems::default()), None, defaults, process)
}

/// `contents` is the file's, or the reason why it cannot be read.
pub(super) fn parse_file(
    path: &Arc<Path>,
    contents: &Result<Vec<u8>, String>,
    defaults: &Settings,
    process: &Arc<ProcessConfig>,
) -> Result<Arc<ClusterConfig>, Problems> {
    let contents = contents.as_ref().map_err(|why| folder::unreadable(path.clone(), why))?;
    let mut problems = Problems::default();
    let Some(root) = yaml::parse(path, contents, &mut problems) else { return Err(problems) };
    let mut reader = reader_of(root, problems);
    read_api_version(&mut reader);
    read(reader, Some(path.clone()), defaults, process)
}

fn reader_of(root: Node, mut problems: Problems) -> Reader {
    let whole = Some(root.origin.clone());
    Reader {
        settings: settings::collect(root, &[KEYS, CLUSTER_KEYS].concat(), &mut problems),
        problems,
        whole,
    }
}

fn read(
    mut reader: Reader,
    file: Option<Arc<Path>>,
    defaults: &Settings,
    process: &Arc<ProcessConfig>,
) -> Result<Arc<ClusterConfig>, Problems> {
    for key in PROCESS_KEYS.iter().filter(|key| **key != "apiVersion") {
        if let Some(node) = reader.node(key) {
            let remedy = "set it at the top level of the gateway's config";
            reader.problems.add(&node.origin, key, "it is about the whole gateway", remedy);
        }
    }
    let name = reader.get("name", ClusterName::parse);
    let name = name.or_else(|| ClusterName::parse(&folder::usual_name(file.as_deref()?)).ok());
    if name.is_none() && reader.node("name").is_none() {
        reader.missing("name", "give the cluster a name, such as `name: blue`");
    }
    let selection = read_selection(&mut reader, process.listen);
    for (key, node) in defaults {
        reader.settings.entry(key).or_insert_with(|| node.clone());
    }
    let is_reached_by_pods = selection.selectors().iter().any(|one| !matches!(one, Selector::ServerName(_)));
    let cluster = read_cluster(&mut reader, process, selection);
    if !is_reached_by_pods && cluster.as_ref().is_some_and(|cluster| cluster.replicas.publish.is_some()) {
        reader.missing(
            "listen",
            "pods send no server name, so replicas.publishEndpoints needs listen or `default: true`",
        );
    }
    match cluster {
        Some(cluster) if reader.problems.is_empty() => Ok(Arc::new(ClusterConfig { name, file, ..cluster })),
        _ => Err(reader.problems),
    }
}

impl Claims {
    /// Gives up what `old` has for what `new` wants, unless another cluster has some of that. The error does not name the
    /// other cluster, because a cluster's problems are shown to the gateways that share through its API.
    pub fn replace(&mut self, old: Option<&ClusterConfig>, new: &ClusterConfig) -> Result<(), Problems> {
        let taken = |what: String| {
            Problems::one(&new.origin, "", format!("another cluster has {what}"), "change one of the two")
        };
        let had = old.map_or(&[][..], |old| old.selection.selectors());
        if self.names.contains(&new.name) && old.is_none_or(|old| old.name != new.name) {
            return Err(taken(format!("the name {}", new.name().unwrap_or_default())));
        }
        let wanted = new.selection.selectors();
        if let Some(selector) = wanted.iter().find(|one| self.selectors.contains(one) && !had.contains(one)) {
            return Err(taken(selector.to_string()));
        }
        let [old_address, address] = [old, Some(new)].map(|cluster| cluster?.selection.listen());
        if let Some(address) = address.filter(|_| address != old_address) {
            let overlaps = |other: &SocketAddr| covers(*other, address) || covers(address, *other);
            if self.addresses.iter().any(|other| Some(*other) != old_address && overlaps(other)) {
                return Err(taken(format!("an address that overlaps {address}")));
            }
        }
        if let Some(old) = old {
            self.names.remove(&old.name);
        }
        if let Some(old_address) = old_address {
            self.addresses.remove(&old_address);
        }
        self.addresses.extend(address);
        for selector in had {
            self.selectors.remove(selector);
        }
        self.names.insert(new.name.clone());
        self.selectors.extend(wanted.iter().cloned());
        Ok(())
    }
}
