//! Keeps the reference pages in step with the code.

use clap::CommandFactory;
use evenkeel::config::{CLUSTER_KEYS, KEYS, LIMIT_KEYS, MATCH_KEYS, RULE_KEYS};

#[track_caller]
fn assert_all_in(page: &str, names: impl IntoIterator<Item = String>) {
    let names: Vec<_> = names.into_iter().collect();
    let missing: Vec<_> = names.iter().filter(|name| !page.contains(&format!("`{name}`"))).collect();
    assert!(!names.is_empty() && missing.is_empty(), "not documented: {missing:?}");
}

#[test]
fn every_key_and_flag_is_documented() {
    let page = include_str!("../docs/configuration.md");
    assert_all_in(page, KEYS.iter().chain(CLUSTER_KEYS).map(ToString::to_string));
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
fn every_command_has_an_example_and_every_example_in_the_guides_parses() {
    let command = evenkeel::cli::Cli::command();
    let docs = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let pages = docs.filter(|path| path.extension().is_some_and(|kind| kind == "md"));
    let mut texts: Vec<_> = pages.map(|path| std::fs::read_to_string(path).unwrap()).collect();
    texts.extend(command.get_subcommands().map(|command| command.get_after_help().unwrap().to_string()));
    let text = texts.join("\n").replace("\\\n", "");
    let lines =
        text.lines().map(str::trim).filter(|line| line.starts_with("evenkeel ") && !line.contains("..."));
    let mut shown = std::collections::HashSet::new();
    for line in lines {
        let words = shlex::split(line.split(['#', '>', '&']).next().unwrap()).unwrap();
        command.clone().try_get_matches_from(&words).unwrap_or_else(|error| panic!("{line}: {error}"));
        shown.insert(words[1].clone());
    }
    assert_eq!(shown.len(), command.get_subcommands().count());
    let doctor = command.find_subcommand("doctor").unwrap().get_arguments().take(4);
    assert_all_in(
        include_str!("../docs/doctor.md"),
        doctor.map(|flag| format!("--{}", flag.get_long().unwrap())),
    );
}

#[test]
fn every_metric_is_documented_and_the_dashboard_uses_no_other() {
    let source = concat!(
        include_str!("../src/telemetry/metrics.rs"),
        include_str!("../src/telemetry/process_metrics.rs")
    );
    let declarations = ["counters(", "counter(", "gauges(", "gauge(", "seconds(", "opts("]
        .map(|call| source.split(call).skip(1));
    let names = declarations
        .into_iter()
        .flatten()
        .filter_map(|rest| rest.trim_start().strip_prefix('"')?.split('"').next());
    let of_callers = include_str!("../src/telemetry/caller_series.rs")
        .split('"')
        .filter(|text| text.starts_with("caller_"));
    let names: Vec<_> = names.chain(of_callers).map(|name| format!("evenkeel_{name}")).collect();
    assert_all_in(include_str!("../docs/metrics.md"), names.clone());

    let words =
        include_str!("../grafana/evenkeel.json").split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let used: Vec<_> = words
        .filter(|word| word.starts_with("evenkeel_"))
        .map(|word| word.trim_end_matches("_bucket"))
        .collect();
    assert!(!used.is_empty() && used.iter().all(|name| names.iter().any(|known| known == name)), "{used:?}");
}
