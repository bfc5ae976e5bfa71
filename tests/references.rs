//! Keeps the reference pages in step with the code.

use clap::CommandFactory;
use evenkeel::config::{KEYS, LIMIT_KEYS, MATCH_KEYS, RULE_KEYS};

#[track_caller]
fn assert_all_in(page: &str, names: impl IntoIterator<Item = String>) {
    let names: Vec<_> = names.into_iter().collect();
    let missing: Vec<_> = names.iter().filter(|name| !page.contains(&format!("`{name}`"))).collect();
    assert!(!names.is_empty() && missing.is_empty(), "not documented: {missing:?}");
}

#[test]
fn every_key_and_flag_is_documented() {
    let page = include_str!("../docs/configuration.md");
    assert_all_in(page, KEYS.iter().map(ToString::to_string));
    let command = evenkeel::cli::Cli::command();
    let flags =
        command.find_subcommand("run").unwrap().get_arguments().filter_map(|argument| argument.get_long());
    assert_all_in(page, flags.map(|flag| format!("--{flag}")));
    assert_all_in(
        include_str!("../docs/rules.md"),
        [&RULE_KEYS[1..], MATCH_KEYS, LIMIT_KEYS].concat().iter().map(ToString::to_string),
    );
}

#[test]
fn every_metric_is_documented_and_the_dashboard_uses_no_other() {
    let declarations = ["counters(", "gauges(", "gauge(", "opts("]
        .map(|call| include_str!("../src/telemetry/metrics.rs").split(call).skip(1));
    let names = declarations
        .into_iter()
        .flatten()
        .filter_map(|rest| rest.trim_start().strip_prefix('"')?.split('"').next());
    let names: Vec<_> = names.map(|name| format!("evenkeel_{name}")).collect();
    assert_all_in(include_str!("../docs/metrics.md"), names.clone());

    let words =
        include_str!("../grafana/evenkeel.json").split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let used: Vec<_> = words
        .filter(|word| word.starts_with("evenkeel_"))
        .map(|word| word.trim_end_matches("_bucket"))
        .collect();
    assert!(!used.is_empty() && used.iter().all(|name| names.iter().any(|known| known == name)), "{used:?}");
}
