//! Which requests the guard may hold, and which it measures.

use http::Uri;

use crate::kube::query::Query;
use crate::kube::request_info::{RequestInfo, RequestKind, Verb};
use crate::kube::watch::selects_one_name;

/// A kind of request that costs little and passes no webhook in a usual cluster. Each has a usual latency of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CheapKind {
    /// A read of one object from etcd.
    Get,
    /// A read of one object from the watch cache.
    CachedGet,
    LeaseRenewal,
    /// The gateway's own `/readyz`, which is all there is on a gateway that only a heavy caller uses.
    Probe,
}

impl CheapKind {
    pub const ALL: [Self; 4] = [Self::Get, Self::CachedGet, Self::LeaseRenewal, Self::Probe];

    pub fn of(info: &RequestInfo, uri: &Uri) -> Option<Self> {
        let resource =
            info.resource().filter(|resource| resource.subresource.is_empty() && resource.is_built_in())?;
        match (info.kind, info.verb, resource.plural) {
            (RequestKind::Plain, Verb::Get, _) => match Query::of(uri).first("resourceVersion") {
                Some(version) if !version.is_empty() => Some(Self::CachedGet),
                _ => Some(Self::Get),
            },
            (RequestKind::Plain, Verb::Update | Verb::Patch, "leases") => Some(Self::LeaseRenewal),
            _ => None,
        }
    }
}

/// Whether an apiserver has to read and encode a collection, as for a list or a watch's initial events.
pub fn is_listing(info: &RequestInfo, uri: &Uri) -> bool {
    // The kind does not matter: any client can add `Connection: Upgrade` to a list.
    let sends_objects = match info.verb {
        Verb::List => true,
        Verb::Watch => Query::of(uri).flag("sendInitialEvents").unwrap_or_else(|| {
            matches!(&*Query::of(uri).first("resourceVersion").unwrap_or_default(), b"" | b"0")
        }),
        _ => false,
    };
    sends_objects && info.resource().is_some_and(|resource| !selects_one_name(uri, &resource))
}

#[cfg(test)]
mod tests {
    use http::{HeaderMap, Method};

    use super::*;

    #[test]
    fn only_whole_collections_are_listings_and_only_single_objects_are_cheap() {
        let lease = "/apis/coordination.k8s.io/v1/namespaces/a/leases/b";
        for (method, target, lists, cheap) in [
            (Method::GET, "/api/v1/pods?limit=500", true, None),
            (Method::GET, "/api/v1/pods?watch=1", true, None),
            (Method::GET, "/api/v1/pods?watch=1&resourceVersion=7&sendInitialEvents=true", true, None),
            (Method::GET, "/api/v1/pods?watch=1&resourceVersion=7", false, None),
            (Method::GET, "/api/v1/pods?watch=1&sendInitialEvents=false", false, None),
            (Method::GET, "/api/v1/nodes?fieldSelector=metadata.name%3Da", false, None),
            (Method::GET, "/api/v1/nodes/a", false, Some(CheapKind::Get)),
            (Method::GET, "/api/v1/nodes/a?resourceVersion=0", false, Some(CheapKind::CachedGet)),
            (Method::GET, "/apis/metrics.k8s.io/v1beta1/nodes/a", false, None),
            (Method::PUT, lease, false, Some(CheapKind::LeaseRenewal)),
            (Method::PATCH, "/api/v1/nodes/a/status", false, None),
            (Method::DELETE, "/api/v1/pods", false, None),
        ] {
            let uri = target.parse().unwrap();
            let info = RequestInfo::classify(&method, &uri, &HeaderMap::new());
            assert_eq!((is_listing(&info, &uri), CheapKind::of(&info, &uri)), (lists, cheap), "{target}");
        }
    }
}
