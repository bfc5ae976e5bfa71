//! A real controller-manager and scheduler. Each exits if it loses its lease.

use std::net::SocketAddr;
use std::path::PathBuf;

use super::{ControlPlane, kubeadm};
use crate::client::Client;
use crate::parts;
use crate::sandbox::Process;

pub struct Components {
    processes: [Process; 2],
    holders: [String; 2],
}

const NAMES: [&str; 2] = ["controller-manager", "scheduler"];

impl Components {
    /// Starts both components, and returns when both have acquired their leases through `server`.
    pub async fn start(plane: &ControlPlane, server: SocketAddr) -> Self {
        let kubeconfig = |name| kubeadm::kubeconfig(&plane.sandbox, name, server);
        Self::start_with(plane, [kubeconfig(NAMES[0]).await, kubeconfig(NAMES[1]).await]).await
    }

    /// Works like `start`, with the given kubeconfigs for the controller-manager and the scheduler.
    pub async fn start_with(plane: &ControlPlane, [manager, scheduler]: [PathBuf; 2]) -> Self {
        let spawn = |name: &str, kubeconfig: PathBuf, flags: &[String]| {
            let mut command =
                plane.sandbox.command(parts::program(&plane.servers[0].part, &format!("kube-{name}")));
            command
                .arg("--kubeconfig")
                .arg(kubeconfig)
                .args(["--leader-elect=true", "--secure-port=0"])
                .args(flags);
            plane.sandbox.spawn(name, &mut command)
        };
        let pki = plane.pki.dir.display();
        let manager_flags = [
            "--use-service-account-credentials=true".to_owned(),
            "--controllers=*,bootstrapsigner,tokencleaner".to_owned(),
            format!("--service-account-private-key-file={pki}/sa.key"),
            format!("--root-ca-file={pki}/ca.crt"),
            format!("--flex-volume-plugin-dir={}", plane.sandbox.path("volume-plugins").display()),
            // No kubelet renews the lease of a node here.
            "--node-monitor-grace-period=1h".to_owned(),
        ];
        let processes = [spawn(NAMES[0], manager, &manager_flags), spawn(NAMES[1], scheduler, &[])];
        // The controller-manager exits if a single write fails while it starts its controllers, so wait for that.
        let (client, mut accounts, mut steady) = (plane.direct(), 0, 0);
        crate::until("the controllers have started", async || {
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
            let list = client.get("/api/v1/namespaces/kube-system/serviceaccounts").await.ok();
            let before = std::mem::replace(&mut accounts, list["items"].as_array().unwrap().len());
            steady = if accounts == before { steady + 1 } else { 0 };
            accounts >= 30 && steady >= 5
        })
        .await;
        Self {
            processes,
            holders: crate::until_some("both hold their leases", async || holders(&client).await).await,
        }
    }

    /// Waits for both components to renew their leases, which shows that they are still the leaders.
    pub async fn assert_still_leading(&mut self, client: &Client) {
        for (name, process) in NAMES.iter().zip(&mut self.processes) {
            let before = lease(client, name).await["renewTime"].clone();
            crate::until(&format!("the {name} renews its lease"), async || {
                assert!(process.is_running(), "the {name} has exited");
                lease(client, name).await["renewTime"] != before
            })
            .await;
        }
        assert_eq!(holders(client).await.as_ref(), Some(&self.holders));
    }
}

async fn holders(client: &Client) -> Option<[String; 2]> {
    let holder = async |name| lease(client, name).await["holderIdentity"].as_str().map(str::to_owned);
    Some([holder(NAMES[0]).await?, holder(NAMES[1]).await?])
}

async fn lease(client: &Client, name: &str) -> serde_json::Value {
    client
        .get(&format!("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/kube-{name}"))
        .await
        .json()["spec"]
        .take()
}
