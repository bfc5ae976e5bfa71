//! The apiserver's `--tls-*` flags mean the same on the gateway, and backends are trusted as kubectl trusts them.

use std::net::SocketAddr;
use std::sync::Arc;

use lab::client::Dial;
use lab::control_plane::{ControlPlane, kubeadm};
use lab::pki::{Credential, Pki, Template, Usage};
use lab::sandbox;
use rustls::CipherSuite::{self, *};
use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, RootCertStore};

use crate::rig::{Scripted, evenkeel, gateway_for};

const SUITES: [CipherSuite; 4] = [
    TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
    TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
    TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256,
    TLS13_AES_256_GCM_SHA384,
];

/// Returns, for each of `SUITES`, whether a client that offers only that suite completes the handshake.
async fn accepted_suites(address: SocketAddr, pki: &Pki) -> Vec<bool> {
    let mut accepted = Vec::new();
    for suite in SUITES {
        let (mut provider, mut roots) =
            (rustls::crypto::aws_lc_rs::default_provider(), RootCertStore::empty());
        provider.cipher_suites.retain(|offered| offered.suite() == suite);
        roots.add_parsable_certificates(pki.ca.chain.clone());
        let versions = [provider.cipher_suites[0].version()];
        let builder = ClientConfig::builder_with_provider(Arc::new(provider))
            .with_protocol_versions(&versions)
            .unwrap();
        let config = Arc::new(builder.with_root_certificates(roots).with_no_client_auth());
        accepted.push(Dial::to(address, pki).connect_with(config).await.is_ok());
    }
    accepted
}

/// Runs `doctor`, and returns the messages of the errors that its `tls` check finds.
async fn tls_errors(launch: &lab::gateway::Launch, more: &[&str]) -> Vec<String> {
    let mut command = launch.command("doctor");
    command.args(["--output", "json"]).args(more);
    let report: serde_json::Value = serde_json::from_str(&sandbox::run(command).await.stdout).unwrap();
    let findings: Vec<_> =
        report["findings"].as_array().unwrap().iter().filter(|one| one["check"] == "tls").collect();
    assert!(!findings.is_empty() && findings.iter().all(|finding| finding["checked"] == true), "{report:#}");
    let errors = findings.iter().filter(|finding| finding["level"] == "error");
    errors.map(|finding| finding["message"].as_str().unwrap().into()).collect()
}

#[tokio::test]
async fn versions_and_suites_are_limited_as_on_the_apiserver_and_doctor_notices_if_they_are_not() {
    let mut plane = ControlPlane::prepare(1, &[]).await;
    for (flag, expected, complaint) in [
        ("--tls-min-version=VersionTLS13", [false, false, false, true], "it refuses TLS 1.2, and"),
        (
            "--tls-cipher-suites=TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305,\
             TLS_RSA_WITH_AES_256_GCM_SHA384,TLS_AES_128_GCM_SHA256",
            [true, false, true, true],
            "it refuses TLS 1.2 with AES-256-GCM, and",
        ),
    ] {
        plane.servers[0].flags = vec![flag.into()];
        plane.start_servers().await;
        let gateway = gateway_for(&plane).args(&[flag]).start().await;
        assert_eq!(accepted_suites(plane.addresses()[0], &plane.pki).await, expected, "{flag}");
        assert_eq!(accepted_suites(gateway.address(), &plane.pki).await, expected, "{flag}");

        assert_eq!(tls_errors(&gateway.launch, &[]).await, [""; 0]);
        let errors = tls_errors(&gateway_for(&plane), &[]).await;
        assert!(matches!(&errors[..], [error] if error.starts_with(complaint)), "{errors:?}");
        plane.servers[0].kill();
    }
}

async fn shown(dial: Dial, name: Option<&'static str>) -> CertificateDer<'static> {
    let stream =
        Dial { server_name: name, ..dial }.connect().await.unwrap_or_else(|cut| panic!("{name:?}: {cut:?}"));
    stream.get_ref().1.peer_certificates().unwrap()[0].clone()
}

#[tokio::test]
async fn each_name_gets_the_certificate_that_the_apiserver_would_show() {
    let mut plane = ControlPlane::prepare(1, &[]).await;
    let (pki, dir) = (plane.pki.clone(), plane.pki.dir.display().to_string());
    let named = [
        (&["a.example", "b.example", "localhost"][..], ""),
        (&["*.apps.example", "a.example"], ""),
        (&["b.example", "unlisted.example"], ":b.example"),
        (&["127.0.0.1"], ":127.0.0.1"),
    ];
    let mut leaves = Vec::new();
    for (index, (names, given)) in named.into_iter().enumerate() {
        let credential = pki.ca.issue(&Template::server(names));
        credential.save(&pki.dir, &format!("sni-{index}"));
        leaves.push(credential.chain[0].clone());
        plane.servers[0]
            .flags
            .push(format!("--tls-sni-cert-key={dir}/sni-{index}.crt,{dir}/sni-{index}.key{given}"));
    }
    plane.start_servers().await;
    let flags: Vec<_> = plane.servers[0].flags.iter().map(String::as_str).collect();
    let gateway = gateway_for(&plane).args(&flags).start().await;
    for (name, expected) in [
        (Some("a.example"), &leaves[0]),
        (Some("localhost"), &leaves[0]),
        (Some("x.apps.example"), &leaves[1]),
        (Some("b.example"), &leaves[2]),
        (Some("unlisted.example"), &leaves[2]),
        (None, &leaves[3]),
        (Some("kubernetes.default.svc"), &Credential::load(&pki.dir, "apiserver").chain[0]),
    ] {
        assert!(shown(plane.servers[0].dial(), name).await == *expected, "{name:?}, direct");
        assert!(shown(gateway.dial(), name).await == *expected, "{name:?}");
    }

    let endpoint = ["--endpoint", "https://a.example:8443"];
    assert_eq!(tls_errors(&gateway.launch, &endpoint).await, [""; 0]);
    let errors = tls_errors(&gateway_for(&plane), &endpoint).await;
    assert_eq!(errors, ["it has a certificate of its own for a.example, and the gateway has none"]);

    let renewed = pki.ca.issue(&Template::server(&["a.example"]));
    renewed.save(&pki.dir, "sni-0");
    lab::until("it is reloaded", async || shown(gateway.dial(), Some("a.example")).await == renewed.chain[0])
        .await;
}

#[tokio::test]
async fn a_reload_applies_a_new_minimum_version() {
    let rig = Scripted::numbered(1);
    let path = rig.sandbox.write("evenkeel.yaml", "apiVersion: evenkeel/v1\n");
    let gateway = rig.launch().args(&["--config", path.to_str().unwrap()]).start().await;
    let old_client = Dial { tls12: true, ..gateway.dial() };
    assert!(old_client.connect().await.is_ok());
    lab::pki::replace(&path, "apiVersion: evenkeel/v1\ntls: {minVersion: VersionTLS13}\n");
    lab::until("TLS 1.2 is refused", async || old_client.connect().await.is_err()).await;
    assert_eq!(gateway.client().get("/api").await.status, 200);
}

#[tokio::test]
async fn init_carries_the_flags_over_from_the_manifest() {
    let sandbox = sandbox::Sandbox::new();
    let pki = kubeadm::make_pki(&sandbox).await;
    pki.ca.issue(&Template::server(&["a.example"])).save(&sandbox.path(""), "a");
    let pair = format!("{0}a.crt,{0}a.key:a.example", sandbox.path("").display());
    let manifest = format!(
        "spec: {{containers: [{{command: [kube-apiserver, --advertise-address=127.0.0.1, --tls-min-version, VersionTLS13,
            '--tls-cipher-suites=TLS_AES_128_GCM_SHA256,TLS_RSA_WITH_RC4_128_SHA', '--tls-sni-cert-key={pair}']}}]}}"
    );
    std::fs::create_dir(sandbox.path("manifests")).unwrap();
    std::fs::write(sandbox.path("manifests/kube-apiserver.yaml"), manifest).unwrap();
    let address = "127.0.0.1:6443".parse().unwrap();
    std::fs::write(
        sandbox.path("haproxy.cfg"),
        lab::haproxy::HaProxy::config("127.0.0.1:8443".parse().unwrap(), &[address]),
    )
    .unwrap();
    for source in [&[][..], &["--haproxy", "haproxy.cfg"]] {
        evenkeel(
            &sandbox,
            &[&["init", "--kubeadm-dir", ".", "--output", "out.yaml", "--force"], source].concat(),
        )
        .await
        .ok();
        let config = std::fs::read_to_string(sandbox.path("out.yaml")).unwrap();
        let expected = format!(
            "tls:\n  cipherSuites: [\"TLS_AES_128_GCM_SHA256\",\"TLS_RSA_WITH_RC4_128_SHA\"]\n  \
             minVersion: \"VersionTLS13\"\n  sniCertKeys: [\"{pair}\"]\n"
        );
        assert!(config.ends_with(&expected), "{config}");
        evenkeel(&sandbox, &["check", "--config", "out.yaml"]).await.ok();
    }
}

#[tokio::test]
async fn a_backend_is_trusted_exactly_when_kubectl_trusts_it() {
    let mut rig = Scripted::numbered(1);
    let own_root = || Template { is_ca: true, usage: Usage::Unstated, ..Template::apiserver() };
    let (issued, twin) = (rig.pki.ca.issue(&Template::apiserver()), own_root().self_signed());
    let trusting_itself = |credential: Credential| (credential.clone(), credential);
    let cases = [
        ("a CA that is its own leaf", trusting_itself(own_root().self_signed()), None),
        ("a leaf that is the only root", trusting_itself(issued), None),
        ("a CA certificate from the CA", (rig.pki.ca.issue(&own_root()), rig.pki.ca.clone()), None),
        (
            "another with the same subject",
            (own_root().self_signed(), twin),
            Some("does not come from the backend CA"),
        ),
        (
            "expired",
            trusting_itself(Template { valid: -100..-10, ..own_root() }.self_signed()),
            Some("has expired"),
        ),
        (
            "early",
            trusting_itself(Template { valid: 900..1000, ..own_root() }.self_signed()),
            Some("is not valid yet"),
        ),
        (
            "for clients",
            trusting_itself(Template { usage: Usage::Client, ..own_root() }.self_signed()),
            Some("is not meant for a server"),
        ),
        (
            "for another name",
            trusting_itself(Template { names: vec!["other".into()], ..own_root() }.self_signed()),
            Some("is for [other], not kubernetes.default.svc"),
        ),
    ];
    for (name, (serving, trusted), complaint) in cases {
        rig.sims[0].kill().await;
        rig.sims[0].acceptor = lab::sim::acceptor(&serving, &rig.pki.front_proxy_ca);
        rig.sims[0].listen();
        let bundle = rig.sandbox.write("backend-ca.crt", trusted.chain_pem()).display().to_string();
        let mut kubectl = rig.sandbox.command(lab::parts::program("kubernetes", "kubectl"));
        kubectl.args([
            "--server",
            &format!("https://{}", rig.addresses()[0]),
            "--certificate-authority",
            &bundle,
        ]);
        kubectl.args(["--tls-server-name=kubernetes.default.svc", "--token=a", "get", "--raw", "/api"]);
        assert_eq!(sandbox::run(kubectl).await.success, complaint.is_none(), "{name}");

        let reply =
            rig.launch().args(&["--backend-ca", &bundle]).listening().await.client().get("/api").await;
        match complaint {
            None => assert_eq!(reply.status, 200, "{name}: {reply:?}"),
            Some(complaint) => {
                assert!(reply.status == 503 && reply.text().contains(complaint), "{name}: {reply:?}")
            }
        }
    }
}
