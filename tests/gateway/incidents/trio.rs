//! Three real apiservers that can suffer gray failures, behind both the gateway and HAProxy.

use lab::client::{Client, Dial};
use lab::control_plane::{ControlPlane, FaultInjector, served_by};
use lab::gateway::{Gateway, Launch};
use lab::haproxy::HaProxy;
use serde_json::Value;

use crate::rig::BINARY;

pub struct Trio {
    pub gateway: Gateway,
    haproxy: HaProxy,
    pub injectors: Vec<FaultInjector>,
    pub plane: ControlPlane,
}

impl Trio {
    pub async fn start() -> Self {
        let (mut plane, injectors) = prepare(ControlPlane::prepare(3, &[]).await);
        plane.start_servers().await;
        Self::in_front_of(plane, injectors).await
    }

    /// Runs Kubernetes 1.29 on an etcd with default flags. A quiet watch cache then stays at its last event for minutes.
    pub async fn start_old() -> Self {
        let (mut plane, injectors) = prepare(ControlPlane::prepare(3, &[]).await);
        plane.etcd.notify_progress_seldom().await;
        plane.servers.iter_mut().for_each(|server| server.part = "kubernetes-1.29".into());
        plane.start_servers().await;
        Self::in_front_of(plane, injectors).await
    }

    /// The apiservers have to be running.
    pub async fn in_front_of(plane: ControlPlane, injectors: Vec<FaultInjector>) -> Self {
        plane.allow_everything("users").await;
        let addresses: Vec<_> = injectors.iter().map(FaultInjector::address).collect();
        let launch = Launch::new(BINARY, &plane.sandbox, &plane.pki, &addresses);
        let (gateway, haproxy) =
            tokio::join!(launch.start(), HaProxy::start(&plane.sandbox, &plane.pki, &addresses));
        Self { gateway, haproxy, injectors, plane }
    }

    /// Returns a user's connection settings for the gateway and for HAProxy. The user may do anything, but has to
    /// wait for a seat like any other.
    pub fn fronts(&self, user: &str) -> [Dial; 2] {
        let dial = self.gateway.dial().credential(self.plane.pki.user(user, &["users"]));
        [dial.clone(), Dial { address: self.haproxy.address(), ..dial }]
    }

    /// Opens connections to the gateway until one has this home.
    pub async fn client_at(&self, home: usize, user: &str) -> Client {
        let [dial, _] = self.fronts(user);
        lab::until_some("a connection has the right home", async || {
            let client = dial.clone().client();
            (served_by(&client.get("/version").await) == Some(home)).then_some(client)
        })
        .await
    }

    /// Returns an administrator's client of the last apiserver, which no test harms.
    pub fn direct(&self) -> Client {
        self.plane.servers[2].client()
    }

    /// Returns what the gateway's `/status` says of a backend.
    pub async fn status_of(&self, index: usize) -> Value {
        let status: Value = serde_json::from_str(&self.gateway.page("/status").await.1).unwrap();
        let name = self.injectors[index].address().to_string();
        status["backends"].as_array().unwrap().iter().find(|backend| backend["name"] == name).unwrap().clone()
    }

    pub async fn until_no_seat_is_free(&self, index: usize) {
        let bystander =
            self.plane.servers[index].dial().credential(self.plane.pki.user("bystander", &[])).client();
        lab::until("no seat is free", async || bystander.get("/api?timeout=1s").await.status == 429).await;
    }

    pub async fn until_state(&self, index: usize, state: &str) {
        lab::until(&format!("backend {index} is {state}"), async || {
            self.status_of(index).await["state"] == state
        })
        .await;
    }
}

pub fn prepare(mut plane: ControlPlane) -> (ControlPlane, Vec<FaultInjector>) {
    let servers = plane.servers.iter_mut().enumerate();
    let injectors = servers.map(|(index, server)| FaultInjector::attach(server, index, &plane.pki)).collect();
    (plane, injectors)
}
