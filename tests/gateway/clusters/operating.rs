//! The commands, the status page, the saved state and a takeover, with named clusters.

use lab::client::Dial;
use lab::gateway::Gateway;
use lab::sandbox::{self, Port};
use lab::{browser, sim};
use serde_json::{Value, json};

use super::{BLUE, GREEN, RealTenant, Tenant, launch, whose};
use crate::pictures::inside;
use crate::rig::{Scripted, ask, ask_for_json, evenkeel};

/// Two clusters of two simulated apiservers each.
struct Pair {
    blue: Tenant,
    green: Tenant,
    rigs: [Scripted; 2],
}

impl Pair {
    fn new() -> Self {
        let rigs =
            [BLUE, GREEN].map(|[name, _]| Scripted::new(2, move |_, _| async move { sim::text(200, name) }));
        let tenant = |names, rig: &Scripted| Tenant::new(names, &rig.sandbox, &rig.pki, rig.addresses());
        Self { blue: tenant(BLUE, &rigs[0]), green: tenant(GREEN, &rigs[1]), rigs }
    }

    /// `blue` has the changes to that cluster's settings.
    async fn start(&self, blue: Value) -> Gateway {
        let clusters = [self.blue.settings(blue), self.green.settings(json!({}))];
        launch(&self.rigs[0].sandbox, &self.blue, &json!({"clusters": clusters, "stateDir": "state"}))
            .start()
            .await
    }
}

#[tokio::test]
async fn the_commands_and_the_page_take_a_cluster_or_show_all() {
    let pair = Pair::new();
    let (sandbox, gateway) = (&pair.rigs[0].sandbox, pair.start(json!({})).await);
    let clients = [&pair.blue, &pair.green].map(|tenant| tenant.alice(&gateway).client());
    for client in &clients {
        assert_eq!(client.get("/api/v1/pods").await.status, 200);
    }
    let drained = pair.blue.backends[0].to_string();
    assert!(!ask(sandbox, &gateway, &["drain", &drained]).await.success);
    assert!(!ask(sandbox, &gateway, &["drain", &drained, "--cluster", "green"]).await.success);
    ask(sandbox, &gateway, &["drain", &drained, "--cluster", "blue"]).await.ok();
    ask(sandbox, &gateway, &["block", "--user", "bob", "--cluster", "green"]).await.ok();

    let overview = ask(sandbox, &gateway, &["status"]).await.ok();
    let rows: Vec<Vec<_>> = overview.lines().map(|line| line.split_whitespace().take(5).collect()).collect();
    assert!(rows.contains(&vec!["blue", "degraded", "front-proxy", "1/2", "1"]), "{overview}");
    assert!(rows.contains(&vec!["green", "ready", "front-proxy", "2/2", "1"]), "{overview}");
    let of_blue = ask(sandbox, &gateway, &["status", "--cluster", "blue"]).await.ok();
    assert!(of_blue.contains("for the cluster blue") && of_blue.contains(&drained), "{of_blue}");
    let unknown = ask(sandbox, &gateway, &["status", "--cluster", "red"]).await;
    assert!(!unknown.success && unknown.stderr.contains("no cluster named \"red\""), "{unknown:?}");
    lab::until("both callers are counted", async || {
        let top = ask_for_json(sandbox, &gateway, &["top"]).await.to_string();
        top.contains("\"blue/alice\"") && top.contains("\"green/alice\"")
    })
    .await;

    let visit = async |query| {
        browser::visit(sandbox, &format!("http://{}/{query}", gateway.admin_address()), None).await
    };
    let all = visit("").await;
    assert!(
        inside(&all, "clusters", "tbody")
            .contains(r#"href="?cluster=blue">blue</a></td><td class="degraded">"#),
        "{all}"
    );
    assert!(
        inside(&all, "callers", "tbody").contains(">green/alice</button>") && !all.contains("NaN"),
        "{all}"
    );
    let one = visit("?cluster=blue").await;
    assert!(
        inside(&one, "backends", "tbody").contains(&format!(r#"{drained}</td><td class="drained">"#)),
        "{one}"
    );
    assert!(inside(&one, "callers", "tbody").contains(">alice</button>") && !one.contains("green"), "{one}");

    let metrics = gateway.metrics().await;
    let of_the_process =
        ["build_info", "reloads_total", "tasks", "limit_hits_total"].map(|name| format!("evenkeel_{name}"));
    for series in metrics.0.lines().filter(|line| line.starts_with("evenkeel_")) {
        let is_of_the_process = of_the_process.iter().any(|name| series.starts_with(name));
        assert!(is_of_the_process || series.contains("cluster=\""), "{series}");
    }

    // Each cluster finds its own drains and blocks again.
    drop(gateway);
    let gateway = pair.start(json!({})).await;
    let clusters = &ask_for_json(sandbox, &gateway, &["status"]).await["clusters"];
    let kept = [0, 1].map(|index| json!([clusters[index]["drained"], clusters[index]["blocks"]]));
    assert_eq!(kept, [json!([[drained], 0]), json!([[], 1])]);
}

#[tokio::test]
async fn a_takeover_refuses_no_connection_on_a_clusters_own_address_and_loses_no_cluster() {
    let (pair, own) = (Pair::new(), Port::reserve());
    let mut gateway = pair.start(json!({"listen": own.address()})).await;
    let dials = [
        Dial { address: own.address(), server_name: None, ..pair.blue.alice(&gateway) },
        pair.green.alice(&gateway),
    ];
    let connect = async {
        for (dial, name) in dials.iter().zip(["blue", "green"]).cycle() {
            assert_eq!(dial.clone().client().get("/api").await.text(), name);
        }
    };
    let replace = async {
        let successor = gateway.launch.clone().args(&["--takeover"]);
        let key = pair.green.pki.dir.join("apiserver.key");
        std::fs::rename(&key, key.with_extension("away")).unwrap();
        let refused = sandbox::run(successor.command("run")).await;
        assert!(
            !refused.success
                && refused.stderr.contains("cannot take over")
                && refused.stderr.contains("green"),
            "{refused:?}"
        );
        std::fs::rename(key.with_extension("away"), &key).unwrap();

        let successor = successor.listening().await;
        assert!(gateway.process.exit().await.success());
        lab::until("it has served", async || {
            pair.blue.metric(&successor, "requests_total", &[]).await > 10.0
        })
        .await;
    };
    tokio::select! {
        () = connect => {}
        () = replace => {}
    }
}

#[tokio::test]
async fn an_address_that_is_taken_is_reported_and_bound_once_it_is_free() {
    let (pair, own) = (Pair::new(), Port::reserve());
    let squatter = own.listen();
    let gateway = pair.start(json!({"listen": own.address()})).await;
    assert_eq!(pair.blue.alice(&gateway).client().get("/api").await.text(), "blue");
    assert!(gateway.page("/status?cluster=blue").await.1.contains("cannot listen on"));
    assert_eq!(pair.blue.metric(&gateway, "cluster_broken", &[]).await, 1.0);
    drop(squatter);
    lab::until("it is bound", async || pair.blue.metric(&gateway, "cluster_broken", &[]).await == 0.0).await;
    let client = Dial { address: own.address(), server_name: None, ..pair.blue.alice(&gateway) }.client();
    assert_eq!(client.get("/api").await.text(), "blue");
}

#[tokio::test]
async fn init_writes_a_clusters_file_that_check_doctor_and_explain_take() {
    let (blue, green) = RealTenant::start_both().await;
    let sandbox = &blue.plane.sandbox;
    std::fs::create_dir(sandbox.path("clusters")).unwrap();
    for tenant in [&blue, &green] {
        let (backend, file) = (tenant.backends[0].to_string(), format!("clusters/{}.yaml", tenant.name));
        let place = ["--pki-dir", tenant.pki.dir.to_str().unwrap(), "--backend", &backend, "--output", &file];
        let selection = ["init", "--cluster", tenant.name, "--sni", tenant.server_name];
        evenkeel(sandbox, &[&selection[..], &place].concat()).await.ok();
    }
    let gateway = launch(sandbox, &blue, &json!({"clustersDir": "clusters"})).start().await;
    assert_eq!(whose(&green.alice(&gateway).client()).await, "green");
    let run = async |subcommand, args: &[&str]| {
        let mut command = gateway.launch.command(subcommand);
        command.args(args);
        sandbox::run(command).await
    };
    let checked = run("check", &[]).await.ok();
    assert!(checked.contains("blue") && checked.contains("green"), "{checked}");
    let explained =
        run("explain", &["--cluster", "green", "--user", "alice", "GET", "/api/v1/pods"]).await.ok();
    assert!(explained.contains("green") && !explained.contains("blue"), "{explained}");
    let [of_blue, of_green] = [&blue, &green].map(|tenant| tenant.backends[0].to_string());
    let examined = run("doctor", &[]).await.ok();
    assert!(examined.contains(&of_blue) && examined.contains(&of_green), "{examined}");

    drop(green);
    assert!(!run("doctor", &[]).await.success);
    assert!(!run("doctor", &["--cluster", "blue"]).await.ok().contains(&of_green));
}

#[tokio::test]
async fn a_gateway_for_one_cluster_is_replaced_only_by_named_ones_that_can_be_served() {
    let pair = Pair::new();
    let mut single = pair.rigs[0].gateway().await;
    let successor = |changes| {
        let settings = json!({"clusters": [pair.blue.settings(changes), pair.green.settings(json!({}))]});
        let mut launch = launch(&pair.rigs[0].sandbox, &pair.blue, &settings).args(&["--takeover"]);
        launch.ports = single.launch.ports.clone();
        launch
    };
    let refused = sandbox::run(successor(json!({"pki": {"dir": "absent"}})).command("run")).await;
    assert!(
        !refused.success && refused.stderr.contains("the cluster blue would not be served"),
        "{refused:?}"
    );
    let _successor = successor(json!({"default": true})).listening().await;
    assert!(single.process.exit().await.success());
    assert_eq!(single.client().get("/api").await.text(), "blue");
}
