//! Tests the command line, the config file and the key files.

use std::path::Path;

use evenkeel::config::{
    CLUSTER_KEYS, ClusterConfig, KEYS, LIMIT_KEYS, MATCH_KEYS, ProcessConfig, RULE_KEYS, Sources,
};
use lab::pki::{Credential, KeyKind, Pki, Template, pem};
use lab::sandbox::{self, Finished, Sandbox};

use crate::rig::{Scripted, evenkeel};

async fn check(sandbox: &Sandbox) -> Finished {
    evenkeel(sandbox, &["check", "--pki-dir", "pki", "--listen", "127.0.0.1:1", "--backend", "127.0.0.1:2"])
        .await
}

fn example(name: &str) -> String {
    format!("{}/config/{name}.yaml", env!("CARGO_MANIFEST_DIR"))
}

#[tokio::test]
async fn both_examples_pass_check() {
    let sandbox = Sandbox::new();
    let pki = Pki::generate(sandbox.path("pki"));
    for name in ["minimal", "full"] {
        let text = std::fs::read_to_string(example(name))
            .unwrap()
            .replace("/etc/kubernetes/pki", pki.dir.to_str().unwrap());
        let output = evenkeel(&sandbox, &["check", "--config", sandbox.write(name, text).to_str().unwrap()])
            .await
            .ok();
        assert!(output.contains("0.0.0.0:8443 in front of 10.0.0.1:6443, 10.0.0.2:6443, "), "{output}");
    }
}

#[test]
fn the_full_example_has_every_key_at_its_default() {
    let load = |name| Sources { file: Some(example(name).into()), flags: Vec::new() }.load().unwrap();
    let (full, minimal) = (load("full").clusters.remove(0), load("minimal").clusters.remove(0));
    assert!(full.pki.all().map(|file| &file.path).eq(minimal.pki.all().map(|file| &file.path)));
    let ProcessConfig { admin_listen, workers, .. } = *minimal.process;
    let process = ProcessConfig { admin_listen, workers, ..ProcessConfig::clone(&full.process) }.into();
    let ClusterConfig { origin, pki, backends, rules, .. } = ClusterConfig::clone(&minimal);
    assert_eq!(
        ClusterConfig { process, origin, pki, backends, rules, ..ClusterConfig::clone(&full) },
        *minimal
    );
    let text = std::fs::read_to_string(example("full")).unwrap();
    for key in [KEYS, CLUSTER_KEYS, RULE_KEYS, MATCH_KEYS, LIMIT_KEYS].concat() {
        let leaf = format!("{}:", key.rsplit('.').next().unwrap());
        assert!(
            text.lines().any(|line| line.trim_start_matches([' ', '-', '#']).starts_with(&leaf)),
            "{key} is missing"
        );
    }
}

#[tokio::test]
async fn one_run_reports_the_file_the_flags_and_the_key_files() {
    let sandbox = Sandbox::new();
    let pki = Pki::generate(sandbox.path("pki"));
    std::fs::remove_file(pki.dir.join("front-proxy-client.key")).unwrap();
    std::fs::write(pki.dir.join("apiserver.key"), KeyKind::P256.generate().serialize_pem()).unwrap();
    std::fs::write(
        sandbox.path("e.yaml"),
        "apiVersion: evenkeel/v1\nlisten: 127.0.0.1:1\npki:\n  dir: pki\nbackend: [a]\n",
    )
    .unwrap();
    for subcommand in ["check", "run"] {
        let run = evenkeel(
            &sandbox,
            &[subcommand, "--config", "e.yaml", "--goaway-chance", "-1", "--balance", "best"],
        )
        .await;
        assert!(!run.success);
        let expected = [
            "e.yaml:1: backends: not set; list the apiservers under backends, or give --backend for each",
            "e.yaml:4: pki.servingKey: pki/apiserver.key is not the key of pki/apiserver.crt; give",
            "e.yaml:4: pki.frontProxyKey: pki/front-proxy-client.key does not exist; check",
            "e.yaml:5: backend: unknown key; did you mean backends?",
            "--balance: balance.mode: \"best\" is not valid; write one of: adaptive, request, connection, source",
            "--goaway-chance: balance.goawayChance: \"-1\" is not valid; write a number from 0 to 1",
        ];
        assert_eq!(run.stderr.lines().count(), expected.len(), "{}", run.stderr);
        run.stderr
            .lines()
            .zip(expected)
            .for_each(|(line, expected)| assert!(line.starts_with(expected), "{line}"));
    }
}

/// Returns the PKCS#1 or SEC1 key that is the last field of the credential's PKCS#8 key.
fn unwrapped(credential: &Credential) -> Vec<u8> {
    let pkcs8 = credential.key.serialize_der();
    let fields = x509_parser::der_parser::parse_der(&pkcs8).unwrap().1;
    fields.as_sequence().unwrap()[2].as_slice().unwrap().to_vec()
}

#[tokio::test]
async fn pem_is_read_as_people_save_it() {
    const P256_PARAMETERS: &[u8] = &[6, 8, 0x2a, 0x86, 0x48, 0xce, 0x3d, 3, 1, 7];
    let rig = Scripted::numbered(1);
    let dir = &rig.pki.dir;
    let rsa = rig.pki.ca.issue(&Template { key: KeyKind::Rsa2048, ..Template::apiserver() });
    let ec = Credential::load(dir, "front-proxy-client");
    let other_ca = Template::authority("other").self_signed();
    let files = [
        ("apiserver.crt", format!("Certificate:\n  Data: é\n{}\ntrailing words", rsa.chain_pem())),
        ("apiserver.key", format!("\u{feff}{}", pem("RSA PRIVATE KEY", &unwrapped(&rsa)))),
        (
            "front-proxy-client.key",
            pem("EC PARAMETERS", P256_PARAMETERS) + &pem("EC PRIVATE KEY", &unwrapped(&ec)),
        ),
        (
            "ca.crt",
            format!("{}# ours\n  {}", other_ca.chain_pem(), rig.pki.ca.chain_pem().replace('\n', " \n  ")),
        ),
    ];
    for (name, text) in files {
        std::fs::write(dir.join(name), text.replace('\n', "\r\n")).unwrap();
    }
    assert_eq!(rig.gateway().await.client().get("/api").await.status, 200);
}

#[tokio::test]
async fn a_bad_key_file_is_named_and_never_quoted() {
    let sandbox = Sandbox::new();
    let pki = Pki::generate(sandbox.path("pki"));
    let key = std::fs::read_to_string(pki.dir.join("apiserver.key")).unwrap();
    for (contents, expected) in [
        (String::new(), "holds no private key"),
        (pki.ca.chain_pem(), "holds no private key"),
        (key[..key.len() / 2].to_owned(), "cut short or damaged"),
        (key.replace("PRIVATE", "ENCRYPTED PRIVATE"), "is encrypted"),
    ] {
        std::fs::write(pki.dir.join("apiserver.key"), contents).unwrap();
        let run = check(&sandbox).await;
        assert!(
            !run.success && run.stderr.contains("pki/apiserver.key") && run.stderr.contains(expected),
            "{run:?}"
        );
        assert!(!run.stderr.contains(key.lines().nth(1).unwrap()));
    }
}

#[tokio::test]
async fn check_fails_on_an_expired_certificate() {
    let sandbox = Sandbox::new();
    let pki = Pki::generate(sandbox.path("pki"));
    check(&sandbox).await.ok();
    pki.ca.issue(&Template { valid: -100..-10, ..Template::apiserver() }).save(&pki.dir, "apiserver");
    let run = check(&sandbox).await;
    assert!(
        !run.success && run.stderr.contains("pki.servingCert: pki/apiserver.crt expired at 20"),
        "{run:?}"
    );
}

#[tokio::test]
async fn it_waits_for_its_key_files_and_needs_no_ca_key() {
    let rig = Scripted::numbered(1);
    let mut launch = rig.launch().args(&["--wait-for-pki"]);
    launch.pki.dir = rig.sandbox.path("later");
    let gateway = launch.spawn();
    gateway.process.logs("waiting for a key file").await;
    assert_eq!((gateway.page("/livez").await.0, gateway.page("/readyz").await.0), (200, 503));

    std::fs::create_dir(&gateway.launch.pki.dir).unwrap();
    for name in
        ["ca.crt", "apiserver.crt", "apiserver.key", "front-proxy-client.crt", "front-proxy-client.key"]
    {
        std::fs::copy(rig.pki.dir.join(name), gateway.launch.pki.dir.join(name)).unwrap();
    }
    lab::until("it is ready", async || gateway.page("/readyz").await.0 == 200).await;
    assert_eq!(gateway.client().get("/api").await.status, 200);
}

#[tokio::test]
async fn each_key_file_can_be_named_by_itself() {
    let rig = Scripted::numbered(1);
    let flags = [
        ("--serving-cert", "apiserver.crt"),
        ("--serving-key", "apiserver.key"),
        ("--client-ca", "ca.crt"),
        ("--backend-ca", "ca.crt"),
        ("--front-proxy-cert", "front-proxy-client.crt"),
        ("--front-proxy-key", "front-proxy-client.key"),
    ];
    let mut launch =
        flags.iter().fold(rig.launch(), |launch, (flag, name)| launch.args(&[flag, &format!("pki/{name}")]));
    launch.pki.dir = Path::new("nowhere").into();
    assert_eq!(launch.start().await.client().get("/api").await.status, 200);
}

#[tokio::test]
async fn a_port_that_is_taken_is_named_with_a_remedy() {
    let rig = Scripted::numbered(1);
    let launch = rig.launch();
    let _listener = launch.ports[0].listen();
    let run = sandbox::run(launch.command("run")).await;
    let expected = format!("cannot listen on {}", launch.ports[0].address());
    assert!(!run.success && run.stderr.contains(&expected) && run.stderr.contains("--takeover"), "{run:?}");
}

#[tokio::test]
async fn the_admin_listener_defaults_to_loopback() {
    let rig = Scripted::numbered(1);
    let mut command = rig.with_default_admin_port("127.0.0.1:0");
    let line = rig.sandbox.spawn("gateway", &mut command).logs("admin listener is up").await;
    assert!(line.contains("admin=127.0.0.1:"), "{line}");
}
