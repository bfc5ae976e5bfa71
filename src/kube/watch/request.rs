//! What a watch request asks for, and the requests that the gateway derives from it.

use std::num::NonZeroU32;
use std::time::Duration;

use http::{HeaderMap, Uri, header};

use crate::kube::query::Query;
use crate::kube::request_info::Resource;
use crate::kube::version::ResourceVersion;

#[derive(Clone, Copy, Debug)]
pub struct WatchRequest {
    pub start: Start,
    /// Whether the client wants bookmarks.
    pub bookmarks: bool,
    timeout_seconds: Option<NonZeroU32>,
    /// Whether the response may be a Table. Its column definitions come with the first event, even if that is
    /// a bookmark.
    pub table: bool,
    /// Whether the request has a `shardSelector`.
    pub is_sharded: bool,
    /// Whether the gateway can parse every media type that the client accepts, and so can filter bookmarks out.
    filterable: bool,
}

/// Where in history a watch begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// The watch begins with the events after this version.
    After(ResourceVersion),
    /// The watch begins with an `ADDED` event for each object. These are not ordered by version, and nothing
    /// marks their end.
    InitialEvents,
    /// The watch begins as `InitialEvents` does, but a bookmark marks the end of the initial events.
    WatchList,
    /// The watch begins with the next event, at a version that the client is not told.
    Live,
    /// The watch begins at a version that is not a plain number, which the gateway cannot compare.
    Opaque,
}

/// How many objects a watch can match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Collection,
    /// The watch matches one name in any namespace, which is one object if the resource is cluster-scoped.
    Name,
    NamespacedName,
}

impl WatchRequest {
    /// A watch from this version begins with the objects that the backend's watch cache currently holds.
    pub const ANY_VERSION: ResourceVersion = ResourceVersion(0);

    pub fn parse(uri: &Uri, headers: &HeaderMap) -> Self {
        let query = Query::of(uri);
        let bookmarks = query.flag("allowWatchBookmarks") == Some(true);
        let text = query.first("resourceVersion").unwrap_or_default();
        let start = match (query.flag("sendInitialEvents"), ResourceVersion::parse(&text)) {
            (Some(true), _) if bookmarks => Start::WatchList,
            (Some(true), _) => Start::InitialEvents,
            (_, Some(version)) => Start::After(version),
            _ if !matches!(&*text, b"" | b"0") => Start::Opaque,
            (Some(false), None) => Start::Live,
            (None, None) => Start::InitialEvents,
        };
        let seconds =
            query.first("timeoutSeconds").and_then(|text| str::from_utf8(&text).ok()?.parse::<u64>().ok());
        let timeout_seconds = seconds.and_then(|s| NonZeroU32::new(s.min(MAX_TIMEOUT_SECONDS) as u32));

        let accepted = || {
            headers.get_all(header::ACCEPT).iter().flat_map(|line| line.to_str().unwrap_or("?").split(','))
        };
        let table = accepted().any(|media| media.contains("Table"));
        let parsed = |media: &str| {
            let essence = media.split(';').next().unwrap_or("").trim();
            matches!(
                essence,
                "" | "*/*" | "application/*" | "application/json" | "application/vnd.kubernetes.protobuf"
            )
        };
        Self {
            start,
            bookmarks,
            timeout_seconds,
            table,
            is_sharded: query.first("shardSelector").is_some_and(|selector| !selector.is_empty()),
            filterable: accepted().all(parsed),
        }
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.timeout_seconds.map(|seconds| Duration::from_secs(seconds.get().into()))
    }

    /// Bookmarks make no difference here, because the gateway adds them where the client has not asked.
    pub fn is_watch_list(uri: &Uri) -> bool {
        Query::of(uri).flag("sendInitialEvents") == Some(true)
    }

    /// Whether this is a watch-list whose initial events can be as large as any list.
    pub fn lists_a_collection(uri: &Uri, resource: &Resource<'_>) -> bool {
        Self::is_watch_list(uri) && !selects_one_name(uri, resource)
    }

    pub fn scope(&self, uri: &Uri, resource: &Resource<'_>) -> Scope {
        match (selects_one_name(uri, resource), resource.namespace) {
            (false, _) => Scope::Collection,
            // A Table's rows need not show their namespace.
            (true, "") if self.table => Scope::Collection,
            (true, "") => Scope::Name,
            (true, _) => Scope::NamespacedName,
        }
    }

    /// Returns the path and query for the first attempt, with bookmarks turned on, or `None` if the client's
    /// own are to be used. Bookmarks keep a quiet watch's cursor fresh, and from 1.34 one of them marks the
    /// end of the initial events.
    pub fn first_target(&self, uri: &Uri) -> Option<String> {
        (self.filterable && !self.bookmarks && self.start != Start::Opaque)
            .then(|| rewrite(uri.path(), uri, &["allowWatchBookmarks"], "allowWatchBookmarks=true"))
    }

    /// Returns the path and query that repeat the watch from its original start, for a client that has been
    /// sent nothing.
    pub fn repeat_target(&self, uri: &Uri, time_left: Duration, adds_bookmarks: bool) -> String {
        let bookmarks = if self.bookmarks || adds_bookmarks { "&allowWatchBookmarks=true" } else { "" };
        let added = format!("timeoutSeconds={}{bookmarks}", self.seconds_left(time_left));
        rewrite(uri.path(), uri, &["timeoutSeconds", "allowWatchBookmarks"], &added)
    }

    /// Returns the path and query of a short watch from the oldest possible version. A watch cache refuses it
    /// with an error that names the oldest version that it can serve (see `Status::floor`).
    pub fn floor_target(uri: &Uri) -> String {
        from_cursor(uri, ResourceVersion(1), false, 1)
    }

    /// Returns the path and query that resume the watch after `cursor`.
    pub fn resume_target(&self, uri: &Uri, cursor: ResourceVersion, time_left: Duration) -> String {
        from_cursor(uri, cursor, self.bookmarks || self.filterable, self.seconds_left(time_left))
    }

    /// Returns the `timeoutSeconds` for a new attempt. If the client has set no timeout it is 0, which again
    /// leaves the choice to the apiserver's `--min-request-timeout`.
    fn seconds_left(&self, time_left: Duration) -> u64 {
        if self.timeout_seconds.is_some() { time_left.as_secs() + 1 } else { 0 }
    }

    /// Returns the path and query of a short watch that yields a current bookmark. The apiserver sends a
    /// bookmark 2 s before a watch's timeout, so 3 s is the shortest timeout that gets one.
    pub fn refresh_target(uri: &Uri, cursor: ResourceVersion) -> String {
        from_cursor(uri, cursor, true, 3)
    }

    /// Returns the path and query of a consistent one-item list of the objects that the watch covers. It
    /// keeps the selectors, because a user's permissions may depend on them.
    pub fn list_target(uri: &Uri, resource: &Resource<'_>) -> String {
        let (path, by_name) = collection(resource);
        rewrite(&path, uri, POSITION, &format!("{by_name}limit=1"))
    }

    /// Returns the path and query of the same list with one item. The version is left out, because a watch cache ignores
    /// `limit` at version 0, and any other version would turn into an exact one.
    pub fn one_item_target(uri: &Uri) -> String {
        rewrite(uri.path(), uri, &["resourceVersion", "resourceVersionMatch", "limit"], "limit=1")
    }

    /// Returns the path and query of the same watch-list without its initial events, which have ended at `version`.
    pub fn live_events_target(uri: &Uri, version: ResourceVersion) -> String {
        let removed = &["resourceVersion", "resourceVersionMatch", "sendInitialEvents"];
        rewrite(uri.path(), uri, removed, &format!("resourceVersion={version}"))
    }

    /// Returns the path and query of a watch-list whose label selector matches nothing. Its bookmark reveals
    /// the current version even if the user may watch but not list.
    pub fn empty_watch_list_target(uri: &Uri, resource: &Resource<'_>) -> String {
        const NOTHING: &str = "watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan\
            &allowWatchBookmarks=true&timeoutSeconds=5&labelSelector=evenkeel%2C%21evenkeel";
        let (path, by_name) = collection(resource);
        rewrite(&path, uri, &[POSITION, &["labelSelector"]].concat(), &format!("{by_name}{NOTHING}"))
    }
}

/// Returns the `resourceVersion` of a list in JSON.
pub fn list_version(body: &[u8]) -> Option<ResourceVersion> {
    ResourceVersion::parse(crate::kube::json::string_at(body, &["metadata", "resourceVersion"])?)
}

/// Whether a list in JSON says that its server has applied a `shardSelector`.
pub fn has_shard_info(body: &[u8]) -> bool {
    crate::kube::json::find(body, &["metadata", "shardInfo"])
        .is_some_and(|info| info.trim_ascii_start().starts_with(b"{"))
}

/// Whether the path or the field selector limits the request to one name. A selector that contains a
/// backslash never counts, because a comma in it may be escaped and not end a term.
pub fn selects_one_name(uri: &Uri, resource: &Resource<'_>) -> bool {
    let selector = Query::of(uri).first("fieldSelector").unwrap_or_default();
    let names_one = |term: &[u8]| term.starts_with(b"metadata.name=");
    !resource.name.is_empty()
        || (!selector.contains(&b'\\') && selector.split(|byte| *byte == b',').any(names_one))
}

/// Timeouts are capped at a year. A longer one makes no difference to anyone, and could overflow a deadline.
const MAX_TIMEOUT_SECONDS: u64 = 365 * 24 * 3600;

/// The parameters that say where a list or watch starts and ends. `watch` has to be last, so that
/// `from_cursor` keeps it.
const POSITION: &[&str] = &[
    "resourceVersion",
    "resourceVersionMatch",
    "sendInitialEvents",
    "allowWatchBookmarks",
    "timeoutSeconds",
    "limit",
    "continue",
    "watch",
];

fn from_cursor(uri: &Uri, cursor: ResourceVersion, bookmarks: bool, seconds: u64) -> String {
    let bookmarks = if bookmarks { "&allowWatchBookmarks=true" } else { "" };
    let added = format!("resourceVersion={cursor}&timeoutSeconds={seconds}{bookmarks}");
    rewrite(uri.path(), uri, &POSITION[..POSITION.len() - 1], &added)
}

/// Returns the collection's path, and the `fieldSelector` parameter that replaces the name in a `/watch/`
/// path, if any.
fn collection(resource: &Resource<'_>) -> (String, String) {
    use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-');
    let escape = |text| utf8_percent_encode(text, ESCAPED);

    let mut path = match resource.group {
        "" => format!("/api/{}", escape(resource.version)),
        group => format!("/apis/{}/{}", escape(group), escape(resource.version)),
    };
    if !resource.namespace.is_empty() && resource.plural != "namespaces" {
        path += &format!("/namespaces/{}", escape(resource.namespace));
    }
    path += &format!("/{}", escape(resource.plural));
    let by_name = match resource.name {
        "" => String::new(),
        name => format!("fieldSelector=metadata.name%3D{}&", escape(name)),
    };
    (path, by_name)
}

fn rewrite(path: &str, uri: &Uri, removed: &[&str], added: &str) -> String {
    let mut target = format!("{path}?");
    for pair in Query::of(uri).without(removed) {
        target.extend([pair, "&"]);
    }
    target + added
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kube::request_info::RequestInfo;

    fn parse(query: &str, accept: &str) -> (Uri, WatchRequest) {
        let uri: Uri = format!("/api/v1/pods?watch=1&{query}").parse().unwrap();
        let request =
            WatchRequest::parse(&uri, &HeaderMap::from_iter([(header::ACCEPT, accept.parse().unwrap())]));
        (uri, request)
    }

    #[test]
    fn the_start_follows_version_and_initial_events() {
        for (query, start) in [
            ("", Start::InitialEvents),
            ("resourceVersion=0", Start::InitialEvents),
            ("resourceVersion=7&resourceVersion=9", Start::After(ResourceVersion(7))),
            ("resourceVersion=7&sendInitialEvents=false", Start::After(ResourceVersion(7))),
            ("resourceVersion=7&sendInitialEvents=true&allowWatchBookmarks=true", Start::WatchList),
            ("resourceVersion=7&sendInitialEvents=true", Start::InitialEvents),
            ("sendInitialEvents=false", Start::Live),
            ("resourceVersion=abc", Start::Opaque),
        ] {
            assert_eq!(parse(query, "*/*").1.start, start, "{query}");
        }
    }

    #[test]
    fn bookmarks_are_added_only_where_they_are_of_use_and_can_be_hidden() {
        for (query, accept, added) in [
            ("resourceVersion=7", "application/vnd.kubernetes.protobuf, */*", true),
            ("resourceVersion=7", "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1", true),
            ("resourceVersion=7", "application/json;as=Table;v=v1;g=meta.k8s.io,application/json", true),
            ("resourceVersion=7", "application/cbor,application/json", false),
            ("resourceVersion=0", "application/json", true),
            ("resourceVersion=abc", "application/json", false),
        ] {
            let (uri, request) = parse(query, accept);
            assert_eq!(request.first_target(&uri).is_some(), added, "{query} {accept}");
        }
    }

    #[test]
    fn a_resume_replaces_the_position_and_keeps_the_rest_as_written() {
        let (uri, request) = parse(
            "labelSelector=a%3db&%72esourceVersion=7&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&x&timeoutSeconds=300",
            "application/json",
        );
        assert_eq!(
            request.resume_target(&uri, ResourceVersion(9), Duration::from_millis(200)),
            "/api/v1/pods?watch=1&labelSelector=a%3db&x&resourceVersion=9&timeoutSeconds=1&allowWatchBookmarks=true"
        );
    }

    #[test]
    fn only_an_exact_name_narrows_a_watch_to_one_object() {
        for (target, scope) in [
            ("/api/v1/namespaces/a/secrets?watch=1&fieldSelector=metadata.name%3Db", Scope::NamespacedName),
            (
                "/api/v1/namespaces/a/secrets?watch=1&fieldSelector=type%3Dc,metadata.name%3D%3Db",
                Scope::NamespacedName,
            ),
            ("/api/v1/watch/namespaces/a/secrets/b", Scope::NamespacedName),
            ("/api/v1/nodes?watch=1&fieldSelector=metadata.name%3Db", Scope::Name),
            ("/api/v1/nodes?watch=1&fieldSelector=metadata.name!%3Db", Scope::Collection),
            ("/api/v1/nodes?watch=1&fieldSelector=metadata.namespace%3Db", Scope::Collection),
            ("/api/v1/nodes?watch=1&fieldSelector=a%3Db%5C,metadata.name%3Db", Scope::Collection),
            ("/api/v1/nodes?watch=1&fieldSelector=&fieldSelector=metadata.name%3Db", Scope::Collection),
        ] {
            let (uri, headers) = (target.parse().unwrap(), HeaderMap::new());
            let info = RequestInfo::classify(&http::Method::GET, &uri, &headers);
            assert_eq!(
                WatchRequest::parse(&uri, &headers).scope(&uri, &info.resource().unwrap()),
                scope,
                "{target}"
            );
        }
    }

    #[test]
    fn a_watch_path_with_a_name_becomes_a_list_of_that_name() {
        let uri: Uri = "/apis/apps/v1/watch/namespaces/a/deployments/b?resourceVersion=7".parse().unwrap();
        let call = RequestInfo::classify(&http::Method::GET, &uri, &HeaderMap::new());
        assert_eq!(
            WatchRequest::list_target(&uri, &call.resource().unwrap()),
            "/apis/apps/v1/namespaces/a/deployments?fieldSelector=metadata.name%3Db&limit=1"
        );
    }
}
