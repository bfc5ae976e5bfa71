//! Tests the status page in Chromium, and the dashboard and the alerts in Prometheus.

use std::path::PathBuf;

use lab::browser::{self, REBOUND};
use lab::control_plane::{Apiserver, ControlPlane};
use lab::fleet::{Fleet, Plan};
use lab::prometheus::Prometheus;
use lab::sandbox::{self, Port, Sandbox};
use lab::{parts, scenario};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::rig::{Scripted, gateway_for};

/// Returns the markup inside the element with this id, up to the first `</tag>`.
pub fn inside<'a>(page: &'a str, id: &str, tag: &str) -> &'a str {
    let (_, rest) = page.split_once(&format!(r#"id="{id}""#)).unwrap();
    rest.split_once('>').unwrap().1.split(&format!("</{tag}>")).next().unwrap()
}

/// If `EVENKEEL_SCREENSHOT` names a file, this test also saves the README's screenshot there.
#[tokio::test]
async fn a_rolling_restart_shows_on_the_page_and_in_every_panel() {
    let mut plane = ControlPlane::start().await;
    let gateway = gateway_for(&plane).args(&["--rebalance-watches", "--caller-metrics", "5"]).start().await;
    let alerts = parts::root().join("grafana/alerts.yaml");
    let prometheus = Prometheus::start(&plane.sandbox, gateway.admin_address(), &alerts).await;
    let direct = plane.servers.iter().map(Apiserver::client).collect();
    let mut fleet = Fleet::start(Plan::default(), gateway.admin_dial(), direct).await;
    fleet.reads(1200).await;
    scenario::roll(&mut plane.servers).await;
    plane.kubectl(&gateway.admin_dial(), &["get", "namespaces"]).await.ok();
    fleet.reads(1800).await;
    fleet.assert_unharmed().await;

    let dashboard: Value = serde_json::from_str(include_str!("../../grafana/evenkeel.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter().filter(|panel| panel["type"] != "row");
    for (panel, target) in panels
        .flat_map(|panel| panel["targets"].as_array().unwrap().iter().map(move |target| (panel, target)))
    {
        let query = target["expr"].as_str().unwrap();
        let query = query
            .replace("$job", "evenkeel")
            .replace("$instance", ".+")
            .replace("$cluster", ".*")
            .replace("$__rate_interval", "2m");
        assert!(
            prometheus.query(&query).await.iter().any(|value| value.is_finite()),
            "{}: {query}",
            panel["title"]
        );
    }
    assert!(prometheus.query("sum(increase(evenkeel_watch_moves_total[2m]))").await[0] >= 100.0);
    assert_eq!(prometheus.query(r#"ALERTS{alertstate="firing"}"#).await, [0.0; 0]);

    let screenshot = std::env::var_os("EVENKEEL_SCREENSHOT").map(PathBuf::from);
    let page = browser::visit(
        &plane.sandbox,
        &format!("http://{}/", gateway.admin_address()),
        screenshot.as_deref(),
    )
    .await;
    assert_eq!(inside(&page, "backends", "tbody").matches(">ready<").count(), 3, "{page}");
    assert_eq!(inside(&page, "health", "svg").matches(r#"class="out" d="M"#).count(), 3);
    for chart in ["requests", "watches"] {
        assert_eq!(inside(&page, chart, "svg").matches(r#" d="M"#).count(), 3);
    }
    for address in plane.addresses() {
        assert!(inside(&page, "changes", "tbody").contains(&format!(r#"{address}</td><td class="out">"#)));
    }
    assert!(!inside(&page, "totals", "small").contains("watches moved: 0 ") && !page.contains("NaN"));
    assert!(inside(&page, "callers", "tbody").contains(">admin</button>"));
    assert!(inside(&page, "cost", "svg").contains(r#"class="series0" d="M"#));
}

#[tokio::test]
async fn markup_from_a_caller_stays_text_and_other_pages_get_nothing() {
    let rig = Scripted::numbered(2);
    let gateway = rig.launch().args(&["--share-lists"]).start().await;
    let (admin, sandbox) = (gateway.admin_address(), &rig.sandbox);
    let client = gateway.dial().credential(rig.pki.user("<img src=x onerror=alert(1)>", &[])).client();
    client.call("GET", "/api").header("user-agent", "</td><script>document.title='x'</script>").reply().await;

    let page = browser::visit(sandbox, &format!("http://{admin}/"), None).await;
    assert_eq!(inside(&page, "sharing", "p"), "Shared lists have saved 0 fetches, and hold 0.0 of 256 MiB.");
    let callers = inside(&page, "callers", "tbody");
    assert!(
        callers.contains("&lt;img src=x onerror=alert(1)&gt;")
            && callers.contains("&lt;/td&gt;&lt;script&gt;"),
        "{callers}"
    );
    assert!(!callers.contains("<img") && !callers.contains("<script"));

    let rebound = browser::visit(sandbox, &format!("http://{REBOUND}:{}/", admin.port()), None).await;
    assert!(
        inside(&rebound, "trouble", "p").contains("not to another name") && !rebound.contains("onerror"),
        "{rebound}"
    );

    let script = format!(
        "<body><script>const drain = 'http://{admin}/drain?backend={}'; Promise.allSettled([
            fetch(drain, {{method: 'POST', mode: 'no-cors'}}),
            fetch(drain, {{method: 'POST', headers: {{'Evenkeel-Admin': '1'}}}}),
            fetch('http://{admin}/status'),
        ]).then((all) => document.body.textContent = all.map((one) => one.status))</script>",
        rig.addresses()[0],
    );
    let site = Port::reserve();
    let listener = site.listen();
    let _serving = tokio::task::JoinSet::from_iter([async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let answer = format!("HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n{script}");
            tokio::spawn(async move {
                let _ = socket.read(&mut [0; 8192]).await;
                socket.write_all(answer.as_bytes()).await
            });
        }
    }]);
    let other = browser::visit(sandbox, &format!("http://{}/", site.address()), None).await;
    assert!(other.contains("fulfilled,rejected,rejected"), "{other}");
    assert_eq!(gateway.metric("backend_drained", &[]).await, 0.0);
}

#[tokio::test]
async fn every_alert_is_tested_with_promtool() {
    let sandbox = Sandbox::new();
    let mut promtool = sandbox.command(parts::program("prometheus", "promtool"));
    promtool.args(["test", "rules"]).arg(parts::root().join("grafana/alerts.test.yaml"));
    assert!(sandbox::run(promtool).await.ok().contains("SUCCESS"));
    for alert in
        include_str!("../../grafana/alerts.yaml").lines().filter_map(|line| line.split_once("- alert: "))
    {
        assert!(
            include_str!("../../grafana/alerts.test.yaml").contains(&format!("- alertname: {}\n", alert.1)),
            "{alert:?}"
        );
    }
}
