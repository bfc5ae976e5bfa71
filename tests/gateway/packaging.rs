//! Tests the files in `deploy/`, the CI workflow, and the binary as it is installed.

use lab::control_plane::ControlPlane;
use lab::gateway::Launch;
use lab::parts;
use lab::sandbox::{self, Sandbox};
use serde_json::{Value, json};

use crate::rig::{apply_rbac, evenkeel, named, whoami};

#[tokio::test]
async fn a_real_apiserver_takes_the_manifests() {
    let plane = ControlPlane::start_with(1, &[]).await;
    let (client, dial) = (plane.direct(), plane.servers[0].dial().credential(plane.pki.admin()));
    let kubectl = async |args: &[&str]| plane.kubectl(&dial, args).await;
    apply_rbac(&plane).await;
    client.create("/api/v1/namespaces/kube-system/serviceaccounts", &named("default")).await;
    kubectl(&["label", "namespace", "evenkeel", "pod-security.kubernetes.io/warn=restricted"]).await.ok();
    // This CRD stands in for the Prometheus Operator's, and has only the fields that are used here.
    let text = json!({"type": "string"});
    let object = |properties: Value| json!({"type": "object", "properties": properties});
    let schema = object(json!({"spec": object(json!({
        "jobLabel": text,
        "selector": object(json!({"matchLabels": {"type": "object", "additionalProperties": text}})),
        "endpoints": {"type": "array", "items": object(json!({"port": text, "path": text, "interval": text}))},
    }))}));
    let definition = json!({"metadata": {"name": "servicemonitors.monitoring.coreos.com"}, "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"plural": "servicemonitors", "kind": "ServiceMonitor"},
        "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
    }});
    client.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition).await;
    lab::until("the resource is served", async || {
        client.get("/apis/monitoring.coreos.com/v1").await.status == 200
    })
    .await;

    std::fs::write(plane.sandbox.path("haproxy.cfg"), "listen a\n bind :1\n server a 10.0.0.1:2\n").unwrap();
    let init = [
        "init",
        "--haproxy",
        "haproxy.cfg",
        "--pki-dir",
        "odd: #dir",
        "--output",
        "a b.yaml",
        "--print",
        "static-pod",
    ];
    let printed = plane.sandbox.write("pod.yaml", evenkeel(&plane.sandbox, &init).await.ok());
    let pod =
        kubectl(&["create", "--dry-run=server", "--output=json", "-f", printed.to_str().unwrap()]).await.ok();
    assert!(pod.contains("/odd: #dir\"") && pod.contains("/a b.yaml\""), "{pod}");
    for name in ["static-pod", "deployment", "service-monitor"] {
        let file = parts::root().join(format!("deploy/{name}.yaml"));
        kubectl(&["apply", "--validate=strict", "--warnings-as-errors", "-f", file.to_str().unwrap()])
            .await
            .ok();
    }

    let config = client.get("/api/v1/namespaces/evenkeel/configmaps/evenkeel").await.ok();
    let config = plane.sandbox.write("evenkeel.yaml", config["data"]["evenkeel.yaml"].as_str().unwrap());
    evenkeel(&plane.sandbox, &["check", "--config", config.to_str().unwrap(), "--pki-dir", "pki"]).await.ok();
    assert!(
        include_str!("../../deploy/deployment.yaml")
            .contains(concat!("evenkeel:", env!("CARGO_PKG_VERSION")))
    );
}

#[tokio::test]
async fn the_workflow_passes_actionlint_and_calls_the_test_script() {
    let (sandbox, workflow) = (Sandbox::new(), parts::root().join(".github/workflows/test.yml"));
    let mut actionlint = sandbox.command(parts::program("actionlint", "actionlint"));
    actionlint.arg(&workflow);
    sandbox::run(actionlint).await.ok();
    assert!(std::fs::read_to_string(workflow).unwrap().contains("run: scripts/test\n"));
}

#[tokio::test]
#[ignore = "two release builds; run by scripts/test-install"]
async fn the_installed_binaries_serve_a_real_apiserver() {
    let plane = ControlPlane::start_with(1, &[]).await;
    for binary in std::env::split_paths(&std::env::var_os("EVENKEEL_INSTALLED").unwrap()) {
        assert!(!binary.starts_with(parts::root()));
        let gateway = Launch::new(binary, &plane.sandbox, &plane.pki, &plane.addresses()).start().await;
        assert_eq!(whoami(&gateway.client(), &[]).await.1["username"], "admin");
        assert!(gateway.page("/").await.1.contains("<title>evenkeel"));
    }
}
