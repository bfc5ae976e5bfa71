//! Keeps the gateways listed as the endpoints of `default/kubernetes`.
//!
//! Each gateway adds only itself, and removes only addresses that no live Lease claims. Two gateways
//! that disagree for a moment therefore never undo each other's writes.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use crate::cluster::{ApiClient, ApiError, MANAGER};
use crate::kube::items;

#[derive(Default)]
pub struct Publisher {
    /// The mark on the slice, and when it was first seen. `Null` stands for a slice that does not exist.
    mark: Option<(Value, Instant)>,
    /// Whether an apiserver's reconciler has shown itself since the last join.
    has_yielded: bool,
    joins: u64,
    has_warned: bool,
    has_warned_of_port: bool,
}

/// Either is `Null` if it does not exist.
pub struct Current {
    endpoints: Value,
    slice: Value,
}

type Addresses = BTreeSet<SocketAddr>;

const ENDPOINTS: &str = "/api/v1/namespaces/default/endpoints/kubernetes";
const SLICE: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes";

const MARK: &str = "evenkeel/mark";
/// The mark has a field manager of its own, so that writing it touches nothing else.
const MARKER: &str = "evenkeel-mark";
/// It runs every 10 s.
const RECONCILER_ROUND: Duration = Duration::from_secs(15);

pub async fn read(api: &mut ApiClient) -> Result<Current, ApiError> {
    Ok(Current { endpoints: api.get(ENDPOINTS).await?, slice: api.get(SLICE).await? })
}

impl Publisher {
    /// An apiserver's flags change only with a restart, so after yielding there is one try for each join.
    pub fn note_joins(&mut self, joins: u64) {
        if std::mem::replace(&mut self.joins, joins) != joins {
            (self.mark, self.has_yielded) = (None, false);
        }
    }

    /// `own` is `None` for a gateway that is withdrawing.
    pub async fn correct(
        &mut self,
        api: &mut ApiClient,
        current: &Current,
        own: Option<SocketAddr>,
        peers: &[SocketAddr],
    ) -> Result<(), ApiError> {
        let listed = in_endpoints(&current.endpoints);
        // An empty list serves nobody, whoever keeps it.
        if is_managed_by_gateway(&current.endpoints) || listed.is_empty() {
            self.mark = None;
        } else if own.is_none() || self.has_yielded || !self.is_unattended(api, &current.slice).await? {
            return Ok(());
        }
        let wanted = wanted(&listed, own, peers);
        if own.is_some_and(|own| !wanted.contains(&own))
            && !std::mem::replace(&mut self.has_warned_of_port, true)
        {
            tracing::warn!("not published: all gateways have to advertise the same port and address family");
        }
        if wanted.is_empty() {
            return Ok(());
        }
        if wanted != listed {
            api.apply(ENDPOINTS, MANAGER, &endpoints(&wanted, &current.endpoints)).await?;
            tracing::info!(endpoints = ?wanted, "published the kubernetes endpoints");
        }
        if wanted != in_slice(&current.slice).into_iter().collect() {
            api.apply(SLICE, MANAGER, &slice(&wanted, &current.slice)).await?;
        } else if !current.slice["metadata"]["labels"][MARK].is_null() {
            api.apply(SLICE, MARKER, &marked(&current.slice, json!({}))).await?;
        }
        Ok(())
    }

    /// Finds out whether an apiserver's reconciler is on, by leaving a label that it would remove.
    async fn is_unattended(&mut self, api: &mut ApiClient, slice: &Value) -> Result<bool, ApiError> {
        let seen = if slice.is_null() { Some(&Value::Null) } else { slice["metadata"]["labels"].get(MARK) };
        match (&self.mark, seen) {
            (Some((mark, since)), Some(seen)) if mark == seen => {
                return Ok(since.elapsed() >= RECONCILER_ROUND);
            }
            // A peer may have made the slice, or left the mark.
            (None, Some(seen)) => self.mark = Some((seen.clone(), Instant::now())),
            (None | Some((Value::Null, _)), _) => {
                let mark = json!(fastrand::u32(..).to_string());
                api.apply(SLICE, MARKER, &marked(slice, json!({MARK: mark}))).await?;
                self.mark = Some((mark, Instant::now()));
            }
            (Some(_), _) => {
                self.has_yielded = true;
                if !std::mem::replace(&mut self.has_warned, true) {
                    tracing::warn!(
                        "an apiserver's own reconciler writes the kubernetes endpoints; leaving them to it. \
                         Run every apiserver with --endpoint-reconciler-type=none"
                    );
                }
            }
        }
        Ok(false)
    }
}

/// Empty if the list has to be left as it is: an endpoint that may come back beats none.
fn wanted(listed: &Addresses, own: Option<SocketAddr>, peers: &[SocketAddr]) -> Addresses {
    let mut wanted: Addresses = listed.iter().filter(|address| peers.contains(address)).copied().collect();
    // A slice has one port and one family.
    let fits = |own: &SocketAddr| {
        wanted.iter().all(|peer| (peer.port(), peer.is_ipv4()) == (own.port(), own.is_ipv4()))
    };
    wanted.extend(own.filter(fits));
    wanted
}

/// Whoever changes the list becomes its manager.
fn is_managed_by_gateway(endpoints: &Value) -> bool {
    let owns_list =
        |entry: &Value| entry["manager"] == MANAGER && entry["fieldsV1"].get("f:subsets").is_some();
    items(&endpoints["metadata"]["managedFields"]).any(owns_list)
}

fn marked(slice: &Value, labels: Value) -> Value {
    json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata(slice, labels)})
}

fn in_endpoints(endpoints: &Value) -> Addresses {
    let in_subset = |subset: &Value| {
        let port = https_port(&subset["ports"]);
        items(&subset["addresses"]).filter_map(|entry| address(&entry["ip"], port?)).collect::<Vec<_>>()
    };
    items(&endpoints["subsets"]).flat_map(in_subset).collect()
}

/// The endpoints that are ready. One that does not say counts as ready.
pub fn in_slice(slice: &Value) -> Vec<SocketAddr> {
    let ready = items(&slice["endpoints"]).filter(|endpoint| endpoint["conditions"]["ready"] != false);
    ready.filter_map(|endpoint| address(&endpoint["addresses"][0], https_port(&slice["ports"])?)).collect()
}

pub fn https_port(ports: &Value) -> Option<u16> {
    let port = items(ports).find(|port| port["name"] == "https").or(ports.get(0))?;
    port["port"].as_u64()?.try_into().ok()
}

pub fn address(ip: &Value, port: u16) -> Option<SocketAddr> {
    Some((ip.as_str()?.parse::<IpAddr>().ok()?, port).into())
}

fn endpoints(wanted: &Addresses, current: &Value) -> Value {
    let addresses: Vec<_> = wanted.iter().map(|address| json!({"ip": address.ip().to_string()})).collect();
    // A reconciler that finds one subset puts its addresses back but keeps the gateways' port, which
    // would cut every pod off. Finding two, it writes everything anew. A lone address is in both.
    let (first, rest) = addresses.split_at(addresses.len().min(1));
    let subsets = [first, if rest.is_empty() { first } else { rest }]
        .map(|addresses| json!({"addresses": addresses, "ports": ports(wanted)}));
    json!({
        "apiVersion": "v1",
        "kind": "Endpoints",
        // Without the label, the controller-manager would make a second slice of it.
        "metadata": metadata(current, json!({"endpointslice.kubernetes.io/skip-mirror": "true"})),
        "subsets": subsets,
    })
}

fn slice(wanted: &Addresses, current: &Value) -> Value {
    let endpoint = |address: &SocketAddr| json!({"addresses": [address.ip().to_string()], "conditions": {"ready": true}});
    json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": metadata(current, json!({"kubernetes.io/service-name": "kubernetes"})),
        "addressType": if wanted.iter().all(SocketAddr::is_ipv4) { "IPv4" } else { "IPv6" },
        "endpoints": wanted.iter().map(endpoint).collect::<Vec<_>>(),
        "ports": ports(wanted),
    })
}

fn metadata(current: &Value, labels: Value) -> Value {
    json!({"name": "kubernetes", "labels": labels, "resourceVersion": current["metadata"]["resourceVersion"].as_str().unwrap_or("")})
}

fn ports(wanted: &Addresses) -> Value {
    json!([{"name": "https", "protocol": "TCP", "port": wanted.first().map(SocketAddr::port)}])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gateway_adds_only_itself_and_keeps_only_the_living() {
        let [a, b, c, odd] = ["10.0.0.1:1", "10.0.0.2:1", "10.0.0.3:1", "10.0.0.4:2"]
            .map(|text| text.parse::<SocketAddr>().unwrap());
        for (listed, own, peers, expected) in [
            (vec![odd], Some(a), vec![b], vec![a]),
            (vec![a, b, c], Some(a), vec![b], vec![a, b]),
            (vec![a, b], None, vec![b], vec![b]),
            (vec![a], None, vec![], vec![]),
            (vec![a], Some(odd), vec![a], vec![a]),
        ] {
            assert_eq!(Vec::from_iter(wanted(&listed.into_iter().collect(), own, &peers)), expected);
        }
    }
}
