//! Tests of configs with named clusters.

use std::path::Path;
use std::time::Duration;

use super::folder::ClusterFiles;
use super::gateway::Config;
use super::sources::Sources;

fn parse(settings: &str) -> Result<Config, String> {
    let sources = Sources { file: Some("etc/evenkeel.yaml".into()), flags: Vec::new() };
    let contents = format!("apiVersion: evenkeel/v1\nlisten: 127.0.0.1:8443\n{settings}");
    sources.parse(contents.as_bytes()).map_err(|invalid| invalid.problems.to_string())
}

/// Returns a config with one cluster for each of `entries`, which has the keys beside `pki` and `backends`.
fn listed(entries: &[&str]) -> String {
    let entry = |keys| format!("  - {{pki: {{dir: keys}}, backends: [a], {keys}}}\n");
    format!("clusters:\n{}", entries.iter().map(entry).collect::<String>())
}

/// Each file is given as its name and its one server name.
fn files(files: &[(&str, &str)]) -> ClusterFiles {
    let file = |(name, server_name): &(&str, &str)| {
        let contents =
            format!("apiVersion: evenkeel/v1\npki: {{dir: .}}\nbackends: [a]\nserverNames: [{server_name}]");
        (Path::new("folder").join(name).into(), Ok(contents.into_bytes()))
    };
    files.iter().map(file).collect()
}

#[test]
fn top_level_values_are_defaults_key_by_key() {
    let clusters = listed(&["name: a, default: true, health: {timeout: 9s}", "name: b, serverNames: [b]"]);
    let config = parse(&format!("health: {{interval: 2s, timeout: 4s}}\n{clusters}")).unwrap();
    let health = config.clusters.iter().map(|cluster| [cluster.health.interval, cluster.health.timeout]);
    assert!(health.eq([[2, 9], [2, 4]].map(|seconds| seconds.map(Duration::from_secs))));
}

#[test]
fn a_config_that_could_send_a_client_to_the_wrong_cluster_is_refused() {
    let named = "name: a, serverNames: [a.example]";
    for (settings, expected) in [
        (listed(&[named, "name: a, default: true"]), "another cluster has the name a"),
        (
            listed(&[named, "name: b, serverNames: [A.example.]"]),
            "another cluster has the server name a.example",
        ),
        (listed(&["name: a, default: true", "name: b, default: true"]), "the place of the default"),
        (
            listed(&["name: a, listen: '10.0.0.1:1'", "name: b, listen: '[::ffff:10.0.0.1]:1'"]),
            "the address 10.0.0.1:1",
        ),
        (listed(&["name: a, listen: '127.0.0.1:8443'"]), "that is the shared address"),
        (listed(&["name: a, listen: '0.0.0.0:8443'"]), "would take the shared port"),
        (listed(&["name: a, listen: '10.0.0.1:1'", "name: b, listen: '0.0.0.0:1'"]), "overlaps 0.0.0.0:1"),
        (
            listed(&[
                "name: a, serverNames: [a], replicas: {publishEndpoints: true, advertiseAddress: 10.0.0.1}",
            ]),
            "pods send no server name",
        ),
        (listed(&["name: a"]), "no client could reach this cluster"),
        (listed(&["default: true"]), "name: not set"),
        (listed(&["name: ../a, default: true"]), "lower-case letters"),
        (listed(&["name: a, serverNames: [10.0.0.1]"]), "sends no name"),
        (listed(&["name: a, serverNames: ['a.*.example']"]), "write a DNS name"),
        (listed(&["name: a, default: true, workers: 1"]), "it is about the whole gateway"),
        (format!("pki: {{dir: keys}}\n{}", listed(&[named])), "pki.dir: it is set beside clusters"),
        ("clusters:\n  - {name: a, default: true, backends: [a]}".into(), "pki"),
        ("clusters:\n".into(), "write `clusters: []` to serve none"),
    ] {
        let error = parse(&settings).unwrap_err();
        assert!(error.contains(expected), "{settings}: {error}");
    }
}

#[test]
fn a_cluster_keeps_its_names_until_its_own_file_gives_them_up() {
    let mut config = parse("clustersDir: folder").unwrap();
    for (folder, served, broken) in [
        (&[("b.yaml", "x"), ("c/cluster.yaml", "y")][..], "b=x c=y", ""),
        (&[("a.yaml", "x"), ("b.yaml", "x"), ("c/cluster.yaml", "y")], "b=x c=y", "a"),
        (&[("a.yaml", "x"), ("b.yaml", "not a name"), ("c/cluster.yaml", "y")], "b=x c=y", "a b"),
        (&[("a.yaml", "x"), ("b.yaml", "z"), ("c/cluster.yaml", "y")], "b=z c=y a=x", ""),
        (&[("a.yaml", "y"), ("a.yml", "w")], "a=y", "folder/a.yml"),
        (&[("a.yaml", "y"), ("d.yaml", "w"), ("e.yaml", "w")], "a=y", "d e"),
    ] {
        let earlier = config.clusters.clone();
        config = config.with_files(&files(folder), &earlier);
        let clusters = config.clusters.iter().map(|cluster| {
            format!("{}={}", cluster.name().unwrap(), cluster.selection.server_names().collect::<String>())
        });
        assert_eq!(clusters.collect::<Vec<_>>().join(" "), served);
        assert_eq!(
            config.broken.iter().filter_map(|one| one.name.clone()).collect::<Vec<_>>().join(" "),
            broken
        );
    }
}

#[test]
fn a_cluster_past_the_limit_is_reported_and_the_others_stay() {
    let names: Vec<_> = (0..2001).map(|n| (format!("c{n:04}.yaml"), format!("c{n}.example"))).collect();
    let folder = files(&names.iter().map(|(file, name)| (&**file, &**name)).collect::<Vec<_>>());
    let config = parse("clustersDir: folder").unwrap().with_files(&folder, &[]);
    assert_eq!((config.clusters.len(), config.broken.len()), (2000, 1));
    assert!(config.broken[0].problems.to_string().contains("at most 2000"));
}
