//! Restarts and failures of apiservers, to be run under a fleet of clients. The tests and a benchmark share them.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use crate::client::{Client, Dial, Protocol};
use crate::control_plane::{Apiserver, ControlPlane};
use crate::fleet::{self, Collection, Fleet, Format, Plan};
use crate::relay::Relay;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scenario {
    RollingRestart,
    OneRestart,
    RollingRestartWithCustomResource,
    Kill,
    Freeze,
    EtcdCut,
    Terminate,
}

/// Three real apiservers to run a scenario on. A scenario that affects only one apiserver affects the last.
pub struct Stage {
    pub plane: ControlPlane,
    scenario: Scenario,
    etcd_link: Relay,
}

pub const WIDGETS: Collection =
    Collection { api_version: "lab.example/v1", kind: "Widget", plural: "widgets" };

impl Stage {
    pub async fn set(scenario: Scenario) -> Self {
        let mut plane = ControlPlane::prepare(3, &[]).await;
        let etcd_link = Relay::to(plane.etcd.address());
        if scenario == Scenario::EtcdCut {
            plane.servers[2].etcd = etcd_link.address();
        }
        plane.start_servers().await;
        if scenario == Scenario::RollingRestartWithCustomResource {
            define(&plane.direct(), WIDGETS).await;
        }
        Self { plane, scenario, etcd_link }
    }

    pub async fn fleet(&self, mut plan: Plan, dial: Dial) -> Fleet {
        if self.scenario == Scenario::RollingRestartWithCustomResource {
            plan.collection = WIDGETS;
            // A custom resource has no protobuf form.
            plan.kinds.retain(|(_, format)| *format != Format::Protobuf);
            plan.kinds.push((Protocol::Http2, Format::Json));
        }
        Fleet::start(plan, dial, self.plane.servers.iter().map(Apiserver::client).collect()).await
    }

    /// Runs the scenario, and leaves any fault in place. Returns the longest time that an apiserver took to
    /// exit, if any was asked to.
    pub async fn play(&mut self) -> Option<Duration> {
        let servers = &mut self.plane.servers;
        match self.scenario {
            Scenario::RollingRestart | Scenario::RollingRestartWithCustomResource => {
                return Some(roll(servers).await);
            }
            Scenario::OneRestart => return Some(roll(&mut servers[2..]).await),
            Scenario::Terminate => return Some(servers[2].stop().await),
            Scenario::Kill => servers[2].kill(),
            Scenario::Freeze => servers[2].freeze(),
            Scenario::EtcdCut => self.etcd_link.set_flowing(false),
        }
        None
    }

    pub fn heal(&mut self) {
        self.etcd_link.set_flowing(true);
        if self.scenario == Scenario::Freeze {
            self.plane.servers[2].thaw();
        }
    }
}

/// Restarts each server in turn, and waits 4 s after one is ready before stopping the next. Returns the
/// longest time that a server took to exit.
pub async fn roll(servers: &mut [Apiserver]) -> Duration {
    let mut longest = Duration::ZERO;
    for (index, server) in servers.iter_mut().enumerate() {
        if index > 0 {
            sleep(Duration::from_secs(4)).await;
        }
        longest = longest.max(server.stop().await);
        server.start().await;
    }
    longest
}

/// Returns how many of the fleet's next 600 reads each apiserver serves, according to its own metrics.
pub async fn sample_reads(plane: &ControlPlane, fleet: &Fleet) -> Vec<f64> {
    let before = plane.requests(&fleet::READS).await;
    fleet.reads(600).await;
    plane.requests(&fleet::READS).await.iter().zip(before).map(|(after, before)| after - before).collect()
}

/// Creates the definition of a custom resource, and returns as soon as `client`'s server serves it.
pub async fn define(client: &Client, collection: Collection) {
    let (group, version) = collection.api_version.split_once('/').unwrap();
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({
        "metadata": {"name": format!("{}.{group}", collection.plural)},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"plural": collection.plural, "kind": collection.kind},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
        },
    });
    client.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition).await;
    crate::until("the resource is served", async || {
        client.get(&collection.path("default")).await.status == 200
    })
    .await;
}
