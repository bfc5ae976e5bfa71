//! Follows `from-haproxy.md`: first the way back, so that there is an HAProxy to move from.

use std::net::IpAddr;

use lab::client::Dial;

use super::workloads;
use crate::cluster::{CONFIG, Cluster, KEEPALIVED_CONFIG, SHARED_ADDRESS};
use crate::traffic::Traffic;
use crate::{guide, wait};

const PAGE: &str = "from-haproxy.md";

pub async fn run(cluster: &Cluster) {
    let saved: Vec<_> = cluster
        .masters
        .iter()
        .map(|master| [CONFIG, KEEPALIVED_CONFIG].map(|path| master.read(path)))
        .collect();
    let check = guide::block(PAGE, "script \"");
    for master in &cluster.masters {
        let config = master.read(KEEPALIVED_CONFIG);
        let lines = config
            .lines()
            .map(|line| if line.trim_start().starts_with("script ") { check.trim() } else { line });
        master.write(KEEPALIVED_CONFIG, &(lines.collect::<Vec<_>>().join("\n") + "\n"));
        master.run("systemctl reload keepalived; cp /share/haproxy.cfg /etc/haproxy").await;
    }
    for master in &cluster.masters {
        master.follow(PAGE, "systemctl enable --now haproxy").await;
        master.run(&format!("rm {CONFIG}")).await;
    }
    only_the_allowed_get_in(cluster).await;
    cluster.deploy().await;
    measure_haproxy(cluster).await;

    for master in &cluster.masters {
        master.follow(PAGE, "evenkeel init").await;
        master.follow(PAGE, "evenkeel check").await;
        master.follow(PAGE, "evenkeel kubeconfig").await;
    }
    cluster.until_healthy().await;
    only_the_allowed_get_in(cluster).await;
    workloads::use_kubectl(cluster).await;
    for (master, [config, keepalived]) in cluster.masters.iter().zip(saved) {
        assert_eq!(cluster.doctor(master).await, [""; 0]);
        master.write(CONFIG, &config);
        master.write(KEEPALIVED_CONFIG, &keepalived);
        master.run("systemctl reload evenkeel keepalived").await;
    }
}

async fn only_the_allowed_get_in(cluster: &Cluster) {
    for master in &cluster.masters {
        let allowed = cluster.dial(master.address(8443));
        wait::until("the port serves", async || allowed.connect().await.is_ok()).await;
        let stranger = Dial { source: Some(IpAddr::from([10, 0, 0, 200])), ..allowed };
        assert!(stranger.connect().await.is_err(), "{} lets a stranger in", master.name);
    }
}

/// Prints what HAProxy's own reload and restart do to the same clients.
async fn measure_haproxy(cluster: &Cluster) {
    let holder = cluster.holder().await;
    let mut traffic = Traffic::start(cluster, SHARED_ADDRESS).await;
    for command in ["systemctl reload haproxy", "systemctl stop haproxy; systemctl start haproxy"] {
        traffic.observe(holder.run(command)).await.1.print(command);
    }
}
