//! `init`, `certs`, `check` and `doctor` in the modes without a front-proxy key.

use lab::control_plane::ControlPlane;
use lab::sandbox::{self, Finished};
use serde_json::Value;

use super::{RBAC, impersonating, tokens_only};
use crate::rig::{Scripted, evenkeel};

/// Returns each finding as its level and its check.
fn findings(doctor: &Finished) -> Vec<String> {
    let report: Value = serde_json::from_str(&doctor.stdout).unwrap();
    let describe = |finding: &Value| format!("{} {}", finding["level"], finding["check"]).replace('"', "");
    report["findings"].as_array().unwrap().iter().map(describe).collect()
}

#[tokio::test]
async fn a_host_that_is_no_master_is_set_up_and_examined() {
    let plane = ControlPlane::start_with(1, &[]).await;
    let (backend, ca_dir) = (plane.addresses()[0].to_string(), plane.pki.dir.to_str().unwrap());
    let run = async |line: &str| evenkeel(&plane.sandbox, &line.split(' ').collect::<Vec<_>>()).await;
    for (mode, files) in [("tokens-only", 3), ("impersonate", 5)] {
        run(&format!("certs --identity {mode} --ca-dir {ca_dir} --output {mode}")).await.ok();
        assert_eq!(std::fs::read_dir(plane.sandbox.path(mode)).unwrap().count(), files);
        let init = format!("init --identity {mode} --kubeadm-dir none --pki-dir {mode} --backend {backend}");
        run(&format!("{init} --server-name kubernetes --listen 127.0.0.1:1 --output {mode}.yaml")).await.ok();
        run(&format!("check --config {mode}.yaml")).await.ok();
    }
    let doctor = async |mode| run(&format!("doctor --config {mode}.yaml --output json")).await;
    let anonymous = doctor("tokens-only").await;
    assert!(anonymous.success, "{anonymous:?}");
    for expected in ["ok certificates", "ok backends", "ok tls", "warning tokens-only"] {
        assert!(findings(&anonymous).contains(&expected.into()), "{anonymous:?}");
    }

    let without_role = doctor("impersonate").await;
    assert!(findings(&without_role).contains(&"error impersonation".into()), "{without_role:?}");
    assert!(without_role.stdout.contains("apply deploy/impersonate.yaml"));
    impersonating(&plane).await;
    let with_role = doctor("impersonate").await;
    assert!(with_role.success && !findings(&with_role).concat().contains("front-proxy"), "{with_role:?}");
    assert!(findings(&with_role).contains(&"ok impersonation".into()), "{with_role:?}");
    plane
        .direct()
        .call("DELETE", &format!("{RBAC}/clusterrolebindings/evenkeel:reviewer"))
        .reply()
        .await
        .ok();
    lab::until("the doctor misses the right to review", async || {
        doctor("impersonate").await.stdout.contains("so `kubectl --as` will fail")
    })
    .await;

    let refused = sandbox::run(tokens_only(&plane).args(&["--balance-replicas"]).command("check")).await;
    assert!(refused.stderr.contains("replicas.balance: it needs a credential"), "{refused:?}");
}

#[tokio::test]
async fn a_credential_that_does_not_fit_the_mode_is_refused_with_its_cause() {
    let rig = Scripted::numbered(1);
    let token = rig.sandbox.write("token", "Bearer secret-text\n");
    let token = ["--backend-token-file", token.to_str().unwrap()];
    let impersonate = ["--identity", "impersonate"];
    for (flags, expected) in [
        (&token[..], "the identity mode front-proxy does not use it"),
        (&impersonate, "impersonator.crt does not exist"),
        (&[impersonate, token].concat(), "does not hold one token"),
        (&[impersonate, token, ["--backend-cert", "a"]].concat(), "pki.backendTokenFile is set too"),
        (&["--identity", "token"], "write one of: front-proxy, tokens-only, impersonate"),
    ] {
        let check = sandbox::run(rig.launch().args(flags).command("check")).await;
        assert!(!check.success && check.stderr.contains(expected), "{flags:?}: {check:?}");
        assert!(!check.stderr.contains("secret-text"));
    }
}
