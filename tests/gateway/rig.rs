//! The set-ups that tests start from.

use std::net::SocketAddr;
use std::sync::Arc;

use lab::client::{Client, Reply};
use lab::control_plane::ControlPlane;
use lab::gateway::{Gateway, Launch};
use lab::pki::Pki;
use lab::sandbox::{self, Finished, Sandbox};
use lab::sim::{Answer, Seen, Sim, SimCluster};
use serde_json::{Value, json};

pub const BINARY: &str = env!("CARGO_BIN_EXE_evenkeel");
pub const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";
/// The flags for a test in which one connection has to reach several backends.
pub const PER_REQUEST: &[&str] = &["--balance", "request"];

pub async fn evenkeel(sandbox: &Sandbox, args: &[&str]) -> Finished {
    let mut command = sandbox.command(BINARY);
    command.args(args);
    sandbox::run(command).await
}

/// Runs a command against a running gateway.
pub async fn ask(sandbox: &Sandbox, gateway: &Gateway, args: &[&str]) -> Finished {
    evenkeel(sandbox, &[args, &["--admin-listen", &gateway.admin_address().to_string()]].concat()).await
}

pub async fn ask_for_json(sandbox: &Sandbox, gateway: &Gateway, args: &[&str]) -> Value {
    serde_json::from_str(&ask(sandbox, gateway, &[args, &["--output", "json"]].concat()).await.ok()).unwrap()
}

/// Starts two gateways that share through the API, and returns when each knows of the other.
pub async fn start_pair(plane: &ControlPlane, flags: &[&str]) -> [Gateway; 2] {
    apply_rbac(plane).await;
    let start = || gateway_for(plane).args(flags).start();
    let pair: [_; 2] = tokio::join!(start(), start()).into();
    for gateway in &pair {
        gateway.process.logs("sharing blocks and drains").await;
    }
    pair
}

/// Returns the settings for a gateway in front of all of a control plane's apiservers.
pub fn gateway_for(plane: &ControlPlane) -> Launch {
    Launch::new(BINARY, &plane.sandbox, &plane.pki, &plane.addresses())
}

pub fn gateway_for_sims(cluster: &SimCluster) -> Launch {
    Launch::new(BINARY, &cluster.sandbox, &cluster.pki, &cluster.addresses())
}

/// Simulated apiservers that share one script. The script gets the index of the server that has the request.
pub struct Scripted {
    pub sims: Vec<Sim>,
    pub pki: Pki,
    pub sandbox: Arc<Sandbox>,
}

impl Scripted {
    pub fn new<F>(count: usize, script: impl Fn(usize, Seen) -> F + Clone + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Answer> + Send + 'static,
    {
        let sandbox = Sandbox::new();
        let pki = Pki::generate(sandbox.path("pki"));
        let sims = (0..count)
            .map(|index| (index, script.clone()))
            .map(|(i, script)| Sim::start(&pki, move |seen| script(i, seen)));
        Self { sims: sims.collect(), pki, sandbox }
    }

    /// Starts servers that each answer every request with their own index.
    pub fn numbered(count: usize) -> Self {
        Self::new(count, async |index, _| lab::sim::text(200, index.to_string()))
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.sims.iter().map(Sim::address).collect()
    }

    /// Returns the settings for a gateway with one worker, so that a test knows which connection pools it is using.
    pub fn launch(&self) -> Launch {
        Launch::new(BINARY, &self.sandbox, &self.pki, &self.addresses()).args(&["--workers", "1"])
    }

    /// Returns a command line for `run` that leaves the admin listener at its default.
    pub fn with_default_admin_port(&self, listen: &str) -> std::process::Command {
        let mut command = self.sandbox.command(BINARY);
        command.args(["run", "--pki-dir", "pki", "--listen", listen, "--backend"]);
        command.arg(self.addresses()[0].to_string());
        command
    }

    pub async fn gateway(&self) -> Gateway {
        self.launch().start().await
    }

    /// Starts a gateway with only the first server listening, so that watches start there.
    pub async fn start_with_first_server(&mut self) -> Gateway {
        for sim in &mut self.sims[1..] {
            sim.kill().await;
        }
        let gateway = self.launch().listening().await;
        gateway.until_usable(1).await;
        gateway
    }

    /// Returns the sum of `Sim::count` over all the servers.
    pub fn count(&self, prefix: &str) -> usize {
        self.sims.iter().map(|sim| sim.count(prefix)).sum()
    }
}

/// Applies `deploy/rbac.yaml`, which is the only set-up that the gateway's own API calls need.
pub async fn apply_rbac(plane: &ControlPlane) {
    apply_manifest(plane, "rbac.yaml").await;
}

pub async fn apply_manifest(plane: &ControlPlane, name: &str) {
    let manifest = format!("{}/deploy/{name}", env!("CARGO_MANIFEST_DIR"));
    plane
        .kubectl(&plane.servers[0].dial().credential(plane.pki.admin()), &["apply", "-f", &manifest])
        .await
        .ok();
}

/// Adds a stand-in for the Prometheus Operator's definition, with only the fields that this project uses.
pub async fn define_service_monitors(plane: &ControlPlane) {
    let text = json!({"type": "string"});
    let object = |properties: Value| json!({"type": "object", "properties": properties});
    let schema = object(json!({"spec": object(json!({
        "jobLabel": text,
        "selector": object(json!({"matchLabels": {"type": "object", "additionalProperties": text}})),
        "endpoints": {"type": "array", "items": object(json!({"port": text, "path": text, "interval": text, "scheme": text,
            "bearerTokenFile": text, "tlsConfig": object(json!({"caFile": text, "serverName": text}))}))},
    }))}));
    let definition = json!({"metadata": {"name": "servicemonitors.monitoring.coreos.com"}, "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"plural": "servicemonitors", "kind": "ServiceMonitor"},
        "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
    }});
    plane.direct().create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition).await;
    for client in plane.servers.iter().map(|server| server.client()) {
        let path = "/apis/monitoring.coreos.com/v1";
        lab::until("the resource is served", async || {
            client.get(path).await.status == 200
                && client.get(&format!("{path}/servicemonitors")).await.status == 200
        })
        .await;
    }
}

pub fn named(name: &str) -> Value {
    json!({"metadata": {"name": name}})
}

pub const REVIEWS: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";

pub fn review() -> Value {
    json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"})
}

/// Sends a SelfSubjectReview. Returns the status, with the user if the review succeeded and the message if not.
pub async fn whoami(client: &Client, headers: &[(&str, &str)]) -> (u16, Value) {
    let reply = client.call("POST", REVIEWS).headers(headers).json(&review()).reply().await;
    let body = reply.json();
    (reply.status, if reply.status == 201 { &body["status"]["userInfo"] } else { &body["message"] }.clone())
}

/// Removes from a result of `whoami` the extra in which `impersonate` mode names the real caller.
pub fn without_real_caller((status, mut user): (u16, Value)) -> (u16, Value) {
    remove_real_caller(&mut user);
    (status, user)
}

/// Removes that extra from every user in `value`.
pub fn remove_real_caller(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(remove_real_caller),
        Value::Object(members) => {
            members.remove("evenkeel/caller");
            members.values_mut().for_each(remove_real_caller);
            members.retain(|key, value| key != "extra" || *value != json!({}));
        }
        _ => {}
    }
}

pub async fn service_account_token(admin: &Client, name: &str) -> String {
    admin.create("/api/v1/namespaces/default/serviceaccounts", &named(name)).await;
    let issued =
        admin.create(&format!("/api/v1/namespaces/default/serviceaccounts/{name}/token"), &json!({})).await;
    issued["status"]["token"].as_str().unwrap().into()
}

/// Checks that an error from the gateway is a complete `Status`, and that it has `Retry-After` exactly if
/// `retry` is set.
#[track_caller]
pub fn assert_status(reply: &Reply, code: u16, reason: &str, retry: bool) {
    let status = reply.json();
    assert_eq!((reply.status, reply.header("content-type")), (code, Some("application/json")), "{reply:?}");
    let head =
        json!([status["kind"], status["apiVersion"], status["status"], status["reason"], status["code"]]);
    assert_eq!(head, json!(["Status", "v1", "Failure", reason, code]));
    assert_eq!(reply.header("retry-after"), retry.then_some("1"), "{reply:?}");
    assert_eq!(status["details"]["retryAfterSeconds"].as_u64(), retry.then_some(1));
}

/// Starts the first apiserver and a gateway, so that watches start on that one although others are usable later.
pub async fn start_with_first_server(plane: &mut ControlPlane, settings: &str) -> Gateway {
    plane.servers[0].start().await;
    let gateway = gateway_for(plane).config(settings).listening().await;
    gateway.until_usable(1).await;
    gateway
}

pub fn object(name: &str, version: u64) -> Value {
    json!({"kind": "ConfigMap", "apiVersion": "v1", "metadata": {"name": name, "resourceVersion": version.to_string()}})
}
