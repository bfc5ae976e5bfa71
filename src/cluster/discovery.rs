//! Finds backends in DNS or in EndpointSlices.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::api_client::ApiClient;
use super::membership::Cluster;
use crate::config::{BackendConfig, DiscoverySource, Endpoint};
use crate::kube::objects::{EndpointSlice, List};

/// Keeps the cluster's list of discovered backends up to date. It runs until it is dropped.
pub async fn keep_discovering(cluster: &Cluster) {
    let (mut snapshot, mut source) = (cluster.snapshot(), None);
    let (mut api, mut found) = (ApiClient::new(snapshot.clone()), BTreeSet::new());
    let mut error = None;
    loop {
        let discovery = snapshot.borrow_and_update().config.discovery.clone();
        // When the discovery source changes, the addresses from the old source no longer apply.
        if std::mem::replace(&mut source, discovery.as_ref().map(|discovery| discovery.source.clone()))
            != source
        {
            found.clear();
        }
        let Some(discovery) = discovery else {
            cluster.set_discovered(Vec::new());
            let _ = snapshot.changed().await;
            continue;
        };
        // The answer is `None` after a failure that the API client has logged.
        let answer = match &discovery.source {
            DiscoverySource::Dns(name) => Some(resolve(name).await),
            DiscoverySource::Slices { namespace, service } => {
                let listed = api
                    .get(&slices_path(namespace, service))
                    .await
                    .map(|list| list.as_ref().map(ready_addresses).unwrap_or_default());
                api.log_outcome(listed.as_ref().err());
                listed.ok().map(Ok)
            }
        };
        match answer {
            Some(Ok(addresses)) if !addresses.is_empty() => (found, error) = (addresses, None),
            None => {}
            Some(other) => {
                let reason = other.err().unwrap_or("the answer is empty".into());
                if error.replace(reason.clone()).as_ref() != Some(&reason) {
                    tracing::warn!(
                        cluster = api.config().name(),
                        reason = reason.as_str(),
                        "discovery found no backend; the last good list stays in use"
                    );
                }
            }
        }
        let backend = |address: &SocketAddr| BackendConfig {
            endpoint: (*address).into(),
            server_name: discovery.server_name.clone(),
        };
        let next = Instant::now()
            + if found.is_empty() {
                discovery.interval.min(FIRST_INTERVAL)
            } else {
                snapshot.borrow().pace(discovery.interval)
            };
        let was_idle = snapshot.borrow().is_idle;
        // Whether the static backends are needed depends on the health of the discovered ones. So the list is set again
        // after every new snapshot, without waiting for the next lookup.
        loop {
            cluster.set_discovered(found.iter().map(backend).collect());
            if !matches!(timeout_at(next, snapshot.changed()).await, Ok(Ok(())))
                || was_idle && !snapshot.borrow().is_idle
                || snapshot.borrow().config.discovery.as_ref() != Some(&discovery)
            {
                break;
            }
        }
    }
}

pub async fn resolve(name: &Endpoint) -> Result<BTreeSet<SocketAddr>, String> {
    match tokio::time::timeout(
        Duration::from_secs(10),
        tokio::net::lookup_host((name.host.as_str(), name.port)),
    )
    .await
    {
        Ok(Ok(addresses)) => Ok(addresses.collect()),
        Ok(Err(error)) => Err(format!("{}: {error}", name.host)),
        Err(_) => Err(format!("{}: the resolver does not answer", name.host)),
    }
}

pub fn slices_path(namespace: &str, service: &str) -> String {
    let selector = format!("labelSelector=kubernetes.io%2Fservice-name%3D{service}");
    format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices?{selector}")
}

/// Returns the ready addresses in a list of EndpointSlices.
pub fn ready_addresses(list: &List<EndpointSlice>) -> BTreeSet<SocketAddr> {
    list.items.iter().flat_map(EndpointSlice::ready_addresses).collect()
}

const FIRST_INTERVAL: Duration = Duration::from_secs(1);
