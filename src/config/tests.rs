use std::path::PathBuf;
use std::sync::Arc;

use super::sources::{Flag, Sources};
use super::types::ClusterConfig;

const MINIMAL: &str =
    "apiVersion: evenkeel/v1\nlisten: 127.0.0.1:8443\npki:\n  dir: pki\nbackends:\n  - 10.0.0.1:6443\n";

fn parse(contents: impl AsRef<[u8]>, flags: Vec<Flag>) -> Result<Arc<ClusterConfig>, String> {
    let sources = Sources { file: Some("etc/evenkeel.yaml".into()), flags };
    sources
        .parse(contents.as_ref())
        .map(|mut config| config.clusters.remove(0))
        .map_err(|invalid| invalid.problems.to_string())
}

#[test]
fn a_file_means_the_same_however_an_editor_saved_it() {
    let utf16: Vec<u8> = format!("\u{feff}{MINIMAL}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let plain = parse(MINIMAL, vec![]).unwrap();
    for contents in [
        format!("\u{feff}{MINIMAL}").into_bytes(),
        MINIMAL.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}# made by hand\r\n---\r\n{MINIMAL}...\n").into_bytes(),
        format!("{MINIMAL}---\n").into_bytes(),
        MINIMAL.trim_end().into(),
        MINIMAL.replace(' ', "\u{a0}").into_bytes(),
        utf16,
    ] {
        let config = parse(&contents, vec![]).unwrap();
        assert_eq!((config.listen(), &config.backends), (plain.listen(), &plain.backends));
        assert_eq!(config.pki.backend_ca.path, PathBuf::from("etc/pki/ca.crt"));
    }
}

#[test]
fn ipv6_literals_need_no_quotes() {
    let contents =
        MINIMAL.replace("127.0.0.1:8443", "[::]:8443").replace("10.0.0.1:6443", "[fd00::1]:6443 # one");
    let config = parse(contents, vec![]).unwrap();
    assert_eq!(config.listen().to_string(), "[::]:8443");
    assert_eq!(config.backends[0].endpoint.to_string(), "[fd00::1]:6443");
    for list in ["[[fd00::1]:6443,[fd00::2]:6443/]", "\n  - [fd00::1]\n  - [fd00::2]:6443/"] {
        let config = parse(MINIMAL.replace("\n  - 10.0.0.1:6443", &format!(" {list}")), vec![]).unwrap();
        let backends: Vec<_> = config.backends.iter().map(|backend| backend.endpoint.to_string()).collect();
        assert_eq!(backends, ["[fd00::1]:6443", "[fd00::2]:6443"]);
    }
}

#[test]
fn every_problem_is_reported_with_its_line_key_and_remedy() {
    let contents = "\
apiVersion: evenkeel/v2
listen: everywhere
goaway-chance: 0.1
balance:
  mdoe: request
  slowStart: 5
pki: /etc/kubernetes/pki
backends:
  - http://10.0.0.1
  - url: 10.0.0.2
    servername: a
  - 10.0.0.2:6443
workers: 1
workers: 2
";
    let report = parse(contents, vec![]).unwrap_err();
    let expected = [
        ":1: apiVersion: \"evenkeel/v2\" is not valid; this release reads evenkeel/v1",
        ":1: pki.dir: not set; set pki.dir or --pki-dir",
        ":2: listen: \"everywhere\" is not valid; write an IP address and a port",
        ":3: goaway-chance: unknown key; did you mean balance.goawayChance?",
        ":5: balance.mdoe: unknown key; did you mean balance.mode?",
        ":6: balance.slowStart: \"5\" is not valid; write a duration",
        ":7: pki: this is a section, not a value; indent its keys",
        ":9: backends[0]: \"http://10.0.0.1\" is not valid; an apiserver speaks TLS",
        ":11: backends[1].servername: unknown key; did you mean serverName?",
        ":12: backends[2]: 10.0.0.2:6443 is listed twice; remove one",
        ":14: workers: already set on line 13; remove one",
    ];
    assert_eq!(report.lines().count(), expected.len(), "{report}");
    for (line, expected) in report.lines().zip(expected) {
        assert!(line.starts_with(&format!("etc/evenkeel.yaml{expected}")), "{line}");
    }
}

#[test]
fn flags_override_the_file() {
    let backends = Flag { name: "--backend", key: "backends", values: vec!["a:1".into(), "b:2".into()] };
    let dir = Flag { name: "--pki-dir", key: "pki.dir", values: vec!["keys".into()] };
    let config = parse(MINIMAL, vec![backends, dir]).unwrap();
    assert_eq!(config.backends.iter().map(|b| b.endpoint.to_string()).collect::<Vec<_>>(), ["a:1", "b:2"]);
    assert_eq!(config.pki.serving.key.path, PathBuf::from("keys/apiserver.key"));
}

#[test]
fn a_report_holds_no_control_characters_or_passwords() {
    let report = parse(format!("{MINIMAL}  - https://me:secret@a\n\"\\e[2J\": 1\n"), vec![]).unwrap_err();
    assert_eq!(report.lines().count(), 2, "{report}");
    assert!(!report.contains('\x1b') && !report.contains("secret"), "{report}");
}

#[test]
fn aliases_cannot_blow_a_file_up() {
    let mut contents = "a0: &a0 [x, x, x, x, x, x, x, x]\n".to_owned();
    for level in 1..12 {
        contents += &format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(8));
    }
    assert!(parse(contents, vec![]).unwrap_err().contains("expands too far"));
}

#[test]
fn a_rule_that_could_be_misread_is_refused() {
    for (rule, expected) in [
        ("{name: a, deny: true}", "rules[0]: it has no match"),
        ("{name: a, match: {user: [b]}}", "rules[0].match.user: unknown key; did you mean users?"),
        ("{name: a, match: {users: []}}", "the list is empty"),
        ("{name: a, match: {users: [!b ]}}", "has to be in quotes"),
        ("{name: a, match: {verbs: [post]}}", "write one of: get, list"),
        ("{name: a, match: {}, limit: {per: user}}", "it limits nothing"),
        ("{name: a, match: {}, backends: [10.0.0.9]}", "name one of those under backends"),
        ("{name: a}, {name: a}", "an earlier rule has this name"),
    ] {
        let report = parse(format!("{MINIMAL}rules: [{rule}]\n"), vec![]).unwrap_err();
        assert!(report.contains(":7: ") && report.contains(expected), "{report}");
    }
}
