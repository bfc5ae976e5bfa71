//! `evenkeel top`

mod columns;
mod draw;
mod live;
mod screen;

use std::io::{IsTerminal, Write};
use std::time::Duration;

use self::columns::{DEPRECATED_HEADS, HEADS, deprecated_cells, figures};
use super::outcome::{Format, Outcome};
use super::remote::{Remote, ScopeArgs};
use super::table::{duration, table};
use crate::admin::report::Top;
use crate::callers::MAX_HISTORY;
use crate::callers::report::{CallerQuery, MAX_CALLERS, Sort};
use crate::config::value::{self, Parsed};
use crate::text::printable;

#[derive(clap::Args)]
pub struct Args {
    /// How far to look back, up to 6h
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = look_back)]
    since: Duration,
    /// Show this caller's verbs, resources, addresses and user agents
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Show all nodes as one caller
    #[arg(long)]
    fold_nodes: bool,
    /// Show only who has called deprecated APIs
    #[arg(long)]
    deprecated: bool,
    /// The figure to rank by
    #[arg(long, value_name = "FIGURE", default_value = "cost")]
    sort: Sort,
    /// How many callers to print, up to 1000 [default: 30 as text, 1000 as JSON]
    #[arg(long, value_name = "N", value_parser = |text: &str| value::count(1..=MAX_CALLERS as u32)(text))]
    limit: Option<u32>,
    /// Print once in this format [default: a live view in a terminal, otherwise text]
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    scope: ScopeArgs,
    #[command(flatten)]
    remote: Remote,
}

pub const EXAMPLES: &str = "\
Examples:
  evenkeel top
  evenkeel top --since 30m --fold-nodes --output json
  evenkeel top --deprecated --output text";

pub async fn run(args: &Args) -> Outcome {
    let (gateway, scope) = (args.remote.client().await?, args.scope.scope());
    let usual_limit = if args.output == Some(Format::Json) { MAX_CALLERS } else { 30 };
    let query = CallerQuery {
        seconds: args.since.as_secs(),
        fold_nodes: args.fold_nodes,
        user: args.user.clone(),
        sort: args.sort,
        limit: args.limit.map_or(usual_limit, |limit| limit as usize),
        ..CallerQuery::default()
    };
    if args.output.is_none() && std::io::stdout().is_terminal() && std::io::stdin().is_terminal() {
        return live::run(&gateway, scope, screen::Screen::new(query, args.deprecated)).await;
    }
    let top = gateway.top(&query, scope).await?;
    let report = match args.output {
        Some(Format::Json) => serde_json::to_string_pretty(&top)? + "\n",
        _ => describe(&top, args),
    };
    Ok(std::io::stdout().write_all(report.as_bytes())?)
}

fn look_back(text: &str) -> Parsed<Duration> {
    let time = humantime::parse_duration(text)
        .ok()
        .filter(|time| (Duration::from_secs(1)..=MAX_HISTORY).contains(time));
    time.ok_or("write a duration from 1s to 6h with its unit, such as 30m".into())
}

fn describe(top: &Top, args: &Args) -> String {
    let (report, mut parts) = (&top.report, Vec::new());
    let rows = |head, rows: Vec<(&str, _)>| {
        let cells = rows.into_iter().map(|(name, usage)| with_last(figures(usage, report), name.to_owned()));
        table(with_last(HEADS.map(|(head, _)| head), head), cells)
    };
    if !args.deprecated {
        parts.push(format!("These figures cover the last {}.\n", duration(report.seconds as u64)));
        parts
            .push(rows("USER", report.callers.iter().map(|caller| (&*caller.user, &caller.usage)).collect()));
    }
    for caller in report.callers.iter().filter(|_| args.user.is_some() && !args.deprecated) {
        for (head, details) in columns::details(caller) {
            parts.push(rows(head, details.iter().map(|part| (&*part.name, &part.usage)).collect()));
        }
    }
    match report.deprecated.len() {
        0 if args.deprecated => {
            parts.push("Nobody has called a deprecated API since the gateway started.\n".into())
        }
        0 => {}
        _ => parts.push(table(DEPRECATED_HEADS, report.deprecated.iter().map(deprecated_cells))),
    }
    parts.push(columns::notes(top).iter().map(|note| printable(note) + "\n").collect());
    parts.join("\n")
}

fn with_last<T: Clone>(cells: [T; HEADS.len()], last: T) -> [T; HEADS.len() + 1] {
    std::array::from_fn(|index| cells.get(index).unwrap_or(&last).clone())
}
