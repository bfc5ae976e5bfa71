//! Tests real clients through the gateway, with a stand-in kubelet behind the apiserver.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use lab::control_plane::{Components, ControlPlane, kubeadm};
use lab::gateway::Gateway;
use lab::node::Node;
use lab::parts;
use lab::sandbox::{self, Port};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::rig::{CONFIG_MAPS, gateway_for, named};

struct Cluster {
    gateway: Gateway,
    _node: Node,
    plane: ControlPlane,
}

impl Cluster {
    async fn start(settings: &str) -> Self {
        let mut plane = ControlPlane::prepare(1, &[]).await;
        let node = Node::start(&mut plane).await;
        Self { gateway: gateway_for(&plane).config(settings).start().await, _node: node, plane }
    }

    fn kubectl(&self, websockets: bool, args: &[&str]) -> Command {
        let mut command = self.plane.kubectl_command(&self.gateway.admin_dial(), args);
        for switch in ["KUBECTL_REMOTE_COMMAND_WEBSOCKETS", "KUBECTL_PORT_FORWARD_WEBSOCKETS"] {
            command.env(switch, websockets.to_string());
        }
        command
    }

    fn log(&self, line: &str) {
        let mut log = std::fs::OpenOptions::new()
            .create(true)
            .append(true)
            .open(self.plane.sandbox.path("app.log"))
            .unwrap();
        writeln!(log, "{line}").unwrap();
    }
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

/// Sends `payload`, closes that direction, and reads slowly to the end.
async fn echoed(
    mut to: impl AsyncWriteExt + Unpin,
    mut from: impl AsyncReadExt + Unpin,
    payload: &[u8],
) -> Vec<u8> {
    let send = async move {
        to.write_all(payload).await.unwrap();
        to.shutdown().await.unwrap();
    };
    let receive = async {
        let mut received = Vec::new();
        while (&mut from).take(1 << 20).read_to_end(&mut received).await.unwrap() > 0 {
            tokio::time::sleep(Duration::from_millis(30)).await;
        }
        received
    };
    lab::promptly("the echo", async { tokio::join!(send, receive).1 }).await
}

#[tokio::test]
async fn kubectl_streams_over_websocket_and_over_spdy() {
    let cluster = Cluster::start("").await;
    let (sandbox, payload) = (&cluster.plane.sandbox, noise(20 << 20));
    for websockets in [true, false] {
        let run = sandbox::run(
            cluster.kubectl(websockets, &["exec", "app", "--", "sh", "-c", "echo out; echo err >&2; exit 3"]),
        )
        .await;
        assert_eq!((&*run.stdout, &*run.stderr), ("out\n", "err\ncommand terminated with exit code 3\n"));

        for args in [&["exec", "-i", "app", "--", "cat"][..], &["attach", "-i", "--quiet", "app"]] {
            let mut command = tokio::process::Command::from(cluster.kubectl(websockets, args));
            let mut child =
                command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
            let received = echoed(child.stdin.take().unwrap(), child.stdout.take().unwrap(), &payload).await;
            assert!(received == payload, "{args:?}, WebSocket {websockets}: {} bytes", received.len());
        }

        let paths = [
            sandbox.write("here", &payload[..3 << 20]),
            sandbox.fresh_path("there"),
            sandbox.fresh_path("back"),
        ];
        let [here, there, back] = paths.each_ref().map(|path| path.to_str().unwrap());
        sandbox::run(cluster.kubectl(websockets, &["cp", here, &format!("app:{there}")])).await.ok();
        sandbox::run(cluster.kubectl(websockets, &["cp", &format!("app:{there}"), back])).await.ok();
        assert!(std::fs::read(back).unwrap() == payload[..3 << 20]);

        let port = Port::reserve();
        let ports = format!("{}:80", port.address().port());
        let forwarder = sandbox.spawn(
            "kubectl",
            &mut cluster.kubectl(websockets, &["port-forward", "--address=127.0.0.1", "app", &ports]),
        );
        forwarder.logs("Forwarding from").await;
        let (from, to) = tokio::net::TcpStream::connect(port.address()).await.unwrap().into_split();
        assert!(echoed(to, from, &payload).await == payload, "port-forward, WebSocket {websockets}");

        let refused = sandbox::run(cluster.kubectl(websockets, &["exec", "app", "--", "refuse"])).await;
        assert!(
            !refused.success && refused.stderr.contains("this container takes no visitors"),
            "{refused:?}"
        );
    }
    // The apiserver counts a WebSocket as GET and SPDY as CREATE (a POST), so this shows that both were really used.
    for verb in ["GET", "CREATE"]
        .into_iter()
        .filter(|verb| *verb != "GET" || cluster.plane.servers[0].part != "kubernetes-1.29")
    {
        for resource in ["pods/exec", "pods/attach", "pods/portforward"] {
            let labels = [("resource", resource), ("verb", verb), ("code", "101")];
            assert!(cluster.gateway.metric("requests_total", &labels).await >= 1.0, "{labels:?}");
        }
    }
}

#[tokio::test]
async fn a_watch_a_log_and_an_exec_outlast_every_timeout_in_silence() {
    let settings = "timeouts: {handshake: 2s, idle: 2s, dial: 2s, drain: 2s}\nwatches: {resumeWindow: 2s}";
    let cluster = Cluster::start(settings).await;
    cluster.log("first");
    cluster.plane.direct().create(CONFIG_MAPS, &named("first")).await;
    let commands = [
        (true, &["get", "configmaps", "--watch"][..]),
        (true, &["logs", "-f", "app"]),
        (true, &["exec", "app", "--", "tail", "-f", "app.log"]),
        (false, &["exec", "app", "--", "tail", "-f", "app.log"]),
    ];
    let listeners = commands.map(|(websockets, args)| {
        cluster.plane.sandbox.spawn("kubectl", &mut cluster.kubectl(websockets, args))
    });
    for listener in &listeners {
        listener.logs("first").await;
    }
    tokio::time::sleep(Duration::from_secs(7)).await;
    cluster.log("second");
    cluster.plane.direct().create(CONFIG_MAPS, &named("second")).await;
    for listener in &listeners {
        listener.logs("second").await;
    }
}

#[tokio::test]
async fn helm_installs_upgrades_and_uninstalls_a_chart() {
    let plane = ControlPlane::start().await;
    let gateway = gateway_for(&plane).start().await;
    let chart = plane.sandbox.path("chart");
    std::fs::create_dir_all(chart.join("templates")).unwrap();
    std::fs::write(chart.join("Chart.yaml"), "{apiVersion: v2, name: chart, version: 1.0.0}").unwrap();
    let template =
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: made}\ndata: {word: '{{ .Values.word }}'}\n";
    std::fs::write(chart.join("templates/map.yaml"), template).unwrap();
    for (args, expected) in [
        ("install release ./chart --set word=one --wait", Some("one")),
        ("upgrade release ./chart --set word=two --wait", Some("two")),
        ("uninstall release --wait", None),
    ] {
        let mut helm = plane.sandbox.command(parts::program("helm", "helm"));
        helm.arg("--kubeconfig").arg(plane.kubeconfig(&gateway.admin_dial())).args(args.split(' '));
        sandbox::run(helm).await.ok();
        assert_eq!(
            plane.direct().get(&format!("{CONFIG_MAPS}/made")).await.json()["data"]["word"].as_str(),
            expected
        );
    }
}

#[tokio::test]
async fn the_python_client_lists_watches_and_execs() {
    const SCRIPT: &str = r#"
import sys
from kubernetes import client, config, stream, watch
config.load_kube_config(sys.argv[1])
api = client.CoreV1Api()
print([pod.metadata.name for pod in api.list_namespaced_pod("default").items])
version = api.list_namespaced_config_map("default").metadata.resource_version
api.create_namespaced_config_map("default", {"metadata": {"name": "made"}})
event = next(watch.Watch().stream(api.list_namespaced_config_map, "default", resource_version=version))
print(event["type"], event["object"].metadata.name)
print(stream.stream(api.connect_get_namespaced_pod_exec, "app", "default", command=["echo", "hello"], stdout=True, stderr=True))
"#;
    let cluster = Cluster::start("").await;
    let mut python = cluster.plane.sandbox.command(parts::program("python-client", "python"));
    python.args(["-c", SCRIPT]).arg(cluster.plane.kubeconfig(&cluster.gateway.admin_dial()));
    assert_eq!(sandbox::run(python).await.ok(), "['app']\nADDED made\nhello\n\n");
}

#[tokio::test]
async fn kubeadm_join_discovers_the_cluster_with_a_token() {
    let plane = ControlPlane::start_with(1, &[]).await;
    let gateway = gateway_for(&plane).start().await;
    let kubeconfig = kubeadm::kubeconfig(&plane.sandbox, "super-admin", gateway.address()).await;
    let kubeconfig = ["--kubeconfig", kubeconfig.to_str().unwrap()];
    kubeadm::phase(&plane.sandbox, &[&["upload-config", "kubeadm"], &kubeconfig[..]].concat()).await.ok();
    let made = kubeadm::phase(&plane.sandbox, &[&["bootstrap-token"], &kubeconfig[..]].concat()).await.ok();
    let token = made.lines().find_map(|line| line.split_once("Using token: ")).unwrap().1;
    plane.direct().create("/api/v1/nodes", &serde_json::json!({"metadata": {"name": "master", "labels": {"kubernetes.io/hostname": "master"}}})).await;
    kubeadm::phase(&plane.sandbox, &[&["upload-config", "kubelet"], &kubeconfig[..]].concat()).await.ok();
    // The controller-manager signs the `cluster-info` ConfigMap that the joining node reads.
    let _components = Components::start(&plane, gateway.address()).await;

    let mut join = plane.sandbox.command(parts::program("kubernetes", "kubeadm"));
    join.args(["join", "phase", "preflight", &gateway.address().to_string(), "--token", token, "--v=1"]);
    join.args([
        "--discovery-token-unsafe-skip-ca-verification",
        "--ignore-preflight-errors=all",
        "--node-name=joining",
    ]);
    join.arg(format!("--cri-socket=unix://{}", plane.sandbox.path("no-runtime.sock").display()));
    let run = sandbox::run(join).await;
    assert!(run.success && run.stderr.contains("Cluster info signature and contents are valid"), "{run:?}");
    let bootstrapper = |entry: &serde_json::Value| {
        entry["user"]["username"].as_str().is_some_and(|name| name.starts_with("system:bootstrap:"))
    };
    assert!(
        plane.servers[0]
            .audit()
            .iter()
            .filter(|entry| bootstrapper(entry))
            .any(|entry| entry["responseStatus"]["code"] == 200)
    );
}
