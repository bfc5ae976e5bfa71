//! Follows the part of `upgrading.md` that is about the control plane, from 1.33 to 1.34.

use super::{service, workloads};
use crate::cluster::{Cluster, SHARED_ADDRESS};
use crate::traffic::Traffic;
use crate::{guide, wait};

const PAGE: &str = "upgrading.md";

pub async fn run(cluster: &mut Cluster) {
    cluster.release = "1.34";
    let cluster = &*cluster;
    for master in &cluster.masters {
        master.follow(PAGE, "--server https://10.0.0.1:6443").await;
        master.install_kubernetes(cluster.release).await;
    }
    cluster.until_healthy().await;

    let mut traffic = Traffic::start(cluster, SHARED_ADDRESS).await;
    for master in &cluster.masters {
        let on_every_gateway = async |text| {
            for gateway in &cluster.masters {
                gateway.run(&master.as_subject_of(&guide::block(PAGE, text))).await;
            }
        };
        let upgrade = async {
            on_every_gateway("evenkeel drain").await;
            let is_first = *master == cluster.masters[0];
            master
                .follow(PAGE, if is_first { "kubeadm upgrade apply" } else { "kubeadm upgrade node" })
                .await;
            on_every_gateway("evenkeel undrain").await;
            cluster.until_healthy().await;
        };
        let ((), observed) = traffic.observe(upgrade).await;
        observed.print(&format!("upgrading {}", master.name));
        observed.assert_unnoticed();
    }
    drop(traffic);

    for master in &cluster.masters {
        assert_eq!(cluster.doctor(master).await, ["warning bypass"; 2]);
    }
    for master in &cluster.masters {
        master.follow(PAGE, "--server https://10.0.0.1:8443").await;
        wait::until("the new kubelet runs", async || {
            let node = cluster.get(&format!("/api/v1/nodes/{}", master.name)).await;
            node["status"]["nodeInfo"]["kubeletVersion"]
                .as_str()
                .is_some_and(|version| version.starts_with("v1.34"))
        })
        .await;
        cluster.until_healthy().await;
    }
    let worker = &cluster.workers[0];
    worker.install_kubernetes(cluster.release).await;
    worker.run("kubeadm upgrade node; systemctl restart kubelet").await;
    cluster.until_healthy().await;
    for master in &cluster.masters {
        // A new kubelet restarts its static Pods, at a moment of its own.
        wait::until("doctor finds nothing", async || cluster.doctor(master).await.is_empty()).await;
    }
    for client in cluster.direct() {
        let is_new = async || {
            client.call("GET", "/version").try_reply().await.is_ok_and(|reply| reply.json()["minor"] == "34")
        };
        wait::until("the apiserver has the new release", is_new).await;
    }
    if service::is_published(cluster) {
        service::until_published(cluster).await;
    }
    cluster.run("kubectl wait --for condition=Ready pod/app --timeout 3m").await;
    workloads::use_kubectl(cluster).await;
}
