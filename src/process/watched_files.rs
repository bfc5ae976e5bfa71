//! What the config file, the clusters' files and the key files held at one moment.
//!
//! Contents are compared, because a rename or a Secret's symlink swap need not change a time stamp.

use std::collections::{BTreeMap, BTreeSet};

use super::loading::ByName;
use crate::config::{ClusterFiles, ClusterName, Config, Problems, Sources, read_cluster_files};
use crate::tls::{Fingerprint, KeyFiles};

#[derive(Clone, PartialEq, Eq)]
pub struct WatchedFiles {
    pub config: Result<Vec<u8>, Problems>,
    pub clusters: ClusterFiles,
    keys: ByName<Fingerprint>,
}

impl WatchedFiles {
    /// `config` says which files there are beside its own.
    pub fn read(sources: &Sources, config: &Config) -> Self {
        let keys = config
            .clusters
            .iter()
            .map(|cluster| (cluster.name.clone(), KeyFiles::read(&cluster.pki).fingerprint()));
        Self {
            config: sources.read().map_err(|invalid| invalid.problems),
            clusters: read_cluster_files(config.process.clusters_dir.as_deref()),
            keys: keys.collect(),
        }
    }

    /// Returns the contents to act on. A half-written file can be valid and yet lack a backend, so a change counts only
    /// once two polls in a row have seen it. Each file is judged by itself, so one that keeps changing delays no other.
    pub fn settled(&self, previous: &Self, applied: &Self) -> Self {
        Self {
            config: if self.config == previous.config { &self.config } else { &applied.config }.clone(),
            clusters: settled(&self.clusters, &previous.clusters, &applied.clusters),
            keys: settled(&self.keys, &previous.keys, &applied.keys),
        }
    }

    /// Returns the clusters whose key files differ from those in `previous`.
    pub fn changing_keys(&self, previous: &Self) -> BTreeSet<Option<ClusterName>> {
        let differs = |name: &&Option<ClusterName>| self.keys.get(name) != previous.keys.get(name);
        self.keys.keys().filter(differs).cloned().collect()
    }
}

fn settled<K: Clone + Ord, V: Clone + Eq>(
    current: &BTreeMap<K, V>,
    previous: &BTreeMap<K, V>,
    applied: &BTreeMap<K, V>,
) -> BTreeMap<K, V> {
    let entry = |key: &K| {
        let source = if current.get(key) == previous.get(key) { current } else { applied };
        Some((key.clone(), source.get(key)?.clone()))
    };
    current.keys().chain(applied.keys().filter(|key| !current.contains_key(key))).filter_map(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_file_counts_as_changed_once_two_polls_agree() {
        let map =
            |text: &str| BTreeMap::from_iter(text.char_indices().filter(|(_, contents)| *contents != '-'));
        // The files are: unchanged, changed, still changing, new, just new, gone, and just gone.
        let [applied, previous, current] = ["aaa--aa", "abbb--a", "abcbb--"].map(map);
        assert_eq!(settled(&current, &previous, &applied), map("abab--a"));
    }
}
