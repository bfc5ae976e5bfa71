//! Tests that every kind of client certificate has the same effect through the gateway as on a direct connection.

use std::net::Ipv6Addr;

use lab::client::{Dial, Protocol, Raw};
use lab::control_plane::{ControlPlane, TOKEN};
use lab::pki::Attribute::{Group, Name, Uid};
use lab::pki::{Credential, KeyKind, Template, Usage};
use lab::sandbox::Port;
use rustls::HandshakeKind;
use tokio::io::BufReader;

use crate::rig::{Scripted, gateway_for, whoami};

fn alice() -> Template {
    Template::user("alice", &["dev"])
}

#[tokio::test]
async fn a_certificate_is_accepted_or_refused_as_the_apiserver_would() {
    let mut plane = ControlPlane::prepare(1, &[]).await;
    let root = |template: Template| template.self_signed();
    let (v1_root, old_root) = (
        root(Template { v1: true, ..Template::authority("v1") }),
        root(Template { valid: -100..-10, ..Template::authority("old") }),
    );
    let (leaf_root, server_root) = (
        root(Template::user("leaf", &[])),
        root(Template { usage: Usage::Server, ..Template::authority("servers") }),
    );
    let bundle =
        [&plane.pki.ca, &v1_root, &old_root, &leaf_root, &server_root].map(Credential::chain_pem).concat();
    let bundle = plane.sandbox.write("clients.crt", bundle).display().to_string();
    plane.servers[0].flags.push(format!("--client-ca-file={bundle}"));
    if plane.servers[0].part != "kubernetes-1.29" {
        plane.servers[0].flags.push("--requestheader-uid-headers=X-Remote-Uid".into());
    }
    plane.start_servers().await;
    let gateway = gateway_for(&plane).args(&["--client-ca", &bundle]).start().await;

    let (ca, v1) = (&plane.pki.ca, Template { v1: true, ..alice() });
    let subject = |subject| ca.issue(&Template { subject, ..alice() });
    let middle = |template| ca.issue(&template);
    let (sub_ca, lone) = (
        middle(Template::authority("sub")),
        middle(Template { path_length: Some(0), ..Template::authority("lone") }),
    );
    let impostor = root(Template::authority("kubernetes"));
    let text = String::from;
    let mut cases = vec![
        ("odd groups", 201, ca.issue(&Template::user("é l", &["a, b", "c d", "グループ"]))),
        ("several names", 201, subject(vec![vec![Name(text("first"))], vec![Name(text("last"))]])),
        ("a multi-valued RDN", 201, subject(vec![vec![Group(text("a")), Group(text("b")), Name(text("c"))]])),
        ("a UID", 201, subject(vec![vec![Name(text("a"))], vec![Uid(text("7"))]])),
        ("no name", 401, subject(vec![vec![Group(text("system:masters"))]])),
        ("CA:TRUE", 201, ca.issue(&Template { is_ca: true, ..alice() })),
        ("no usage", 201, ca.issue(&Template { usage: Usage::Unstated, ..alice() })),
        ("any usage", 201, ca.issue(&Template { usage: Usage::Any, ..alice() })),
        ("server only", 401, ca.issue(&Template { usage: Usage::Server, ..alice() })),
        (
            "an unknown critical extension",
            401,
            ca.issue(&Template { unknown_critical_extension: true, ..alice() }),
        ),
        ("itself in the bundle", 201, leaf_root.clone()),
        ("a self-signed CA", 401, impostor.clone()),
    ];
    let keys = [
        KeyKind::P384,
        KeyKind::P521,
        KeyKind::Ed25519,
        KeyKind::Rsa2048,
        KeyKind::Rsa3072,
        KeyKind::Rsa4096,
    ];
    cases.extend(keys.map(|key| ("another kind of key", 201, ca.issue(&Template { key, ..alice() }))));
    // webpki builds the certification path of the v3 leaf, and the gateway's own code builds that of the v1 leaf.
    for leaf in [alice(), v1] {
        let mut with_root = impostor.issue(&leaf);
        with_root.chain.extend(impostor.chain.clone());
        cases.extend([
            ("plain", 201, ca.issue(&leaf)),
            ("expired", 401, ca.issue(&Template { valid: -100..-10, ..leaf.clone() })),
            ("not valid yet", 401, ca.issue(&Template { valid: 1000..2000, ..leaf.clone() })),
            ("foreign, under the CA's name", 401, impostor.issue(&leaf)),
            ("foreign, with its root", 401, with_root),
            ("an intermediate", 201, sub_ca.issue(&leaf)),
            ("two intermediates", 201, sub_ca.issue(&Template::authority("subsub")).issue(&leaf)),
            ("too long a path", 401, lone.issue(&Template::authority("subsub")).issue(&leaf)),
            ("issued by a user", 401, ca.issue(&alice()).issue(&leaf)),
            (
                "issued by a v1 user",
                401,
                ca.issue(&Template { v1: true, ..Template::user("bob", &[]) }).issue(&leaf),
            ),
            (
                "an expired intermediate",
                401,
                middle(Template { valid: -100..-10, ..Template::authority("a") }).issue(&leaf),
            ),
            (
                "a servers' intermediate",
                401,
                middle(Template { usage: Usage::Server, ..Template::authority("b") }).issue(&leaf),
            ),
            ("a v1 root", 201, v1_root.issue(&leaf)),
            ("an expired root", 401, old_root.issue(&leaf)),
            ("a root that is no CA", 401, leaf_root.issue(&leaf)),
            ("a servers' root", 401, server_root.issue(&leaf)),
        ]);
    }
    for (index, (name, status, credential)) in cases.into_iter().enumerate() {
        for (tls12, token) in [(false, None), (true, None), (false, Some(TOKEN.to_owned()))] {
            let client =
                |dial| Dial { tls12, token: token.clone(), ..dial }.credential(credential.clone()).client();
            let direct = whoami(&client(plane.servers[0].dial()), &[]).await;
            assert_eq!(direct.0, if token.is_some() { 201 } else { status }, "{index}, {name}: {direct:?}");
            assert_eq!(
                whoami(&client(gateway.dial()), &[]).await,
                direct,
                "{index}, {name}, TLS 1.2 {tls12}"
            );
        }
    }
}

#[tokio::test]
async fn a_good_certificate_with_the_wrong_key_gets_nowhere() {
    let rig = Scripted::numbered(1);
    let gateway = rig.gateway().await;
    for (key, v1, tls12) in [KeyKind::P256, KeyKind::Rsa2048]
        .into_iter()
        .flat_map(|key| [0, 1, 2, 3].map(|n| (key, n & 1 == 1, n > 1)))
    {
        let stolen =
            Credential { key: key.generate().into(), ..rig.pki.ca.issue(&Template { key, v1, ..alice() }) };
        let outcome = Dial { tls12, ..gateway.dial() }
            .credential(stolen)
            .client()
            .call("GET", "/api")
            .try_reply()
            .await;
        assert!(outcome.is_err(), "{key:?}, v1 {v1}, TLS 1.2 {tls12}: {outcome:?}");
    }
    lab::until("all are counted", async || {
        gateway.try_metric("tls_failures_total", &[("reason", "proof_of_key")]).await == Some(8.0)
    })
    .await;
    assert_eq!(rig.count(""), 0);
}

#[tokio::test]
async fn a_resumed_session_is_the_same_user_until_its_certificate_expires_or_its_ca_goes() {
    let rig = Scripted::new(1, async |_, seen: lab::sim::Seen| {
        lab::sim::text(200, seen.header("x-remote-user").unwrap().to_owned())
    });
    let other_ca = Template::authority("other").self_signed();
    let bundle = rig.sandbox.write("clients.crt", rig.pki.ca.chain_pem() + &other_ca.chain_pem());
    let gateway = rig.launch().args(&["--client-ca", bundle.to_str().unwrap()]).start().await;
    let call = async |(dial, tls): &(Dial, std::sync::Arc<rustls::ClientConfig>)| {
        let stream = dial.connect_with(tls.clone()).await.unwrap();
        let (resumed, mut raw) = (
            stream.get_ref().1.handshake_kind() == Some(HandshakeKind::Resumed),
            Raw(BufReader::new(stream)),
        );
        raw.write("GET /api HTTP/1.1\r\nHost: a\r\n\r\n").await;
        let reply = raw.response().await.unwrap();
        (resumed, if reply.status == 200 { reply.text() } else { reply.status.to_string() })
    };
    let sessions = |credential: Credential| {
        let dials = [false, true].map(|tls12| {
            Dial { tls12, ..gateway.dial() }.protocol(Protocol::Http1).credential(credential.clone())
        });
        dials.map(|dial| (dial.clone(), dial.tls()))
    };
    let (brief, orphan) = (
        sessions(rig.pki.ca.issue(&Template { valid: -100..5, ..alice() })),
        sessions(other_ca.issue(&alice())),
    );
    for session in brief.iter().chain(&orphan) {
        assert_eq!(
            [call(session).await, call(session).await],
            [(false, "alice".into()), (true, "alice".into())]
        );
    }
    for session in &brief {
        let ended = lab::until_some("it expires", async || {
            Some(call(session).await).filter(|(_, user)| user != "alice")
        })
        .await;
        assert_eq!(ended, (true, "401".into()));
    }
    lab::pki::replace(&bundle, &rig.pki.ca.chain_pem());
    gateway.process.logs("reloaded").await;
    for session in &orphan {
        assert_eq!(call(session).await.1, "401");
    }
}

#[tokio::test]
async fn backends_work_by_ipv4_ipv6_and_name() {
    let mut plane = ControlPlane::prepare(2, &[]).await;
    plane.servers[1].port = Port::reserve_on(Ipv6Addr::LOCALHOST.into());
    plane.start_servers().await;
    let [v4, v6] = [0, 1].map(|index| plane.addresses()[index]);
    for backend in [v4.to_string(), format!("https://{v6}/"), format!("localhost:{}", v4.port())] {
        let mut launch = gateway_for(&plane);
        launch.backends = vec![backend];
        assert_eq!(whoami(&launch.start().await.client(), &[]).await.1["username"], "admin");
    }
}

#[tokio::test]
async fn policy_extensions_count_as_they_do_in_go() {
    use lab::pki::PolicyExtension::{Constraints, InhibitAny, Mapping, Policies};
    let mut plane = ControlPlane::prepare(1, &[]).await;
    // An apiserver that was built with Go before 1.24 does not understand most of these extensions, and refuses them.
    plane.servers[0].part = "kubernetes".into();
    let explicit = |require_explicit| Constraints { require_explicit, inhibit_mapping: None };
    let root =
        Template { policy_extensions: vec![explicit(0), InhibitAny(0)], ..Template::authority("root") }
            .self_signed();
    let bundle = plane.sandbox.write("clients.crt", root.chain_pem() + &plane.pki.ca.chain_pem());
    plane.servers[0].flags.push(format!("--client-ca-file={}", bundle.display()));
    plane.start_servers().await;
    let gateway = gateway_for(&plane).args(&["--client-ca", bundle.to_str().unwrap()]).start().await;

    let (one, two, any) = (|| Policies(vec![1]), || Policies(vec![2]), || Policies(vec![0]));
    let (renamed, no_mapping) =
        (|| Mapping { from: 1, to: 2 }, Constraints { require_explicit: 0, inhibit_mapping: Some(0) });
    // Each path goes from the certificate below the root down to the leaf.
    for (status, path) in [
        (201, vec![vec![]]),
        (201, vec![vec![one()]]),
        (401, vec![vec![explicit(0)]]),
        (201, vec![vec![one()], vec![two()]]),
        (201, vec![vec![InhibitAny(0)], vec![]]),
        (201, vec![vec![one(), explicit(0)], vec![one()]]),
        (401, vec![vec![one(), explicit(0)], vec![two()]]),
        (401, vec![vec![one(), explicit(1)], vec![]]),
        (201, vec![vec![one(), explicit(2)], vec![]]),
        (401, vec![vec![one(), explicit(2)], vec![], vec![]]),
        (201, vec![vec![any(), explicit(0)], vec![two()]]),
        (201, vec![vec![one(), explicit(0)], vec![any()]]),
        (401, vec![vec![one(), explicit(0), InhibitAny(0)], vec![any()]]),
        (201, vec![vec![one(), explicit(0), renamed()], vec![two()]]),
        (401, vec![vec![one(), explicit(0), renamed()], vec![one()]]),
        (401, vec![vec![one(), no_mapping], vec![one(), renamed()], vec![two()]]),
        (401, vec![vec![one(), Mapping { from: 0, to: 1 }], vec![one()]]),
    ] {
        let issue = |issuer: Credential, (depth, policy_extensions): (usize, &Vec<_>)| {
            let template =
                if depth + 1 == path.len() { alice() } else { Template::authority(&format!("ca-{depth}")) };
            issuer.issue(&Template { policy_extensions: policy_extensions.clone(), ..template })
        };
        let credential = path.iter().enumerate().fold(root.clone(), issue);
        for dial in [plane.servers[0].dial(), gateway.dial()] {
            let address = dial.address;
            assert_eq!(
                whoami(&dial.credential(credential.clone()).client(), &[]).await.0,
                status,
                "{path:?} at {address}"
            );
        }
    }
}
