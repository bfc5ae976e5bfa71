//! Measures what an idle cluster costs a gateway that has 500 of them, and how soon a change to one cluster's file takes
//! effect. The benchmark fails if a promise in `docs/several-clusters.md` does not hold.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Parser;
use lab::client::{Call, Client, Dial};
use lab::control_plane::kubeadm;
use lab::gateway::{Gateway, Launch};
use lab::load::{self, StandIn};
use lab::pki::{Pki, Template, replace};
use lab::sandbox::{Port, Sandbox};
use serde_json::{Value, json};
use tokio::time::sleep;

const CLUSTERS: usize = 500;
const MAX_KIB_EACH: f64 = 512.0;
const MAX_CORES: f64 = 0.25;
const MAX_DELAY: Duration = Duration::from_secs(2);
/// Every periodic job of an idle cluster runs within this time. The rarest is the check of the front-proxy trust.
const PERIOD: Duration = Duration::from_secs(330);

#[derive(Parser)]
struct Args {
    /// The path of the gateway binary to measure
    #[arg(long)]
    gateway: Option<PathBuf>,
    /// `cargo bench` passes this flag to every benchmark
    #[arg(long, hide = true)]
    bench: bool,
}

/// Each cluster has its own folder, with a copy of kubeadm's RSA keys, and three backends of its own.
struct Stage {
    sandbox: Arc<Sandbox>,
    pki: Pki,
    backends: Vec<[StandIn; 3]>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let binary = Args::parse().gateway.unwrap_or_else(|| lab::parts::build_gateway(true));
    load::allow_open_files(16_000);
    let sandbox = Sandbox::new();
    let pki = kubeadm::make_pki(&sandbox).await;
    let backends = (0..=CLUSTERS).map(|_| [(); 3].map(|()| StandIn::start(&pki, Duration::ZERO))).collect();
    let stage = Stage { sandbox, pki, backends };
    std::fs::create_dir(stage.sandbox.path("clusters")).unwrap();
    let launch = Launch::for_clusters(binary, &stage.sandbox, &stage.pki).config("clustersDir: clusters");
    let launch = launch.args(&["--workers", "2"]);
    let empty = launch.clone().listening().await.process.memory("VmRSS");

    (0..CLUSTERS).for_each(|index| stage.write(index, None));
    let start = Instant::now();
    let gateway = launch.listening().await;
    until_all_are_idle(&gateway).await;
    println!("{CLUSTERS} clusters are ready after {:.1?}", start.elapsed());
    let kib_each = || (gateway.process.memory("VmRSS") - empty) as f64 / 1024.0 / CLUSTERS as f64;
    println!("Before any client: {:.0} KiB each", kib_each());

    // Two connections in a row go to different workers, so both build each cluster's request path.
    for index in 0..CLUSTERS {
        let clients = [(); 2].map(|()| stage.dial(&gateway, index).client());
        for client in &clients {
            assert_eq!(get(client).reply().await.status, 200);
        }
    }
    sleep(Duration::from_secs(60)).await;
    until_all_are_idle(&gateway).await;
    let (start, before) = (Instant::now(), gateway.process.cpu_time());
    sleep(PERIOD).await;
    let (cores, kib) = ((gateway.process.cpu_time() - before).div_duration_f64(start.elapsed()), kib_each());
    println!("Idle after use: {kib:.0} KiB each, and {cores:.3} of a core in all");
    let (start, metrics) = (Instant::now(), gateway.metrics().await);
    println!("A scrape has {} lines, and takes {:.2?}", metrics.0.lines().count(), start.elapsed());
    assert_eq!(metrics.sum("evenkeel_backend_ejections_total", &[]), 0.0);

    let longest = longest_delay(&stage, &gateway).await;
    assert!(kib <= MAX_KIB_EACH && cores <= MAX_CORES && longest <= MAX_DELAY);
}

/// Adds, changes and removes one more cluster, five times.
async fn longest_delay(stage: &Stage, gateway: &Gateway) -> Duration {
    let (own, by_name) = (Port::reserve(), stage.dial(gateway, CLUSTERS));
    let by_address = Dial { address: own.address(), ..by_name.clone() };
    let until_served_is = async |is_served: bool, dial: &Dial| {
        let start = Instant::now();
        lab::until("the change is in force", async || {
            let reply = get(&dial.clone().client()).try_reply().await;
            reply.is_ok_and(|reply| reply.status == 200) == is_served
        })
        .await;
        start.elapsed()
    };
    let mut delays = [const { Vec::new() }; 3];
    for _ in 0..5 {
        sleep(Duration::from_millis(fastrand::u64(..500))).await;
        stage.write(CLUSTERS, None);
        delays[0].push(until_served_is(true, &by_name).await);
        stage.write(CLUSTERS, Some(&own));
        delays[1].push(until_served_is(true, &by_address).await);
        std::fs::remove_dir_all(stage.folder(CLUSTERS)).unwrap();
        delays[2].push(until_served_is(false, &by_name).await);
    }
    let [added, changed, removed] = delays.map(|delays| delays.into_iter().max().unwrap());
    println!("The longest of five delays: added {added:.2?}, changed {changed:.2?}, removed {removed:.2?}");
    added.max(changed).max(removed)
}

async fn until_all_are_idle(gateway: &Gateway) {
    lab::until("all clusters are idle", async || {
        sleep(Duration::from_millis(200)).await;
        let status: Value = serde_json::from_str(&gateway.page("/status").await.1).unwrap();
        status["clusters"].as_array().unwrap().iter().filter(|cluster| cluster["state"] == "idle").count()
            == CLUSTERS
    })
    .await;
}

impl Stage {
    fn folder(&self, index: usize) -> PathBuf {
        self.sandbox.path(format!("clusters/c{index}"))
    }

    fn write(&self, index: usize, listen: Option<&Port>) {
        let folder = self.folder(index);
        if !folder.exists() {
            self.pki.copy_to(folder.clone());
            let template =
                Template { key: lab::pki::KeyKind::Rsa2048, ..Template::server(&["*.example.com"]) };
            self.pki.ca.issue(&template).save(&folder, "apiserver");
        }
        let file = json!({
            "apiVersion": "evenkeel/v1",
            "serverNames": [server_name(index)],
            "listen": listen.map(Port::address),
            "pki": {"dir": "."},
            "backends": self.backends[index].each_ref().map(StandIn::address),
        });
        replace(&folder.join("cluster.yaml"), &file.to_string());
    }

    fn dial(&self, gateway: &Gateway, index: usize) -> Dial {
        let server_name = Some(&*server_name(index).leak());
        Dial { server_name, ..gateway.dial().credential(self.pki.user("system:node:a", &["system:nodes"])) }
    }
}

fn server_name(index: usize) -> String {
    format!("c{index}.example.com")
}

/// A stand-in expects a node, which names itself in its user agent.
fn get(client: &Client) -> Call {
    client.call("GET", "/api/v1/nodes/a").header("user-agent", "kubelet a")
}
