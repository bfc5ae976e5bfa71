//! Answers `/metrics`. The gauges that nothing else keeps up to date are set here.

use std::rc::Rc;

use http::StatusCode;

use super::gateway::GatewayReporter;
use super::pages::{Page, page, text};
use super::reporter::Reporter;
use crate::callers::report::{CallerQuery, CallerReport};
use crate::downstream::SharedState;
use crate::telemetry::render;

/// With `only`, the page has that cluster's series and none of the process's.
pub async fn scrape(gateway: &GatewayReporter, only: Option<Rc<Reporter>>) -> Page {
    let process = only.is_none().then(|| gateway.metrics.clone());
    update_process_gauges(gateway);
    let mut clusters = Vec::new();
    for cluster in only.map_or_else(|| gateway.all(), |only| vec![only]) {
        update_cluster_gauges(&cluster.shared);
        let limit = cluster.config().callers.metrics;
        let callers = match limit {
            0 => CallerReport::default(),
            _ => {
                cluster
                    .callers(CallerQuery { limit, detailed: 0, fold_nodes: true, ..CallerQuery::default() })
                    .await
            }
        };
        clusters.push((cluster.shared.metrics.clone(), callers));
    }
    // Rendering happens on another thread, because the backends' health probes run on this one.
    let rendering = move || render(process.map(|metrics| metrics.gather()).unwrap_or_default(), &clusters);
    match tokio::task::spawn_blocking(rendering).await {
        Ok(Ok(rendered)) => page(prometheus::TEXT_FORMAT, rendered),
        _ => text(StatusCode::INTERNAL_SERVER_ERROR, "the metrics could not be encoded"),
    }
}

fn update_process_gauges(gateway: &GatewayReporter) {
    let workers = gateway.serving.get().into_iter().flat_map(|serving| &serving.workers);
    gateway.metrics.tasks.set(workers.map(|worker| worker.metrics().num_alive_tasks() as i64).sum());
}

fn update_cluster_gauges(SharedState { metrics, budgets, client_certificates, .. }: &SharedState) {
    for (name, budget) in [
        ("header", &budgets.header),
        ("replay", &budgets.replay),
        ("event", &budgets.event),
        ("shared_list", &budgets.shared_list),
    ] {
        metrics.buffer_bytes.with_label_values(&[name]).set(budget.used() as i64);
    }
    match client_certificates.soonest(1).first() {
        Some(soonest) => {
            metrics.client_certificate_expiry.with_label_values::<&str>(&[]).set(soonest.not_after)
        }
        None => metrics.client_certificate_expiry.reset(),
    }
}
