//! Tells a warning about a deprecated API from the other warnings that an apiserver sends.

use http::{HeaderMap, header};

use super::request_info::RequestInfo;
use crate::text::clip;

#[derive(Debug, PartialEq, Eq)]
pub struct Deprecation {
    /// The API version and the resource, such as `v1 endpoints`.
    pub api: String,
    pub warning: String,
}

impl Deprecation {
    /// The apiserver's own wording begins with the API version. A custom resource can have any wording, but other warnings
    /// come from admission and validation, which reads do not pass, or are about the caller's token.
    pub fn find(info: &RequestInfo, headers: &HeaderMap) -> Option<Self> {
        let mut lines = headers.get_all(header::WARNING).iter().peekable();
        lines.peek()?;
        let resource = info.resource()?;
        let version = [resource.group, resource.version].join("/");
        let version = version.trim_start_matches('/');
        let is_about_the_api = |text: &String| {
            let says_deprecated = text.to_ascii_lowercase().contains("deprecated");
            let names_a_field =
                text.split(' ').next().is_some_and(|word| word.ends_with(':') && word.contains('.'));
            match text.split(' ').next() == Some(version) {
                true => says_deprecated,
                false if resource.is_built_in() => false,
                false if info.is_read() => !text.contains("TokenRequest API"),
                false => says_deprecated && !names_a_field,
            }
        };
        let warning = lines.filter_map(|line| text_of(line.as_bytes())).find(is_about_the_api)?;
        let api = format!("{version} {}", resource.plural);
        Some(Self { api: clip(&api, MAX_LENGTH).into(), warning: clip(&warning, MAX_LENGTH).into() })
    }
}

/// An apiserver writes a warning as `299 - "TEXT"`.
fn text_of(line: &[u8]) -> Option<String> {
    let quoted = line.strip_prefix(b"299 - \"")?.strip_suffix(b"\"")?;
    Some(String::from_utf8_lossy(quoted).replace("\\\"", "\""))
}

/// An apiserver allows a custom resource's warning this many bytes.
const MAX_LENGTH: usize = 256;

#[cfg(test)]
mod tests {
    use http::Method;

    use super::*;

    #[test]
    fn only_warnings_about_the_api_itself_count() {
        let (pods, tabs) = ("/api/v1/pods", "/apis/example.com/v1alpha1/crontabs");
        let token = "Use tokens from the TokenRequest API or manually created secret-based tokens";
        for (method, path, text, api) in [
            (Method::GET, "/api/v1/endpoints", "v1 Endpoints is deprecated in v1.33+", Some("v1 endpoints")),
            (
                Method::POST,
                tabs,
                "example.com/v1alpha1 CronTab is deprecated",
                Some("example.com/v1alpha1 crontabs"),
            ),
            (Method::GET, tabs, "Please move to v1", Some("example.com/v1alpha1 crontabs")),
            (Method::PUT, tabs, "This version is DEPRECATED", Some("example.com/v1alpha1 crontabs")),
            (Method::PUT, tabs, "spec.when: this field is deprecated", None),
            (Method::PUT, tabs, "unknown field \\\"a\\\"", None),
            (Method::POST, pods, "spec.nodeSelector[beta.kubernetes.io/os]: deprecated since v1.14", None),
            (Method::GET, pods, token, None),
            (Method::GET, tabs, token, None),
        ] {
            let info = RequestInfo::classify(&method, &path.parse().unwrap(), &HeaderMap::new());
            let headers =
                HeaderMap::from_iter([(header::WARNING, format!("299 - \"{text}\"").parse().unwrap())]);
            assert_eq!(Deprecation::find(&info, &headers).map(|found| found.api).as_deref(), api, "{text}");
        }
    }
}
