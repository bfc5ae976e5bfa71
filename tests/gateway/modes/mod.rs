//! The identity modes in which the gateway has no front-proxy key. `identity.rs` and `differential/` run in `impersonate`
//! mode too.

mod impersonate;
mod one_endpoint;
mod setup;
mod tokens_only;

use lab::control_plane::{ControlPlane, TOKEN};
use lab::gateway::Launch;
use lab::pki::Pki;
use lab::sandbox::Sandbox;
use serde_json::json;

use crate::rig::{apply_manifest, gateway_for, service_account_token, whoami};

pub const IMPERSONATOR: &str = "evenkeel:impersonator";
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";

/// Returns the settings for a gateway whose key folder has a serving pair and the CA's certificate, and nothing else.
pub fn tokens_only(plane: &ControlPlane) -> Launch {
    with_serving_keys_only(gateway_for(plane), &plane.sandbox).args(&["--identity", "tokens-only"])
}

/// Applies `deploy/impersonate.yaml`, and returns the settings for a gateway with the impersonator's certificate.
pub async fn impersonating(plane: &ControlPlane) -> Launch {
    apply_manifest(plane, "impersonate.yaml").await;
    for server in &plane.servers {
        let client = server.dial().token(TOKEN).client();
        let review = json!({"spec": {"resourceAttributes": {"verb": "get"}, "user": "a"}});
        lab::until("the last binding is in force", async || {
            let call = client.call("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews");
            call.header("impersonate-user", "evenkeel:reviewer").json(&review).reply().await.status == 201
        })
        .await;
    }
    with_impersonators_certificate(plane)
}

/// Works like `impersonating`, with a service account's token as the gateway's credential. Call that first.
pub async fn impersonating_by_token(plane: &ControlPlane) -> (Launch, std::path::PathBuf) {
    let token = service_account_token(&plane.direct(), "impersonator").await;
    let binding = json!({
        "metadata": {"name": "by-token"},
        "roleRef": {"kind": "ClusterRole", "name": IMPERSONATOR},
        "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": "impersonator"}],
    });
    plane.direct().create(&format!("{RBAC}/clusterrolebindings"), &binding).await;
    for client in plane.servers.iter().map(|server| server.dial().token(&token).client()) {
        lab::until("the binding is in force", async || {
            whoami(&client, &[("impersonate-user", "a")]).await.0 == 201
        })
        .await;
    }
    let file = plane.sandbox.write("token", format!("\u{feff}{token}\r\n"));
    let launch = with_serving_keys_only(gateway_for(plane), &plane.sandbox);
    (launch.args(&["--identity", "impersonate", "--backend-token-file", file.to_str().unwrap()]), file)
}

fn with_impersonators_certificate(plane: &ControlPlane) -> Launch {
    let launch = with_serving_keys_only(gateway_for(plane), &plane.sandbox);
    plane.pki.user(IMPERSONATOR, &[]).save(&launch.pki.dir, "impersonator");
    launch.args(&["--identity", "impersonate"])
}

fn with_serving_keys_only(mut launch: Launch, sandbox: &Sandbox) -> Launch {
    let dir = sandbox.fresh_path("keys");
    std::fs::create_dir(&dir).unwrap();
    for name in ["apiserver.crt", "apiserver.key", "ca.crt"] {
        std::fs::copy(launch.pki.dir.join(name), dir.join(name)).unwrap();
    }
    launch.pki = Pki { dir, ..launch.pki };
    launch
}
