//! Finds the metric series for a request. Label values are bounded, so that no client can create unlimited series.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use http::StatusCode;
use prometheus::{Histogram, HistogramVec, IntCounter, IntCounterVec};

use crate::callers::Operation;
use crate::kube::request_info::{RequestInfo, Verb};

/// The four metrics of requests. Their labels are the resource, the verb, the code and the backend.
#[derive(Debug)]
pub struct RequestMetrics {
    pub(super) count: IntCounterVec,
    pub(super) latency: HistogramVec,
    pub(super) request_bytes: IntCounterVec,
    pub(super) response_bytes: IntCounterVec,
    /// The `resource` label values in use.
    pub(super) resources: RwLock<HashSet<Box<str>>>,
    pub(super) backends: Mutex<HashMap<Box<str>, SeriesInUse>>,
}

/// The series that have one `backend` label.
#[derive(Debug, Default)]
pub(super) struct SeriesInUse {
    /// The number of `BackendSeries` with this name. A backend that is removed and added again has two until the first
    /// has finished its requests.
    holders: usize,
    /// The resource, verb and code labels of each series.
    labels: HashSet<[String; 3]>,
}

/// Keeps the request series of one backend registered. They are removed when the last `BackendSeries` with that
/// backend's name is dropped.
#[derive(Debug)]
pub struct BackendSeries {
    metrics: Arc<RequestMetrics>,
    backend: Box<str>,
}

pub(super) struct Series {
    pub requests: IntCounter,
    pub latency: Histogram,
    pub request_bytes: IntCounter,
    pub response_bytes: IntCounter,
    pub operation: Arc<Operation>,
}

/// One worker's cached series for one backend, which let it avoid the registry's lock.
pub struct SeriesCache {
    series: Arc<BackendSeries>,
    by_resource: RefCell<HashMap<Box<str>, Vec<Entry>>>,
    /// A reusable buffer for the `resource` label, which saves an allocation on each request.
    scratch: RefCell<String>,
}

struct Entry {
    verb: Verb,
    code: u16,
    series: Rc<Series>,
}

impl RequestMetrics {
    pub fn of_backend(self: &Arc<Self>, backend: &str) -> Arc<BackendSeries> {
        self.backends
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(backend.into())
            .or_default()
            .holders += 1;
        Arc::new(BackendSeries { metrics: self.clone(), backend: backend.into() })
    }
}

impl BackendSeries {
    fn create(&self, resource: &str, verb: Verb, code: u16) -> Series {
        let (metrics, code) = (&self.metrics, code.to_string());
        let mut backends = metrics.backends.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(in_use) = backends.get_mut(&self.backend) {
            in_use.labels.insert([resource, verb.as_str(), &code].map(str::to_owned));
        }
        let labels = [resource, verb.as_str(), &code, &self.backend];
        Series {
            requests: metrics.count.with_label_values(&labels),
            latency: metrics.latency.with_label_values(&labels),
            request_bytes: metrics.request_bytes.with_label_values(&labels),
            response_bytes: metrics.response_bytes.with_label_values(&labels),
            operation: Arc::new(Operation { verb, resource: resource.into(), backend: self.backend.clone() }),
        }
    }
}

impl Drop for BackendSeries {
    fn drop(&mut self) {
        let metrics = &self.metrics;
        let mut backends = metrics.backends.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(in_use) = backends.get_mut(&self.backend) else { return };
        in_use.holders -= 1;
        if in_use.holders > 0 {
            return;
        }
        for [resource, verb, code] in &in_use.labels {
            let labels = [resource, verb, code, &*self.backend];
            // The only error is that a series is gone already.
            let _ = metrics.latency.remove_label_values(&labels);
            for counters in [&metrics.count, &metrics.request_bytes, &metrics.response_bytes] {
                let _ = counters.remove_label_values(&labels);
            }
        }
        backends.remove(&self.backend);
    }
}

impl SeriesCache {
    pub fn new(series: Arc<BackendSeries>) -> Self {
        Self { series, by_resource: RefCell::default(), scratch: RefCell::default() }
    }

    pub(super) fn backend(&self) -> &str {
        &self.series.backend
    }

    pub(super) fn get(&self, info: &RequestInfo, status: StatusCode) -> Rc<Series> {
        let mut label = self.scratch.borrow_mut();
        write_resource_label(info, &mut label);
        // A pod behind a proxy path can answer with any three-digit code, so unknown codes are rounded down to a
        // hundred.
        let known = status.canonical_reason().is_some() || status.as_u16() == 499;
        let code = if known { status.as_u16() } else { status.as_u16() / 100 * 100 };

        let mut by_resource = self.by_resource.borrow_mut();
        let wanted = |entry: &&Entry| (entry.verb, entry.code) == (info.verb, code);
        if let Some(entry) = by_resource.get(label.as_str()).and_then(|entries| entries.iter().find(wanted)) {
            return entry.series.clone();
        }
        let exists =
            info.resource().is_none() || status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS;
        let resource = if self.admit(&label, exists) { label.as_str() } else { OTHER };
        let entries = by_resource.entry(resource.into()).or_default();
        if let Some(entry) = entries.iter().find(wanted) {
            return entry.series.clone();
        }
        let series = Rc::new(self.series.create(resource, info.verb, code));
        entries.push(Entry { verb: info.verb, code, series: series.clone() });
        series
    }

    /// Whether `label` may be used as a label value. A resource gets its own label once a backend has shown that it
    /// exists. `MAX_RESOURCES` guards against aggregated servers that answer any path with success.
    fn admit(&self, label: &str, exists: bool) -> bool {
        if self.series.metrics.resources.read().unwrap_or_else(PoisonError::into_inner).contains(label) {
            return true;
        }
        let is_name_byte = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-' | b'/');
        if !exists || label.is_empty() || label.len() > 128 || !label.bytes().all(is_name_byte) {
            return false;
        }
        let mut resources = self.series.metrics.resources.write().unwrap_or_else(PoisonError::into_inner);
        if resources.len() < MAX_RESOURCES {
            resources.insert(label.into());
        }
        resources.contains(label)
    }
}

/// Writes the `resource` label, such as `pods` or `deployments.apps/scale`. A path that names no resource gets one of a
/// few fixed labels, such as `/openapi`.
fn write_resource_label(info: &RequestInfo, label: &mut String) {
    const PATHS: [&str; 8] =
        ["/apis", "/api", "/healthz", "/livez", "/metrics", "/openapi", "/readyz", "/version"];
    label.clear();
    match info.resource() {
        None => label.push_str(PATHS.into_iter().find(|path| info.path().starts_with(path)).unwrap_or(OTHER)),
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
const MAX_RESOURCES: usize = 500;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::metrics::Metrics;

    fn rendered(metrics: &Arc<Metrics>) -> String {
        let clusters = [(metrics.clone(), Default::default())];
        String::from_utf8(crate::telemetry::render(Vec::new(), &clusters).unwrap()).unwrap()
    }

    fn series_after(requests: impl Iterator<Item = (String, u16)>) -> usize {
        let metrics = Arc::new(Metrics::new(None).unwrap());
        let cache = SeriesCache::new(metrics.requests.of_backend("a:1"));
        for (path, code) in requests {
            let info =
                RequestInfo::classify(&http::Method::GET, &path.parse().unwrap(), &http::HeaderMap::new());
            cache.get(&info, code.try_into().unwrap()).requests.inc();
        }
        rendered(&metrics).lines().filter(|line| line.starts_with("evenkeel_requests_total")).count()
    }

    #[test]
    fn the_series_of_a_backend_go_with_the_last_holder_of_its_name() {
        let metrics = Arc::new(Metrics::new(None).unwrap());
        let info = RequestInfo::classify(
            &http::Method::GET,
            &http::Uri::from_static("/api"),
            &http::HeaderMap::new(),
        );
        let [first, second, other] =
            ["a:1", "a:1", "b:1"].map(|name| SeriesCache::new(metrics.requests.of_backend(name)));
        for cache in [&first, &other] {
            cache.get(&info, StatusCode::OK).requests.inc();
        }
        let has = |name| rendered(&metrics).contains(name);
        drop(first);
        assert!(has("a:1"));
        drop(second);
        assert!(!has("a:1") && has("b:1"));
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
            MAX_RESOURCES + 1
        );
        assert!(series_after((200..1000).map(|code| ("/api/v1/nodes/a/proxy".into(), code))) < 80);
    }
}
