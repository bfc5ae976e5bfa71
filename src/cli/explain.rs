//! `evenkeel explain`

use std::io::Write;
use std::net::IpAddr;

use http::{HeaderMap, Method, Uri};

use super::outcome::Outcome;
use super::remote::ClusterArg;
use super::settings::Settings;
use crate::callers::UserInfo;
use crate::config::{ClusterConfig, Fallback, Limit, Rule};
use crate::kube::request_info::{RequestInfo, RequestKind};
use crate::policy::{Policy, RequestAttributes};

#[derive(clap::Args)]
pub struct Args {
    /// The request's HTTP method, such as GET
    method: String,
    /// A URL, or a path with its query
    url: Uri,
    /// The caller's user name
    #[arg(long, default_value = "system:anonymous")]
    user: String,
    /// A group of the caller; repeat it for each
    #[arg(long)]
    group: Vec<String>,
    /// The request's User-Agent
    #[arg(long, default_value = "", hide_default_value = true)]
    user_agent: String,
    /// The client's address
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    source: IpAddr,
    #[command(flatten)]
    cluster: ClusterArg,
    #[command(flatten)]
    settings: Settings,
}

pub const EXAMPLES: &str = "\
Example:
  evenkeel explain --config evenkeel.yaml --user alice --group dev GET '/api/v1/pods?limit=500'";

/// Prints how the rules would treat the request. It reads no key file and calls no server.
pub fn run(args: &Args) -> Outcome {
    let config = args.settings.sources().load().map_err(|invalid| invalid.problems)?;
    config.select(args.cluster.name.as_ref())?.iter().try_for_each(|cluster| explain(args, cluster))
}

fn explain(args: &Args, config: &ClusterConfig) -> Outcome {
    let method: Method =
        args.method.to_ascii_uppercase().parse().map_err(|_| format!("{:?} is not a method", args.method))?;
    let info = RequestInfo::classify(&method, &args.url, &HeaderMap::new());
    let attributes = RequestAttributes {
        info: &info,
        uri: &args.url,
        user_agent: (&args.user_agent).into(),
        source: args.source,
    };
    let user = UserInfo::authenticated(&args.user, args.group.clone());
    let matched = Policy::new(&config.rules, &Policy::default()).matches(&attributes, &user);
    let (dry_runs, rule): (Vec<_>, Vec<_>) =
        matched.iter().map(|rule| &rule.config).partition(|rule| rule.dry_run);
    let rule = rule.first().copied();

    let mut lines = Vec::from_iter(config.name().map(|name| ("cluster", name.to_owned())));
    lines.push(("class", class(&attributes)));
    lines.extend(dry_runs.iter().map(|rule| ("dry run", rule.name.clone())));
    lines.push((
        "rule",
        rule.map_or("none".into(), |rule| {
            format!("{}{}", rule.name, if rule.deny { ", which denies it" } else { "" })
        }),
    ));
    lines.push(("limit", rule.and_then(|rule| rule.limit.as_ref()).map_or("none".into(), limit)));
    lines.push(("backends", backends(config, rule)));
    let mut stdout = std::io::stdout();
    Ok(lines.iter().try_for_each(|(label, text)| writeln!(stdout, "{:<10}{text}", format!("{label}:")))?)
}

fn class(attributes: &RequestAttributes<'_>) -> String {
    let info = attributes.info;
    let mut parts = vec![info.verb.as_str().to_ascii_lowercase()];
    match info.resource() {
        None => parts.push(format!("path {:?}", info.path())),
        Some(r) => {
            let named = [
                ("resource", r.plural),
                ("subresource", r.subresource),
                ("group", r.group),
                ("namespace", r.namespace),
                ("name", r.name),
            ];
            parts.extend(
                named
                    .iter()
                    .filter(|(_, value)| !value.is_empty())
                    .map(|(label, value)| format!("{label} {value:?}")),
            );
        }
    }
    parts.extend(attributes.is_unpaginated().then(|| "unpaginated".into()));
    parts.extend(attributes.is_watch_list().then(|| "watch-list".into()));
    parts.extend((info.kind != RequestKind::Plain).then(|| "long-running".into()));
    parts.join(", ")
}

fn limit(limit: &Limit) -> String {
    let parts = [
        limit.rate.map(|rate| format!("{rate} a second with a burst of {}", limit.burst)),
        limit.in_flight.map(|count| format!("{count} in flight")),
        Some(if limit.per_user { "for each user" } else { "shared by all" }.into()),
        (limit.queue > 0).then(|| {
            format!(
                "a queue of {} for up to {}",
                limit.queue,
                humantime::format_duration(limit.queue_timeout)
            )
        }),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn backends(config: &ClusterConfig, rule: Option<&Rule>) -> String {
    let list = |endpoints: Vec<String>| endpoints.join(", ");
    match rule {
        Some(rule) if rule.deny => "none".into(),
        Some(rule) if !rule.backends.is_empty() => {
            let otherwise = if rule.fallback == Fallback::Any { "any other" } else { "refuse" };
            format!(
                "{}; if none of those is usable, {otherwise}",
                list(rule.backends.iter().map(ToString::to_string).collect())
            )
        }
        _ if config.discovery.is_some() => "any that discovery has found".into(),
        _ => list(config.backends.iter().map(|backend| backend.endpoint.to_string()).collect()),
    }
}
