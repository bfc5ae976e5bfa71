//! Several clusters in one gateway.

mod folder;
mod idle;
mod operating;
mod selection;
mod separation;
mod shares;

use std::net::SocketAddr;
use std::sync::Arc;

use lab::client::{Client, Dial, Watch};
use lab::control_plane::ControlPlane;
use lab::gateway::{Gateway, Launch};
use lab::pki::{Pki, Template};
use lab::relay::Relay;
use lab::sandbox::Sandbox;
use serde_json::{Value, json};

use crate::rig::{BINARY, CONFIG_MAPS, named};

/// A token that both real clusters accept, each as a different user.
const SHARED_TOKEN: &str = "a-token-that-both-clusters-know";

/// One cluster, as the gateway and its clients know it.
struct Tenant {
    name: &'static str,
    server_name: &'static str,
    /// The gateway's copy of the cluster's keys.
    pki: Pki,
    backends: Vec<SocketAddr>,
}

/// A cluster with one real apiserver, on which the group `users` may do anything.
struct RealTenant {
    tenant: Tenant,
    /// Every connection from the gateway to the apiserver goes through this.
    link: Relay,
    plane: ControlPlane,
}

const BLUE: [&str; 2] = ["blue", "blue.example"];
const GREEN: [&str; 2] = ["green", "green.example"];

impl Tenant {
    /// Every tenant's serving certificate has all the names, so only its CA tells a client which cluster has answered.
    fn new(
        [name, server_name]: [&'static str; 2],
        sandbox: &Sandbox,
        pki: &Pki,
        backends: Vec<SocketAddr>,
    ) -> Self {
        let pki = pki.copy_to(sandbox.fresh_path("keys"));
        let names = ["blue.example", "*.blue.example", "green.example", "other.example", "127.0.0.1"];
        pki.ca.issue(&Template::server(&names)).save(&pki.dir, "apiserver");
        Self { name, server_name, pki, backends }
    }

    /// Returns the cluster's settings, with `changes` in the place of the usual ones.
    fn settings(&self, changes: Value) -> Value {
        let mut settings = json!({
            "name": self.name, "serverNames": [self.server_name], "pki": {"dir": self.pki.dir}, "backends": self.backends,
        });
        settings.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        settings
    }

    /// Returns the contents of the cluster's own file.
    fn file(&self, mut changes: Value) -> String {
        changes["apiVersion"] = "evenkeel/v1".into();
        self.settings(changes).to_string()
    }

    /// Returns the settings for an anonymous connection that selects this cluster by its name.
    fn dial(&self, gateway: &Gateway) -> Dial {
        Dial { server_name: Some(self.server_name), ..Dial::to(gateway.address(), &self.pki) }
    }

    /// Both clusters have a user with this name and this group.
    fn alice(&self, gateway: &Gateway) -> Dial {
        self.dial(gateway).credential(self.pki.user("alice", &["users"]))
    }

    async fn metric(&self, gateway: &Gateway, name: &str, labels: &[(&str, &str)]) -> f64 {
        gateway.try_metric(name, &[labels, &[("cluster", self.name)]].concat()).await.unwrap_or(0.0)
    }

    async fn until_served(&self, gateway: &Gateway) {
        let path = format!("/readyz?cluster={}", self.name);
        lab::until("the cluster is ready", async || gateway.page(&path).await.0 == 200).await;
    }
}

impl RealTenant {
    async fn start_both() -> (Self, Self) {
        tokio::join!(Self::start(BLUE), Self::start(GREEN))
    }

    /// The cluster gets a ConfigMap `whose` that holds its name.
    async fn start(names: [&'static str; 2]) -> Self {
        // By default, one user has 49 seats and room for 300 in the queues, which a test's flood can exceed.
        let mut plane = ControlPlane::prepare(1, &["--max-requests-inflight=10000"]).await;
        let tokens =
            plane.sandbox.write("own-tokens.csv", format!("{SHARED_TOKEN},robot-of-{},1,users\n", names[0]));
        plane.servers[0].flags.push(format!("--token-auth-file={}", tokens.display()));
        plane.start_servers().await;
        plane.allow_everything("users").await;
        plane
            .direct()
            .create(CONFIG_MAPS, &json!({"metadata": {"name": "whose"}, "data": {"cluster": names[0]}}))
            .await;
        let link = Relay::to(plane.addresses()[0]);
        Self { tenant: Tenant::new(names, &plane.sandbox, &plane.pki, vec![link.address()]), link, plane }
    }

    /// Returns a watch that has delivered the objects that exist.
    async fn watch(&self, client: &Client) -> Watch {
        let version = self.plane.direct().version_of(CONFIG_MAPS).await;
        client.call("GET", &format!("{CONFIG_MAPS}?watch=1&resourceVersion={version}")).watch().await
    }

    /// Checks that a new object is the next thing that `watch` delivers.
    async fn assert_flows(&self, watch: &mut Watch) {
        let name = format!("o{}", fastrand::u64(..));
        self.plane.direct().create(CONFIG_MAPS, &named(&name)).await;
        assert_eq!(watch.change().await.object["metadata"]["name"], name);
    }
}

impl std::ops::Deref for RealTenant {
    type Target = Tenant;

    fn deref(&self) -> &Tenant {
        &self.tenant
    }
}

/// Returns the settings for a gateway that has these top-level keys in its config, and by default two workers.
fn launch(sandbox: &Arc<Sandbox>, tenant: &Tenant, settings: &Value) -> Launch {
    let mut settings = settings.clone();
    settings.as_object_mut().unwrap().entry("workers").or_insert(2.into());
    let lines: Vec<_> =
        settings.as_object().unwrap().iter().map(|(key, value)| format!("{key}: {value}")).collect();
    let launch = Launch::for_clusters(BINARY, sandbox, &tenant.pki).config(&lines.join("\n"));
    launch.args(&["--goaway-chance", "0"])
}

/// Returns the name of the real cluster that answers `client`.
async fn whose(client: &Client) -> String {
    client.get(&format!("{CONFIG_MAPS}/whose")).await.ok()["data"]["cluster"].as_str().unwrap().into()
}
