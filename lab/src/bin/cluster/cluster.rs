//! The cluster's hosts, and the questions that scenes ask of it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use lab::client::{Client, Dial};
use lab::pki::Pki;
use serde_json::{Value, json};

use crate::host::{self, Host};
use crate::wait;

pub const SHARED_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 10)), 8443);
pub const CONFIG: &str = "/etc/evenkeel/evenkeel.yaml";
pub const KEEPALIVED_CONFIG: &str = "/etc/keepalived/keepalived.conf";

pub struct Cluster {
    pub work: PathBuf,
    pub masters: Vec<Host>,
    pub workers: Vec<Host>,
    /// The Kubernetes release that a new host gets.
    pub release: &'static str,
    /// It is set once kubeadm has made the keys.
    pub pki: Option<Pki>,
}

impl Cluster {
    /// Makes the bridge. This program is at 10.0.0.100 on it, and 10.0.0.200 stands for a stranger.
    pub async fn new(work: PathBuf) -> Self {
        let links = host::outside("ip -oneline link show up").await.ok();
        assert!(
            links.is_empty() && std::process::id() == 1,
            "this program has to be run by scripts/test-cluster"
        );
        let bridge = "ip link set lo up; ip link add bridge0 address 02:00:00:00:00:01 type bridge; ip link set bridge0 up
                      ip address add 10.0.0.100/24 dev bridge0; ip address add 10.0.0.200/24 dev bridge0";
        host::outside(bridge).await.ok();
        Self { work, masters: Vec::new(), workers: Vec::new(), release: "1.33", pki: None }
    }

    pub fn dial(&self, address: SocketAddr) -> Dial {
        let pki = self.pki.as_ref().unwrap();
        Dial::to(address, pki).credential(pki.admin())
    }

    /// Returns a client for each apiserver, which bypasses the gateways.
    pub fn direct(&self) -> Vec<Client> {
        self.masters.iter().map(|master| self.dial(master.address(6443)).client()).collect()
    }

    /// Reads from the first apiserver that answers.
    pub async fn get(&self, path: &str) -> Value {
        let mut object = Value::Null;
        wait::until(&format!("an apiserver answers {path}"), async || {
            for client in self.direct() {
                let reply =
                    tokio::time::timeout(Duration::from_secs(5), client.call("GET", path).try_reply()).await;
                if let Ok(Ok(reply)) = reply
                    && matches!(reply.status, 200 | 404)
                {
                    object = reply.json();
                    return true;
                }
            }
            false
        })
        .await;
        object
    }

    /// Runs a script on a master, where kubectl uses the shared address.
    pub async fn run(&self, script: &str) -> String {
        self.masters[0].run(script).await
    }

    /// Returns the master that has the shared address, and waits until exactly one does.
    pub async fn holder(&self) -> Host {
        let mut holders = Vec::new();
        wait::until("one master has the shared address", async || {
            let answers =
                join_all(self.masters.iter().map(|master| master.run("ip -brief address show eth0"))).await;
            holders = self
                .masters
                .iter()
                .zip(answers)
                .filter(|(_, answer)| answer.contains(" 10.0.0.10/"))
                .collect();
            holders.len() == 1
        })
        .await;
        holders[0].0.clone()
    }

    /// Returns who leads the controller-manager and the scheduler. A name has a random part that a restart changes.
    pub async fn leaders(&self) -> Vec<String> {
        let mut leaders = Vec::new();
        for component in ["kube-controller-manager", "kube-scheduler"] {
            let lease = self
                .get(&format!("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/{component}"))
                .await;
            leaders.push(lease["spec"]["holderIdentity"].as_str().unwrap_or_default().to_owned());
        }
        leaders
    }

    /// Makes `leader` run both leaders, by pausing the other masters' components until it has their leases.
    pub async fn elect(&self, leader: &Host) {
        let signal_others = async |signal: &str| {
            for other in self.masters.iter().filter(|master| *master != leader) {
                let script = "$(ps -C kube-controller-manager,kube-controller,kube-scheduler -o pid=)";
                other.try_run(&format!("kill -{signal} {script}")).await;
            }
        };
        signal_others("STOP").await;
        wait::until("the leaders have moved", async || {
            self.leaders().await.iter().all(|name| name.starts_with(leader.name))
        })
        .await;
        signal_others("CONT").await;
        self.deploy().await;
    }

    pub async fn unready_nodes(&self) -> Vec<&str> {
        let mut unready = Vec::new();
        for host in self.masters.iter().chain(&self.workers) {
            let node = self.get(&format!("/api/v1/nodes/{}", host.name)).await;
            let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
            if !conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True") {
                unready.push(host.name);
            }
        }
        unready
    }

    /// Waits until every node is ready, every gateway uses every apiserver, and the controllers work.
    pub async fn until_healthy(&self) {
        wait::until("the nodes are ready", async || self.unready_nodes().await.is_empty()).await;
        for gateway in &self.masters {
            for master in &self.masters {
                let what = format!("{}'s gateway uses {}'s apiserver", gateway.name, master.name);
                wait::until(&what, async || gateway.backend_state(master).await.as_deref() == Some("ready"))
                    .await;
            }
        }
        self.deploy().await;
    }

    /// Returns how long a new Deployment takes to become ready. That needs the controller-manager, the scheduler and
    /// the worker's kubelet. The test's own calls bypass the gateways.
    pub async fn deploy(&self) -> Duration {
        const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
        let name = format!("timed-{}", fastrand::u32(..));
        let container = json!({"name": "a", "image": "localhost/pause:1"});
        let deployment = json!({"metadata": {"name": name}, "spec": {
            "selector": {"matchLabels": {"app": name}},
            "template": {"metadata": {"labels": {"app": name}}, "spec": {"containers": [container]}},
        }});
        let (path, start) = (format!("{DEPLOYMENTS}/{name}"), Instant::now());
        self.write("POST", DEPLOYMENTS, &deployment).await;
        wait::until("a new Deployment is ready", async || {
            self.get(&path).await["status"]["readyReplicas"] == 1
        })
        .await;
        let time = start.elapsed();
        self.write("DELETE", &path, &json!({})).await;
        time
    }

    /// Creates or deletes an object on the first apiserver that answers. A new kubelet can restart any of them.
    async fn write(&self, method: &str, path: &str, body: &Value) {
        wait::until(&format!("{method} {path} is done"), async || {
            for client in self.direct() {
                let reply = client.call(method, path).json(body).try_reply().await;
                if reply.is_ok_and(|reply| matches!(reply.status, 200 | 201 | 404 | 409)) {
                    return true;
                }
            }
            false
        })
        .await;
    }

    /// Runs `doctor` on a master, and returns its findings other than "ok", each as its level and its check.
    pub async fn doctor(&self, master: &Host) -> Vec<String> {
        let report: Value =
            serde_json::from_str(&master.try_run("evenkeel doctor --output json").await.stdout).unwrap();
        let findings =
            report["findings"].as_array().unwrap().iter().filter(|finding| finding["level"] != "ok");
        let mut summary = Vec::new();
        for finding in findings {
            let text = |key: &str| finding[key].as_str().unwrap_or_default();
            println!("   doctor on {}: {}: {}", master.name, text("subject"), text("message"));
            summary.push(format!("{} {}", text("level"), text("check")));
        }
        summary
    }

    pub async fn print_logs(&self) {
        for host in self.masters.iter().chain(&self.workers) {
            let log =
                host.try_run("journalctl --unit evenkeel --unit keepalived --lines 20 --no-pager").await;
            println!("--- the end of {}'s log\n{}", host.name, log.stdout);
        }
    }
}
