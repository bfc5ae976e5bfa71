//! A real control plane on loopback: kubeadm's PKI, etcd and kube-apiservers.

mod apiserver;
mod components;
mod etcd;
mod etcd_proxy;
mod gray;
mod kms;
pub mod kubeadm;
mod webhook;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

pub use apiserver::Apiserver;
pub use components::Components;
pub use etcd::Etcd;
use futures_util::future::join_all;
pub use gray::{FaultInjector, GrayFault, served_by};
pub use kms::KmsPlugin;
use serde_json::Value;
pub use webhook::{Webhook, WebhookFault};

use crate::client::{Client, Dial};
use crate::parts;
use crate::pki::Pki;
use crate::sandbox::{self, Finished, Sandbox};

/// A bearer token that every apiserver authenticates as the user `token-user`, who may do anything.
pub const TOKEN: &str = "lab-token-of-an-administrator";

pub struct ControlPlane {
    pub servers: Vec<Apiserver>,
    pub etcd: Etcd,
    pub pki: Pki,
    pub sandbox: Arc<Sandbox>,
}

impl ControlPlane {
    /// Starts a control plane with three apiservers, and returns when they are ready.
    pub async fn start() -> Self {
        Self::start_with(3, &[]).await
    }

    pub async fn start_with(count: usize, flags: &[&str]) -> Self {
        let mut plane = Self::prepare(count, flags).await;
        plane.start_servers().await;
        plane
    }

    /// Makes the PKI and starts etcd, and leaves the apiservers stopped.
    pub async fn prepare(count: usize, flags: &[&str]) -> Self {
        let sandbox = Sandbox::new();
        let (pki, etcd) = tokio::join!(kubeadm::make_pki(&sandbox), Etcd::start(&sandbox));
        let servers = (0..count).map(|_| Apiserver::new(&sandbox, &pki, etcd.address(), flags)).collect();
        Self { servers, etcd, pki, sandbox }
    }

    pub async fn start_servers(&mut self) {
        join_all(self.servers.iter_mut().map(Apiserver::start)).await;
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.servers.iter().map(Apiserver::address).collect()
    }

    /// Returns an administrator's client that connects straight to the first apiserver.
    pub fn direct(&self) -> Client {
        self.servers[0].client()
    }

    /// Lets a group do anything, and returns when every apiserver knows that. Its members still wait for seats.
    pub async fn allow_everything(&self, group: &str) {
        let binding = serde_json::json!({
            "metadata": {"name": group},
            "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"kind": "Group", "name": group}],
        });
        self.direct().create("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", &binding).await;
        for server in &self.servers {
            let client = server.dial().credential(self.pki.user("first", &[group])).client();
            crate::until("the binding is in force", async || client.get("/api/v1/nodes").await.status == 200)
                .await;
        }
    }

    /// Returns how many requests with these labels each apiserver has served since it started.
    pub async fn requests(&self, labels: &[(&str, &str)]) -> Vec<f64> {
        join_all(
            self.servers
                .iter()
                .map(async |server| server.metrics().await.count("apiserver_request_total", labels)),
        )
        .await
    }

    /// Returns how many client watches whose URI contains `part` are open on each apiserver, going by its audit log.
    pub fn watches(&self, part: &str) -> Vec<f64> {
        let open = |server: &Apiserver| {
            let is_wanted = |entry: &Value| {
                entry["verb"] == "watch" && entry["requestURI"].as_str().unwrap().contains(part)
            };
            let stages = server.audit().into_iter().filter(is_wanted);
            stages.fold(
                0.0,
                |open, entry| if entry["stage"] == "ResponseStarted" { open + 1.0 } else { open - 1.0 },
            )
        };
        self.servers.iter().map(open).collect()
    }

    pub fn kubeconfig(&self, dial: &Dial) -> PathBuf {
        self.sandbox.write("kubeconfig", dial.kubeconfig())
    }

    pub fn kubectl_command(&self, dial: &Dial, args: &[&str]) -> std::process::Command {
        let mut command = self.sandbox.command(parts::program("kubernetes", "kubectl"));
        command.arg("--kubeconfig").arg(self.kubeconfig(dial)).args(args);
        command
    }

    pub async fn kubectl(&self, dial: &Dial, args: &[&str]) -> Finished {
        sandbox::run(self.kubectl_command(dial, args)).await
    }
}
