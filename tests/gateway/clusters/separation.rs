//! Nothing crosses between two real clusters that have the same user names.

use std::sync::Arc;

use lab::client::Dial;
use lab::gateway::Gateway;
use lab::sandbox::Port;
use rustls::HandshakeKind;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{RealTenant, SHARED_TOKEN, launch, whose};
use crate::rig::{CONFIG_MAPS, ask, ask_for_json, assert_status, service_account_token, whoami};
use crate::sharing::Stalled;

/// One control plane takes seconds to start, so the checks share a pair.
#[tokio::test]
async fn nothing_crosses_between_clusters() {
    let ((mut blue, green), own) = (RealTenant::start_both().await, Port::reserve());
    let clusters = [blue.settings(json!({})), green.settings(json!({"listen": own.address()}))];
    let settings =
        json!({"clusters": clusters, "sharedLists": {"enabled": true}, "callers": {"metrics": 10}});
    let gateway = launch(&blue.plane.sandbox, &blue, &settings).start().await;

    a_credential_counts_only_in_its_own_cluster(&gateway, &blue, &green).await;
    a_tls_session_resumes_only_in_its_own_cluster(&gateway, &blue, &green, &own).await;
    a_token_has_its_own_user_in_each_cluster(&gateway, &blue, &green).await;
    a_request_reaches_only_its_own_apiserver(&gateway, &blue, &green).await;
    a_list_is_shared_only_within_its_cluster(&gateway, &blue, &green).await;
    a_block_holds_only_in_its_own_cluster(&gateway, &blue, &green).await;
    blue.plane.servers[0].kill();
    an_error_names_nothing_of_another_cluster(&gateway, &blue, &green).await;
}

async fn a_credential_counts_only_in_its_own_cluster(
    gateway: &Gateway,
    blue: &RealTenant,
    green: &RealTenant,
) {
    // The certificate has been verified for blue before green sees it.
    let certificate = blue.pki.admin();
    assert_eq!(whose(&blue.dial(gateway).credential(certificate.clone()).client()).await, "blue");
    let token = service_account_token(&blue.plane.direct(), "robot").await;
    assert_eq!(whoami(&blue.dial(gateway).token(&token).client(), &[]).await.0, 201);
    let front_proxy = lab::pki::Credential::load(&blue.pki.dir, "front-proxy-client");
    for dial in [
        green.dial(gateway).credential(certificate),
        green.dial(gateway).credential(front_proxy),
        green.dial(gateway).token(&token),
    ] {
        assert_eq!(whoami(&dial.client(), &[("x-remote-user", "alice")]).await.0, 401);
    }
    let trusting_blue = Dial { trusted: blue.pki.ca.chain.clone(), ..green.dial(gateway) };
    assert!(trusting_blue.connect().await.is_err(), "green has shown a certificate from blue's CA");
}

/// A client offers its session to any address that has the same server name, and green's own address takes any name.
async fn a_tls_session_resumes_only_in_its_own_cluster(
    gateway: &Gateway,
    blue: &RealTenant,
    green: &RealTenant,
    own: &Port,
) {
    for tls12 in [false, true] {
        let trusted = [blue.pki.ca.chain.clone(), green.pki.ca.chain.clone()].concat();
        let at_blue = Dial { tls12, trusted, protocol: lab::client::Protocol::Http1, ..blue.alice(gateway) };
        let (tls, at_green) = (at_blue.tls(), Dial { address: own.address(), ..at_blue.clone() });
        let mut outcomes = Vec::new();
        for dial in [&at_blue, &at_blue, &at_green] {
            let mut stream = dial.connect_with(Arc::clone(&tls)).await.unwrap();
            let request = format!("GET {CONFIG_MAPS} HTTP/1.1\r\nHost: a\r\n\r\n");
            stream.write_all(request.as_bytes()).await.unwrap();
            let mut status = [0; 12];
            lab::promptly("the answer", stream.read_exact(&mut status)).await.unwrap();
            let is_resumed = stream.get_ref().1.handshake_kind() == Some(HandshakeKind::Resumed);
            outcomes.push((is_resumed, String::from_utf8_lossy(&status[9..]).into_owned()));
        }
        assert_eq!(outcomes, [(false, "200".into()), (true, "200".into()), (false, "401".into())], "{tls12}");
    }
}

async fn a_token_has_its_own_user_in_each_cluster(gateway: &Gateway, blue: &RealTenant, green: &RealTenant) {
    for (tenant, other) in [(blue, green), (green, blue)] {
        let (client, user) =
            (tenant.dial(gateway).token(SHARED_TOKEN).client(), format!("robot-of-{}", tenant.name));
        assert_eq!(whoami(&client, &[]).await.1["username"], user);
        let top =
            async || ask_for_json(&blue.plane.sandbox, gateway, &["top", "--cluster", tenant.name]).await;
        lab::until("the token's user is known", async || {
            whose(&client).await == tenant.name && top().await.to_string().contains(&user)
        })
        .await;
        let status = gateway.page(&format!("/status?cluster={}", tenant.name)).await.1;
        let metrics = gateway.page(&format!("/metrics?cluster={}", tenant.name)).await.1;
        for shown in [top().await.to_string(), status, metrics] {
            assert!(shown.contains(&user) && !shown.contains(other.name), "{shown}");
        }
    }
}

async fn a_request_reaches_only_its_own_apiserver(gateway: &Gateway, blue: &RealTenant, green: &RealTenant) {
    let send = async |tenant: &RealTenant| {
        let client = tenant.alice(gateway).client();
        for _ in 0..50 {
            client.get(&format!("{CONFIG_MAPS}/whose?for={}", tenant.name)).await.ok();
        }
    };
    tokio::join!(send(blue), send(green));
    for (tenant, other) in [(blue, green), (green, blue)] {
        let count = |name: &str| {
            let is_marked =
                |entry: &Value| entry["requestURI"].as_str().unwrap().contains(&format!("for={name}"));
            let entries = tenant.plane.servers[0].audit().into_iter().filter(is_marked);
            entries.filter(|entry| entry["stage"] == "ResponseComplete").count()
        };
        lab::until("the requests are in the audit log", async || count(tenant.name) == 50).await;
        assert_eq!(count(other.name), 0);
    }
}

async fn a_list_is_shared_only_within_its_cluster(gateway: &Gateway, blue: &RealTenant, green: &RealTenant) {
    let shared = async |tenant: &RealTenant| tenant.metric(gateway, "shared_list_fetches_total", &[]).await;
    let listed = async |tenant: &RealTenant| {
        let list = tenant.alice(gateway).client().get(CONFIG_MAPS).await.ok();
        list["items"].as_array().unwrap().last().unwrap()["data"]["cluster"].clone()
    };
    // A list has to be large to stay in flight.
    for tenant in [blue, green] {
        lab::overload::fill(&tenant.plane.direct(), CONFIG_MAPS, 60, 4096).await;
    }
    let _in_blue = Stalled::start(blue.alice(gateway), CONFIG_MAPS, &[]).await;
    assert_eq!([listed(blue).await, listed(green).await], ["blue", "green"]);
    assert_eq!([shared(blue).await > 0.0, shared(green).await > 0.0], [true, false]);
    let _in_green = Stalled::start(green.alice(gateway), CONFIG_MAPS, &[]).await;
    for _ in 0..5 {
        assert_eq!(<[_; 2]>::from(tokio::join!(listed(blue), listed(green))), ["blue", "green"]);
    }
    assert!(shared(green).await > 0.0);
}

async fn a_block_holds_only_in_its_own_cluster(gateway: &Gateway, blue: &RealTenant, green: &RealTenant) {
    let run = async |args: &[&str]| ask(&blue.plane.sandbox, gateway, args).await;
    let unchosen = run(&["block", "--user", "alice"]).await;
    assert!(!unchosen.success && unchosen.stderr.contains("choose one with --cluster"), "{unchosen:?}");
    run(&["block", "--cluster", "blue", "--user", "alice", "--reason", "a loop"]).await.ok();
    let status = async |tenant: &RealTenant| tenant.alice(gateway).client().get("/api/v1/nodes").await.status;
    assert_eq!([status(blue).await, status(green).await], [429, 200]);
    assert!(!run(&["unblock", "--cluster", "green", "--user", "alice"]).await.success);
    assert_eq!(status(blue).await, 429);
    run(&["unblock", "--cluster", "blue", "--user", "alice"]).await.ok();
    assert_eq!(status(blue).await, 200);
}

/// Blue's apiserver is dead.
async fn an_error_names_nothing_of_another_cluster(gateway: &Gateway, blue: &RealTenant, green: &RealTenant) {
    let failed = blue.alice(gateway).client().get("/api/v1/nodes").await;
    assert_status(&failed, 503, "ServiceUnavailable", true);
    assert_eq!(whose(&green.alice(gateway).client()).await, "green");
    let rejected = green.dial(gateway).credential(blue.pki.admin()).client().get("/api").await;
    let [blue_ready, green_ready] = [blue, green].map(|tenant| format!("/readyz?cluster={}", tenant.name));
    lab::until("blue is out", async || gateway.page(&blue_ready).await.0 == 503).await;
    assert_eq!([gateway.page(&green_ready).await.0, gateway.page("/readyz").await.0], [200, 200]);
    for (text, other) in [
        (format!("{failed:?}"), green),
        (gateway.page(&blue_ready).await.1, green),
        (format!("{rejected:?}"), blue),
    ] {
        assert!(!text.contains(other.name) && !text.contains(&other.backends[0].to_string()), "{text}");
    }
}
