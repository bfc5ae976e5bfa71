//! What the live view and the printed table both show.

use crate::admin::report::Top;
use crate::callers::Usage;
use crate::callers::report::{CallerReport, CallerUsage, DeprecatedUse, Part, Sort};
use crate::cli::table::{percent, short};
use crate::clock::date;

/// Each column's head, and the order that it stands for.
pub const HEADS: [(&str, Option<Sort>); 9] = [
    ("COST", Some(Sort::Cost)),
    ("REQ/S", Some(Sort::Requests)),
    ("BYTES/S", Some(Sort::Bytes)),
    ("TIME/S", Some(Sort::Time)),
    ("WATCHES", Some(Sort::Watches)),
    ("EVENTS/S", Some(Sort::Events)),
    ("ERRORS", Some(Sort::Errors)),
    ("429S", Some(Sort::Throttled)),
    ("HELD", None),
];

pub const DEPRECATED_HEADS: [&str; 6] =
    ["LAST CALLED", "CALLS", "DEPRECATED API", "USER", "USER AGENT", "WARNING"];

pub fn figures(usage: &Usage, report: &CallerReport) -> [String; HEADS.len()] {
    let rate = |count: f64| short(count / report.seconds.max(1.0));
    let count = |count: u32| if count < 100_000 { count.to_string() } else { short(count.into()) };
    [
        percent(report.share_of(usage)),
        rate(usage.requests as f64),
        rate(usage.bytes as f64),
        rate(usage.apiserver_seconds),
        count(usage.watches),
        rate(usage.events as f64),
        count(usage.errors),
        count(usage.throttled),
        count(usage.held),
    ]
}

pub fn details(caller: &CallerUsage) -> [(&'static str, &[Part]); 3] {
    [
        ("VERB AND RESOURCE", &caller.operations),
        ("SOURCE", &caller.sources),
        ("USER AGENT", &caller.user_agents),
    ]
}

pub fn deprecated_cells(used: &DeprecatedUse) -> [String; DEPRECATED_HEADS.len()] {
    let DeprecatedUse { user, user_agent, api, warning, requests, last_called } = used.clone();
    [date(last_called).to_string(), requests.to_string(), api, user, user_agent, warning]
}

/// Returns what each gateway's guard has done, if anything, and which gateways have answered.
pub fn notes(top: &Top) -> Vec<String> {
    let active = top.guards.iter().filter(|entry| entry.guard.episode.is_some());
    let guards = active.map(|entry| match top.guards.len() {
        1 => entry.guard.to_string(),
        _ => format!("{}: {}", entry.gateway, entry.guard),
    });
    guards.chain(top.reach.iter().map(ToString::to_string)).collect()
}

/// The live view shows a caller's own row, and then a blank row, a head and the parts for each kind of detail.
pub fn detail_row_count(caller: &CallerUsage) -> usize {
    1 + details(caller).iter().map(|(_, parts)| 2 + parts.len()).sum::<usize>()
}
