//! The metrics that are about the whole gateway, and the page on which they meet the clusters'.

use std::collections::BTreeMap;
use std::sync::Arc;

use prometheus::proto::MetricFamily;
use prometheus::{Encoder, IntCounterVec, IntGauge, IntGaugeVec, Registry, TextEncoder};

use super::metrics::{Metrics, limit_hits, opts, register, tls_failures};
use crate::callers::report::CallerReport;

pub struct ProcessMetrics {
    registry: Registry,
    pub reloads: IntCounterVec,
    pub tasks: IntGauge,
    pub cluster_broken: IntGaugeVec,
    /// This and `tls_failures` count the connections that belong to no cluster yet.
    pub limit_hits: IntCounterVec,
    pub tls_failures: IntCounterVec,
}

impl ProcessMetrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = Registry::new();
        let gauges =
            |name, help, labels: &[&str]| register(&registry, IntGaugeVec::new(opts(name, help), labels));
        #[cfg(target_os = "linux")]
        registry.register(Box::new(prometheus::process_collector::ProcessCollector::for_self()))?;
        let build = gauges("build_info", "Always 1, labelled with the gateway's version.", &["version"])?;
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        let reloads = IntCounterVec::new(
            opts("reloads_total", "Reloads of the config and the key files."),
            &["result"],
        );
        let metrics = Self {
            reloads: register(&registry, reloads)?,
            tasks: register(&registry, IntGauge::with_opts(opts("tasks", "Live tasks on all workers.")))?,
            cluster_broken: gauges(
                "cluster_broken",
                "1 if the cluster's settings, key files or listen address have not been taken up.",
                &["cluster"],
            )?,
            limit_hits: register(&registry, limit_hits())?,
            tls_failures: register(&registry, tls_failures())?,
            registry,
        };
        for (counters, values) in
            [(&metrics.reloads, ["ok", "failed"]), (&metrics.limit_hits, ["connections", "handshakes"])]
        {
            for value in values {
                counters.with_label_values(&[value]);
            }
        }
        Ok(metrics)
    }

    pub fn gather(&self) -> Vec<MetricFamily> {
        self.registry.gather()
    }
}

/// Renders `families` and the clusters' metrics in Prometheus's text format. Each cluster comes with the callers to name.
pub fn render(
    mut families: Vec<MetricFamily>,
    clusters: &[(Arc<Metrics>, CallerReport)],
) -> prometheus::Result<Vec<u8>> {
    for (metrics, callers) in clusters {
        families.extend(metrics.gather(callers)?);
    }
    // The format wants all series of one name together.
    let mut by_name = BTreeMap::<String, MetricFamily>::new();
    for mut family in families {
        match by_name.get_mut(family.name()) {
            Some(first) => first.mut_metric().extend(family.take_metric()),
            None => drop(by_name.insert(family.name().into(), family)),
        }
    }
    let mut text = Vec::new();
    TextEncoder::new().encode(&Vec::from_iter(by_name.into_values()), &mut text)?;
    Ok(text)
}
