//! The whole configuration: the process's own settings, and those of each cluster.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::folder::{self, ClusterFiles};
use super::keys::{KEY_FILE_KEYS, PROCESS_KEYS};
use super::named_cluster::{self, Claims};
use super::pki::PkiFiles;
use super::problem::{Origin, Problems};
use super::read::{read_api_version, read_cluster, read_process};
use super::reader::Reader;
use super::selection::{ClusterName, Selection};
use super::settings::Settings;
use super::types::{ClusterConfig, MAX_CLUSTERS, ProcessConfig};
use super::yaml::Value;
use crate::text::{clip, printable};

/// Each setting is explained in `docs/configuration.md`.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub process: Arc<ProcessConfig>,
    /// A config without `clusters` and `clustersDir` has one cluster, which has no name.
    pub clusters: Vec<Arc<ClusterConfig>>,
    /// The files of `clustersDir` that cannot be used.
    pub broken: Vec<BrokenCluster>,
    /// The top-level settings that a named cluster starts from.
    defaults: Settings,
}

#[derive(Clone, Debug, PartialEq)]
pub struct BrokenCluster {
    /// The name that the cluster has had, or else its file's. It is `None` for the one cluster that has no name.
    pub name: Option<String>,
    pub problems: Problems,
}

/// A configuration that cannot be used.
#[derive(Debug)]
pub struct Invalid {
    pub problems: Problems,
    /// The key files, if that part could be read, so that their problems can be reported too.
    pub pki: Option<Box<PkiFiles>>,
}

impl Config {
    pub(super) fn read(mut reader: Reader) -> Result<Self, Invalid> {
        read_api_version(&mut reader);
        let process = Arc::new(read_process(&mut reader));
        let (mut clusters, mut defaults, mut pki) = (Vec::new(), Settings::new(), None);
        if process.has_named_clusters {
            defaults = read_defaults(&mut reader, &process);
            clusters = read_listed(&mut reader, &defaults, &process);
        } else if let Some(cluster) = read_cluster(&mut reader, &process, Selection::default()) {
            pki = Some(Box::new(cluster.pki.clone()));
            clusters.push(Arc::new(cluster));
        }
        match reader.problems.is_empty() {
            true => Ok(Self { process, clusters, broken: Vec::new(), defaults }),
            false => Err(Invalid { problems: reader.problems, pki }),
        }
    }

    /// Returns the cluster of a config that has no named ones.
    pub fn unnamed(&self) -> Option<&Arc<ClusterConfig>> {
        self.clusters.first().filter(|cluster| cluster.name.is_none())
    }

    /// Returns the cluster with this name, or all of them if no name is given.
    pub fn select(&self, name: Option<&ClusterName>) -> Result<Vec<Arc<ClusterConfig>>, String> {
        let Some(name) = name else { return Ok(self.clusters.clone()) };
        if let Some(broken) = self.broken.iter().find(|broken| broken.name.as_deref() == Some(name.as_str()))
        {
            return Err(broken.problems.to_string());
        }
        let found = self.clusters.iter().find(|cluster| cluster.name.as_ref() == Some(name));
        found
            .map(|cluster| vec![cluster.clone()])
            .ok_or_else(|| format!("the config has no cluster named {name}"))
    }

    pub fn with_process(mut self, process: ProcessConfig) -> Self {
        self.process = Arc::new(process);
        for cluster in &mut self.clusters {
            Arc::make_mut(cluster).process = self.process.clone();
        }
        self
    }

    /// Replaces the clusters of `clustersDir` with those in `files`. A cluster in `earlier` keeps its settings if its
    /// file is broken, and keeps its names against a newcomer.
    pub fn with_files(mut self, files: &ClusterFiles, earlier: &[Arc<ClusterConfig>]) -> Self {
        self.clusters.retain(|cluster| cluster.file.is_none());
        let mut claims = Claims::default();
        for listed in &self.clusters {
            // The listed clusters have been checked against one another.
            let _ = claims.replace(None, listed);
        }
        let is_present = |file: &Path| file.ancestors().any(|path| files.contains_key(path));
        let mut from_files: Vec<_> = earlier
            .iter()
            .filter(|cluster| {
                cluster.file.as_deref().is_some_and(is_present) && claims.replace(None, cluster).is_ok()
            })
            .map(|cluster| {
                Arc::new(ClusterConfig { process: self.process.clone(), ..ClusterConfig::clone(cluster) })
            })
            .collect();

        let parse = |(path, contents): (&Arc<Path>, _)| {
            (path.clone(), named_cluster::parse_file(path, contents, &self.defaults, &self.process))
        };
        let mut pending: Vec<_> = files.iter().map(parse).collect();
        refuse_rival_newcomers(&mut pending, &from_files);
        // One file may take a name that a later one gives up, so the passes go on while any succeeds.
        let mut failures = Vec::new();
        for _ in 0..=files.len() {
            let count = pending.len();
            failures.clear();
            pending.retain(|(path, parsed)| {
                let outcome = parsed.as_ref().map_err(Clone::clone).and_then(|cluster| {
                    admit(cluster, &mut from_files, &mut claims, MAX_CLUSTERS - self.clusters.len())
                });
                outcome.map_err(|problems| failures.push((path.clone(), problems))).is_err()
            });
            if pending.len() == count {
                break;
            }
        }
        self.clusters.extend(from_files);
        self.broken =
            failures.into_iter().map(|(path, problems)| self.name_broken(&path, problems)).collect();
        self
    }

    /// A broken file is never reported under the name of another file's cluster.
    fn name_broken(&self, path: &Path, problems: Problems) -> BrokenCluster {
        let kept = self.clusters.iter().find(|cluster| cluster.file.as_deref() == Some(path));
        let name = kept.and_then(|cluster| cluster.name()).map(str::to_owned).unwrap_or_else(|| {
            let usual = folder::usual_name(path);
            let is_taken = self.clusters.iter().any(|cluster| cluster.name() == Some(&usual));
            printable(clip(&if is_taken { path.display().to_string() } else { usual }, 253))
        });
        BrokenCluster { name: Some(name), problems }
    }
}

/// Refuses both of two new clusters that claim the same thing. After a restart nothing shows which has had it, and a guess
/// could send one cluster's clients to the other.
fn refuse_rival_newcomers(parsed: &mut [(Arc<Path>, ParsedCluster)], admitted: &[Arc<ClusterConfig>]) {
    let known: HashSet<_> = admitted.iter().map(|cluster| &cluster.file).collect();
    let newcomers =
        parsed.iter().enumerate().filter_map(|(index, (_, cluster))| Some((index, cluster.clone().ok()?)));
    let mut newcomers: Vec<_> = newcomers.filter(|(_, cluster)| !known.contains(&cluster.file)).collect();
    // Each of two rivals comes second in one of the two orders.
    for _ in 0..2 {
        let mut claims = Claims::default();
        for (index, cluster) in &newcomers {
            if let Err(problems) = claims.replace(None, cluster) {
                parsed[*index].1 = Err(problems);
            }
        }
        newcomers.reverse();
    }
}

type ParsedCluster = Result<Arc<ClusterConfig>, Problems>;

/// Puts `cluster` into `admitted`, in the place of the one from the same file. `room` limits their number.
fn admit(
    cluster: &Arc<ClusterConfig>,
    admitted: &mut Vec<Arc<ClusterConfig>>,
    claims: &mut Claims,
    room: usize,
) -> Result<(), Problems> {
    match admitted.iter().position(|other| other.file == cluster.file) {
        Some(index) => {
            claims.replace(Some(&admitted[index]), cluster)?;
            admitted[index] = cluster.clone();
        }
        None if admitted.len() >= room => return Err(too_many(&cluster.origin)),
        None => {
            claims.replace(None, cluster)?;
            admitted.push(cluster.clone());
        }
    }
    Ok(())
}

/// The defaults are checked by themselves too, so that a mistake in one is not blamed on every cluster's file.
fn read_defaults(reader: &mut Reader, process: &Arc<ProcessConfig>) -> Settings {
    const REMEDY: &str = "move it into a cluster; no cluster takes key files from the top level";
    for key in KEY_FILE_KEYS {
        if let Some(node) = reader.items(key).first() {
            reader.problems.add(&node.origin, key, "it is set beside clusters", REMEDY);
        }
    }
    for backend in reader.items("backends") {
        if let Some(node) = backend.at(&["frontProxyCert"]) {
            reader.problems.add(&node.origin, "backends.frontProxyCert", "it is set beside clusters", REMEDY);
        }
    }
    let own: HashSet<_> = [KEY_FILE_KEYS, PROCESS_KEYS, &["listen"]].concat().into_iter().collect();
    let mut defaults = reader.settings.clone();
    defaults.retain(|key, _| !own.contains(key));
    let mut alone = Reader { settings: defaults.clone(), problems: Problems::default(), whole: None };
    read_cluster(&mut alone, process, Selection::default());
    reader.problems.extend(alone.problems);
    defaults
}

fn read_listed(
    reader: &mut Reader,
    defaults: &Settings,
    process: &Arc<ProcessConfig>,
) -> Vec<Arc<ClusterConfig>> {
    let (entries, mut claims, mut clusters) = (reader.items("clusters"), Claims::default(), Vec::new());
    if let Some(surplus) = entries.get(MAX_CLUSTERS) {
        reader.problems.extend(too_many(&surplus.origin));
        return clusters;
    }
    let is_emptied =
        matches!(reader.settings.get("clusters"), Some(node) if matches!(&node.value, Value::Null));
    if is_emptied && process.clusters_dir.is_none() {
        reader.missing("clusters", "list a cluster, or write `clusters: []` to serve none");
    }
    for entry in entries {
        let cluster = named_cluster::parse_entry(entry, defaults, process);
        match cluster.and_then(|cluster| claims.replace(None, &cluster).map(|()| cluster)) {
            Ok(cluster) => clusters.push(cluster),
            Err(problems) => reader.problems.extend(problems),
        }
    }
    clusters
}

fn too_many(origin: &Origin) -> Problems {
    Problems::one(
        origin,
        "clusters",
        "there are too many",
        format!("give one gateway at most {MAX_CLUSTERS}"),
    )
}
