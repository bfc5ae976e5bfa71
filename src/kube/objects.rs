//! The Kubernetes objects that the gateway reads and writes for itself, with only the fields that it uses.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize};

#[derive(Debug, Deserialize)]
#[serde(bound = "T: Deserialize<'de>")]
pub struct List<T> {
    #[serde(default)]
    pub metadata: ObjectMeta,
    #[serde(default, deserialize_with = "null_as_empty")]
    pub items: Vec<T>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectMeta {
    pub name: String,
    #[serde(skip_serializing)]
    pub uid: String,
    /// If a write sets this, it succeeds only if the object has not changed since that version.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub resource_version: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    #[serde(skip_serializing)]
    pub managed_fields: Vec<ManagedFields>,
}

/// The top-level fields that one field manager owns.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ManagedFields {
    pub manager: String,
    pub fields_v1: BTreeMap<String, IgnoredAny>,
}

/// Any object, of which only the metadata is read.
#[derive(Debug, Deserialize)]
pub struct PartialObject {
    pub metadata: ObjectMeta,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct ConfigMap {
    pub metadata: ObjectMeta,
    pub data: BTreeMap<String, String>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Lease {
    pub metadata: ObjectMeta,
    #[serde(skip_deserializing)]
    pub spec: LeaseSpec,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LeaseSpec {
    pub holder_identity: String,
    pub lease_duration_seconds: u64,
    pub renew_time: String,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Endpoints {
    pub metadata: ObjectMeta,
    pub subsets: Vec<EndpointSubset>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct EndpointSubset {
    pub addresses: Vec<EndpointAddress>,
    pub ports: Vec<EndpointPort>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct EndpointAddress {
    pub ip: String,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct EndpointPort {
    pub name: String,
    pub protocol: String,
    pub port: Option<u16>,
}

/// An EndpointSlice. Its empty fields are not serialised, so that a server-side apply can own a label and
/// nothing else.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EndpointSlice {
    pub metadata: ObjectMeta,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub address_type: String,
    #[serde(deserialize_with = "null_as_empty", skip_serializing_if = "Vec::is_empty")]
    pub endpoints: Vec<SliceEndpoint>,
    #[serde(deserialize_with = "null_as_empty", skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<EndpointPort>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct SliceEndpoint {
    pub addresses: Vec<String>,
    pub conditions: EndpointConditions,
}

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct EndpointConditions {
    pub ready: Option<bool>,
}

/// An object that can be written with server-side apply.
pub trait ServerSideApply: Serialize {
    const API_VERSION: &str;
    const KIND: &str;
}

impl ServerSideApply for Lease {
    const API_VERSION: &str = "coordination.k8s.io/v1";
    const KIND: &str = "Lease";
}

impl ServerSideApply for ConfigMap {
    const API_VERSION: &str = "v1";
    const KIND: &str = "ConfigMap";
}

impl ServerSideApply for Endpoints {
    const API_VERSION: &str = "v1";
    const KIND: &str = "Endpoints";
}

impl ServerSideApply for EndpointSlice {
    const API_VERSION: &str = "discovery.k8s.io/v1";
    const KIND: &str = "EndpointSlice";
}

impl Endpoints {
    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.subsets.iter().flat_map(|subset| {
            subset.addresses.iter().filter_map(|entry| socket_address(&entry.ip, &subset.ports))
        })
    }
}

impl EndpointSlice {
    /// Returns the addresses of the ready endpoints. An endpoint with no `ready` condition counts as ready.
    pub fn ready_addresses(&self) -> impl Iterator<Item = SocketAddr> {
        let ready = self.endpoints.iter().filter(|endpoint| endpoint.conditions.ready != Some(false));
        ready.filter_map(|endpoint| socket_address(endpoint.addresses.first()?, &self.ports))
    }
}

/// Combines `ip` with the port named `https`, or else with the first port.
fn socket_address(ip: &str, ports: &[EndpointPort]) -> Option<SocketAddr> {
    let port = ports.iter().find(|port| port.name == "https").or(ports.first())?.port?;
    Some(SocketAddr::new(ip.parse().ok()?, port))
}

/// Deserialises `null` as an empty list, because Go writes some empty lists that way.
pub fn null_as_empty<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_gives_its_ready_addresses_on_the_https_port() {
        let text = r#"{"items":[{"endpoints":null,"ports":null},{"ports":[{"name":"a","port":1},{"name":"https","port":2}],
            "endpoints":[{"addresses":["10.0.0.1"]},{"addresses":["10.0.0.2"],"conditions":{"ready":false}},{"addresses":["a.example"]}]}]}"#;
        let slices: List<EndpointSlice> = serde_json::from_str(text).unwrap();
        let addresses: Vec<_> = slices.items.iter().flat_map(EndpointSlice::ready_addresses).collect();
        assert_eq!(addresses, ["10.0.0.1:2".parse().unwrap()]);
    }
}
