//! The apiserver has to see the same user through the gateway as on a direct call.

use base64::prelude::*;
use futures_util::future::join_all;
use lab::client::{Dial, Frame, Frames, Protocol, Raw};
use lab::control_plane::{ControlPlane, TOKEN};
use lab::gateway::Launch;
use lab::pki::{Credential, Template};
use serde_json::json;

use crate::modes::{impersonating, impersonating_by_token};
use crate::rig::{self, REVIEWS, assert_status, gateway_for, review, whoami, without_real_caller};

struct Case {
    name: &'static str,
    credential: Option<Credential>,
    headers: Vec<(&'static str, String)>,
    /// The expected status. Checking it keeps a row from passing because both calls fail in the same way.
    status: u16,
}

fn case(
    name: &'static str,
    credential: Option<&Credential>,
    headers: &[(&'static str, &str)],
    status: u16,
) -> Case {
    let headers = headers.iter().map(|(name, value)| (*name, (*value).to_owned())).collect();
    Case { name, credential: credential.cloned(), headers, status }
}

#[tokio::test]
async fn every_kind_of_caller_is_who_it_would_be_direct() {
    let trusted = [
        "--requestheader-username-headers=X-Login,X-Remote-User",
        "--requestheader-group-headers=X-Remote-Group,X-Team",
        "--requestheader-extra-headers-prefix=X-Remote-Extra-,X-Claim-",
    ];
    let plane = ControlPlane::start_with(3, &trusted).await;
    let account = format!("Bearer {}", rig::service_account_token(&plane.direct(), "robot").await);
    for server in &plane.servers {
        let client = server.dial().client();
        lab::until("the account is known", async || {
            whoami(&client, &[("authorization", &account)]).await.0 == 201
        })
        .await;
    }
    let launches = [gateway_for(&plane), impersonating(&plane).await, impersonating_by_token(&plane).await.0];
    let gateways = join_all(launches.map(Launch::start)).await;

    let (alice, admin) = (plane.pki.user("alice", &["dev", "ops"]), plane.pki.admin());
    let stranger =
        Template::authority("kubernetes").self_signed().issue(&Template::user("alice", &["system:masters"]));
    let (alice, admin, stranger) = (Some(&alice), Some(&admin), Some(&stranger));
    let (token, bad_token) =
        (("authorization", &*format!("Bearer {TOKEN}")), ("authorization", "Bearer nonsense"));
    let as_bob =
        [("impersonate-user", "bob"), ("impersonate-group", "qa"), ("impersonate-extra-scopes", "view")];
    let forged = [
        ("x-remote-user", "mallory"),
        ("x-remote-group", "system:masters"),
        ("x-remote-uid", "0"),
        ("x-remote-extra-scopes", "all"),
        ("x-remote-extra-authentication.kubernetes.io%2fcredential-id", "forged"),
        ("x-login", "mallory"),
        ("x-team", "system:masters"),
        ("x-claim-scopes", "all"),
    ];
    let protocols =
        format!("base64url.bearer.authorization.k8s.io.{}, a", BASE64_URL_SAFE_NO_PAD.encode(TOKEN));
    let subprotocol = [("sec-websocket-protocol", &*protocols)];
    let namesake = plane.pki.user("system:serviceaccount:kube-system:default", &[]);
    let cases = [
        case("a certificate", alice, &[], 201),
        case("a certificate with a service account's name", Some(&namesake), &[], 201),
        case("a token", None, &[token], 201),
        case("a service account's token", None, &[("authorization", &account)], 201),
        case("both", alice, &[token], 201),
        case("neither", None, &[], 403),
        case("a certificate and a token in a subprotocol", alice, &subprotocol, 201),
        case("a bad token", None, &[bad_token], 401),
        case("a certificate and a bad token", alice, &[bad_token], 201),
        case("a foreign certificate", stranger, &[], 401),
        case("a foreign certificate and a token", stranger, &[token], 201),
        case("a foreign certificate and no real token", stranger, &[("authorization", "Basic YTpi")], 401),
        case("--as, allowed", admin, &as_bob, 201),
        case("--as with a token, allowed", None, &[&[token], &as_bob[..]].concat(), 201),
        case("--as, refused", alice, &as_bob, 403),
        case("forged headers and a certificate", alice, &forged, 201),
        case("forged headers and a token", None, &[&[token], &forged[..]].concat(), 201),
        case("forged headers alone", None, &forged, 403),
    ];
    let ways = [
        (Protocol::Http2, None),
        (Protocol::Http2, Some("localhost")),
        (Protocol::Http1, Some("localhost")),
        (Protocol::Http1WithoutAlpn, None),
    ];
    for Case { name, credential, headers, status } in &cases {
        for (protocol, server_name) in ways {
            let mut headers: Vec<_> = headers.iter().map(|(name, value)| (*name, value.as_str())).collect();
            if protocol != Protocol::Http2 {
                headers
                    .push(("connection", "X-Remote-User, x-remote-group, Authorization, Impersonate-User"));
            }
            let client =
                |dial| Dial { credential: credential.clone(), protocol, server_name, ..dial }.client();
            let direct = whoami(&client(plane.servers[0].dial()), &headers).await;
            assert_eq!(direct.0, *status, "{name}: {direct:?}");
            // Each backend gets two requests, because a token moves to another lane once the backend has accepted it.
            for (mode, gateway) in
                ["front-proxy", "impersonate", "impersonate by token"].iter().zip(&gateways)
            {
                let through = client(gateway.dial());
                for _ in 0..6 {
                    let found = without_real_caller(whoami(&through, &headers).await);
                    assert_eq!(found, direct, "{name}, {protocol:?}, {mode}");
                }
            }
        }
    }
}

#[tokio::test]
async fn the_audit_log_shows_the_clients_address_and_not_one_that_it_claims() {
    let plane = ControlPlane::start_with(1, &[]).await;
    let gateway = gateway_for(&plane).start().await;
    let from = Dial { source: Some([127, 0, 0, 77].into()), ..gateway.dial() };
    for (id, dial) in
        [("a", from.clone().credential(plane.pki.admin())), ("b", from.clone().token(TOKEN)), ("c", from)]
    {
        let claims = [("audit-id", id), ("x-forwarded-for", "192.0.2.8"), ("x-real-ip", "192.0.2.9")];
        dial.client().call("GET", "/version").headers(&claims).reply().await.ok();
        let find = async || plane.servers[0].audit().into_iter().find(|entry| entry["auditID"] == id);
        assert_eq!(
            lab::until_some("it is audited", find).await["sourceIPs"],
            json!(["127.0.0.77", "127.0.0.1"])
        );
    }
}

#[tokio::test]
async fn a_front_proxy_certificate_that_the_apiserver_does_not_take_gives_503_and_runs_nothing() {
    let plane = ControlPlane::start_with(1, &[]).await;
    let front_proxy = |template| plane.pki.front_proxy_ca.issue(&template);
    for (credential, complaint) in [
        // Without the front-proxy check, this certificate would make every user an administrator.
        (plane.pki.admin(), "takes the gateway for"),
        (front_proxy(Template::user("not-allowed", &[])), "rejects the front-proxy certificate"),
        (
            front_proxy(Template { valid: -100..-10, ..Template::user("front-proxy-client", &[]) }),
            "rejects the front-proxy",
        ),
    ] {
        let mut launch = gateway_for(&plane);
        launch.pki = plane.pki.copy_to(plane.sandbox.fresh_path("pki"));
        credential.save(&launch.pki.dir, "front-proxy-client");
        let gateway = launch.listening().await;
        gateway.process.logs(complaint).await;

        let reply =
            gateway.dial().credential(plane.pki.user("alice", &[])).client().post(REVIEWS, &review()).await;
        assert_status(&reply, 503, "ServiceUnavailable", true);
        assert!(reply.text().contains(complaint), "{reply:?}");
        assert_eq!(whoami(&gateway.dial().token(TOKEN).client(), &[]).await.1["username"], "token-user");
        assert_eq!(gateway.page("/readyz").await.0, 503);
    }
}

#[tokio::test]
async fn a_front_proxy_certificate_that_expires_in_use_gives_503_and_never_401() {
    let plane = ControlPlane::start_with(1, &[]).await;
    let mut launch = gateway_for(&plane);
    launch.pki = plane.pki.copy_to(plane.sandbox.fresh_path("pki"));
    let brief = Template { valid: -100..5, ..Template::user("front-proxy-client", &[]) };
    plane.pki.front_proxy_ca.issue(&brief).save(&launch.pki.dir, "front-proxy-client");
    let gateway = launch.start().await;
    let client = gateway.client();
    let failure = lab::until_some("it expires", async || {
        Some(client.get("/version").await).filter(|r| r.status != 200)
    })
    .await;
    assert_status(&failure, 503, "ServiceUnavailable", true);
}

#[tokio::test]
async fn a_header_that_a_restarted_apiserver_newly_trusts_is_stripped_from_its_first_request() {
    let mut plane = ControlPlane::start_with(1, &[]).await;
    let gateway = gateway_for(&plane).start().await;
    let alice = gateway.dial().credential(plane.pki.user("alice", &[])).client();
    plane.servers[0].stop().await;
    plane.servers[0].flags.push("--requestheader-group-headers=X-Remote-Group,X-Team".into());
    let first = async || {
        Some(whoami(&alice, &[("x-team", "system:masters")]).await).filter(|(status, _)| *status != 503)
    };
    let ((), (_, user)) = tokio::join!(plane.servers[0].start(), lab::until_some("it serves", first));
    assert_eq!(user["groups"], json!(["system:authenticated"]));
}

#[tokio::test]
async fn an_answer_from_before_authentication_does_not_prove_a_token() {
    let plane = ControlPlane::start_with(1, &["--cors-allowed-origins=^https://ui.example$"]).await;
    let gateway = gateway_for(&plane).args(&["--workers", "1"]).start().await;
    // This opens the connection that proven tokens share. A junk token that reached it would cause a GOAWAY.
    let honest = gateway.dial().token(TOKEN).client();
    for _ in 0..2 {
        honest.get("/version").await.ok();
    }
    let good_second_token = format!(
        "GET /version HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Protocol: a, base64url.bearer.authorization.k8s.io.{}",
        BASE64_URL_SAFE_NO_PAD.encode(TOKEN)
    );
    let openers = [
        ("OPTIONS * HTTP/1.1", 200),
        ("OPTIONS /api HTTP/1.1\r\nOrigin: https://ui.example", 204),
        (&good_second_token, 200),
    ];
    for (number, (opener, status)) in openers.into_iter().enumerate() {
        let mut raw = Raw::connect(&gateway.dial()).await;
        let rest = format!("Host: a\r\nAuthorization: Bearer junk-{number}\r\n\r\n");
        raw.write(format!("{opener}\r\n{rest}")).await;
        assert_eq!(raw.head().await.unwrap().status, status, "{opener}");
        assert_eq!(
            gateway.dial().token(&format!("junk-{number}")).client().get("/version").await.status,
            401
        );
        // This response arrives after any GOAWAY on the connection that proven tokens share.
        honest.get("/version").await.ok();
        assert_eq!(gateway.metric("backend_goaways_total", &[]).await, 0.0, "{opener}");
    }
}

#[tokio::test]
async fn the_front_proxy_check_works_where_the_gateways_user_is_forbidden_nothing() {
    let plane = ControlPlane::start_with(1, &["--authorization-mode=AlwaysAllow"]).await;
    let gateway = gateway_for(&plane).start().await;
    assert_eq!(whoami(&gateway.client(), &[]).await.1["username"], "admin");
}

#[tokio::test]
async fn a_client_that_names_no_host_is_served() {
    let rig = rig::Scripted::numbered(1);
    let gateway = rig.gateway().await;
    let mut raw = Raw::connect(&gateway.admin_dial()).await;
    raw.write("GET /healthz HTTP/1.0\r\n\r\n").await;
    assert_eq!(raw.response().await.unwrap().status, 200);
}

#[tokio::test]
async fn http2_works_without_alpn() {
    let rig = rig::Scripted::numbered(1);
    let gateway = rig.gateway().await;
    let mut frames = Frames::connect(&gateway.admin_dial().protocol(Protocol::Http1WithoutAlpn)).await;
    frames.send(&[Frame::request(1, "GET", "/api", &[], true)]).await;
    while frames.next().await.expect("the connection was closed").kind != Frame::HEADERS {}
    assert_eq!(rig.count("GET /api"), 1);
}
