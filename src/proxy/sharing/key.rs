//! Which requests may be shared, and which of those have the same answer.

use http::{HeaderMap, HeaderName, Method, Uri, header};

use crate::auth::is_impersonation_header;
use crate::balance::BackendId;
use crate::config::Pattern;
use crate::kube::query::Query;
use crate::kube::request_info::{RequestInfo, RequestKind, Resource, Verb};
use crate::kube::version::Release;
use crate::kube::watch::{Start, WatchRequest, selects_one_name};
use crate::policy::fits;

/// All that shapes the answer to a list or a watch-list.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ListKey {
    pub request: ListRequest,
    /// Releases differ in the fields of their objects.
    pub release: Option<Release>,
    /// The name of the rule that routes the request.
    pub route: Option<Box<str>>,
    /// The backend whose cache has to answer, because the client might see an older state in another's.
    pub source: Option<BackendId>,
}

/// The part of a `ListKey` that the client has written. It is compared as text, so two requests that an apiserver would
/// read differently are never taken for the same.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ListRequest {
    pub kind: ListKind,
    path: Box<str>,
    /// The parameters in order of name, without the timeouts.
    parameters: Vec<Box<str>>,
    accept: Box<str>,
    accept_encoding: Box<str>,
    /// An apiserver indents JSON for some user agents.
    is_indented: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ListKind {
    List,
    WatchList,
}

impl ListRequest {
    /// Returns `None` for a request that must not be shared. `resources` is `sharedLists.resources`.
    pub fn parse(
        method: &Method,
        info: &RequestInfo,
        uri: &Uri,
        headers: &HeaderMap,
        resources: &[Pattern<String>],
    ) -> Option<Self> {
        let (kind, known) = match (info.kind, info.verb) {
            (RequestKind::Plain, Verb::List) => (ListKind::List, LIST_PARAMETERS),
            (RequestKind::Watch, _) if WatchRequest::parse(uri, headers).start == Start::WatchList => {
                (ListKind::WatchList, WATCH_LIST_PARAMETERS)
            }
            _ => return None,
        };
        let resource = info.resource()?;
        let (accept, accept_encoding) =
            (only_value(headers, header::ACCEPT)?, only_value(headers, header::ACCEPT_ENCODING)?);
        let length = uri.path_and_query()?.as_str().len() + accept.len() + accept_encoding.len();
        let is_shareable = method == Method::GET
            && length <= MAX_LENGTH
            && is_listed(&resource, resources)
            && !selects_one_name(uri, &resource)
            && accept.split(',').all(is_known_media_type)
            && !headers.keys().any(is_impersonation_header);
        let parameters = is_shareable.then(|| parameters(uri, known))??;
        let agent = headers.get(header::USER_AGENT).map_or(&[][..], |agent| agent.as_bytes());
        Some(Self {
            kind,
            path: uri.path().into(),
            parameters,
            accept: accept.into(),
            accept_encoding: accept_encoding.into(),
            is_indented: ["curl", "Wget", "Mozilla/5.0"]
                .iter()
                .any(|name| agent.starts_with(name.as_bytes())),
        })
    }

    /// Whether the apiserver may answer from its watch cache as that stands, without asking etcd.
    pub fn is_cached_read(&self) -> bool {
        self.has("resourceVersion")
    }

    pub fn has_selector(&self) -> bool {
        self.has("labelSelector") || self.has("fieldSelector")
    }

    fn has(&self, name: &str) -> bool {
        let mut pairs = self.parameters.iter().filter_map(|pair| pair.split_once('='));
        pairs.any(|(other, value)| other == name && !value.is_empty())
    }
}

/// Secrets have to be named, so that no wildcard can take them in by mistake.
fn is_listed(resource: &Resource<'_>, patterns: &[Pattern<String>]) -> bool {
    let is_secret = (resource.group, resource.plural) == ("", "secrets");
    let names_secrets = || patterns.iter().any(|pattern| !pattern.negated && pattern.value == "secrets");
    let with_group = [resource.plural, resource.group].join(".");
    fits(patterns, [resource.plural, with_group.trim_end_matches('.')]) && (!is_secret || names_secrets())
}

/// Returns the empty string for a header that is absent, and `None` for one that is repeated or is not text.
fn only_value(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    let mut values = headers.get_all(name).iter();
    let first = values.next().map_or(Some(""), |value| value.to_str().ok());
    first.filter(|_| values.next().is_none())
}

/// A Table is not among these, because its ages depend on the time at which it was made.
fn is_known_media_type(media_type: &str) -> bool {
    let mut parts = media_type.split(';').map(str::trim);
    let is_known_parameter = |parameter: &str| {
        matches!(
            parameter.split_once('='),
            Some(
                ("as", "PartialObjectMetadata" | "PartialObjectMetadataList")
                    | ("g", "meta.k8s.io")
                    | ("v", "v1" | "v1beta1")
                    | ("stream", "watch")
                    | ("q", _)
            )
        )
    };
    matches!(
        parts.next(),
        Some("" | "*/*" | "application/*" | "application/json" | "application/vnd.kubernetes.protobuf")
    ) && parts.all(is_known_parameter)
}

/// Returns `None` if a parameter is unknown or repeated, or if Go would drop it.
fn parameters(uri: &Uri, known: &[&str]) -> Option<Vec<Box<str>>> {
    let mut pairs: Vec<(&str, &str)> = Vec::new();
    for pair in Query::of(uri).pairs() {
        let (name, _) = pair.split_once('=')?;
        let is_known = known.contains(&name) || COMMON_PARAMETERS.contains(&name);
        if !is_known || Query::is_dropped(pair) || pairs.iter().any(|(other, _)| *other == name) {
            return None;
        }
        pairs.push((name, pair));
    }
    pairs.retain(|(name, _)| !matches!(*name, "timeout" | "timeoutSeconds"));
    pairs.sort_unstable();
    Some(pairs.into_iter().map(|(_, pair)| pair.into()).collect())
}

const COMMON_PARAMETERS: &[&str] = &[
    "allowWatchBookmarks",
    "fieldSelector",
    "labelSelector",
    "pretty",
    "resourceVersion",
    "resourceVersionMatch",
    "timeout",
    "timeoutSeconds",
    "watch",
];
const LIST_PARAMETERS: &[&str] = &["continue", "limit"];
const WATCH_LIST_PARAMETERS: &[&str] = &["sendInitialEvents"];
/// The limit on a request's path, query, `Accept` and `Accept-Encoding` together. A longer request is not shared.
const MAX_LENGTH: usize = 16 * 1024;

#[cfg(test)]
mod tests {
    use super::*;

    const PODS: &str = "/api/v1/pods";
    const WATCH_LIST: &str = "/api/v1/pods?watch=true&sendInitialEvents=true&allowWatchBookmarks=true";

    fn parse(target: &str, headers: &[(&str, &str)], resources: &[&str]) -> Option<ListRequest> {
        let request = headers
            .iter()
            .fold(http::Request::get(target), |request, (name, value)| request.header(*name, *value));
        let (head, ()) = request.body(()).unwrap().into_parts();
        let pattern = Pattern::parser(|text| Ok(text.to_owned()));
        let resources: Vec<_> = resources.iter().map(|text| pattern(text).unwrap()).collect();
        let info = RequestInfo::classify(&head.method, &head.uri, &head.headers);
        ListRequest::parse(&head.method, &info, &head.uri, &head.headers, &resources)
    }

    #[test]
    fn only_a_request_that_is_understood_in_full_is_shared() {
        let long = format!("{PODS}?labelSelector={}", "a".repeat(MAX_LENGTH));
        let metadata =
            "application/vnd.kubernetes.protobuf;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1, */*";
        for (target, headers, is_shared) in [
            (PODS, &[][..], true),
            (PODS, &[("accept", metadata)], true),
            ("/api/v1/pods?limit=500&continue=a&labelSelector=a%3Db&timeout=5s", &[], true),
            (WATCH_LIST, &[], true),
            ("/api/v1/pods?watch=true", &[], false),
            ("/api/v1/pods?watch=true&sendInitialEvents=true", &[], false),
            ("/api/v1/pods?shardSelector=a", &[], false),
            ("/api/v1/pods?limit=1&limit=2", &[], false),
            ("/api/v1/pods?%6cimit=1", &[], false),
            ("/api/v1/pods?limit", &[], false),
            ("/api/v1/pods?labelSelector=a;b", &[], false),
            ("/api/v1/pods?labelSelector=%zz", &[], false),
            ("/api/v1/pods?fieldSelector=metadata.name%3Da", &[], false),
            ("/api/v1/namespaces/a/pods/b", &[], false),
            ("/apis", &[], false),
            (&long, &[], false),
            (PODS, &[("accept", "application/json;as=Table;g=meta.k8s.io;v=v1,application/json")], false),
            (PODS, &[("accept", "application/cbor,application/json")], false),
            (PODS, &[("accept", "application/json"), ("accept", "application/yaml")], false),
            (PODS, &[("impersonate-user", "a")], false),
            (PODS, &[("connection", "upgrade")], false),
        ] {
            assert_eq!(parse(target, headers, &[]).is_some(), is_shared, "{target} {headers:?}");
        }
    }

    #[test]
    fn requests_are_the_same_only_if_their_answers_are() {
        let first = parse("/api/v1/pods?limit=5&labelSelector=a", &[("user-agent", "kubelet")], &[]).unwrap();
        for (target, headers, is_same) in [
            ("/api/v1/pods?labelSelector=a&limit=5&timeout=9s&timeoutSeconds=9", &[][..], true),
            ("/api/v1/pods?limit=5&labelSelector=a", &[("user-agent", "curl/8")], false),
            ("/api/v1/pods?limit=5&labelSelector=a", &[("accept-encoding", "gzip")], false),
            ("/api/v1/pods?limit=5&labelSelector=a", &[("accept", "application/json")], false),
            ("/api/v1/pods?limit=5&labelSelector=b", &[], false),
            ("/api/v1/pods?limit=6&labelSelector=a", &[], false),
            ("/api/v1/pods?limit=5&labelSelector=a&resourceVersion=0", &[], false),
            ("/api/v1/namespaces/a/pods?limit=5&labelSelector=a", &[], false),
        ] {
            assert_eq!(parse(target, headers, &[]).unwrap() == first, is_same, "{target} {headers:?}");
        }
    }

    #[test]
    fn secrets_are_shared_only_if_they_are_named() {
        let targets = [PODS, "/api/v1/secrets", "/api/v1/%73ecrets", "/apis/apps/v1/deployments"];
        for (resources, expected) in [
            (&[][..], [true, false, false, true]),
            (&["*"], [true, false, false, true]),
            (&["sec*"], [false, false, false, false]),
            (&["*", "secrets"], [true, true, true, true]),
            (&["!pods"], [false, false, false, true]),
            (&["deployments"], [false, false, false, true]),
            (&["*.apps"], [false, false, false, true]),
            (&["deployments.example.com", "pods"], [true, false, false, false]),
        ] {
            assert_eq!(
                targets.map(|target| parse(target, &[], resources).is_some()),
                expected,
                "{resources:?}"
            );
        }
    }
}
