//! `evenkeel status`

use std::io::Write;

use super::outcome::{Format, Outcome};
use super::remote::{Remote, ScopeArgs};
use super::table::{duration, percent, short, table};
use crate::admin::report::{ClusterState, ClusterSummary, SharedListsStatus, Status};
use crate::clock::date;
use crate::config::IdentityMode;
use crate::text::printable;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    remote: Remote,
    #[command(flatten)]
    scope: ScopeArgs,
    /// The output format: a table, or JSON
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

pub const EXAMPLES: &str = "\
Examples:
  evenkeel status
  evenkeel status --cluster blue
  evenkeel status --config /etc/evenkeel/evenkeel.yaml --output json";

pub async fn run(args: &Args) -> Outcome {
    let status = args.remote.client().await?.status(args.scope.scope()).await?;
    let report = match args.output {
        Format::Text => describe_all(&status),
        Format::Json => serde_json::to_string_pretty(&status)? + "\n",
    };
    Ok(std::io::stdout().write_all(report.as_bytes())?)
}

fn describe_all(status: &Status) -> String {
    let reach = status.reach.iter().map(|reach| printable(&reach.to_string()) + "\n");
    status.all().map(describe).chain(reach).collect::<Vec<_>>().join("\n")
}

fn describe_shared_lists(status: &SharedListsStatus) -> String {
    let [held, budget] =
        [status.held_bytes, status.budget_bytes].map(|bytes| bytes as f64 / f64::from(1 << 20));
    format!(
        "Shared lists have saved {} fetches, and hold {held:.1} of {budget:.0} MiB.\n",
        status.saved_fetches
    )
}

fn describe_identity(status: &Status) -> String {
    let mode = (status.identity != IdentityMode::FrontProxy)
        .then(|| format!("The identity mode is {}.", status.identity));
    mode.iter().chain(&status.left_out).map(|sentence| printable(sentence) + "\n").collect()
}

fn describe(status: &Status) -> String {
    let readiness = status.trouble.as_ref().map_or("ready".into(), |why| format!("not ready ({why})"));
    let cluster = status.cluster.as_ref().map(|name| format!(" for the cluster {name}")).unwrap_or_default();
    let place = if status.name.is_empty() { String::new() } else { format!(" on {}", status.name) };
    let summary = format!(
        "evenkeel {}{place} is {readiness}{cluster}, with {} client connections",
        status.version, status.clients
    );
    let guard: String = status.guard.iter().map(|guard| printable(&guard.to_string()) + "\n").collect();
    let shared_lists = status.shared_lists.as_ref().map(describe_shared_lists).unwrap_or_default();
    let identity = describe_identity(status);
    let unapplied: String =
        status.unapplied.iter().map(|problem| format!("Not taken up: {}\n", printable(problem))).collect();
    if let Some(clusters) = &status.clusters {
        return format!("{}\n{unapplied}\n{}", printable(&summary), describe_clusters(clusters));
    }
    let backends = status.backends.iter().map(|backend| {
        [
            backend.name.clone(),
            backend.health.state.to_string(),
            format!("{:.0}%", backend.share * 100.0),
            format!("{:.1}", backend.requests_per_second),
            backend.watches.to_string(),
            backend.open.to_string(),
            backend.error_rate.map_or(UNKNOWN.into(), |rate| format!("{:.1}%", rate * 100.0)),
            backend.latency_seconds.map_or(UNKNOWN.into(), milliseconds),
            backend.lag_seconds.map_or(UNKNOWN.into(), milliseconds),
            backend.health.reason.clone(),
        ]
    });
    let callers = status.top_callers.iter().map(|caller| {
        let (requests, bytes) =
            (format!("{:.1}", caller.requests_per_second), short(caller.bytes_per_second));
        [percent(caller.cost_share), requests, bytes, caller.user.clone(), caller.user_agent.clone()]
    });
    let blocks = status.blocks.iter().map(|block| {
        let effect = block.spec.rate.map_or("stop".into(), |rate| format!("{rate}/s"));
        let matching = block.matching.clone() + if block.spec.force { " --force" } else { "" };
        let (hits, spared) = (block.hits.to_string(), block.spared.to_string());
        [
            block.id.clone(),
            duration(block.seconds_left),
            effect,
            hits,
            spared,
            matching,
            block.spec.reason.clone(),
        ]
    });
    let rules = status.rules.iter().map(|rule| {
        let name = rule.name.clone() + if rule.dry_run { " (dry run)" } else { "" };
        [name, rule.hits.to_string(), rule.refusals.to_string()]
    });
    let certificates = status.expiring_certificates.iter();
    let certificates =
        certificates.map(|certificate| [date(certificate.not_after).to_string(), certificate.user.clone()]);
    let blocks = table(["BLOCK", "LEFT", "EFFECT", "HITS", "SPARED", "MATCH", "REASON"], blocks);
    let rules = table(["RULE", "HITS", "REFUSED"], rules);
    let parts = [
        printable(&summary) + "\n" + &unapplied + &identity + &guard + &shared_lists,
        table(
            [
                "BACKEND",
                "STATE",
                "SHARE",
                "REQUESTS/S",
                "WATCHES",
                "OPEN",
                "ERRORS",
                "LATENCY",
                "LAG",
                "REASON",
            ],
            backends,
        ),
        table(["COST", "REQUESTS/S", "BYTES/S", "USER", "USER AGENT"], callers),
        if status.blocks.is_empty() { String::new() } else { blocks },
        if status.rules.is_empty() { String::new() } else { rules },
        table(["CERTIFICATE EXPIRES", "USER"], certificates),
    ];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

fn describe_clusters(clusters: &[ClusterSummary]) -> String {
    let rows = clusters.iter().map(|cluster| {
        let unapplied = cluster.unapplied.iter().map(|problem| format!("Not taken up: {problem}"));
        [
            cluster.name.clone(),
            cluster.state.to_string(),
            if cluster.state == ClusterState::Broken { UNKNOWN.into() } else { cluster.identity.to_string() },
            format!("{}/{}", cluster.ready_backends, cluster.backends),
            cluster.clients.to_string(),
            format!("{:.1}", cluster.requests_per_second),
            cluster.watches.to_string(),
            cluster.blocks.to_string(),
            cluster.trouble.clone().into_iter().chain(unapplied).collect::<Vec<_>>().join(". "),
        ]
    });
    table(
        ["CLUSTER", "STATE", "IDENTITY", "READY", "CLIENTS", "REQUESTS/S", "WATCHES", "BLOCKS", "REASON"],
        rows,
    )
}

fn milliseconds(seconds: f64) -> String {
    format!("{:.0}ms", seconds * 1000.0)
}

const UNKNOWN: &str = "-";
