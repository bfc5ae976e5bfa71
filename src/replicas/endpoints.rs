//! Keeps the gateways listed as the endpoints of `default/kubernetes`.
//!
//! Each gateway adds only itself, and removes only addresses that no live Lease claims. Two gateways
//! that disagree for a moment therefore never undo each other's writes.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use super::api::{Api, ApiError};

#[derive(Default)]
pub struct Publisher {
    /// Whether the list has been as this gateway wants it since the last join.
    has_prevailed: bool,
    /// Whether an apiserver has overwritten it since.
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

pub async fn read(api: &mut Api) -> Result<Current, ApiError> {
    Ok(Current { endpoints: api.get(ENDPOINTS).await?, slice: api.get(SLICE).await? })
}

impl Publisher {
    /// An apiserver's flags change only with a restart, so after yielding there is one try for each join.
    pub fn may_write(&mut self, joins: u64) -> bool {
        if std::mem::replace(&mut self.joins, joins) != joins {
            (self.has_prevailed, self.has_yielded) = (false, false);
        }
        !self.has_yielded
    }

    /// `own` is `None` for a gateway that is withdrawing.
    pub async fn correct(
        &mut self,
        api: &mut Api,
        current: &Current,
        own: Option<SocketAddr>,
        peers: &[SocketAddr],
    ) -> Result<(), ApiError> {
        let listed = in_endpoints(&current.endpoints);
        let is_a_gateway = |address: &SocketAddr| Some(*address) == own || peers.contains(address);
        if self.has_prevailed && is_the_apiservers(&current.endpoints) && !listed.iter().all(is_a_gateway) {
            self.has_yielded = true;
            if !std::mem::replace(&mut self.has_warned, true) {
                tracing::warn!(
                    "an apiserver's own reconciler writes the kubernetes endpoints; leaving them to it. \
                     Run every apiserver with --endpoint-reconciler-type=none"
                );
            }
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
            api.apply(ENDPOINTS, &endpoints(&wanted, &current.endpoints)).await?;
            tracing::info!(endpoints = ?wanted, "published the kubernetes endpoints");
        }
        self.has_prevailed = true;
        if wanted != in_slice(&current.slice).into_iter().collect() {
            api.apply(SLICE, &slice(&wanted, &current.slice)).await?;
        }
        Ok(())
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

fn is_the_apiservers(endpoints: &Value) -> bool {
    let owns_list =
        |entry: &Value| entry["manager"] == "kube-apiserver" && entry["fieldsV1"].get("f:subsets").is_some();
    items(&endpoints["metadata"]["managedFields"]).any(owns_list)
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

fn https_port(ports: &Value) -> Option<u16> {
    let port = items(ports).find(|port| port["name"] == "https").or(ports.get(0))?;
    port["port"].as_u64()?.try_into().ok()
}

fn address(ip: &Value, port: u16) -> Option<SocketAddr> {
    Some((ip.as_str()?.parse::<IpAddr>().ok()?, port).into())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn endpoints(wanted: &Addresses, current: &Value) -> Value {
    let addresses: Vec<_> = wanted.iter().map(|address| json!({"ip": address.ip().to_string()})).collect();
    json!({
        "apiVersion": "v1",
        "kind": "Endpoints",
        // Without the label, the controller-manager would make a second slice of it.
        "metadata": metadata(current, json!({"endpointslice.kubernetes.io/skip-mirror": "true"})),
        "subsets": [{"addresses": addresses, "ports": ports(wanted)}],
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
