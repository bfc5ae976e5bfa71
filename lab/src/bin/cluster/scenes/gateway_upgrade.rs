//! Follows the part of `upgrading.md` that is about the gateway, on the master that has the address and the leaders.

use std::time::Duration;

use tokio::time::sleep;

use crate::cluster::{CONFIG, Cluster, SHARED_ADDRESS};
use crate::host::Host;
use crate::traffic::Traffic;
use crate::{guide, wait};

const PAGE: &str = "upgrading.md";

pub async fn run(cluster: &Cluster) {
    let holder = cluster.holder().await;
    cluster.elect(&holder).await;
    let (leaders, moves) = (cluster.leaders().await, address_moves(cluster).await);
    let drained = cluster.masters.iter().find(|master| **master != holder).unwrap();
    holder.run(&format!("evenkeel drain {} --timeout 1m", drained.address(6443))).await;
    let mut traffic = Traffic::start(cluster, SHARED_ADDRESS).await;

    bad_config_is_reported(&holder).await;
    restart(cluster, &holder, &mut traffic).await;
    upgrade(&holder, &mut traffic).await;
    failed_upgrades(&holder, &mut traffic).await;
    assert_eq!(holder.unit_property("NRestarts").await, "0");
    assert_eq!((cluster.leaders().await, address_moves(cluster).await), (leaders, moves));
    drop(traffic);

    crash_after_an_upgrade(&holder).await;
    a_failed_restart_refuses_clients(cluster, &holder).await;
    assert_eq!(holder.backend_state(drained).await.unwrap(), "drained");
    holder.run(&format!("evenkeel undrain {}", drained.address(6443))).await;
}

/// Counts how often a master has taken the shared address.
pub async fn address_moves(cluster: &Cluster) -> usize {
    let mut moves = 0;
    for master in &cluster.masters {
        moves += master
            .run("journalctl --unit keepalived --output cat")
            .await
            .matches("Entering MASTER STATE")
            .count();
    }
    assert!(moves > 0);
    moves
}

async fn bad_config_is_reported(host: &Host) {
    let config = host.read(CONFIG);
    host.write(CONFIG, &format!("{config}balanse: {{}}\n"));
    assert!(!host.succeeds("systemctl reload evenkeel").await);
    assert!(host.run("evenkeel status").await.contains("Not taken up: /etc/evenkeel/evenkeel.yaml:"));
    host.write(CONFIG, &config);
    assert!(!host.run("systemctl reload evenkeel; evenkeel status").await.contains("Not taken up"));
}

async fn restart(cluster: &Cluster, holder: &Host, traffic: &mut Traffic) {
    let mut usual = [cluster.deploy().await, cluster.deploy().await, cluster.deploy().await];
    usual.sort();
    println!("   a Deployment usually takes {:.1} s", usual[1].as_secs_f64());
    // The old process lets go about 1.3 s after the signal, so these Deployments begin before, at and after that moment.
    for delay in [500, 1500, 5000].map(Duration::from_millis) {
        let deploy = async {
            sleep(delay).await;
            cluster.deploy().await
        };
        let restart = async { tokio::join!(holder.follow(PAGE, "systemctl restart evenkeel"), deploy).1 };
        let (time, observed) = traffic.observe(restart).await;
        observed.print(&format!(
            "restart, and {delay:?} later a Deployment that took {:.1} s",
            time.as_secs_f64()
        ));
        // An HTTP/1.1 read can cross the close of its idle connection. Go sends that again, and the lab's clients do not.
        observed.assert_watches_resumed();
        assert!(observed.port_closed.is_zero() && time <= usual[1] + Duration::from_secs(3));
    }
    let (_, observed) =
        traffic.observe(holder.run("systemctl stop evenkeel; systemctl start evenkeel")).await;
    observed.print("stop, wait, start");
    observed.assert_watches_resumed();
    assert!(!observed.port_closed.is_zero() && observed.port_closed <= Duration::from_secs(1));
}

async fn upgrade(holder: &Host, traffic: &mut Traffic) {
    let package = format!("cd /share/packages-2\n{}", guide::block(PAGE, "apt-get install"));
    for (what, commands) in
        [("package upgrade", package), ("evenkeel upgrade", guide::block(PAGE, "evenkeel upgrade"))]
    {
        let old = holder.unit_property("MainPID").await;
        // This outlasts the time in which the old process ends its watches.
        let tunnel =
            holder.run("kubectl exec app -- sh -c 'touch /tmp/began; sleep 20; rm /tmp/began; echo whole'");
        let replace = async {
            wait::until("the tunnel is open", async || {
                holder.succeeds("kubectl exec app -- ls /tmp/began").await
            })
            .await;
            holder.run(&commands).await;
            wait::until("the old process has ended", async || {
                !holder.succeeds(&format!("kill -0 {old}")).await
            })
            .await;
        };
        let ((output, ()), observed) = traffic.observe(async { tokio::join!(tunnel, replace) }).await;
        observed.print(what);
        observed.assert_unnoticed();
        assert_eq!(output, "whole");
        let new = holder.unit_property("MainPID").await;
        assert_eq!(holder.run(&format!("readlink /proc/{new}/exe")).await, "/usr/bin/evenkeel");
        assert_eq!(holder.gateway_status().await.unwrap()["pid"].to_string(), new);
    }
}

async fn failed_upgrades(holder: &Host, traffic: &mut Traffic) {
    let (process, config) = (holder.unit_property("MainPID").await, holder.read(CONFIG));
    let fails = async |script: &str, cause: &str| {
        let run = holder.try_run(script).await;
        assert!(!run.success && (run.stdout.clone() + &run.stderr).contains(cause), "{run:?}");
        assert_eq!(holder.unit_property("MainPID").await, process);
    };
    let attempts = async {
        fails("evenkeel run --takeover", "use `evenkeel upgrade`").await;
        let from_a_services_shell = "systemd-run --wait --pipe sh -c 'evenkeel run --takeover || exit 1'";
        fails(from_a_services_shell, "use `evenkeel upgrade`").await;
        holder.run("mv /usr/bin/evenkeel /usr/bin/good; cp /usr/bin/false /usr/bin/evenkeel").await;
        fails("good upgrade", "the new process has ended").await;
        holder.run("mv /usr/bin/good /usr/bin/evenkeel").await;
        holder.write(CONFIG, &format!("{config}balanse: {{}}\n"));
        fails("dpkg --install /share/packages-2/*.deb", "did you mean balance?").await;
        holder.write(CONFIG, &config);
    };
    let ((), observed) = traffic.observe(attempts).await;
    observed.print("three upgrades that fail");
    observed.assert_unnoticed();
    holder.run("dpkg --configure evenkeel").await;
    assert_ne!(holder.unit_property("MainPID").await, process);
}

/// systemd has to notice the end of a main process whose parent, the old process, is still there.
async fn crash_after_an_upgrade(holder: &Host) {
    let follower = "systemd-run --unit follower --setenv KUBECONFIG kubectl logs --follow --tail 0 app";
    holder.run(follower).await;
    wait::until("the log is followed", async || {
        holder.succeeds("journalctl --unit follower --grep tick").await
    })
    .await;
    holder.run("evenkeel upgrade; kill -KILL $(systemctl show --property MainPID --value evenkeel)").await;
    let time = wait::until("systemd has started the gateway again", async || {
        holder.unit_property("NRestarts").await == "1" && holder.gateway_status().await.is_some()
    });
    println!(
        "   a gateway that crashed right after an upgrade was back in {:.1} s",
        time.await.as_secs_f64()
    );
}

/// Clients of a listener that systemd kept open would hang, and a balancer's TCP check would pass.
async fn a_failed_restart_refuses_clients(cluster: &Cluster, host: &Host) {
    for (file, good, bad) in [
        (CONFIG, "apiVersion:", "balanse: {}\napiVersion:"),
        ("/lib/systemd/system/evenkeel.service", "evenkeel run", "evenkeel run --balanse"),
    ] {
        host.edit(file, good, bad);
        assert!(!host.succeeds("systemctl daemon-reload; systemctl restart evenkeel").await);
        assert!(tokio::net::TcpStream::connect(host.address(8443)).await.is_err(), "{bad}");
        host.edit(file, bad, good);
        host.run("systemctl daemon-reload").await;
        wait::until("the gateway serves again", async || {
            cluster.dial(host.address(8443)).connect().await.is_ok()
        })
        .await;
    }
}
