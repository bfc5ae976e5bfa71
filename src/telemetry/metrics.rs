//! The metrics of one cluster. A named cluster's have the label `cluster`. `docs/metrics.md` is the reference.
//!
//! The prometheus crate identifies a series by concatenating its label values without a separator. So two different
//! sets of values must never concatenate to the same string, and no value may be empty.

use std::sync::Arc;

use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{
    Gauge, GaugeVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry,
};

use super::caller_series::caller_series;
use super::series::{BackendSeries, RequestMetrics};
use crate::callers::report::CallerReport;
use crate::config::ClusterName;

pub struct Metrics {
    pub cluster: Option<ClusterName>,
    registry: Registry,
    pub requests: Arc<RequestMetrics>,
    pub client_connections: IntGauge,
    pub tunnels: IntGauge,
    pub goaways: IntCounterVec,
    pub connection_moves: IntCounterVec,
    pub spread_connections: IntGauge,
    pub replays: IntCounterVec,
    pub refusals: IntCounterVec,
    pub limit_hits: IntCounterVec,
    pub rule_matches: IntCounterVec,
    pub blocks: IntGauge,
    pub guard: GuardMetrics,
    pub sharing: SharingMetrics,
    pub replica_peers: IntGauge,
    pub endpoints_displaced: IntGauge,
    pub watch_moves: IntCounterVec,
    pub watch_ends: IntCounterVec,
    pub watch_refreshes: IntCounterVec,
    pub tls_failures: IntCounterVec,
    pub rejected_certificates: IntCounterVec,
    pub certificate_expiry: IntGaugeVec,
    /// This gauge has no labels. It is a vector so that it can have no series while no client has a certificate.
    pub client_certificate_expiry: IntGaugeVec,
    pub buffer_bytes: IntGaugeVec,
    pub backend_fault: IntGaugeVec,
    backend_latency: GaugeVec,
    backend_lag: GaugeVec,
    backend_ready: IntGaugeVec,
    backend_front_proxy: IntGaugeVec,
    backend_drained: IntGaugeVec,
    backend_open_requests: IntGaugeVec,
    backend_watches: IntGaugeVec,
    backend_connections: IntGaugeVec,
    backend_ejections: IntCounterVec,
    backend_goaways: IntCounterVec,
    backend_token_disagreements: IntCounterVec,
    backend_dead_connections: IntCounterVec,
    backend_dropped_headers: IntCounterVec,
}

pub struct GuardMetrics {
    pub enabled: IntGauge,
    pub engaged: IntGauge,
    pub slowdown: Gauge,
    pub waiting: IntGauge,
    pub held: IntCounter,
}

pub struct SharingMetrics {
    pub requests: IntCounterVec,
    pub fetches: IntCounterVec,
    pub saved_fetches: IntCounter,
}

/// One backend's series, resolved ahead of the request path.
#[derive(Debug)]
pub struct BackendMetrics {
    pub requests: Arc<BackendSeries>,
    pub latency: Gauge,
    pub lag: Gauge,
    pub ready: IntGauge,
    pub front_proxy: IntGauge,
    pub drained: IntGauge,
    pub open_requests: IntGauge,
    pub watches: IntGauge,
    pub connections: IntGauge,
    pub ejections: IntCounter,
    pub goaways: IntCounter,
    pub token_disagreements: IntCounter,
    pub dead_connections: IntCounter,
    pub dropped_headers: IntCounter,
    pub tls_failures: IntCounter,
}

/// Adds one to a gauge for as long as it lives.
#[derive(Debug)]
pub struct GaugeGuard(IntGauge);

impl Metrics {
    pub fn new(cluster: Option<ClusterName>) -> prometheus::Result<Self> {
        let registry = new_registry(cluster.as_ref())?;
        let counters =
            |name, help, labels: &[&str]| register(&registry, IntCounterVec::new(opts(name, help), labels));
        let gauges =
            |name, help, labels: &[&str]| register(&registry, IntGaugeVec::new(opts(name, help), labels));
        let seconds = |name, help| register(&registry, GaugeVec::new(opts(name, help), &["backend"]));
        let counter = |name, help| register(&registry, IntCounter::with_opts(opts(name, help)));
        let gauge = |name, help| register(&registry, IntGauge::with_opts(opts(name, help)));

        // The verb is in capitals and the code has three digits, so the concatenation of these four is unambiguous.
        let request = &["resource", "verb", "code", "backend"];
        let latency =
            HistogramOpts::from(opts("request_duration_seconds", "Time until the response begins."))
                .buckets(vec![0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0]);
        let (backend, reason) = (&["backend"], &["reason"]);
        let metrics = Self {
            requests: Arc::new(RequestMetrics {
                count: counters(
                    "requests_total",
                    "Client requests, counted when the response begins.",
                    request,
                )?,
                latency: register(&registry, HistogramVec::new(latency, request))?,
                request_bytes: counters("request_bytes_total", "Body bytes received from clients.", request)?,
                response_bytes: counters("response_bytes_total", "Body bytes sent to clients.", request)?,
                resources: Default::default(),
                backends: Default::default(),
            }),
            client_connections: gauge("client_connections", "Open client connections.")?,
            tunnels: gauge("tunnels", "Open upgraded connections.")?,
            goaways: counters("goaways_total", "Client connections told to reconnect.", reason)?,
            connection_moves: counters(
                "connection_moves_total",
                "Client connections given another backend.",
                reason,
            )?,
            spread_connections: gauge(
                "spread_connections",
                "Client connections that are too heavy for one backend.",
            )?,
            replays: counters("replays_total", "Requests sent again.", reason)?,
            refusals: counters(
                "refusals_total",
                "Requests that the gateway answered with an error itself.",
                reason,
            )?,
            limit_hits: register(&registry, limit_hits())?,
            // The concatenation is unambiguous: a rule's name has no underscore, and no outcome is a suffix of another.
            rule_matches: counters(
                "rule_matches_total",
                "Requests that a rule matched.",
                &["rule", "outcome"],
            )?,
            blocks: gauge("blocks", "Blocks that are in force.")?,
            guard: GuardMetrics {
                enabled: gauge("guard_enabled", "1 if the guard may hold lists.")?,
                engaged: gauge(
                    "guard_engaged",
                    "1 while the guard holds lists, or would if it were enabled.",
                )?,
                slowdown: register(
                    &registry,
                    Gauge::with_opts(opts(
                        "guard_slowdown_ratio",
                        "Cheap requests' latency over their usual one.",
                    )),
                )?,
                waiting: gauge("guard_waiting_lists", "Lists that the guard is holding.")?,
                held: counter("guard_held_lists_total", "Lists that the guard has held, or would have.")?,
            },
            sharing: SharingMetrics {
                requests: counters(
                    "shared_list_requests_total",
                    "Lists and watch-lists that could be shared, by whether they were, or why not.",
                    &["outcome"],
                )?,
                fetches: counters(
                    "shared_list_fetches_total",
                    "Fetches made for several requests.",
                    &["result"],
                )?,
                saved_fetches: counter(
                    "shared_list_saved_fetches_total",
                    "Answers from a fetch that had already answered another request.",
                )?,
            },
            replica_peers: gauge("replica_peers", "Other gateways that this one shares its load with.")?,
            endpoints_displaced: gauge(
                "endpoints_displaced",
                "1 if an apiserver writes the endpoints of the kubernetes Service, although this gateway is to publish itself.",
            )?,
            watch_moves: counters("watch_moves_total", "Watches resumed on a new backend stream.", reason)?,
            watch_ends: counters("watch_ends_total", "Watches that ended.", reason)?,
            watch_refreshes: counters(
                "watch_refreshes_total",
                "Attempts to advance a stale cursor.",
                &["result"],
            )?,
            tls_failures: register(&registry, tls_failures())?,
            rejected_certificates: counters(
                "rejected_certificates_total",
                "Requests with a bad certificate.",
                reason,
            )?,
            certificate_expiry: gauges(
                "certificate_expiry_timestamp_seconds",
                "When a certificate in use expires.",
                &["certificate"],
            )?,
            client_certificate_expiry: gauges(
                "client_certificate_expiry_timestamp_seconds",
                "When the first of the client certificates in use expires.",
                &[],
            )?,
            buffer_bytes: gauges("buffer_bytes", "Bytes charged to a buffer budget.", &["buffer"])?,
            // A backend's name ends in a digit, and no reason has one, so the concatenation is unambiguous.
            backend_fault: gauges(
                "backend_fault",
                "1 if a comparison has shown the backend to be worse than the others in this way.",
                &["backend", "reason"],
            )?,
            backend_latency: seconds(
                "backend_latency_seconds",
                "How long the gateway's own consistent list takes.",
            )?,
            backend_lag: seconds(
                "backend_lag_seconds",
                "How far the backend's watch caches are behind etcd, at most.",
            )?,
            backend_ready: gauges("backend_ready", "1 if the backend passes its probes.", backend)?,
            backend_front_proxy: gauges(
                "backend_front_proxy_ready",
                "1 if the backend accepts the identities that the gateway asserts.",
                backend,
            )?,
            backend_drained: gauges("backend_drained", "1 if an operator has drained the backend.", backend)?,
            backend_open_requests: gauges(
                "backend_open_requests",
                "Requests, watches and tunnels that are open on the backend.",
                backend,
            )?,
            backend_watches: gauges("backend_watches", "Client watches on the backend.", backend)?,
            backend_connections: gauges("backend_connections", "Open connections to the backend.", backend)?,
            backend_ejections: counters(
                "backend_ejections_total",
                "Times that the backend was taken out of use for its health.",
                backend,
            )?,
            backend_goaways: counters(
                "backend_goaways_total",
                "Connections that the backend retired.",
                backend,
            )?,
            backend_token_disagreements: counters(
                "backend_token_disagreements_total",
                "Tokens that this backend rejected and another accepted.",
                backend,
            )?,
            backend_dead_connections: counters(
                "backend_dead_connections_total",
                "Connections to the backend that were closed because they had gone silent.",
                backend,
            )?,
            backend_dropped_headers: counters(
                "backend_dropped_headers_total",
                "Unusual request headers that were dropped because they were not shown to be harmless.",
                backend,
            )?,
            registry,
            cluster,
        };
        metrics.start_at_zero();
        Ok(metrics)
    }

    /// Creates the known series at zero. Otherwise `rate()` would miss the first increase of a series, and in a
    /// failover that is the one that matters.
    fn start_at_zero(&self) {
        for (counters, values) in [
            (&self.goaways, "chance overload replicas certificate idle drain"),
            (&self.replays, "unreachable refused lost shutting_down token front_proxy missing_api"),
            (&self.replays, "server_error throttled forbidden"),
            (&self.connection_moves, "failover balance"),
            (&self.refusals, "unauthorized bad_request unavailable lost draining rule loop too_many"),
            (&self.refusals, "blocked guard impersonation"),
            (&self.watch_moves, "broken ended unready drained expired rebalance failback"),
            (
                &self.watch_ends,
                "client timeout backend drain slow_client expired refused no_backend unstable rewound",
            ),
            (&self.watch_ends, "in_snapshot no_cursor unparsed aggregated error blocked"),
            (&self.watch_refreshes, "fresh stale"),
            (
                &self.sharing.requests,
                "shared alone small over_budget aggregated check_failed fetch_failed mismatch",
            ),
            (&self.sharing.fetches, "ok refused error over_budget unwanted"),
            (&self.limit_hits, "frames stalled_streams"),
            (&self.rejected_certificates, "expired untrusted"),
        ] {
            for value in values.split(' ') {
                counters.with_label_values(&[value]);
            }
        }
        if self.cluster.is_some() {
            self.limit_hits.with_label_values(&["cluster_connections"]);
        }
    }

    pub fn cluster(&self) -> Option<&str> {
        self.cluster.as_ref().map(ClusterName::as_str)
    }

    pub fn backend(&self, name: &str) -> BackendMetrics {
        BackendMetrics {
            requests: self.requests.of_backend(name),
            latency: self.backend_latency.with_label_values(&[name]),
            lag: self.backend_lag.with_label_values(&[name]),
            ready: self.backend_ready.with_label_values(&[name]),
            front_proxy: self.backend_front_proxy.with_label_values(&[name]),
            drained: self.backend_drained.with_label_values(&[name]),
            open_requests: self.backend_open_requests.with_label_values(&[name]),
            watches: self.backend_watches.with_label_values(&[name]),
            connections: self.backend_connections.with_label_values(&[name]),
            ejections: self.backend_ejections.with_label_values(&[name]),
            goaways: self.backend_goaways.with_label_values(&[name]),
            token_disagreements: self.backend_token_disagreements.with_label_values(&[name]),
            dead_connections: self.backend_dead_connections.with_label_values(&[name]),
            dropped_headers: self.backend_dropped_headers.with_label_values(&[name]),
            tls_failures: self.tls_failures.with_label_values(&["backend", "handshake"]),
        }
    }

    /// Drops the series of a backend that is no longer configured, so that no alert fires for it. Its request series
    /// are removed when its last request has ended.
    pub fn forget_backend(&self, name: &str, fault_reasons: &[&str]) {
        for gauges in [
            &self.backend_ready,
            &self.backend_front_proxy,
            &self.backend_drained,
            &self.backend_open_requests,
            &self.backend_watches,
            &self.backend_connections,
        ] {
            // The only error is that the series is gone already.
            let _ = gauges.remove_label_values(&[name]);
        }
        for gauges in [&self.backend_latency, &self.backend_lag] {
            let _ = gauges.remove_label_values(&[name]);
        }
        for reason in fault_reasons {
            let _ = self.backend_fault.remove_label_values(&[name, reason]);
        }
        for counters in [
            &self.backend_ejections,
            &self.backend_goaways,
            &self.backend_token_disagreements,
            &self.backend_dead_connections,
            &self.backend_dropped_headers,
        ] {
            let _ = counters.remove_label_values(&[name]);
        }
    }

    /// Returns all series, with some for these callers.
    pub(super) fn gather(&self, callers: &CallerReport) -> prometheus::Result<Vec<MetricFamily>> {
        let mut families = self.registry.gather();
        if !callers.callers.is_empty() {
            families.extend(caller_series(new_registry(self.cluster.as_ref())?, callers)?.gather());
        }
        Ok(families)
    }
}

/// Returns the sum of a counter over all its label values.
pub fn total(counters: &IntCounterVec) -> u64 {
    let families = counters.collect();
    families
        .iter()
        .flat_map(|family| family.get_metric())
        .map(|series| series.get_counter().get_value() as u64)
        .sum()
}

impl GaugeGuard {
    pub fn new(gauge: &IntGauge) -> Self {
        gauge.inc();
        Self(gauge.clone())
    }
}

impl Drop for GaugeGuard {
    fn drop(&mut self) {
        self.0.dec();
    }
}

pub(super) fn opts(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("evenkeel")
}

/// The process has series of this metric too, and of `tls_failures`.
pub(super) fn limit_hits() -> prometheus::Result<IntCounterVec> {
    IntCounterVec::new(opts("limit_hits_total", "Connections and streams closed at a limit."), &["limit"])
}

pub(super) fn tls_failures() -> prometheus::Result<IntCounterVec> {
    IntCounterVec::new(opts("tls_failures_total", "Failed TLS handshakes."), &["peer", "reason"])
}

fn new_registry(cluster: Option<&ClusterName>) -> prometheus::Result<Registry> {
    Registry::new_custom(None, cluster.map(|name| [("cluster".into(), name.to_string())].into()))
}

pub(super) fn register<C: Collector + Clone + 'static>(
    registry: &Registry,
    made: prometheus::Result<C>,
) -> prometheus::Result<C> {
    let collector = made?;
    registry.register(Box::new(collector.clone()))?;
    Ok(collector)
}
