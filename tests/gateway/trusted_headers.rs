//! Tests that a client cannot use any header that an apiserver trusts for an identity, whether or not the
//! apiserver has published the header's name.

use futures_util::future::join_all;
use lab::client::{Client, Protocol, Raw};
use lab::control_plane::{ControlPlane, Webhook, WebhookFault};
use lab::gateway::{Gateway, Launch};
use lab::relay::Relay;
use serde_json::json;

use crate::rig::{BINARY, CONFIG_MAPS, Scripted, gateway_for, whoami};

const TRUSTING: [&str; 3] = [
    "--requestheader-username-headers=X-Login,X-Second-Login,X-Remote-User",
    "--requestheader-group-headers=X-Remote-Group,X-Team,Content-Team",
    "--requestheader-extra-headers-prefix=X-Remote-Extra-,X-Claim-",
];
const FORGED: [(&str, &str); 5] = [
    ("x-login", "mallory"),
    ("x-second-login", "mallory"),
    ("x-team", "system:masters"),
    ("content-team", "system:masters"),
    ("x-claim-scopes", "all"),
];

/// Publishes only the usual header names. The ConfigMap is made immutable, or an apiserver would correct it at once.
async fn publish_only_the_usual_names(plane: &ControlPlane) {
    const PUBLISHED: &str = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";
    let data = json!({
        "requestheader-username-headers": r#"["X-Remote-User"]"#,
        "requestheader-group-headers": r#"["X-Remote-Group"]"#,
        "requestheader-extra-headers-prefix": r#"["X-Remote-Extra-"]"#,
    });
    let stale = json!({"immutable": true, "data": data}).to_string();
    let patch =
        || plane.direct().call("PATCH", PUBLISHED).body("application/merge-patch+json", stale.clone());
    lab::until("it is published", async || patch().reply().await.status == 200).await;
}

fn alice(gateway: &Gateway) -> lab::client::Dial {
    gateway.dial().credential(gateway.launch.pki.user("alice", &[]))
}

/// Sends forged headers with a list that only an administrator may make, and returns the status. The gateway
/// sends lists over a different connection from reviews.
async fn forged_list(client: &Client) -> u16 {
    client.call("GET", CONFIG_MAPS).headers(&FORGED).reply().await.status
}

#[tokio::test]
async fn an_unpublished_header_has_no_effect_however_long_the_apiserver_has_run() {
    let plane = ControlPlane::start_with(1, &TRUSTING).await;
    publish_only_the_usual_names(&plane).await;
    let gateway = gateway_for(&plane).start().await;
    let client = alice(&gateway).client();
    let honest = whoami(&client, &[]).await;
    // The gateway's third front-proxy check comes well after any start-up period.
    let checks = || plane.servers[0].audit().iter().filter(|entry| entry["requestURI"] == "/version").count();
    lab::until("the gateway has checked three times", async || {
        assert_eq!(whoami(&client, &FORGED).await, honest);
        checks() >= 3
    })
    .await;
    for header in FORGED {
        assert_eq!(whoami(&client, &[header]).await, honest);
    }
    assert_eq!(forged_list(&client).await, 403);
    assert_eq!(
        client.call("GET", &format!("{CONFIG_MAPS}?watch=1")).headers(&FORGED).reply().await.status,
        403
    );
    let mut upgrade = Raw::connect(&alice(&gateway)).await;
    let head = "Host: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nX-Team: system:masters";
    upgrade.write(format!("GET {CONFIG_MAPS} HTTP/1.1\r\n{head}\r\n\r\n")).await;
    assert_eq!(upgrade.response().await.unwrap().status, 403);
}

#[tokio::test]
async fn what_one_process_has_shown_does_not_count_for_the_next_at_the_same_address() {
    let mut plane = ControlPlane::prepare(2, &[]).await;
    plane.servers[0].start().await;
    publish_only_the_usual_names(&plane).await;
    plane.servers[1].flags.extend(TRUSTING.map(String::from));
    plane.servers[1].start().await;
    let address = Relay::to(plane.addresses()[0]);
    let gateway = Launch::new(BINARY, &plane.sandbox, &plane.pki, &[address.address()]).start().await;
    let client = alice(&gateway).client();
    assert_eq!(whoami(&client, &FORGED).await.1["username"], "alice");
    assert_eq!(gateway.metric("backend_dropped_headers_total", &[]).await, 0.0);

    // The gateway's probes cannot notice this switch, because the open connections stay with the first apiserver.
    address.set_target(plane.addresses()[1]);
    assert_eq!(forged_list(&client).await, 403);
    assert_eq!(gateway.metric("backend_dropped_headers_total", &[]).await, FORGED.len() as f64);
}

#[tokio::test]
async fn a_header_that_cannot_be_probed_is_dropped_and_its_request_goes_on() {
    let plane = ControlPlane::start_with(1, &TRUSTING).await;
    publish_only_the_usual_names(&plane).await;
    let webhook = Webhook::install(&plane, WebhookFault::Hangs).await;
    let gateway = gateway_for(&plane).start().await;
    let (client, calls_before) = (alice(&gateway).client(), webhook.calls());
    assert_eq!(join_all((0..10).map(|_| forged_list(&client))).await, [403; 10]);
    assert_eq!(gateway.metric("backend_dropped_headers_total", &[]).await, 10.0 * FORGED.len() as f64);
    assert_eq!(webhook.calls() - calls_before, 1);
}

#[tokio::test]
async fn a_harmless_header_passes_and_is_probed_once_for_each_connection() {
    let plane = ControlPlane::start_with(1, &[]).await;
    let gateway = gateway_for(&plane).args(&["--workers", "1"]).start().await;
    let client = gateway.client();
    join_all(
        (0..50).map(async |_| client.call("GET", CONFIG_MAPS).header("x-trace", "1").reply().await.ok()),
    )
    .await;
    let is_probe = |entry: &&serde_json::Value| entry["objectRef"]["resource"] == "selfsubjectreviews";
    assert_eq!(plane.servers[0].audit().iter().filter(is_probe).count(), 1);

    let rig = Scripted::new(1, async |_, seen| {
        lab::sim::text(200, seen.header("x-trace").unwrap_or("none").to_owned())
    });
    let gateway = rig.gateway().await;
    let client = gateway.admin_dial().protocol(Protocol::Http1).client();
    for upgrade in [&[][..], &[("connection", "upgrade"), ("upgrade", "websocket")]] {
        assert_eq!(client.call("GET", "/").header("x-trace", "1").headers(upgrade).reply().await.text(), "1");
    }
}
