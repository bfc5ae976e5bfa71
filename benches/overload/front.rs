//! A control plane with a large collection, and what stands in front of it.

use std::net::SocketAddr;

use futures_util::future::join_all;
use lab::client::Dial;
use lab::control_plane::ControlPlane;
use lab::gateway::{Gateway, Launch};
use lab::haproxy::HaProxy;
use lab::pki::Credential;
use serde_json::Value;

pub const COLLECTION: &str = "/api/v1/namespaces/default/configmaps";
pub const OBJECT: &str = "/api/v1/namespaces/default/configmaps/n-0";
/// The members of this group may do anything.
pub const GROUP: &str = "users";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    HaProxy,
    Unguarded,
    /// This many gateways have `--guard`.
    Guarded(usize),
}

pub enum Front {
    HaProxy(HaProxy),
    Gateways(Vec<Gateway>),
}

/// Starts two apiservers, with 2,000 objects of 1.5 KiB.
pub async fn start_servers(plane: &mut ControlPlane) {
    plane.start_servers().await;
    plane.allow_everything(GROUP).await;
    lab::until("the namespace exists", async || {
        plane.direct().get("/api/v1/namespaces/default").await.status == 200
    })
    .await;
    lab::overload::fill(&plane.direct(), COLLECTION, 2000, 1536).await;
}

/// Returns the sum of the apiservers' peak memory since they started.
pub fn peak_memory(plane: &ControlPlane) -> String {
    let bytes: u64 = plane.servers.iter().map(|server| server.process().memory("VmHWM")).sum();
    format!("{} MiB", bytes >> 20)
}

impl Kind {
    pub fn name(self) -> String {
        match self {
            Self::HaProxy => "HAProxy".into(),
            Self::Unguarded => "evenkeel".into(),
            Self::Guarded(1) => "evenkeel `--guard`".into(),
            Self::Guarded(count) => format!("{count} gateways with `--guard`"),
        }
    }
}

impl Front {
    pub async fn start(kind: Kind, plane: &ControlPlane, backends: &[SocketAddr]) -> Self {
        let launch = || Launch::new(env!("CARGO_BIN_EXE_evenkeel"), &plane.sandbox, &plane.pki, backends);
        match kind {
            Kind::HaProxy => Self::HaProxy(HaProxy::start(&plane.sandbox, &plane.pki, backends).await),
            Kind::Unguarded => Self::Gateways(vec![launch().start().await]),
            Kind::Guarded(count) => {
                Self::Gateways(join_all((0..count).map(|_| launch().args(&["--guard"]).start())).await)
            }
        }
    }

    /// Returns the settings for a client's connection. The clients take the gateways in turn.
    pub fn dial(&self, plane: &ControlPlane, client: usize, credential: Credential) -> Dial {
        let address = match self {
            Self::HaProxy(haproxy) => haproxy.address(),
            Self::Gateways(gateways) => gateways[client % gateways.len()].address(),
        };
        Dial::to(address, &plane.pki).credential(credential)
    }

    /// Returns what each gateway's `/status` says about its guard.
    pub async fn guards(&self) -> Vec<Value> {
        let Self::Gateways(gateways) = self else { return Vec::new() };
        let guard = async |gateway: &Gateway| {
            serde_json::from_str::<Value>(&gateway.page("/status").await.1).unwrap()["guard"].take()
        };
        join_all(gateways.iter().map(guard)).await
    }
}
