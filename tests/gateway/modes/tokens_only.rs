//! In `tokens-only` mode the gateway has no credential at all.

use lab::client::Protocol;
use lab::control_plane::{ControlPlane, TOKEN};

use super::tokens_only;
use crate::rig::{REVIEWS, ask, assert_status, review, whoami};

#[tokio::test]
async fn tokens_pass_and_a_certificate_alone_is_told_why_it_does_not() {
    let plane = ControlPlane::start_with(1, &[]).await;
    let gateway = tokens_only(&plane).start().await;
    let token = format!("Bearer {TOKEN}");
    for protocol in [Protocol::Http2, Protocol::Http1] {
        let (direct, through) =
            (plane.servers[0].dial().protocol(protocol), gateway.dial().protocol(protocol));
        for headers in [
            &[("authorization", &*token)][..],
            &[("authorization", &token), ("impersonate-user", "bob")],
            &[("authorization", "Bearer nonsense")],
            &[("x-remote-user", "admin"), ("x-remote-group", "system:masters")],
        ] {
            let expected = whoami(&direct.clone().client(), headers).await;
            assert_eq!(whoami(&through.clone().client(), headers).await, expected, "{headers:?}");
        }
        let certified = through.credential(plane.pki.admin()).client();
        let refusal = certified.post(REVIEWS, &review()).await;
        assert_status(&refusal, 401, "Unauthorized", false);
        assert!(
            refusal.text().contains("tokens-only and cannot pass a client certificate on"),
            "{refusal:?}"
        );
        assert_eq!(whoami(&certified, &[("authorization", &token)]).await.1["username"], "token-user");
    }
    let kubectl = plane.kubectl(&gateway.admin_dial(), &["get", "--raw", "/api"]).await;
    assert!(!kubectl.success && kubectl.stderr.contains("use a bearer token"), "{kubectl:?}");

    let status = ask(&plane.sandbox, &gateway, &["status"]).await.ok();
    for part in
        ["is ready, with", "mode is tokens-only", "are not compared", "not shared with other gateways"]
    {
        assert!(status.contains(part), "{status}");
    }
    assert!(!status.contains("readiness of"), "{status}");
    let own: Vec<_> = plane.servers[0]
        .audit()
        .into_iter()
        .filter(|entry| entry["userAgent"].as_str().is_some_and(|agent| agent.starts_with("evenkeel/")))
        .collect();
    assert!(!own.is_empty() && own.iter().all(|entry| entry["user"]["username"] == "system:anonymous"));
}

#[tokio::test]
async fn an_apiserver_that_takes_no_anonymous_request_is_used_and_status_says_what_is_not_checked() {
    let plane = ControlPlane::start_with(1, &["--anonymous-auth=false"]).await;
    let gateway = tokens_only(&plane).start().await;
    assert_eq!(whoami(&gateway.dial().token(TOKEN).client(), &[]).await.1["username"], "token-user");
    assert_eq!(gateway.page("/readyz").await.0, 200);
    let status = ask(&plane.sandbox, &gateway, &["status"]).await.ok();
    assert!(
        status.contains(&format!("The readiness of {} is not checked", plane.addresses()[0])),
        "{status}"
    );
    assert!(status.contains("release is unknown"), "{status}");
}

#[tokio::test]
async fn an_apiserver_that_forbids_anonymous_probes_for_good_is_used_too() {
    let plane = ControlPlane::start_with(1, &[]).await;
    let binding = format!("{}/clusterrolebindings/system:public-info-viewer", super::RBAC);
    plane.direct().call("DELETE", &binding).reply().await.ok();
    let anonymous = plane.servers[0].dial().client();
    lab::until("the binding is gone", async || anonymous.get("/readyz").await.status == 403).await;
    let gateway = tokens_only(&plane).start().await;
    assert_eq!(whoami(&gateway.dial().token(TOKEN).client(), &[]).await.1["username"], "token-user");
    assert!(ask(&plane.sandbox, &gateway, &["status"]).await.ok().contains("The readiness of"));
}
