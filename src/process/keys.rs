//! Loads the key files, and waits for them at the start.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::control::ControlSocket;
use super::systemd;
use crate::auth::AssertionMethod;
use crate::clock::unix_now;
use crate::config::{ClusterConfig, PkiFiles, Problems, Sources};
use crate::tls::{Fingerprint, KeyFiles, Pki};

/// A cluster's settings, with the keys that they name.
#[derive(Clone)]
pub struct LoadedCluster {
    pub config: Arc<ClusterConfig>,
    pub keys: Keys,
}

#[derive(Clone)]
pub struct Keys {
    pub pki: Arc<Pki>,
    pub fingerprint: Fingerprint,
}

/// Retries until the keys load, because kubeadm writes the files one by one and so any error may be temporary. It
/// returns the config too, in which `evenkeel reload` may have changed the files' names meanwhile.
pub async fn wait_for_files(
    sources: &Sources,
    mut config: Arc<ClusterConfig>,
    control: &mut ControlSocket,
) -> LoadedCluster {
    // The kubelet starts after this unit, and kubeadm needs the kubelet. The package's scripts read this text.
    systemd::notify_ready("waiting for the key files");
    let mut reported = Problems::default();
    loop {
        let problems = match Keys::load(&KeyFiles::read(&config.pki)) {
            Ok(keys) => return LoadedCluster { config, keys },
            Err(problems) => problems,
        };
        for problem in problems.iter().filter(|problem| reported.iter().all(|old| old != *problem)) {
            tracing::info!(
                key = problem.key.as_str(),
                reason = problem.fault.as_str(),
                "waiting for a key file"
            );
        }
        reported = problems;
        tokio::select! {
            () = sleep(POLL) => {}
            Some(client) = control.reloads.recv() => {
                let answer = match sources.load() {
                    Ok(new) => {
                        if let Some(new) = new.unnamed().filter(|new| new.pki.mode() == config.pki.mode()) {
                            Arc::make_mut(&mut config).pki = PkiFiles { wait: true, ..new.pki.clone() };
                        }
                        Ok("The config is valid, and the gateway is waiting for its key files.".into())
                    }
                    Err(invalid) => Err(invalid.problems.to_string()),
                };
                client.answer(answer).await;
            }
            Some(client) = control.upgrades.recv() => {
                client.answer(Err("the gateway is waiting for its key files and serves nobody; restart it".into())).await;
            }
        }
    }
}

impl Keys {
    pub fn load(files: &KeyFiles<'_>) -> Result<Self, Problems> {
        Ok(Self { pki: Arc::new(files.load()?), fingerprint: files.fingerprint() })
    }

    pub fn log_warnings(&self, cluster: Option<&str>) {
        for problem in self.pki.expired(unix_now()).iter() {
            tracing::warn!(cluster, problem = problem.to_string().as_str(), "a certificate has expired");
        }
        // Without the front-proxy key there is seldom a CA key either, and clients are given another CA on purpose.
        if self.pki.has_foreign_serving_certificate
            && self.pki.assertion_method == Some(AssertionMethod::FrontProxy)
        {
            tracing::warn!(
                cluster,
                "the serving certificate comes from neither pki.backendCA nor pki.clientCA, so clients that trust \
                 only the cluster's CA will reject it; check pki.servingCert, or issue one with `evenkeel certs`"
            );
        }
    }
}

const POLL: Duration = Duration::from_millis(200);
