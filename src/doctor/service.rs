//! Checks how pods reach the API: the endpoints of the `kubernetes` Service, and what depends on them.

use std::net::IpAddr;

use futures_util::future::join_all;
use serde::de::DeserializeOwned;

use super::bypass::is_one_of;
use super::documents::{ListPage, NetworkPolicy, ServiceMonitor};
use super::finding::{Check, FIX_OTHERS_FIRST, Finding};
use super::server::{Server, first_answer};
use crate::cluster::{ready_addresses, slices_path};
use crate::config::{ClusterConfig, Endpoint};
use crate::kube::objects::ConfigMap;
use crate::setup::kubeadm;

/// `server_at` makes a client for an address that need not be a backend's.
pub async fn endpoints(
    config: &ClusterConfig,
    servers: &[Server],
    server_at: impl Fn(Endpoint) -> Server,
) -> Vec<Finding> {
    let mut check = Check::new("service-endpoints");
    let addresses = match first_answer(servers, &slices_path("default", "kubernetes")).await {
        Ok(slices) => ready_addresses(&slices),
        Err(why) => return check.skip_all(SERVICE, why),
    };
    if addresses.is_empty() {
        let remedy =
            "check the apiservers' --endpoint-reconciler-type, or run the gateway with --publish-endpoints";
        check.warn(SERVICE, "it has no endpoints, so pods cannot reach the API", remedy);
    }
    let listed: Vec<_> = addresses.iter().map(|address| server_at((*address).into())).collect();
    let answers = join_all(listed.iter().map(Server::readyz)).await;
    let publishes = config.replicas.publish.is_some();
    let mut listed_backends = 0;
    for (server, answer) in listed.iter().zip(answers) {
        let backends = servers.iter().map(|server| &server.backend.config.endpoint);
        match answer {
            Err(error) => check.warn(
                server.name(),
                format!("{SERVICE} lists it, but {error}. Pods that are sent there fail"),
                "if it has just died it leaves the list within 15 s; if not, check the apiservers' \
                 --advertise-address and --endpoint-reconciler-type",
            ),
            Ok(answer) if answer.status() == http::StatusCode::LOOP_DETECTED => {}
            Ok(_) if publishes => check.error(
                server.name(),
                format!("{SERVICE} lists this apiserver in place of the gateways, so pods bypass them"),
                format!("run it with --{RECONCILER_FLAG}=none. {KEEP_THE_FLAG}"),
            ),
            Ok(_) if is_one_of(&server.backend.config.endpoint, backends).await => listed_backends += 1,
            Ok(_) => {
                let why = format!("{SERVICE} lists it, and it is not a backend");
                check.skip(server.name(), why, "if it is an apiserver, add it to the backends");
            }
        }
    }
    // A loopback address says nothing about the one that its apiserver advertises.
    let is_listable = |server: &&Server| {
        !server.backend.config.endpoint.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    };
    let ready = servers.iter().filter(|server| server.unreadable.is_none()).filter(is_listable).count();
    if listed_backends > 0 && listed_backends == listed.len() && listed_backends < ready {
        check.error(SERVICE, format!("it lists only {listed_backends} of the {ready} ready apiservers, and all pods' requests go there"),
            format!("wait 10 s if one has just started, or give all apiservers the same --{RECONCILER_FLAG}. {KEEP_THE_FLAG}"),
        );
    }
    check.or_passed(format!("{} of {0} endpoints of {SERVICE} answer", listed.len()))
}

/// Looks for what breaks when the gateways are the Service's endpoints. It has no finding unless they are to be.
pub async fn publishing(config: &ClusterConfig, servers: &[Server]) -> Vec<Finding> {
    let Some(advertised) = config.replicas.publish else { return Vec::new() };
    let mut check = Check::new("publishing");
    // A cluster that kubeadm did not make lacks the ConfigMap, and one without the operator lacks ServiceMonitors.
    match first_answer::<Option<ConfigMap>>(servers, KUBEADM_CONFIG).await {
        Err(why) => check.skip("kube-system/kubeadm-config", why, FIX_OTHERS_FIRST),
        Ok(config_map) => {
            let text = config_map.and_then(|mut config_map| config_map.data.remove("ClusterConfiguration"));
            if text.is_some_and(|text| {
                kubeadm::apiserver_argument(&text, RECONCILER_FLAG).as_deref() != Some("none")
            }) {
                let fault = format!(
                    "it lacks --{RECONCILER_FLAG}=none, so an apiserver that kubeadm upgrades or adds will take \
                     {SERVICE} over"
                );
                check.warn("kube-system/kubeadm-config", fault, KEEP_THE_FLAG);
            }
        }
    }
    let monitors: Vec<ServiceMonitor> = list(&mut check, servers, "ServiceMonitors", SERVICE_MONITORS).await;
    for monitor in monitors.iter().filter(|monitor| monitor.selects_the_kubernetes_service()) {
        check.warn(
            format!("ServiceMonitor {}", monitor.metadata),
            format!("it scrapes {SERVICE}, and through a gateway each scrape may reach another apiserver"),
            "replace it with evenkeel's apiserver-monitor.yaml",
        );
    }
    let policies: Vec<NetworkPolicy> = list(&mut check, servers, "NetworkPolicies", NETWORK_POLICIES).await;
    let port = advertised.port();
    let shuts_out = |policy: &&NetworkPolicy| {
        servers.iter().any(|server| policy.names_egress_port(server.backend.config.endpoint.port))
            && !policy.names_egress_port(port)
    };
    for policy in policies.iter().filter(shuts_out) {
        check.warn(
            format!("NetworkPolicy {}", policy.metadata),
            format!("it allows egress to the apiservers' port, but not to the gateways' port {port}"),
            "allow that port too, and the gateways' addresses",
        );
    }
    check.or_passed("kubeadm's config, the ServiceMonitors and the NetworkPolicies suit published endpoints")
}

/// Returns the first page of a list, and reports what could not be read. A kind that does not exist has no items.
async fn list<T: DeserializeOwned>(check: &mut Check, servers: &[Server], kind: &str, path: &str) -> Vec<T> {
    let page = first_answer::<Option<ListPage<T>>>(servers, path).await.unwrap_or_else(|why| {
        check.skip(kind, why, "check them by hand");
        None
    });
    if page.as_ref().is_some_and(ListPage::is_partial) {
        check.skip(format!("further {kind}"), "only the first 500 were read", "check them by hand");
    }
    page.map(|page| page.items).unwrap_or_default()
}

const SERVICE: &str = "the kubernetes Service";
const RECONCILER_FLAG: &str = "endpoint-reconciler-type";
const KEEP_THE_FLAG: &str = "kubeadm keeps that flag only if it is under apiServer.extraArgs in the ConfigMap kube-system/kubeadm-config";
const KUBEADM_CONFIG: &str = "/api/v1/namespaces/kube-system/configmaps/kubeadm-config";
const SERVICE_MONITORS: &str = "/apis/monitoring.coreos.com/v1/servicemonitors?limit=500";
const NETWORK_POLICIES: &str = "/apis/networking.k8s.io/v1/networkpolicies?limit=500";
