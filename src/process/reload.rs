//! Reloads the config file and the key files when they change. A reload ends no connection or request, and an invalid
//! file changes nothing.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::Signal;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::control::{Answer, ControlClient};
use super::keys::Keys;
use crate::admin::Reporter;
use crate::cluster::Cluster;
use crate::config::{Config, PkiFiles, Problems, Sources};
use crate::downstream::SharedState;
use crate::telemetry::log::Logger;
use crate::tls::{Fingerprint, KeyFiles};

pub struct Reloader<'a> {
    pub sources: Sources,
    pub config: Arc<Config>,
    pub keys: Keys,
    pub cluster: &'a Cluster,
    pub shared: &'a SharedState,
    pub reporter: &'a Reporter,
    pub logger: &'a Logger,
}

/// What a reload has read.
struct Loaded {
    /// The config to use from now on, which is the running one if the file is invalid.
    config: Arc<Config>,
    keys: Option<Keys>,
    problems: Problems,
    /// A sentence about each setting that has changed and needs a new process.
    pending: Vec<String>,
}

/// What the files held at one moment. Their contents are compared, because a rename or a Secret's
/// symlink swap need not change a time stamp.
#[derive(Clone, PartialEq, Eq)]
struct FileContents {
    config: Option<Vec<u8>>,
    keys: Fingerprint,
}

impl Reloader<'_> {
    pub async fn keep_reloading(
        &mut self,
        hangup: &mut Signal,
        commands: &mut mpsc::Receiver<ControlClient>,
    ) -> Infallible {
        // The files may have changed since they were read at startup, so nothing counts as applied yet.
        let (mut applied, mut previous) = (None, None);
        loop {
            let (asked, client) = tokio::select! {
                _ = hangup.recv() => (true, None),
                Some(client) = commands.recv() => (true, Some(client)),
                () = sleep(POLL) => (false, None),
            };
            let (file, pki) = (self.sources.file.clone(), self.config.pki.clone());
            let look = move || FileContents {
                config: file.and_then(|path| std::fs::read(path).ok()),
                keys: KeyFiles::read(&pki).fingerprint(),
            };
            let current = spawn_blocking(look).await.ok();
            // A half-written file can be valid and yet lack a backend. So a change is applied only when two polls in a
            // row see the same contents.
            if asked || (current != applied && current == previous) {
                self.reload(asked).await;
                if let Some(client) = client {
                    client.answer(self.outcome()).await;
                }
                applied.clone_from(&current);
            }
            previous = current;
        }
    }

    fn outcome(&self) -> Answer {
        match self.reporter.unapplied.borrow().as_slice() {
            [] => Ok("The gateway has reloaded its config and its key files.".into()),
            problems => {
                Err(format!("{}\nThe gateway has not taken this up, and keeps serving.", problems.join("\n")))
            }
        }
    }

    async fn reload(&mut self, asked: bool) {
        let (sources, running) = (self.sources.clone(), self.config.clone());
        let Ok(Loaded { config, keys, problems, pending }) =
            spawn_blocking(move || read(&sources, running)).await
        else {
            return;
        };
        self.reporter.unapplied.replace(problems.iter().map(ToString::to_string).chain(pending).collect());
        for problem in problems.iter() {
            tracing::warn!(
                problem = problem.to_string().as_str(),
                "not reloaded; the previous config and keys stay in use"
            );
        }
        let new_keys = keys.filter(|keys| {
            keys.fingerprint != self.keys.fingerprint || config.pki.tls != self.config.pki.tls
        });
        let changed = new_keys.is_some() || config != self.config;
        if !problems.is_empty() || changed || asked {
            let result = if problems.is_empty() { "ok" } else { "failed" };
            self.shared.metrics.reloads.with_label_values(&[result]).inc();
        }
        if changed || (asked && problems.is_empty()) {
            tracing::info!(
                config_changed = config != self.config,
                keys_changed = new_keys.is_some(),
                "reloaded"
            );
        }
        if !changed {
            return;
        }
        if let Some(keys) = new_keys {
            keys.log_warnings();
            self.keys = keys;
        }
        self.config = config;
        self.logger.set_level(self.config.log.level);
        self.shared.configure(&self.config);
        self.cluster.reconfigure(self.config.clone(), self.keys.pki.clone());
    }
}

/// Returns the config and the keys to use from now on. An error in one does not block the reload of the other, unless
/// the new config names different key files.
fn read(sources: &Sources, running: Arc<Config>) -> Loaded {
    let (config, mut problems, pending) = match sources.load() {
        Ok(mut config) => {
            let pending = keep_fixed_settings(&mut config, &running);
            (Arc::new(config), Problems::default(), pending)
        }
        Err(invalid) => (running.clone(), invalid.problems, Vec::new()),
    };
    match Keys::load(&config.pki) {
        Ok(keys) => Loaded { config, keys: Some(keys), problems, pending },
        Err(more) => {
            problems.extend(more);
            // The TLS settings take effect only together with the keys.
            let pki = PkiFiles { tls: running.pki.tls.clone(), ..config.pki.clone() };
            let same_files = pki.all().map(|file| &file.path).eq(running.pki.all().map(|file| &file.path));
            let config =
                if same_files { Arc::new(Config { pki, ..Config::clone(&config) }) } else { running };
            Loaded { config, keys: None, problems, pending }
        }
    }
}

/// Undoes the changes that need a new process, and describes them.
fn keep_fixed_settings(config: &mut Config, running: &Config) -> Vec<String> {
    fn keep<T: PartialEq + Clone>(key: &str, wanted: &mut T, running: &T) -> Option<String> {
        (std::mem::replace(wanted, running.clone()) != *running).then(|| {
            tracing::warn!(key, "this setting changes only with a restart or a takeover");
            let remedy = if key.ends_with("listen") {
                "restart the gateway"
            } else {
                "run `evenkeel upgrade`, or restart"
            };
            format!("{key}: this setting needs a new process; {remedy}")
        })
    }
    let changes = [
        keep("listen", &mut config.listen, &running.listen),
        keep("admin.listen", &mut config.admin_listen, &running.admin_listen),
        keep("workers", &mut config.workers, &running.workers),
        keep("stateDir", &mut config.state_dir, &running.state_dir),
        keep("log.format", &mut config.log.format, &running.log.format),
    ];
    changes.into_iter().flatten().collect()
}

const POLL: Duration = Duration::from_millis(500);
