//! Reloads the config file, the clusters' files and the key files when they change. A reload ends no connection or request
//! of a cluster that stays, and an invalid file changes nothing.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::Signal;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::clusters::Clusters;
use super::control::{Answer, ControlClient};
use super::keys::LoadedCluster;
use super::loading::{ByName, Loaded, load_clusters};
use super::watched_files::WatchedFiles;
use crate::admin::{GatewayReporter, Unapplied};
use crate::config::{
    BrokenCluster, ClusterFiles, ClusterName, Config, Problems, ProcessConfig, Sources, read_cluster_files,
    unreadable,
};
use crate::telemetry::log::Logger;

pub struct Reloader<'a> {
    pub sources: Sources,
    /// The last valid config. A cluster in it whose key files are bad may be served with older settings, or not at all.
    pub config: Arc<Config>,
    pub clusters: &'a Clusters,
    pub reporter: &'a GatewayReporter,
    pub logger: &'a Logger,
}

/// What a reload has read.
struct Reloaded {
    config: Config,
    files: WatchedFiles,
    loaded: Loaded,
    /// A sentence about each setting that has changed and needs a new process.
    pending: Vec<String>,
}

impl Reloader<'_> {
    pub async fn keep_reloading(
        &mut self,
        hangup: &mut Signal,
        commands: &mut mpsc::Receiver<ControlClient>,
    ) -> Infallible {
        // The files may have changed since they were read at startup, so nothing counts as applied yet.
        let (mut applied, mut previous) = (None::<WatchedFiles>, None::<WatchedFiles>);
        loop {
            let (asked, client) = tokio::select! {
                _ = hangup.recv() => (true, None),
                Some(client) = commands.recv() => (true, Some(client)),
                () = sleep(POLL) => (false, None),
            };
            let (sources, config) = (self.sources.clone(), self.config.clone());
            let Ok(current) = spawn_blocking(move || WatchedFiles::read(&sources, &config)).await else {
                continue;
            };
            let due = match &previous {
                _ if asked => Some((current.clone(), BTreeSet::new())),
                Some(previous) if applied.as_ref() != Some(&current) => {
                    let settled = current.settled(previous, applied.as_ref().unwrap_or(previous));
                    (applied.as_ref() != Some(&settled)).then(|| (settled, current.changing_keys(previous)))
                }
                _ => None,
            };
            match due {
                Some((files, changing)) => applied = self.reload(files, changing, asked).await.or(applied),
                None => self.clusters.retry_listeners(),
            }
            if let Some(client) = client {
                client.answer(self.outcome()).await;
            }
            previous = Some(current);
        }
    }

    fn outcome(&self) -> Answer {
        match Vec::from_iter(self.reporter.state.unapplied.borrow().values().flatten().cloned()).as_slice() {
            [] => Ok("The gateway has reloaded its config and its key files.".into()),
            problems => {
                Err(format!("{}\nThe gateway has not taken this up, and keeps serving.", problems.join("\n")))
            }
        }
    }

    /// Returns the contents that have been acted on.
    async fn reload(
        &mut self,
        files: WatchedFiles,
        changing: BTreeSet<Option<ClusterName>>,
        asked: bool,
    ) -> Option<WatchedFiles> {
        let (sources, earlier) = (self.sources.clone(), self.config.clone());
        let running = self.clusters.all().into_iter().map(|cluster| cluster.loaded());
        let running: ByName<_> = running.map(|loaded| (loaded.config.name.clone(), loaded)).collect();
        let reading = spawn_blocking(move || read(&sources, &earlier, files, &running, &changing));
        let Reloaded { config, files, loaded, pending } = reading.await.ok()?;

        // Among many clusters something changes all the time, and an old problem is not logged again for that.
        let is_repetitive = config.process.has_named_clusters && !asked;
        let reported =
            if is_repetitive { self.reporter.state.unapplied.borrow().clone() } else { Unapplied::new() };
        let mut unapplied = loaded.report(&reported);
        let has_failed = unapplied.iter().any(|(name, problems)| reported.get(name) != Some(problems));
        if !pending.is_empty() {
            unapplied.entry(None).or_default().extend(pending);
        }
        self.logger.set_level(config.process.log_level);
        let applied = self.clusters.apply(config.process.clone(), loaded, unapplied);
        let changes =
            applied.inspect_err(|error| tracing::error!(%error, "cannot set up a cluster's metrics")).ok()?;
        self.config = Arc::new(config);

        let has_changed = changes.config || changes.keys;
        if has_failed || has_changed || asked {
            self.reporter
                .metrics
                .reloads
                .with_label_values(&[if has_failed { "failed" } else { "ok" }])
                .inc();
        }
        if has_changed || (asked && !has_failed) {
            tracing::info!(config_changed = changes.config, keys_changed = changes.keys, "reloaded");
        }
        Some(files)
    }
}

/// An error in the config file does not block the reload of the clusters' files or of the keys.
fn read(
    sources: &Sources,
    earlier: &Config,
    mut files: WatchedFiles,
    running: &ByName<LoadedCluster>,
    changing: &BTreeSet<Option<ClusterName>>,
) -> Reloaded {
    let parsed = files
        .config
        .clone()
        .and_then(|contents| sources.parse(&contents).map_err(|invalid| invalid.problems));
    let parsed = parsed.map(|config| keep_fixed_settings(config, earlier)).and_then(|(config, pending)| {
        if config.process.clusters_dir != earlier.process.clusters_dir {
            files.clusters = read_new_folder(config.process.clusters_dir.as_deref())?;
        }
        Ok((config, pending))
    });
    let ((config, pending), invalid) = match parsed {
        Ok(parsed) => (parsed, None),
        Err(problems) => ((earlier.clone(), Vec::new()), Some(BrokenCluster { name: None, problems })),
    };
    let config = config.with_files(&files.clusters, &earlier.clusters);
    let mut loaded = load_clusters(&config, running, changing);
    loaded.broken.splice(0..0, invalid);
    Reloaded { config, files, loaded, pending }
}

/// A mistyped `clustersDir` must not remove the clusters of the folder before it.
fn read_new_folder(dir: Option<&Path>) -> Result<ClusterFiles, Problems> {
    let files = read_cluster_files(dir);
    match dir.and_then(|dir| Some((dir, files.get(dir)?))) {
        Some((dir, Err(why))) => Err(unreadable(dir.into(), why)),
        _ => Ok(files),
    }
}

/// Undoes the changes that need a new process, and describes them.
fn keep_fixed_settings(config: Config, running: &Config) -> (Config, Vec<String>) {
    fn keep<T: PartialEq + Clone>(key: &str, wanted: &mut T, running: &T) -> Option<String> {
        (std::mem::replace(wanted, running.clone()) != *running).then(|| needs_new_process(key))
    }
    let mode = |config: &Config| config.unnamed().map(|cluster| cluster.pki.mode());
    // Most other settings depend on these two, so none is taken up without them.
    if mode(&config) != mode(running) {
        let key = if mode(&config).and(mode(running)).is_some() { "identity.mode" } else { "clusters" };
        return (running.clone(), vec![needs_new_process(key)]);
    }
    let (mut process, running) = (ProcessConfig::clone(&config.process), &running.process);
    let changes = [
        keep("listen", &mut process.listen, &running.listen),
        keep("admin.listen", &mut process.admin_listen, &running.admin_listen),
        keep("workers", &mut process.workers, &running.workers),
        keep("stateDir", &mut process.state_dir, &running.state_dir),
        keep("log.format", &mut process.log_format, &running.log_format),
    ];
    (config.with_process(process), changes.into_iter().flatten().collect())
}

fn needs_new_process(key: &str) -> String {
    tracing::warn!(key, "this setting changes only with a restart or a takeover");
    let remedy =
        if key.ends_with("listen") { "restart the gateway" } else { "run `evenkeel upgrade`, or restart" };
    format!("{key}: this setting needs a new process; {remedy}")
}

const POLL: Duration = Duration::from_millis(500);
