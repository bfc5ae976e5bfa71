//! Stand-ins, on loopback, for the servers that an apiserver proxies to: a kubelet, a pod and an aggregated server.
//!
//! An apiserver refuses to proxy to a loopback address. So the stand-ins advertise addresses that are reserved for
//! documentation, and the apiserver is given an egress proxy that connects to loopback whatever the address.

mod kubelet;
mod spdy;

use base64::prelude::*;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio::task::JoinSet;

use crate::control_plane::ControlPlane;
use crate::pki::{Credential, Template};
use crate::sim::{self, Answer, Seen, Sim};

/// The path of the pod, whose only container is `app`. An exec in it runs the command on this host, in the sandbox.
pub const POD: &str = "/api/v1/namespaces/default/pods/app";
/// An aggregated group version with one resource, `things`.
pub const AGGREGATED: &str = "/apis/aggregated.example/v1";
const ADDRESS: &str = "192.0.2.10";

pub struct Node {
    _kubelet: Sim,
    /// The server that acts as both the pod and the aggregated server. It answers with a description of the request.
    pub mirror: Sim,
    _egress: JoinSet<()>,
}

impl Node {
    /// Starts the stand-ins, and the control plane's apiservers too.
    pub async fn start(plane: &mut ControlPlane) -> Self {
        let socket = plane.sandbox.path("egress.sock");
        let connection = json!({"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": socket}}});
        let selector = json!({
            "apiVersion": "apiserver.k8s.io/v1beta1",
            "kind": "EgressSelectorConfiguration",
            "egressSelections": [{"name": "cluster", "connection": connection}],
        });
        let flag = format!(
            "--egress-selector-config-file={}",
            plane.sandbox.write("egress.json", selector.to_string()).display()
        );
        plane.servers.iter_mut().for_each(|server| server.flags.push(flag.clone()));
        let mut egress = JoinSet::new();
        egress.spawn(serve_egress(UnixListener::bind(socket).unwrap()));

        let sandbox = plane.sandbox.clone();
        let mut kubelet =
            Sim::stopped(&plane.pki, true, move |seen| std::future::ready(kubelet::answer(seen, &sandbox)));
        kubelet.acceptor = sim::acceptor(&Credential::load(&plane.pki.dir, "apiserver"), &plane.pki.ca);
        kubelet.listen();
        let mut mirror = Sim::stopped(&plane.pki, true, async |seen| describe(&seen));
        mirror.acceptor = sim::acceptor(
            &plane.pki.ca.issue(&Template::server(&["app.default.svc"])),
            &plane.pki.front_proxy_ca,
        );
        mirror.listen();

        plane.start_servers().await;
        register(plane, kubelet.address().port(), mirror.address().port()).await;
        Self { _kubelet: kubelet, mirror, _egress: egress }
    }

    /// Returns the two proxy paths that lead to `mirror`: one through the pod, and one through its Service.
    pub fn proxy_paths(&self) -> [String; 2] {
        ["pods", "services"].map(|kind| {
            format!("/api/v1/namespaces/default/{kind}/https:app:{}/proxy", self.mirror.address().port())
        })
    }
}

async fn register(plane: &ControlPlane, kubelet_port: u16, port: u16) {
    let (admin, app) = (plane.direct(), json!({"name": "app"}));
    let create = async |plural: &str, object: Value| {
        admin.create(&format!("/api/v1/namespaces/default/{plural}"), &object).await
    };
    let status = json!({
        "addresses": [{"type": "InternalIP", "address": ADDRESS}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet_port}},
    });
    admin.create("/api/v1/nodes", &json!({"metadata": {"name": "node"}, "status": status})).await;
    create("serviceaccounts", json!({"metadata": {"name": "default"}})).await;
    let container = json!({"name": "app", "image": "app", "stdin": true});
    create("pods", json!({"metadata": app, "spec": {"nodeName": "node", "containers": [container]}})).await;
    let running = json!({"status": {"phase": "Running", "podIP": ADDRESS}}).to_string();
    admin
        .call("PATCH", &format!("{POD}/status"))
        .body("application/merge-patch+json", running)
        .reply()
        .await
        .ok();

    create("services", json!({"metadata": app, "spec": {"ports": [{"port": port}]}})).await;
    let pod = json!({"kind": "Pod", "namespace": "default", "name": "app"});
    let subset = json!({"addresses": [{"ip": ADDRESS, "targetRef": pod}], "ports": [{"port": port}]});
    create("endpoints", json!({"metadata": app, "subsets": [subset]})).await;
    let slice = json!({
        "metadata": {"name": "app", "labels": {"kubernetes.io/service-name": "app"}},
        "addressType": "IPv4",
        "endpoints": [{"addresses": [ADDRESS], "targetRef": pod}],
        "ports": [{"name": "", "port": port}],
    });
    admin.create("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices", &slice).await;
    let spec = json!({
        "group": "aggregated.example",
        "version": "v1",
        "groupPriorityMinimum": 1,
        "versionPriority": 1,
        "caBundle": BASE64_STANDARD.encode(plane.pki.ca.chain_pem()),
        "service": {"namespace": "default", "name": "app", "port": port},
    });
    let service = json!({"metadata": {"name": "v1.aggregated.example"}, "spec": spec});
    admin.create("/apis/apiregistration.k8s.io/v1/apiservices", &service).await;
    for client in plane.servers.iter().map(|server| server.client()) {
        crate::until("the aggregated API is served", async || client.get(AGGREGATED).await.status == 200)
            .await;
    }
}

/// Answers with a description of the request, and with the status in `?code=`. The response has neither the
/// `Audit-Id` nor the Priority and Fairness header of an apiserver.
fn describe(seen: &Seen) -> Answer {
    let mut answer = match seen.path() {
        AGGREGATED => {
            let things =
                json!({"name": "things", "kind": "Thing", "namespaced": false, "verbs": ["get", "create"]});
            sim::json(
                200,
                &json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": "aggregated.example/v1", "resources": [things]}),
            )
        }
        path if path == "/apis" || path.starts_with("/openapi") => sim::text(404, ""),
        _ if seen.query("code") == Some("404") => sim::text(404, "404 page not found\n"),
        _ => {
            let line = |(name, value): (&http::HeaderName, &http::HeaderValue)| {
                format!("{name}: {}", String::from_utf8_lossy(value.as_bytes()))
            };
            // X-Forwarded-For is left out, because the gateway's address is added to it, as it is to the audit log.
            let mut headers: Vec<_> =
                seen.head.headers.iter().filter(|(name, _)| *name != "x-forwarded-for").map(line).collect();
            headers.sort();
            let sum =
                seen.body.iter().fold(0u32, |sum, byte| sum.wrapping_mul(31).wrapping_add((*byte).into()));
            let target = seen.head.uri.path_and_query().unwrap().as_str();
            let request = json!({"method": seen.head.method.as_str(), "target": target, "headers": headers, "body": [seen.body.len(), sum]});
            sim::json(seen.query("code").map_or(200, |code| code.parse().unwrap()), &request)
        }
    };
    answer.headers_mut().remove("audit-id");
    for (name, value) in [("set-cookie", "a=1"), ("set-cookie", "b=2"), ("location", "/elsewhere")] {
        answer.headers_mut().append(name, value.parse().unwrap());
    }
    sim::early(answer)
}

async fn serve_egress(listener: UnixListener) {
    async fn tunnel(client: UnixStream) -> Option<()> {
        let (mut client, mut head) = (BufReader::new(client), String::new());
        while client.read_line(&mut head).await.ok()? > 2 {}
        let port: u16 = head.split(' ').nth(1)?.rsplit(':').next()?.parse().ok()?;
        let mut server = TcpStream::connect(("127.0.0.1", port)).await.ok()?;
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.ok()?;
        tokio::io::copy_bidirectional(&mut client, &mut server).await.ok().map(drop)
    }
    let mut tunnels = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        tunnels.spawn(tunnel(client));
    }
}
