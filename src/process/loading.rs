//! Turns a config into the clusters that can be served. A cluster whose files are bad keeps what it has, and holds up no
//! other. This reads files, so a gateway that serves calls it on another thread.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::keys::{Keys, LoadedCluster};
use crate::admin::Unapplied;
use crate::config::{BrokenCluster, ClusterConfig, ClusterName, Config, PkiFiles, Problems, Selector};
use crate::tls::KeyFiles;

pub type ByName<T> = BTreeMap<Option<ClusterName>, T>;

pub struct Loaded {
    pub clusters: Vec<LoadedCluster>,
    pub broken: Vec<BrokenCluster>,
    /// What selects the clusters that have never had usable keys. Their clients must not fall through to another cluster.
    pub reserved: Vec<Selector>,
}

/// The key files of the clusters in `changing` may be half written, and are not read if the cluster has keys already.
pub fn load_clusters(
    config: &Config,
    running: &ByName<LoadedCluster>,
    changing: &BTreeSet<Option<ClusterName>>,
) -> Loaded {
    let mut loaded = Loaded { clusters: Vec::new(), broken: config.broken.clone(), reserved: Vec::new() };
    for wanted in &config.clusters {
        let running = running.get(&wanted.name);
        let cluster =
            load(wanted, running, changing.contains(&wanted.name)).map(Some).unwrap_or_else(|problems| {
                loaded.broken.push(BrokenCluster { name: wanted.name().map(str::to_owned), problems });
                running.map(|running| with_old_keys(wanted, running))
            });
        if cluster.is_none() {
            loaded.reserved.extend_from_slice(wanted.selection.selectors());
        }
        loaded.clusters.extend(cluster.map(|cluster| match running {
            // A new `Arc` would wake every watch of the cluster.
            Some(running) if running.config == cluster.config => {
                LoadedCluster { config: running.config.clone(), ..cluster }
            }
            _ => cluster,
        }));
    }
    loaded
}

impl Loaded {
    /// Logs the problems that are not among those that have been `reported`, and returns them all.
    pub fn report(&self, reported: &Unapplied) -> Unapplied {
        let mut unapplied = Unapplied::new();
        for BrokenCluster { name, problems } in &self.broken {
            let is_served = self.clusters.iter().any(|cluster| cluster.config.name() == name.as_deref());
            for problem in problems.iter().map(ToString::to_string) {
                let (cluster, text) = (name.as_deref(), problem.as_str());
                match is_served || name.is_none() {
                    _ if reported.get(name).is_some_and(|old| old.contains(&problem)) => {}
                    true => tracing::warn!(
                        cluster,
                        problem = text,
                        "not reloaded; the previous config and keys stay in use"
                    ),
                    false => tracing::warn!(
                        cluster,
                        problem = text,
                        "the cluster is not served until this is fixed"
                    ),
                }
                unapplied.entry(name.clone()).or_default().push(problem);
            }
        }
        unapplied
    }
}

fn load(
    wanted: &Arc<ClusterConfig>,
    running: Option<&LoadedCluster>,
    is_changing: bool,
) -> Result<LoadedCluster, Problems> {
    let files = KeyFiles::read(&wanted.pki);
    let is_current = |running: &&LoadedCluster| {
        let old = &running.config.pki;
        let is_kept = is_changing && names_same_files(old, &wanted.pki);
        (old.mode(), &old.tls) == (wanted.pki.mode(), &wanted.pki.tls)
            && (is_kept || running.keys.fingerprint == files.fingerprint())
    };
    let keys =
        running.filter(is_current).map_or_else(|| Keys::load(&files), |running| Ok(running.keys.clone()))?;
    Ok(LoadedCluster { config: wanted.clone(), keys })
}

/// An error in the key files does not block the other settings, unless those name different files.
fn with_old_keys(wanted: &ClusterConfig, running: &LoadedCluster) -> LoadedCluster {
    let old = &running.config;
    // The TLS settings take effect only together with the keys.
    let pki = PkiFiles { tls: old.pki.tls.clone(), ..wanted.pki.clone() };
    let config = match pki.mode() == old.pki.mode() && names_same_files(&pki, &old.pki) {
        true => ClusterConfig { pki, ..wanted.clone() },
        // Another cluster may have been given a name that `wanted` has given up.
        false => ClusterConfig {
            process: wanted.process.clone(),
            selection: wanted.selection.clone(),
            ..ClusterConfig::clone(old)
        },
    };
    LoadedCluster { config: Arc::new(config), keys: running.keys.clone() }
}

fn names_same_files(a: &PkiFiles, b: &PkiFiles) -> bool {
    a.all().map(|file| &file.path).eq(b.all().map(|file| &file.path))
}
