//! Reloads the config file and the key files when they change. A reload ends no connection or request, and an invalid
//! file changes nothing.

use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::Signal;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::clock::unix_now;
use crate::cluster::Cluster;
use crate::config::{Config, PkiFiles, Problems, Sources};
use crate::downstream::SharedState;
use crate::telemetry::log::Logger;
use crate::tls::{Fingerprint, KeyFiles, Pki};

pub struct Reloader<'a> {
    pub sources: Sources,
    pub config: Arc<Config>,
    pub keys: Keys,
    pub cluster: &'a Cluster,
    pub shared: &'a SharedState,
    pub logger: &'a Logger,
}

pub struct Keys {
    pub pki: Arc<Pki>,
    fingerprint: Fingerprint,
}

/// What the files held at one moment. Their contents are compared, because a rename or a Secret's
/// symlink swap need not change a time stamp.
#[derive(Clone, PartialEq, Eq)]
struct FileContents {
    config: Option<Vec<u8>>,
    keys: Fingerprint,
}

/// Loads the keys at startup. With `pki.wait` it retries until they load, because kubeadm writes the files one by one
/// and so any error may be temporary.
pub async fn load_initial_keys(config: &Config) -> Result<Keys, Problems> {
    let mut reported = Problems::default();
    loop {
        match Keys::load(&config.pki) {
            Err(problems) if config.pki.wait => {
                for problem in problems.iter().filter(|problem| reported.iter().all(|old| old != *problem)) {
                    tracing::info!(
                        key = problem.key.as_str(),
                        reason = problem.fault.as_str(),
                        "waiting for a key file"
                    );
                }
                reported = problems;
            }
            loaded => return loaded.inspect(Keys::warn_of_expiry),
        }
        sleep(Duration::from_millis(200)).await;
    }
}

impl Reloader<'_> {
    pub async fn keep_reloading(&mut self, hangup: &mut Signal) {
        // The files may have changed since they were read at startup, so nothing counts as applied yet.
        let (mut applied, mut previous) = (None, None);
        loop {
            let asked = tokio::select! {
                _ = hangup.recv() => true,
                () = sleep(POLL) => false,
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
                applied.clone_from(&current);
            }
            previous = current;
        }
    }

    async fn reload(&mut self, asked: bool) {
        let (sources, running) = (self.sources.clone(), self.config.clone());
        let Ok((config, keys, problems)) = spawn_blocking(move || read(&sources, running)).await else {
            return;
        };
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
            keys.warn_of_expiry();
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
fn read(sources: &Sources, running: Arc<Config>) -> (Arc<Config>, Option<Keys>, Problems) {
    let (config, mut problems) = match sources.load() {
        Ok(config) => (Arc::new(keep_fixed_settings(config, &running)), Problems::default()),
        Err(invalid) => (running.clone(), invalid.problems),
    };
    match Keys::load(&config.pki) {
        Ok(keys) => (config, Some(keys), problems),
        Err(more) => {
            problems.extend(more);
            let same_files =
                config.pki.all().map(|file| &file.path) == running.pki.all().map(|file| &file.path);
            // The TLS settings take effect only together with the keys.
            let pki = PkiFiles { tls: running.pki.tls.clone(), ..config.pki.clone() };
            (
                if same_files { Arc::new(Config { pki, ..Config::clone(&config) }) } else { running },
                None,
                problems,
            )
        }
    }
}

fn keep_fixed_settings(mut config: Config, running: &Config) -> Config {
    fn keep<T: PartialEq + Copy>(key: &str, wanted: &mut T, running: T) {
        if std::mem::replace(wanted, running) != running {
            tracing::warn!(key, "this setting changes only with a restart or a takeover");
        }
    }
    keep("listen", &mut config.listen, running.listen);
    keep("admin.listen", &mut config.admin_listen, running.admin_listen);
    keep("workers", &mut config.workers, running.workers);
    keep("log.format", &mut config.log.format, running.log.format);
    config
}

impl Keys {
    fn load(names: &PkiFiles) -> Result<Self, Problems> {
        let files = KeyFiles::read(names);
        Ok(Self { pki: Arc::new(files.load()?), fingerprint: files.fingerprint() })
    }

    fn warn_of_expiry(&self) {
        for problem in self.pki.expired(unix_now()).iter() {
            tracing::warn!(problem = problem.to_string().as_str(), "a certificate has expired");
        }
    }
}

const POLL: Duration = Duration::from_millis(500);
