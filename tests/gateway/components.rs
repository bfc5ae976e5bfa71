//! Tests Kubernetes' own programs with the gateway as their server.

use lab::control_plane::{Components, ControlPlane, kubeadm};
use serde_json::json;

use crate::rig::gateway_for;

const DEPLOYMENT: &str = "
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 3
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      tolerations: [{operator: Exists}]
      containers: [{name: web, image: web}]
";

#[tokio::test]
async fn a_deployment_becomes_bound_pods_and_kubectl_sees_it() {
    let plane = ControlPlane::start().await;
    let gateway = gateway_for(&plane).start().await;
    let mut components = Components::start(&plane, gateway.address()).await;
    let (admin, dial) = (gateway.client(), gateway.admin_dial());
    let room = json!({"cpu": "4", "memory": "8Gi", "pods": "100"});
    let status =
        json!({"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]});
    admin.create("/api/v1/nodes", &json!({"metadata": {"name": "worker"}, "status": status})).await;

    let watcher = plane
        .sandbox
        .spawn("kubectl", &mut plane.kubectl_command(&dial, &["get", "pods", "-w", "-o", "wide"]));
    let manifest = plane.sandbox.write("web.yaml", DEPLOYMENT);
    let manifest = manifest.to_str().unwrap();
    assert_eq!(plane.kubectl(&dial, &["apply", "-f", manifest]).await.ok(), "deployment.apps/web created\n");
    lab::until("three pods are bound", async || {
        let bound = plane
            .direct()
            .get("/api/v1/namespaces/default/pods?fieldSelector=spec.nodeName=worker")
            .await
            .ok();
        bound["items"].as_array().unwrap().len() == 3
    })
    .await;
    watcher.logs("worker").await;
    assert!(plane.kubectl(&dial, &["get", "deployments"]).await.ok().contains("web    0/3"));
    assert!(
        plane
            .kubectl(&dial, &["auth", "whoami"])
            .await
            .ok()
            .contains("[system:masters system:authenticated]")
    );
    plane.kubectl(&dial, &["delete", "-f", manifest]).await.ok();
    assert_eq!(plane.direct().get("/apis/apps/v1/namespaces/default/deployments/web").await.status, 404);
    watcher.logs("Terminating").await;
    components.assert_still_leading(&plane.direct()).await;
}

#[tokio::test]
async fn kubeadm_initialises_a_cluster_through_a_gateway_that_was_there_first() {
    let mut plane = ControlPlane::prepare(3, &[]).await;
    let gateway = gateway_for(&plane).listening().await;
    let kubeconfig = kubeadm::kubeconfig(&plane.sandbox, "super-admin", gateway.address()).await;
    plane.servers[0].start().await;
    let node = json!({"metadata": {"name": "master", "labels": {"kubernetes.io/hostname": "master"}}});
    plane.direct().create("/api/v1/nodes", &node).await;

    // mark-control-plane is left out: it takes no kubeconfig but the host's own.
    for phase in ["upload-config all", "bootstrap-token", "addon all"] {
        let args: Vec<_> = phase.split(' ').chain(["--kubeconfig", kubeconfig.to_str().unwrap()]).collect();
        kubeadm::phase(&plane.sandbox, &args).await.ok();
    }
    for made in [
        "/api/v1/namespaces/kube-system/configmaps/kubeadm-config",
        "/api/v1/namespaces/kube-public/configmaps/cluster-info",
        "/apis/apps/v1/namespaces/kube-system/deployments/coredns",
        "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy",
    ] {
        plane.direct().get(made).await.ok();
    }
    assert!(gateway.metric("requests_total", &[("verb", "CREATE"), ("code", "201")]).await > 10.0);
}
