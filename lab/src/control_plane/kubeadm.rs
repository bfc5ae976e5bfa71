//! Runs kubeadm to make the keys and kubeconfigs, so that they are the same as in a real cluster.

use std::net::SocketAddr;
use std::path::PathBuf;

use crate::parts;
use crate::pki::Pki;
use crate::sandbox::{self, Finished, Sandbox};

/// kubeadm refuses to advertise a loopback address. This one is reserved for documentation, and is
/// replaced in every kubeconfig before anything reads it.
const ADVERTISED: &str = "192.0.2.1";

pub async fn make_pki(sandbox: &Sandbox) -> Pki {
    phase(sandbox, &["certs", "all"]).await.ok();
    Pki::load(sandbox.path("pki"))
}

/// Returns kubeadm's own kubeconfig for `super-admin`, `controller-manager` or `scheduler`, pointed at `server`.
pub async fn kubeconfig(sandbox: &Sandbox, user: &str, server: SocketAddr) -> PathBuf {
    let dir = sandbox.fresh_path("kubeconfigs");
    phase(sandbox, &["kubeconfig", user, "--kubeconfig-dir", dir.to_str().unwrap()]).await.ok();
    let path = dir.join(format!("{user}.conf"));
    let made = std::fs::read_to_string(&path).unwrap();
    let pointed = made.replace(&format!("https://{ADVERTISED}:6443"), &format!("https://{server}"));
    assert!(pointed != made && !pointed.contains(ADVERTISED), "the kubeconfig does not point at loopback");
    std::fs::write(&path, pointed).unwrap();
    path
}

/// Runs `kubeadm init phase ARGS`.
pub async fn phase(sandbox: &Sandbox, args: &[&str]) -> Finished {
    let config = format!(
        "apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {{advertiseAddress: {ADVERTISED}}}
nodeRegistration: {{name: master, criSocket: 'unix://{dir}/no-runtime.sock'}}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
certificatesDir: {dir}/pki
apiServer: {{certSANs: [127.0.0.1, '::1', localhost]}}
etcd: {{external: {{endpoints: ['http://127.0.0.1:1']}}}}
",
        dir = sandbox.path("").display(),
    );
    let mut command = sandbox.command(parts::program("kubernetes", "kubeadm"));
    command.args(["init", "phase"]).args(args).arg("--config").arg(sandbox.write("kubeadm.yaml", config));
    sandbox::run(command).await
}
