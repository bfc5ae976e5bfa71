//! Sorts a request into the classes that the apiserver itself uses.

use std::borrow::Cow;
use std::hash::Hash;
use std::ops::Range;

use http::{HeaderMap, Method, Uri, header};

use super::query::Query;

/// What a request asks for. The path is classified from a decoded copy; the original is forwarded.
#[derive(Clone, Debug)]
pub struct RequestInfo {
    pub verb: Verb,
    pub kind: RequestKind,
    path: Box<str>,
    spans: Option<Spans>,
}

/// The verb that authorisation and audit would name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    Delete,
    DeleteCollection,
    Proxy,
    Other,
}

/// How a request has to be relayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestKind {
    /// An ordinary request, which is answered within the apiserver's request timeout.
    Plain,
    /// A request that stays open as long as either side likes. Its response may come from a pod or a kubelet.
    LongRunning,
    Watch,
    Upgrade,
}

/// The parts of a resource path. A part that the path lacks is the empty string.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resource<'a> {
    pub group: &'a str,
    pub version: &'a str,
    pub namespace: &'a str,
    pub plural: &'a str,
    pub name: &'a str,
    pub subresource: &'a str,
}

#[derive(Clone, Debug, Default)]
struct Spans {
    group: Span,
    version: Span,
    /// The deprecated `watch` or `proxy` segment after the version.
    special: Span,
    namespace: Span,
    plural: Span,
    name: Span,
    subresource: Span,
}

/// A `Uri` is shorter than 64 KiB, and decoding never makes a path longer.
type Span = Range<u16>;

impl RequestInfo {
    pub fn classify(method: &Method, uri: &Uri, headers: &HeaderMap) -> Self {
        let path: Box<str> = match uri.path() {
            escaped if escaped.contains('%') => {
                percent_encoding::percent_decode_str(escaped).decode_utf8_lossy()
            }
            plain => Cow::Borrowed(plain),
        }
        .into();
        let spans = Spans::find(&path);
        let mut call = Self { verb: Verb::Other, kind: RequestKind::Plain, path, spans };
        call.verb = call.verb_of(method, uri);
        call.kind = call.kind_of(method, headers);
        call
    }

    pub fn resource(&self) -> Option<Resource<'_>> {
        self.spans.as_ref().map(|spans| Resource {
            group: self.text(&spans.group),
            version: self.text(&spans.version),
            namespace: self.text(&spans.namespace),
            plural: self.text(&spans.plural),
            name: self.text(&spans.name),
            subresource: self.text(&spans.subresource),
        })
    }

    /// Returns the percent-decoded path.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Whether running the request twice does no harm. A GET that reaches a pod does not count, as it may do
    /// anything.
    pub fn is_read(&self) -> bool {
        matches!(self.verb, Verb::Get | Verb::List | Verb::Watch)
            && matches!(self.kind, RequestKind::Plain | RequestKind::Watch)
    }

    /// Whether this fetches a container's log. Such a request changes nothing, but its response cannot be
    /// resumed midway.
    pub fn is_log(&self) -> bool {
        self.verb == Verb::Get
            && self.kind == RequestKind::LongRunning
            && self.resource().is_some_and(|r| r.subresource == "log")
    }

    /// Whether the response to a plain request may be large, and so must not share a connection with Lease
    /// renewals and watches.
    pub fn may_be_large(&self) -> bool {
        matches!(self.verb, Verb::List | Verb::DeleteCollection)
            || self.path.starts_with("/openapi/")
            || self.path.starts_with("/metrics")
    }

    fn verb_of(&self, method: &Method, uri: &Uri) -> Verb {
        let collection = self.spans.as_ref().is_some_and(|spans| spans.name.is_empty());
        match (self.spans.as_ref().map_or("", |spans| self.text(&spans.special)), method) {
            ("watch", _) => Verb::Watch,
            ("proxy", _) => Verb::Proxy,
            (_, &Method::GET | &Method::HEAD) if !collection => Verb::Get,
            (_, &Method::GET | &Method::HEAD) if Query::of(uri).flag("watch") == Some(true) => Verb::Watch,
            (_, &Method::GET | &Method::HEAD) => Verb::List,
            (_, &Method::POST) => Verb::Create,
            (_, &Method::PUT) => Verb::Update,
            (_, &Method::PATCH) => Verb::Patch,
            (_, &Method::DELETE) if collection => Verb::DeleteCollection,
            (_, &Method::DELETE) => Verb::Delete,
            _ => Verb::Other,
        }
    }

    fn kind_of(&self, method: &Method, headers: &HeaderMap) -> RequestKind {
        let subresource = self.resource().unwrap_or_default().subresource;
        if asks_to_upgrade(headers) {
            RequestKind::Upgrade
        } else if self.verb == Verb::Watch && method == Method::GET {
            RequestKind::Watch
        } else if matches!(self.verb, Verb::Watch | Verb::Proxy)
            || matches!(subresource, "attach" | "exec" | "log" | "portforward" | "proxy")
            || self.path.starts_with("/debug/pprof/")
        {
            RequestKind::LongRunning
        } else {
            RequestKind::Plain
        }
    }

    fn text(&self, span: &Span) -> &str {
        self.path.get(span.start.into()..span.end.into()).unwrap_or("")
    }
}

impl Spans {
    /// Splits a path as the apiserver does: outer slashes are dropped, but `//` and `..` are not cleaned.
    fn find(path: &str) -> Option<Self> {
        // The longest path that matters is apis/g/v/watch/namespaces/ns/plural/name/subresource.
        let mut segments: [(&str, u16); 9] = Default::default();
        let mut count = 0;
        let mut offset = path.len() - path.trim_start_matches('/').len();
        for (slot, segment) in segments.iter_mut().zip(path.trim_matches('/').split('/')) {
            *slot = (segment, offset as u16);
            offset += segment.len() + 1;
            count += 1;
        }
        let span = |&(text, start): &(&str, u16)| start..start + text.len() as u16;

        let mut spans = Self::default();
        let mut rest = match &segments[..count] {
            [("api", _), version, rest @ ..] if !rest.is_empty() => {
                spans.version = span(version);
                rest
            }
            [("apis", _), group, version, rest @ ..] if !rest.is_empty() => {
                (spans.group, spans.version) = (span(group), span(version));
                rest
            }
            _ => return None,
        };
        let proxied = matches!(rest, [("proxy", _), ..]);
        if let [special @ ("watch" | "proxy", _), after @ ..] = rest {
            spans.special = span(special);
            rest = after;
        }
        if let [("namespaces", _), namespace, after @ ..] = rest {
            spans.namespace = span(namespace);
            if !matches!(after, [] | [("status" | "finalize", _), ..]) {
                rest = after;
            }
        }
        spans.plural = span(rest.first()?);
        spans.name = rest.get(1).map(span).unwrap_or_default();
        spans.subresource = rest.get(2).filter(|_| !proxied).map(span).unwrap_or_default();
        Some(spans)
    }
}

impl Resource<'_> {
    /// Returns the path of the resource's API version, at which its discovery document is served.
    pub fn api_path(&self) -> String {
        match self.group {
            "" => format!("/api/{}", self.version),
            group => format!("/apis/{group}/{}", self.version),
        }
    }

    /// Whether this is the Event resource. Events expire in batches that share one `resourceVersion`, and are
    /// not served from a watch cache.
    pub fn is_events(&self) -> bool {
        self.plural == "events" && matches!(self.group, "" | "events.k8s.io")
    }

    /// Whether every apiserver starts this resource's watch cache before it serves. Any other group may
    /// be a custom resource, whose cache starts at its first use.
    pub fn is_built_in(&self) -> bool {
        const DOTTED: [&str; 15] = [
            "admissionregistration",
            "apiextensions",
            "apiregistration",
            "authentication",
            "authorization",
            "certificates",
            "coordination",
            "discovery",
            "events",
            "flowcontrol.apiserver",
            "networking",
            "node",
            "rbac.authorization",
            "scheduling",
            "storage",
        ];
        matches!(self.group, "" | "apps" | "autoscaling" | "batch" | "policy" | "resource.k8s.io")
            || self.group.strip_suffix(".k8s.io").is_some_and(|stem| DOTTED.contains(&stem))
    }
}

impl Verb {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Get => "GET",
            Self::List => "LIST",
            Self::Watch => "WATCH",
            Self::Create => "CREATE",
            Self::Update => "UPDATE",
            Self::Patch => "PATCH",
            Self::Delete => "DELETE",
            Self::DeleteCollection => "DELETECOLLECTION",
            Self::Proxy => "PROXY",
            Self::Other => "OTHER",
        }
    }
}

/// Applies the apiserver's own test for an upgrade: whether any `Connection` header contains "upgrade".
pub fn asks_to_upgrade(headers: &HeaderMap) -> bool {
    let mentions = |line: &[u8]| line.windows(7).any(|word| word.eq_ignore_ascii_case(b"upgrade"));
    headers.get_all(header::CONNECTION).iter().any(|line| mentions(line.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classify(method: &str, target: &str) -> RequestInfo {
        RequestInfo::classify(&method.parse().unwrap(), &target.parse().unwrap(), &HeaderMap::new())
    }

    #[test]
    fn every_spelling_of_a_watch_is_one() {
        for target in [
            "/api/v1/pods?watch=true",
            "/api/v1/pods?watch",
            "/api/v1/pods?watch=",
            "/api/v1/pods?watch=no",
            "/api/v1/pods?%77atch=1",
            "/api/v1/pods?watch=1&watch=0",
            "/api/v1/pods/?watch=1",
            "/api/v1/namespaces?watch=1",
            "/api/v1/watch/pods?watch=false",
            "/api/v1/%77atch/namespaces/a/pods/b",
            "/apis/apps/v1/watch%2Fdeployments",
            "/apis/apps/v1/namespaces/a/deployments?fieldSelector=metadata.name%3Db&watch=1",
        ] {
            assert_eq!(classify("GET", target).kind, RequestKind::Watch, "{target}");
        }
    }

    #[test]
    fn lookalikes_are_not_watches() {
        for (target, verb) in [
            ("/api/v1/pods?watch=0&watch=1", Verb::List),
            ("/api/v1/pods?watch=FaLsE", Verb::List),
            ("/api/v1/pods?watch=1;x", Verb::List),
            ("/api/v1/pods?Watch=1", Verb::List),
            ("/api/v1/namespaces/watch/pods", Verb::List),
            ("/api/v1/namespaces/a?watch=1", Verb::Get),
            ("/api/v1/namespaces/a/pods/watch", Verb::Get),
            ("/api/v1/namespaces/a/pods/b?watch=true", Verb::Get),
            ("/api/v1/namespaces/a/pods/b/proxy/api/v1/pods?watch=1", Verb::Get),
            ("/api/v1/watch", Verb::Get),
            ("/apis/apps/v1?watch=1", Verb::Get),
        ] {
            assert_eq!(classify("GET", target).verb, verb, "{target}");
        }
    }

    #[test]
    fn a_path_is_taken_apart_as_the_apiserver_does() {
        for (target, expected) in [
            (
                "/apis/apps/v1/namespaces/a/deployments/b/scale",
                ["apps", "v1", "a", "deployments", "b", "scale"],
            ),
            ("/api/v1/namespaces/a/finalize", ["", "v1", "a", "namespaces", "a", "finalize"]),
            ("//api/v1/nodes/n%C3%A9/proxy/a/b/c/d/e/f", ["", "v1", "", "nodes", "né", "proxy"]),
            ("/api/v1//pods", ["", "v1", "", "", "pods", ""]),
        ] {
            let call = classify("GET", target);
            let r = call.resource().unwrap();
            assert_eq!([r.group, r.version, r.namespace, r.plural, r.name, r.subresource], expected);
        }
    }

    #[test]
    fn the_longest_path_that_a_uri_can_hold_is_taken_apart_too() {
        // Each of these escapes is invalid UTF-8, which is the case in which decoding saves no bytes.
        let escapes = "%FF".repeat(21_000);
        let path_of = |length: usize| {
            let name = "x".repeat(length - escapes.len() - "/api/v1/nodes//proxy".len());
            format!("/api/v1/nodes/{escapes}{name}/proxy")
        };
        assert!(path_of(u16::MAX.into()).parse::<Uri>().is_err());
        let longest = path_of(usize::from(u16::MAX) - 1);
        let call = classify("GET", &longest);
        assert_eq!((call.path().len(), call.resource().unwrap().subresource), (longest.len(), "proxy"));
    }

    #[test]
    fn calls_that_reach_a_pod_are_never_reads() {
        for subresource in ["exec", "attach", "portforward", "proxy/x"] {
            let call = classify("GET", &format!("/api/v1/namespaces/a/pods/b/{subresource}"));
            assert_eq!((call.kind, call.is_read(), call.is_log()), (RequestKind::LongRunning, false, false));
        }
        assert!(!classify("POST", "/api/v1/watch/pods").is_read());
        assert!(classify("GET", "/api/v1/namespaces/a/pods/b/status").is_read());
    }
}
