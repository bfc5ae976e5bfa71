//! What a successor takes from the running gateway beside its sockets, and the proof that it can serve in its place.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use futures_util::{StreamExt, stream};
use tokio::time::timeout;

use super::clusters::Clusters;
use super::served_cluster::ServedCluster;
use super::start_error::StartError;
use crate::admin::client::{AdminClient, Scope};
use crate::admin::report::{ClusterState, ClusterSummary, Status};
use crate::cluster::ClusterSnapshot;
use crate::config::Endpoint;

/// Waits for the probes of all backends. A gateway with one cluster must be able to serve it, while one of several
/// clusters may be down for the old process too.
pub async fn until_probed(clusters: &Clusters, limit: Duration) -> Result<(), StartError> {
    if clusters.config().has_named_clusters {
        until_all(clusters, limit, ClusterSnapshot::is_probed).await;
    } else {
        try_join_all(clusters.all().iter().map(|cluster| until_able_to_serve(cluster, limit))).await?;
        until_settled(clusters, FIRST_PROBES_TIMEOUT).await;
    }
    Ok(())
}

pub async fn until_settled(clusters: &Clusters, limit: Duration) {
    until_all(clusters, limit, ClusterSnapshot::is_settled).await;
}

async fn until_all(clusters: &Clusters, limit: Duration, is_done: fn(&ClusterSnapshot) -> bool) {
    let all = clusters.all();
    let settled = all.iter().map(async |cluster| {
        // The sender lives for as long as the cluster does.
        let _ = cluster.handle.snapshot.clone().wait_for(|snapshot| is_done(snapshot)).await;
    });
    let _ = timeout(limit, join_all(settled)).await;
}

/// Takes the drains and the blocks over. It fails if this process could not serve a cluster that `old` does, so that a
/// bad config cannot replace a good one. `broken` names the clusters that this process has not started.
pub async fn inherit(old: &AdminClient, clusters: &Clusters, broken: &[String]) -> Result<(), StartError> {
    let status =
        timeout(STEP_TIMEOUT, old.status(Scope::Local)).await.unwrap_or(Err("it does not answer".into()));
    let status = status
        .inspect_err(|why| tracing::warn!(reason = why.as_str(), "cannot ask the old process for its drains"))
        .ok();
    let summaries = status.as_ref().and_then(|status| status.clusters.as_deref());
    let served = || summaries.into_iter().flatten().filter(|summary| summary.state != ClusterState::Broken);
    let all = clusters.all();
    // A broken file may be reported under another name than its cluster has, so any one may be the cause of a loss.
    let is_lost =
        |summary: &&ClusterSummary| all.iter().all(|cluster| cluster.reporter.name() != summary.name);
    if let Some(broken) = broken.first() {
        let lost = match summaries {
            None => Some(broken),
            Some(_) => served().find(is_lost).map(|summary| &summary.name),
        };
        if let Some(name) = lost {
            let fault =
                format!("the cluster {name} would not be served; `evenkeel check` shows which files are bad");
            return Err(StartError::Takeover(fault));
        }
    }

    let mut required = Vec::new();
    let mut kept = Vec::new();
    for cluster in &all {
        let name = cluster.loaded().config.name.clone();
        let summary = served().find(|summary| summary.name == cluster.reporter.name());
        // The drains are read from `/status`, because every release shows them there.
        let drains = match name {
            None => {
                status.as_ref().filter(|_| summaries.is_none()).map(|status| parse(Status::drains(status)))
            }
            Some(_) => summary.map(|summary| parse(summary.drained.iter().map(String::as_str))),
        };
        if let Some(drains) = drains {
            cluster.reporter.cluster.restore_drains(drains);
            kept.push((old.for_cluster(name.clone()), cluster));
        }
        // If the old process has no list of clusters, nothing shows which of them may be down.
        if name.is_none() || summaries.is_none() || summary.is_some_and(|summary| summary.ready_backends > 0)
        {
            required.push(cluster);
        }
    }
    // An older release has no orders.
    let take_orders = stream::iter(kept).for_each_concurrent(MAX_CALLS, async |(old, cluster)| {
        if let Ok(orders) = old.orders().await {
            cluster.reporter.overrides.inherit(&orders);
        }
    });
    if timeout(STEP_TIMEOUT, take_orders).await.is_err() {
        tracing::warn!("the old process has not shown all its blocks in time");
    }
    try_join_all(required.into_iter().map(|cluster| until_able_to_serve(cluster, STEP_TIMEOUT)))
        .await
        .map(drop)
}

fn parse<'a>(backends: impl Iterator<Item = &'a str>) -> Vec<Endpoint> {
    backends.filter_map(|name| Endpoint::parse(name).ok()).collect()
}

async fn until_able_to_serve(cluster: &ServedCluster, limit: Duration) -> Result<(), StartError> {
    let mut snapshot = cluster.handle.snapshot.clone();
    if timeout(limit, snapshot.wait_for(|snapshot| ClusterSnapshot::can_serve(snapshot))).await.is_ok() {
        return Ok(());
    }
    let snapshot = snapshot.borrow();
    let place = snapshot.config.name().map(|name| format!(" the cluster {name}")).unwrap_or_default();
    Err(StartError::Takeover(format!("no backend can serve{place}: {}", snapshot.why_unavailable())))
}

/// How long a new process waits for the first probes of all its backends.
pub const FIRST_PROBES_TIMEOUT: Duration = Duration::from_secs(1);
/// The new process takes three such steps while the old one waits for 10 s.
const STEP_TIMEOUT: Duration = Duration::from_secs(3);
/// The old process's admin listener takes 64 connections.
const MAX_CALLS: usize = 8;
