//! Tells the apiserver's own rejections from answers that it only passes on.
//!
//! A webhook, an aggregated server or a pod can send any status and body, but cannot remove a header
//! that the apiserver has already set.

use http::{HeaderMap, HeaderName, StatusCode, header};

use super::status::Status;

const FLOW_SCHEMA: HeaderName = HeaderName::from_static("x-kubernetes-pf-flowschema-uid");
pub const AUDIT_ID: HeaderName = HeaderName::from_static("audit-id");

/// Whether the request got as far as Priority and Fairness, which comes after authentication and the
/// shutdown filters and before any handler. Long-running requests other than watches bypass it.
pub fn passed_flow_control(headers: &HeaderMap) -> bool {
    headers.contains_key(FLOW_SCHEMA)
}

/// Whether an answer shows that the apiserver has authenticated the caller.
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

/// Whether a second apiserver wrote the answer: each one that it passes through adds an `Audit-Id`.
pub fn is_aggregated(headers: &HeaderMap) -> bool {
    headers.get_all(AUDIT_ID).iter().nth(1).is_some()
}

/// Whether this is how a stopping apiserver turns a request away.
pub fn says_shutting_down(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> bool {
    matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE)
        && headers.contains_key(header::RETRY_AFTER)
        && !passed_flow_control(headers)
        && memchr::memmem::find(body, b"apiserver is shutting down").is_some()
}

/// Whether a 404 is about the path. One about an object names the object.
pub fn says_no_such_api(body: &[u8]) -> bool {
    body.trim_ascii_end() == b"404 page not found"
        || Status::parse(body)
            .is_some_and(|s| s.message == "the server could not find the requested resource")
}

/// Whether a group version's discovery document shows that another server stands behind `plural`.
/// What the apiserver stores itself, custom resources included, has a storage version.
pub fn is_served_elsewhere(discovery: &[u8], plural: &str) -> bool {
    let Ok(list) = serde_json::from_slice::<serde_json::Value>(discovery) else { return true };
    let Some(resources) = list["resources"].as_array() else { return true };
    let stored = |resource: &serde_json::Value| resource["storageVersionHash"].is_string();
    match resources.iter().find(|resource| resource["name"] == plural) {
        Some(resource) => !stored(resource),
        None => !resources.is_empty() && !resources.iter().any(stored),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_404_about_the_path_is_a_missing_api() {
        let status = |message| Status::new(StatusCode::NOT_FOUND, message);
        let missing = status("the server could not find the requested resource");
        assert!(says_no_such_api(b"404 page not found\n"));
        assert!(says_no_such_api(missing.to_json(None).as_bytes()));
        assert!(says_no_such_api(&missing.to_protobuf()));
        for message in [
            r#"pods "a" not found"#,
            r#"admission webhook "w" denied the request: the server could not find the requested resource"#,
        ] {
            assert!(!says_no_such_api(status(message).to_json(None).as_bytes()));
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
