//! Finds a request's series, with labels that no client can multiply.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::{Arc, PoisonError};

use http::StatusCode;
use prometheus::{Histogram, IntCounter};

use super::Metrics;
use crate::api::call::{ApiCall, Verb};

pub(super) struct Series {
    pub requests: IntCounter,
    pub latency: Histogram,
    pub request_bytes: IntCounter,
    pub response_bytes: IntCounter,
}

/// One worker's handles, which spare it the registry's lock.
pub struct SeriesCache {
    metrics: Arc<Metrics>,
    by_resource: RefCell<HashMap<Box<str>, Vec<Entry>>>,
    /// Where a label is spelled out, to save an allocation for each request.
    scratch: RefCell<String>,
}

struct Entry {
    verb: Verb,
    code: u16,
    backend: Box<str>,
    series: Rc<Series>,
}

impl SeriesCache {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self { metrics, by_resource: RefCell::default(), scratch: RefCell::default() }
    }

    pub(super) fn get(&self, call: &ApiCall, status: StatusCode, backend: &str) -> Rc<Series> {
        let mut label = self.scratch.borrow_mut();
        spell(call, &mut label);
        // A pod behind a proxy path can answer with any three digits.
        let known = status.canonical_reason().is_some() || status.as_u16() == 499;
        let code = if known { status.as_u16() } else { status.as_u16() / 100 * 100 };

        let mut by_resource = self.by_resource.borrow_mut();
        let wanted = |entry: &&Entry| (entry.verb, entry.code, &*entry.backend) == (call.verb, code, backend);
        if let Some(entry) = by_resource.get(label.as_str()).and_then(|entries| entries.iter().find(wanted)) {
            return entry.series.clone();
        }
        let exists =
            call.resource().is_none() || status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS;
        let resource = if self.admit(&label, exists) { label.as_str() } else { OTHER };
        let entries = by_resource.entry(resource.into()).or_default();
        if let Some(entry) = entries.iter().find(wanted) {
            return entry.series.clone();
        }
        let labels = [resource, call.verb.as_str(), &code.to_string(), backend];
        let series = Rc::new(Series {
            requests: self.metrics.requests.with_label_values(&labels),
            latency: self.metrics.latency.with_label_values(&labels),
            request_bytes: self.metrics.request_bytes.with_label_values(&labels),
            response_bytes: self.metrics.response_bytes.with_label_values(&labels),
        });
        entries.push(Entry { verb: call.verb, code, backend: backend.into(), series: series.clone() });
        series
    }

    /// A resource gets a label once a backend has shown that it exists. The cap is for aggregated
    /// servers that say yes to anything.
    fn admit(&self, label: &str, exists: bool) -> bool {
        if self.metrics.resources.read().unwrap_or_else(PoisonError::into_inner).contains(label) {
            return true;
        }
        let is_name_byte = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-' | b'/');
        if !exists || label.is_empty() || label.len() > 128 || !label.bytes().all(is_name_byte) {
            return false;
        }
        let mut resources = self.metrics.resources.write().unwrap_or_else(PoisonError::into_inner);
        if resources.len() < MOST_RESOURCES {
            resources.insert(label.into());
        }
        resources.contains(label)
    }
}

/// `pods`, `deployments.apps/scale`, or for other paths one of a few such as `/openapi`.
fn spell(call: &ApiCall, label: &mut String) {
    const PATHS: [&str; 8] =
        ["/apis", "/api", "/healthz", "/livez", "/metrics", "/openapi", "/readyz", "/version"];
    label.clear();
    match call.resource() {
        None => label.push_str(PATHS.into_iter().find(|path| call.path().starts_with(path)).unwrap_or(OTHER)),
        Some(resource) => {
            label.push_str(resource.plural);
            for (separator, part) in [('.', resource.group), ('/', resource.subresource)] {
                if !part.is_empty() {
                    label.push(separator);
                    label.push_str(part);
                }
            }
        }
    }
}

const OTHER: &str = "other";
const MOST_RESOURCES: usize = 500;

#[cfg(test)]
mod tests {
    use super::*;

    fn series_after(requests: impl Iterator<Item = (String, u16)>) -> usize {
        let metrics = Arc::new(Metrics::new().unwrap());
        let cache = SeriesCache::new(metrics.clone());
        for (path, code) in requests {
            let call = ApiCall::classify(&http::Method::GET, &path.parse().unwrap(), &http::HeaderMap::new());
            cache.get(&call, code.try_into().unwrap(), "a:1").requests.inc();
        }
        let text = String::from_utf8(metrics.render().unwrap()).unwrap();
        text.lines().filter(|line| line.starts_with("evenkeel_requests_total")).count()
    }

    #[test]
    fn made_up_paths_share_one_series() {
        assert_eq!(series_after((0..1000).map(|n| (format!("/apis/g{n}/v1/things{n}"), 404))), 1);
        assert_eq!(series_after((0..1000).map(|n| (format!("/made/up/{n}"), 200))), 1);
    }

    #[test]
    fn a_server_that_accepts_anything_meets_a_cap() {
        assert_eq!(
            series_after((0..2000).map(|n| (format!("/apis/g/v1/things{n}"), 200))),
            MOST_RESOURCES + 1
        );
        assert!(series_after((200..1000).map(|code| ("/api/v1/nodes/a/proxy".into(), code))) < 80);
    }
}
