//! Keeps the gateways listed as the endpoints of `default/kubernetes`.
//!
//! Each gateway adds only itself, and removes only addresses that no live Lease claims. Two gateways
//! that disagree for a moment therefore never undo each other's writes.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

use crate::cluster::{ApiClient, ApiError, FIELD_MANAGER};
use crate::kube::objects::{
    EndpointAddress, EndpointConditions, EndpointPort, EndpointSlice, EndpointSubset, Endpoints, ObjectMeta,
    SliceEndpoint,
};

#[derive(Default)]
pub struct EndpointPublisher {
    /// The state of the EndpointSlice when the wait for an apiserver's reconciler began, and the time when it began.
    mark: Option<(Mark, Instant)>,
    /// Whether an apiserver's reconciler has been detected since a backend last joined. If so, the list is
    /// left to it.
    has_yielded: bool,
    joins: u64,
    /// Like `has_yielded`, but this lasts until the gateways have the list again.
    is_displaced: bool,
    has_warned_of_port: bool,
}

/// A state of the EndpointSlice that an apiserver's endpoint reconciler would change if it were running.
#[derive(PartialEq, Eq)]
enum Mark {
    NoSlice,
    Label(String),
}

pub struct Current {
    /// The Endpoints object, or an empty one if it does not exist.
    endpoints: Endpoints,
    slice: Option<EndpointSlice>,
}

type Addresses = BTreeSet<SocketAddr>;

const ENDPOINTS: &str = "/api/v1/namespaces/default/endpoints/kubernetes";
const SLICE: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes";

const MARK: &str = "evenkeel/mark";
/// The field manager for the `MARK` label. It is a separate one, so that applying the label touches no other field.
const MARK_MANAGER: &str = "evenkeel-mark";
/// How long to wait for an apiserver's endpoint reconciler to act. It runs every 10 s.
const RECONCILER_ROUND: Duration = Duration::from_secs(15);

pub async fn read(api: &mut ApiClient) -> Result<Current, ApiError> {
    Ok(Current { endpoints: api.get(ENDPOINTS).await?.unwrap_or_default(), slice: api.get(SLICE).await? })
}

impl EndpointPublisher {
    /// Takes the snapshot's join count, and restarts the test for a reconciler if a backend has joined. An
    /// apiserver's flags change only with a restart, so one test for each join is enough.
    pub fn note_joins(&mut self, joins: u64) {
        if std::mem::replace(&mut self.joins, joins) != joins {
            (self.mark, self.has_yielded) = (None, false);
        }
    }

    /// Whether an apiserver's reconciler has the list that this gateway wants to be in.
    pub fn is_displaced(&self) -> bool {
        self.is_displaced
    }

    /// Updates the Endpoints object and the EndpointSlice. `own` is this gateway's address, or `None` if it
    /// is withdrawing.
    pub async fn reconcile(
        &mut self,
        api: &mut ApiClient,
        current: &Current,
        own: Option<SocketAddr>,
        peers: &[SocketAddr],
    ) -> Result<(), ApiError> {
        let (listed, slice): (Addresses, _) =
            (current.endpoints.addresses().collect(), current.slice.as_ref());
        // An empty list serves nobody, so it is taken over at once, whoever manages it.
        if is_managed_by_gateway(&current.endpoints) || listed.is_empty() {
            self.mark = None;
        } else if own.is_none() || self.has_yielded || !self.is_unattended(api, slice).await? {
            return Ok(());
        }
        self.is_displaced = false;
        let wanted = wanted(&listed, own, peers);
        if own.is_some_and(|own| !wanted.contains(&own))
            && !std::mem::replace(&mut self.has_warned_of_port, true)
        {
            tracing::warn!(
                cluster = api.config().name(),
                "not published: all gateways have to advertise the same port and address family"
            );
        }
        if wanted.is_empty() {
            return Ok(());
        }
        if wanted != listed {
            api.apply(ENDPOINTS, FIELD_MANAGER, &endpoints(&wanted, &current.endpoints)).await?;
            tracing::info!(cluster = api.config().name(), endpoints = ?wanted, "published the kubernetes endpoints");
        }
        if wanted != slice.into_iter().flat_map(EndpointSlice::ready_addresses).collect() {
            api.apply(SLICE, FIELD_MANAGER, &endpoint_slice(&wanted, slice)).await?;
        } else if slice.is_some_and(|slice| slice.metadata.labels.contains_key(MARK)) {
            api.apply(SLICE, MARK_MANAGER, &with_only_labels(slice, &[])).await?;
        }
        Ok(())
    }

    /// Whether no apiserver's reconciler is running. The test is to add a label that a reconciler would
    /// remove, and to see whether the label is still there after `RECONCILER_ROUND`.
    async fn is_unattended(
        &mut self,
        api: &mut ApiClient,
        slice: Option<&EndpointSlice>,
    ) -> Result<bool, ApiError> {
        let seen = match slice {
            None => Some(Mark::NoSlice),
            Some(slice) => slice.metadata.labels.get(MARK).cloned().map(Mark::Label),
        };
        match (&self.mark, seen) {
            (Some((mark, since)), Some(seen)) if *mark == seen => {
                return Ok(since.elapsed() >= RECONCILER_ROUND);
            }
            // No wait has begun, and the slice is missing or carries a label that a peer may have left. Start
            // waiting.
            (None, Some(seen)) => self.mark = Some((seen, Instant::now())),
            (None | Some((Mark::NoSlice, _)), _) => {
                let label = fastrand::u32(..).to_string();
                api.apply(SLICE, MARK_MANAGER, &with_only_labels(slice, &[(MARK, &label)])).await?;
                self.mark = Some((Mark::Label(label), Instant::now()));
            }
            (Some(_), _) => {
                self.has_yielded = true;
                if !std::mem::replace(&mut self.is_displaced, true) {
                    tracing::error!(
                        cluster = api.config().name(),
                        "an apiserver's own reconciler writes the kubernetes endpoints, so pods bypass the gateways. \
                         Run every apiserver with --endpoint-reconciler-type=none; kubeadm upgrade removes that flag \
                         unless it is in the ConfigMap kubeadm-config"
                    );
                }
            }
        }
        Ok(false)
    }
}

/// Returns the addresses that should be listed. An empty result means that the list is to be left as it is,
/// because an endpoint that may come back is better than none.
fn wanted(listed: &Addresses, own: Option<SocketAddr>, peers: &[SocketAddr]) -> Addresses {
    let mut wanted: Addresses = listed.iter().filter(|address| peers.contains(address)).copied().collect();
    // An EndpointSlice has only one port and one address family.
    let fits = |own: &SocketAddr| {
        wanted.iter().all(|peer| (peer.port(), peer.is_ipv4()) == (own.port(), own.is_ipv4()))
    };
    wanted.extend(own.filter(fits));
    wanted
}

/// Whether a gateway wrote the list last. Whoever changes the list becomes its field manager.
fn is_managed_by_gateway(endpoints: &Endpoints) -> bool {
    let mut writers = endpoints.metadata.managed_fields.iter();
    writers.any(|writer| writer.manager == FIELD_MANAGER && writer.fields_v1.contains_key("f:subsets"))
}

fn endpoints(wanted: &Addresses, current: &Endpoints) -> Endpoints {
    let addresses: Vec<_> = wanted.iter().collect();
    // An apiserver's reconciler that finds one subset restores its own addresses but keeps the gateways'
    // port, which would cut every pod off. If it finds two subsets, it rewrites everything. So there are
    // always two, and a single address is listed in both.
    let (first, rest) = addresses.split_at(addresses.len().min(1));
    let subsets = [first, if rest.is_empty() { first } else { rest }].map(|addresses| EndpointSubset {
        addresses: addresses.iter().map(|address| EndpointAddress { ip: address.ip().to_string() }).collect(),
        ports: ports(wanted),
    });
    // Without this label, the controller-manager would mirror the object into a second EndpointSlice.
    let labels = [("endpointslice.kubernetes.io/skip-mirror", "true")];
    Endpoints { metadata: metadata(Some(&current.metadata), &labels), subsets: subsets.into() }
}

fn endpoint_slice(wanted: &Addresses, current: Option<&EndpointSlice>) -> EndpointSlice {
    let endpoint = |address: &SocketAddr| SliceEndpoint {
        addresses: vec![address.ip().to_string()],
        conditions: EndpointConditions { ready: Some(true) },
    };
    EndpointSlice {
        address_type: if wanted.iter().all(SocketAddr::is_ipv4) { "IPv4" } else { "IPv6" }.into(),
        endpoints: wanted.iter().map(endpoint).collect(),
        ports: ports(wanted),
        ..with_only_labels(current, &[("kubernetes.io/service-name", "kubernetes")])
    }
}

fn with_only_labels(current: Option<&EndpointSlice>, labels: &[(&str, &str)]) -> EndpointSlice {
    EndpointSlice {
        metadata: metadata(current.map(|slice| &slice.metadata), labels),
        ..EndpointSlice::default()
    }
}

fn metadata(current: Option<&ObjectMeta>, labels: &[(&str, &str)]) -> ObjectMeta {
    ObjectMeta {
        name: "kubernetes".into(),
        labels: labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
        resource_version: current.map(|current| current.resource_version.clone()).unwrap_or_default(),
        ..ObjectMeta::default()
    }
}

fn ports(wanted: &Addresses) -> Vec<EndpointPort> {
    vec![EndpointPort {
        name: "https".into(),
        protocol: "TCP".into(),
        port: wanted.first().map(SocketAddr::port),
    }]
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
