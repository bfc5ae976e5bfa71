//! The time that each proxy adds to a read from a real apiserver.

use std::time::Instant;

use lab::control_plane::ControlPlane;
use lab::load::{Nodes, quantile};

use crate::contenders::{Contender, Ring};

const READS: usize = 5000;
const PATH: &str = "/api/v1/namespaces/default/configmaps/read";

/// One client on each path, and the paths take turns request by request.
pub async fn report(ring: &Ring, plane: &mut ControlPlane, contenders: &[Contender]) {
    plane.start_servers().await;
    let binding = serde_json::json!({
        "metadata": {"name": "nodes"},
        "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "Group", "name": "system:nodes"}],
    });
    plane.direct().create("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", &binding).await;
    let object = serde_json::json!({"metadata": {"name": "read"}, "data": {"text": "x".repeat(1700)}});
    plane.direct().create(PATH.rsplit_once('/').unwrap().0, &object).await;
    let (backend, nodes) = (plane.addresses()[0], Nodes::new(&ring.pki, 1));
    let (mut proxies, mut clients) = (Vec::new(), vec![nodes.connect(0, backend).await]);
    for contender in contenders {
        let proxy = ring.start(*contender, backend).await;
        clients.push(nodes.connect(0, proxy.address).await);
        proxies.push(proxy);
    }
    let expected = clients[0].read(PATH).await;
    let (mut times, mut order) = (vec![Vec::new(); clients.len()], Vec::from_iter(0..clients.len()));
    for _ in 0..READS {
        // The apiserver collects its garbage at a rhythm that must not always fall on one path.
        fastrand::shuffle(&mut order);
        for path in &order {
            let start = Instant::now();
            assert_eq!(clients[*path].read(PATH).await, expected);
            times[*path].push(start.elapsed().as_secs_f64() * 1e6);
        }
    }
    let [median, tail] = [0.5, 0.99].map(|share| quantile(&times[0], share));
    println!(
        "\n| Before a real apiserver | p50 | p99 |\n|---|---|---|\n| Direct | {median:.0} µs | {tail:.0} µs |"
    );
    for (contender, times) in contenders.iter().zip(&times[1..]) {
        let added = (quantile(times, 0.5) - median, quantile(times, 0.99) - tail);
        println!("| {} adds | {:.0} µs | {:.0} µs |", contender.name(), added.0, added.1);
    }
}
