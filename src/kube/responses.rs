//! Distinguishes the apiserver's own rejections from responses that it only relays.
//!
//! A webhook, an aggregated server or a pod can send any status and body, but cannot remove a header
//! that the apiserver has already set.

use std::time::Duration;

use http::{HeaderMap, HeaderName, StatusCode, header};

use super::request_info::RequestInfo;
use super::status::Status;

const FLOW_SCHEMA: HeaderName = HeaderName::from_static("x-kubernetes-pf-flowschema-uid");
pub const PRIORITY_LEVEL: &str = "x-kubernetes-pf-prioritylevel-uid";
pub const AUDIT_ID: HeaderName = HeaderName::from_static("audit-id");

/// Parses `Retry-After`. An apiserver gives it in seconds, never as a date.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let seconds: u32 = headers.get(header::RETRY_AFTER)?.to_str().ok()?.parse().ok()?;
    (seconds > 0).then(|| Duration::from_secs(seconds.into()))
}

/// Whether the request got as far as Priority and Fairness, which comes after authentication and the
/// shutdown filters and before any handler. Long-running requests other than watches bypass it.
pub fn passed_flow_control(headers: &HeaderMap) -> bool {
    headers.contains_key(FLOW_SCHEMA)
}

/// Whether a response proves that the apiserver has authenticated the caller.
///
/// Go itself answers `OPTIONS *` and malformed requests, and adds no `Audit-Id`. The filters that come before
/// authentication answer a CORS preflight with 204, and other requests with 400, 429 or 5xx.
pub fn shows_authentication(status: StatusCode, headers: &HeaderMap) -> bool {
    match status.as_u16() {
        401 => false,
        _ if passed_flow_control(headers) => true,
        // The apiserver passes on a kubelet's 101 without its own headers.
        101 => true,
        204 => false,
        200..=299 | 304 | 403..=422 => headers.contains_key(AUDIT_ID),
        _ => false,
    }
}

/// Whether an aggregated API server wrote the response. Each apiserver that a request passes through adds an
/// `Audit-Id`, so such a response has two. A response through the mixed-version proxy has two as well, but
/// that proxy carries only built-in resources.
pub fn is_aggregated(info: &RequestInfo, headers: &HeaderMap) -> bool {
    has_passed_two_servers(headers) && !info.resource().is_some_and(|resource| resource.is_built_in())
}

pub fn has_passed_two_servers(headers: &HeaderMap) -> bool {
    headers.get_all(AUDIT_ID).iter().nth(1).is_some()
}

/// Whether this is the response with which an apiserver rejects requests while it shuts down.
pub fn says_shutting_down(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> bool {
    matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE)
        && headers.contains_key(header::RETRY_AFTER)
        && !passed_flow_control(headers)
        && memchr::memmem::find(body, b"apiserver is shutting down").is_some()
}

/// Whether this is the response with which an apiserver turns away a request for which it has no free seat. No handler
/// has run then. A handler's or a webhook's 429 is a `Status`.
pub fn says_too_many_requests(status: StatusCode, body: &[u8]) -> bool {
    status == StatusCode::TOO_MANY_REQUESTS
        && body.trim_ascii_end() == b"Too many requests, please try again later."
}

/// What a 404 response says is missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotFound {
    /// The apiserver says, in its own words, that it has no handler for the path.
    Path,
    /// The body is a `Status` that names no object. From 1.38, an unknown API gets such a `Status` instead of
    /// plain text.
    PossiblyPath,
    Object,
}

impl NotFound {
    pub fn of(body: &[u8]) -> Self {
        const NO_HANDLER: [&[u8]; 2] =
            [b"404 page not found", b"the server could not find the requested resource"];
        let status = Status::parse(body);
        let words = status.as_ref().map_or(body, |status| status.message.as_bytes());
        if NO_HANDLER.contains(&words.trim_ascii_end()) {
            Self::Path
        } else if status.is_some_and(|status| {
            status.is_bare_not_found && !status.message.starts_with("admission webhook")
        }) {
            Self::PossiblyPath
        } else {
            Self::Object
        }
    }
}

/// Whether a group version's discovery document shows that the server lacks `plural`.
pub fn is_unlisted(discovery: &[u8], plural: &str) -> bool {
    let list: serde_json::Value = serde_json::from_slice(discovery).unwrap_or_default();
    list["resources"]
        .as_array()
        .is_some_and(|resources| resources.iter().all(|resource| resource["name"] != plural))
}

/// Whether a group version's discovery document shows that an aggregated API server serves `plural`. Every
/// resource that the apiserver stores itself, custom resources included, has a `storageVersionHash`.
pub fn is_aggregated_resource(discovery: &[u8], plural: &str) -> bool {
    let Ok(list) = serde_json::from_slice::<serde_json::Value>(discovery) else { return true };
    let Some(resources) = list["resources"].as_array() else { return true };
    let stored = |resource: &serde_json::Value| resource["storageVersionHash"].is_string();
    match resources.iter().find(|resource| resource["name"] == plural) {
        Some(resource) => !stored(resource),
        None => !resources.is_empty() && !resources.iter().any(stored),
    }
}

/// Returns the plural of each resource in a discovery document that the apiserver stores itself and can list, and whether
/// that resource is namespaced.
pub fn stored_resources(discovery: &[u8]) -> impl Iterator<Item = (String, bool)> + use<> {
    let mut list: serde_json::Value = serde_json::from_slice(discovery).unwrap_or_default();
    let resources =
        list.get_mut("resources").and_then(|resources| resources.as_array_mut()).map(std::mem::take);
    resources.into_iter().flatten().filter_map(|resource| {
        let is_listable = resource["verbs"].as_array()?.iter().any(|verb| verb == "list");
        let entry = (resource["name"].as_str()?.to_owned(), resource["namespaced"].as_bool()?);
        (is_listable && resource["storageVersionHash"].is_string()).then_some(entry)
    })
}

/// Measures a body as the apiserver encoded it. A gzip stream ends with that size, in four bytes.
pub struct UncompressedSize {
    is_gzip: bool,
    sent: u64,
    last_bytes: u32,
}

impl UncompressedSize {
    pub fn new(headers: &HeaderMap) -> Self {
        let is_gzip = headers.get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding == "gzip");
        Self { is_gzip, sent: 0, last_bytes: 0 }
    }

    pub fn add(&mut self, data: &[u8]) {
        self.sent += data.len() as u64;
        for byte in &data[data.len().saturating_sub(4)..] {
            self.last_bytes = self.last_bytes >> 8 | u32::from(*byte) << 24;
        }
    }

    pub fn total(&self, is_complete: bool) -> u64 {
        if self.is_gzip && is_complete { self.last_bytes.into() } else { self.sent }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_404_about_the_path_is_a_missing_api() {
        let missing = Status::new(StatusCode::NOT_FOUND, "the server could not find the requested resource");
        let json = |message: &str, details: serde_json::Value| {
            let status = serde_json::json!({"code": 404, "reason": "NotFound", "message": message, "details": details});
            status.to_string().into_bytes()
        };
        let from_a_webhook =
            r#"admission webhook "w" denied the request: the server could not find the requested resource"#;
        for (body, expected) in [
            (b"404 page not found\n".to_vec(), NotFound::Path),
            (missing.to_json(None).into_bytes(), NotFound::Path),
            (missing.to_protobuf(), NotFound::Path),
            (json("404 page not found", serde_json::json!(null)), NotFound::Path),
            (json("no such path", serde_json::json!({"name": "/apis/a/v1"})), NotFound::PossiblyPath),
            (
                json(r#"pods "a" not found"#, serde_json::json!({"name": "a", "kind": "pods"})),
                NotFound::Object,
            ),
            (json(from_a_webhook, serde_json::json!(null)), NotFound::Object),
            (b"<html>".to_vec(), NotFound::Object),
        ] {
            assert_eq!(NotFound::of(&body), expected, "{}", String::from_utf8_lossy(&body));
        }
    }

    #[test]
    fn only_an_answer_from_behind_authentication_shows_it() {
        let (by_go, by_a_filter, by_a_handler) = (&[][..], &[AUDIT_ID][..], &[AUDIT_ID, FLOW_SCHEMA][..]);
        for (code, names, expected) in [
            (200, by_go, false),
            (417, by_go, false),
            (204, by_a_filter, false),
            (400, by_a_filter, false),
            (429, by_a_filter, false),
            (504, by_a_filter, false),
            (401, by_a_handler, false),
            (200, by_a_filter, true),
            (403, by_a_filter, true),
            (429, by_a_handler, true),
            (500, by_a_handler, true),
        ] {
            let headers = names.iter().map(|name| (name.clone(), 1.into())).collect();
            assert_eq!(
                shows_authentication(code.try_into().unwrap(), &headers),
                expected,
                "{code} {names:?}"
            );
        }
    }

    #[test]
    fn a_shutdown_message_from_behind_flow_control_is_not_the_apiservers() {
        let body = b"The apiserver is shutting down, please try again later.";
        let mut headers = HeaderMap::from_iter([(header::RETRY_AFTER, 5.into())]);
        assert!(says_shutting_down(StatusCode::TOO_MANY_REQUESTS, &headers, body));
        headers.insert(FLOW_SCHEMA, 1.into());
        assert!(!says_shutting_down(StatusCode::TOO_MANY_REQUESTS, &headers, body));
    }
}
