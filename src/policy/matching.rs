//! Decides whether a request matches a rule.

use std::borrow::Cow;
use std::net::IpAddr;

use http::Uri;

use crate::callers::UserInfo;
use crate::config::{Matcher, Pattern, Rule};
use crate::kube::query::Query;
use crate::kube::request_info::{RequestInfo, RequestKind, Verb};
use crate::kube::watch::WatchRequest;

/// Everything about a request that a rule can match on, except its user.
pub struct RequestAttributes<'a> {
    pub info: &'a RequestInfo,
    pub uri: &'a Uri,
    pub user_agent: Cow<'a, str>,
    pub source: IpAddr,
}

impl RequestAttributes<'_> {
    /// A rule that denies or limits leaves heartbeats alone, unless it names their resource.
    pub(super) fn matches(&self, rule: &Rule) -> bool {
        let is_named = |resource: &str| {
            rule.matcher.resources.iter().any(|pattern| !pattern.negated && pattern.value == resource)
        };
        (!(rule.deny || rule.limit.is_some()) || self.heartbeat().is_none_or(is_named))
            && self.fits(&rule.matcher)
    }

    /// Tests all of a matcher but its users and groups.
    pub(super) fn fits(&self, matcher: &Matcher) -> bool {
        // A watch-list sends a whole collection, and is how client-go lists from 1.35.
        self.fits_as(matcher, matcher.unpaginated == Some(true) && self.is_watch_list())
    }

    /// With `counts_as_list`, a watch-list is taken for an unpaginated list.
    pub(super) fn fits_as(&self, matcher: &Matcher, counts_as_list: bool) -> bool {
        let resource = self.info.resource();
        let about_resources = [&matcher.api_groups, &matcher.resources, &matcher.names, &matcher.namespaces];
        let fits_target = match resource {
            None => {
                // A rule that lists both resources and paths matches a request that is in either list.
                let wants_resources = about_resources.iter().any(|list| !list.is_empty());
                (!wants_resources || !matcher.paths.is_empty()) && fits(&matcher.paths, [self.info.path()])
            }
            Some(resource) => {
                let full = [resource.plural, resource.subresource].join("/");
                let full = full.trim_end_matches('/');
                let values = [resource.group, full, resource.name, resource.namespace];
                (matcher.paths.is_empty() || about_resources.iter().any(|list| !list.is_empty()))
                    && about_resources.iter().zip(values).all(|(list, value)| fits(list, [value]))
            }
        };
        let verb = if counts_as_list { Verb::List } else { self.info.verb };
        fits_target
            && fits(&matcher.verbs, [&*verb.as_str().to_ascii_lowercase()])
            && matcher.watch_list.is_none_or(|wanted| wanted == self.is_watch_list())
            && fits(&matcher.user_agents, [&*self.user_agent])
            && allows(&matcher.sources, |range| range.contains(&self.source))
            && matcher.unpaginated.is_none_or(|wanted| {
                verb == Verb::List && (counts_as_list || self.is_unpaginated()) == wanted
            })
    }

    pub fn is_watch_list(&self) -> bool {
        self.info.kind == RequestKind::Watch && WatchRequest::is_watch_list(self.uri)
    }

    pub fn is_unpaginated(&self) -> bool {
        let limit = Query::of(self.uri)
            .first("limit")
            .and_then(|text| str::from_utf8(&text).ok()?.parse::<i64>().ok());
        // With `resourceVersion=0` the watch cache answers, and it ignores `limit`.
        let from_cache =
            Query::of(self.uri).first("resourceVersion").is_some_and(|version| *version == *b"0");
        self.info.verb == Verb::List && (from_cache || limit.is_none_or(|limit| limit <= 0))
    }

    /// Returns the resource if the request is a heartbeat. Delaying one can cost a leader its Lease, or get a node's pods
    /// evicted.
    pub(super) fn heartbeat(&self) -> Option<&'static str> {
        let resource = self.info.resource()?;
        match (resource.group, resource.plural, resource.subresource, self.info.verb) {
            ("coordination.k8s.io", "leases", "", Verb::Get | Verb::Create | Verb::Update | Verb::Patch) => {
                Some("leases")
            }
            ("", "nodes", "status", Verb::Update | Verb::Patch) => Some("nodes/status"),
            _ => None,
        }
    }
}

pub(super) fn user_fits(user: &UserInfo, matcher: &Matcher) -> bool {
    fits(&matcher.users, [&*user.name]) && fits(&matcher.groups, user.groups.iter().map(String::as_str))
}

/// Whether the patterns allow a thing that goes by any of these names.
pub fn fits<'a>(patterns: &[Pattern<String>], values: impl IntoIterator<Item = &'a str> + Clone) -> bool {
    allows(patterns, |pattern| values.clone().into_iter().any(|value| glob(pattern, value)))
}

/// Returns true if no negated pattern matches and, if there are patterns without negation, one of those matches.
fn allows<T>(patterns: &[Pattern<T>], hits: impl Fn(&T) -> bool) -> bool {
    let mut plain = patterns.iter().filter(|pattern| !pattern.negated).peekable();
    (plain.peek().is_none() || plain.any(|pattern| hits(&pattern.value)))
        && !patterns.iter().any(|pattern| pattern.negated && hits(&pattern.value))
}

/// Matches `value` against a pattern in which `*` stands for any text. It never backtracks, because a client controls
/// the value.
fn glob(pattern: &str, value: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == value };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = value.strip_prefix(first).and_then(|value| value.strip_suffix(last));
    inner
        .and_then(|inner| middle.split('*').try_fold(inner, |left, part| Some(left.split_once(part)?.1)))
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Sources;

    const WATCH_LIST: &str = "GET /api/v1/pods?watch=1&sendInitialEvents=true&allowWatchBookmarks=true";

    fn matches(rule: &str, request: &str) -> bool {
        let file = format!(
            "{{apiVersion: evenkeel/v1, listen: ':1', pki: {{dir: a}}, backends: [a], rules: [{{name: a, {rule}}}]}}"
        );
        let config = Sources { file: Some("a".into()), flags: Vec::new() }
            .parse(file.as_bytes())
            .unwrap()
            .clusters
            .remove(0);
        let (method, uri) = request
            .split_once(' ')
            .map(|(method, uri)| (method.parse().unwrap(), uri.parse().unwrap()))
            .unwrap();
        let info = RequestInfo::classify(&method, &uri, &http::HeaderMap::new());
        let attributes = RequestAttributes {
            info: &info,
            uri: &uri,
            user_agent: "operator/v1.2".into(),
            source: [10, 1, 2, 3].into(),
        };
        attributes.matches(&config.rules[0])
            && user_fits(&UserInfo::authenticated("alice", vec!["dev".into()]), &config.rules[0].matcher)
    }

    #[test]
    fn each_field_matches_with_wildcards_and_negation() {
        const SCALE: &str = "PUT /apis/apps/v1/namespaces/team-a/deployments/web/scale";
        for (matcher, request, expected) in [
            ("", "GET /version", true),
            ("verbs: [LIST, update], apiGroups: [apps], names: web", SCALE, true),
            ("resources: [deployments]", SCALE, false),
            ("resources: ['*/scale'], namespaces: ['team-*', '!*-b']", SCALE, true),
            ("namespaces: ['team-*', '!t*m*a']", SCALE, false),
            ("apiGroups: ['']", "GET /api/v1/pods", true),
            ("namespaces: ['!kube-system']", "GET /version", false),
            ("paths: ['/openapi/*']", "GET /openapi/v3/api", true),
            ("paths: ['*']", "GET /api/v1/pods", false),
            ("resources: [secrets]", "GET /api/v1/%73ecrets/", true),
            ("users: ['ali*'], groups: ['system:authenticated']", SCALE, true),
            ("groups: ['*', '!dev']", SCALE, false),
            ("userAgents: ['operator/*'], sources: [10.0.0.0/8, '!10.9.0.0/16']", SCALE, true),
            ("sources: ['!10.1.2.3']", SCALE, false),
            ("unpaginated: true", "GET /api/v1/pods?limit=0&limit=5", true),
            ("unpaginated: true", "GET /api/v1/pods?limit=500", false),
            ("unpaginated: true", "GET /api/v1/pods?limit=500&resourceVersion=0", true),
            ("unpaginated: true", "GET /api/v1/pods?watch=1", false),
            ("verbs: [list], unpaginated: true", WATCH_LIST, true),
            ("unpaginated: false", WATCH_LIST, false),
            ("verbs: [list]", WATCH_LIST, false),
            ("verbs: [watch]", WATCH_LIST, true),
            ("watchList: true", WATCH_LIST, true),
            ("watchList: true", "GET /api/v1/pods?watch=1&sendInitialEvents=true", true),
            ("watchList: false", WATCH_LIST, false),
            ("watchList: true", "GET /api/v1/pods?watch=1", false),
        ] {
            assert_eq!(
                matches(&format!("match: {{{matcher}}}"), request),
                expected,
                "{matcher} on {request}"
            );
        }
    }

    #[test]
    fn heartbeats_are_limited_only_by_a_rule_that_names_them() {
        let heartbeats = [
            ("leases", "PUT /apis/coordination.k8s.io/v1/namespaces/a/leases/b"),
            ("nodes/status", "PATCH /api/v1/nodes/a/status"),
        ];
        for (resource, request) in heartbeats {
            for action in ["deny: true", "limit: {rate: 1}"] {
                assert!(!matches(&format!("match: {{resources: ['*']}}, {action}"), request));
                assert!(matches(&format!("match: {{resources: [{resource}]}}, {action}"), request));
            }
            assert!(matches("match: {}, log: true", request));
        }
    }
}
