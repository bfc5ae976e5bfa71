//! Clusters as files in `clustersDir`. The benchmark `clusters` measures how soon a change takes effect.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use lab::client::Dial;
use lab::gateway::Gateway;
use lab::pki::{Pki, replace};
use serde_json::{Value, json};

use super::{BLUE, GREEN, RealTenant, SHARED_TOKEN, Tenant, launch, whose};
use crate::rig::{Scripted, ask, ask_for_json};

/// Updates `dir` as a kubelet updates a mounted Secret: the files go into a new hidden folder, and one symlink is swapped.
fn mount_secret(dir: &Path, keys: &Pki, cluster_file: &str) {
    let version = format!("..{}", fastrand::u64(..));
    keys.copy_to(dir.join(&version));
    std::fs::write(dir.join(&version).join("cluster.yaml"), cluster_file).unwrap();
    symlink(&version, dir.join("..data_tmp")).unwrap();
    std::fs::rename(dir.join("..data_tmp"), dir.join("..data")).unwrap();
    for name in std::fs::read_dir(dir.join(&version)).unwrap().map(|entry| entry.unwrap().file_name()) {
        if !dir.join(&name).exists() {
            symlink(Path::new("..data").join(&name), dir.join(&name)).unwrap();
        }
    }
}

async fn summary(gateway: &Gateway, name: &str) -> Value {
    let status: Value = serde_json::from_str(&gateway.page("/status").await.1).unwrap();
    let clusters = status["clusters"].as_array().unwrap();
    clusters.iter().find(|cluster| cluster["name"] == name).cloned().unwrap_or_default()
}

async fn until_reported(gateway: &Gateway, name: &str, problem: &str) {
    lab::until(problem, async || summary(gateway, name).await["unapplied"].to_string().contains(problem))
        .await;
    assert_eq!(gateway.metric("cluster_broken", &[("cluster", name)]).await, 1.0);
}

#[tokio::test]
async fn a_cluster_is_added_changed_broken_and_removed_and_no_other_stream_ends() {
    let (blue, green) = RealTenant::start_both().await;
    let (sandbox, dir) = (&blue.plane.sandbox, blue.plane.sandbox.path("clusters"));
    std::fs::create_dir(&dir).unwrap();
    replace(&dir.join("green.yaml"), &green.file(json!({})));
    let gateway = launch(sandbox, &green, &json!({"clustersDir": "clusters"})).start().await;
    let bystander = green.alice(&gateway).client();
    let mut undisturbed = green.watch(&bystander).await;
    assert!(blue.alice(&gateway).connect().await.is_err());

    let mount = |mut changes: Value| {
        changes["pki"] = json!({"dir": "."});
        mount_secret(&dir.join("blue"), &blue.pki, &blue.file(changes));
    };
    mount(json!({}));
    blue.until_served(&gateway).await;
    let client = blue.alice(&gateway).client();
    let mut watch = blue.watch(&client).await;

    mount(json!({"serverNames": ["blue.example", "other.example"]}));
    let by_new_name = Dial { server_name: Some("other.example"), ..blue.alice(&gateway) };
    lab::until("the new name works", async || by_new_name.connect().await.is_ok()).await;
    blue.assert_flows(&mut watch).await;

    mount(json!({"backend": []}));
    until_reported(&gateway, "blue", "cluster.yaml:1: backend: unknown key; did you mean backends?").await;
    assert_eq!(whose(&by_new_name.client()).await, "blue");
    blue.assert_flows(&mut watch).await;
    assert_eq!(gateway.metric("cluster_broken", &[("cluster", "green")]).await, 0.0);

    // A new identity mode replaces the cluster, so that no connection with the old credential stays in use.
    mount(json!({"identity": {"mode": "tokens-only"}}));
    lab::promptly("the watch to end", watch.rest()).await;
    lab::until("certificates are refused", async || client.get("/api").await.status == 401).await;
    let client = blue.dial(&gateway).token(SHARED_TOKEN).client();
    let watch = blue.watch(&client).await;

    std::fs::remove_dir_all(dir.join("blue")).unwrap();
    lab::promptly("the watch to end", watch.rest()).await;
    assert!(blue.alice(&gateway).connect().await.is_err());
    lab::until("no connection to blue is left", async || blue.link.open_connections() == 0).await;
    assert!(!gateway.metrics().await.0.contains("blue"));
    assert_eq!(ask_for_json(sandbox, &gateway, &["status"]).await["clusters"].as_array().unwrap().len(), 1);

    green.assert_flows(&mut undisturbed).await;
    assert_eq!(bystander.dials(), 1);
    assert_eq!(green.metric(&gateway, "watch_moves_total", &[]).await, 0.0);
}

#[tokio::test]
async fn broken_files_are_reported_and_the_rest_serve() {
    let (first, second) = (Scripted::numbered(1), Scripted::numbered(1));
    let (sandbox, dir) = (&first.sandbox, first.sandbox.path("clusters"));
    let blue = Tenant::new(BLUE, sandbox, &first.pki, first.addresses());
    let green = Tenant::new(GREEN, sandbox, &second.pki, second.addresses());
    std::fs::create_dir(&dir).unwrap();
    replace(&dir.join("blue.yaml"), &blue.file(json!({})));
    replace(&dir.join("green.yml"), &green.file(json!({"pki": {"dir": "absent"}})));
    replace(&dir.join("torn.yaml"), "apiVersion: evenkeel/v1\nbackends: [a");
    replace(&dir.join("large.yaml"), &"#".repeat(2 << 20));
    for ignored in [".blue.yaml.swp", ".hidden.yaml", "blue.yaml~", "README"] {
        replace(&dir.join(ignored), "[");
    }
    let gateway = launch(sandbox, &blue, &json!({"clustersDir": "clusters"})).start().await;
    assert_eq!(blue.alice(&gateway).client().get("/api").await.status, 200);
    for (name, problem) in [("green", "does not exist"), ("torn", "torn.yaml:"), ("large", "cannot be read")]
    {
        until_reported(&gateway, name, problem).await;
        assert_eq!(summary(&gateway, name).await["state"], "broken");
    }
    assert_eq!(gateway.metrics().await.series("evenkeel_cluster_broken").count(), 4);
    let asked = ask(sandbox, &gateway, &["status", "--cluster", "green"]).await;
    assert!(!asked.success && asked.stderr.contains("does not exist"), "{asked:?}");
    let check = lab::sandbox::run(gateway.launch.command("check")).await;
    assert!(
        !check.success && check.stderr.contains("torn.yaml") && check.stderr.contains("absent"),
        "{check:?}"
    );

    // A file that sorts first still cannot take the name of a cluster that is being served.
    replace(&dir.join("a.yaml"), &green.file(json!({"name": "a", "serverNames": ["blue.example"]})));
    until_reported(&gateway, "a", "another cluster has the server name blue.example").await;
    assert_eq!(blue.alice(&gateway).client().get("/api").await.status, 200);
    assert_eq!([first.count("GET /api"), second.count("GET /api")], [2, 0]);

    // The clients of a cluster that is not served are refused, although another cluster's wildcard fits.
    replace(&dir.join("blue.yaml"), &blue.file(json!({"serverNames": ["blue.example", "*.example"]})));
    let by_name = |name| Dial { server_name: Some(name), ..blue.alice(&gateway) };
    lab::until("the wildcard works", async || by_name("other.example").connect().await.is_ok()).await;
    assert!(by_name("green.example").connect().await.is_err());

    second.pki.copy_to(dir.join("absent"));
    green.until_served(&gateway).await;

    // A folder that cannot be listed is not an empty one, whether it is mistyped or gone.
    let args: Vec<_> = gateway.launch.command("run").get_args().map(PathBuf::from).collect();
    let config =
        args.iter().find(|arg| arg.extension().is_some_and(|extension| extension == "yaml")).unwrap();
    replace(config, &std::fs::read_to_string(config).unwrap().replace("\"clusters\"", "clutsers"));
    gateway.process.logs("clutsers:1: it cannot be read").await;
    assert_eq!(blue.alice(&gateway).client().get("/api").await.status, 200);
    std::fs::rename(&dir, sandbox.path("moved")).unwrap();
    gateway.process.logs("clusters:1: it cannot be read").await;
    assert_eq!(blue.alice(&gateway).client().get("/api").await.status, 200);
}

#[tokio::test]
async fn a_removed_clusters_open_requests_are_closed_and_nothing_of_it_stays() {
    let rig = Scripted::new(1, async |_, _| std::future::pending().await);
    let (blue, dir) =
        (Tenant::new(BLUE, &rig.sandbox, &rig.pki, rig.addresses()), rig.sandbox.path("clusters"));
    std::fs::create_dir(&dir).unwrap();
    let gateway = launch(&rig.sandbox, &blue, &json!({"clustersDir": "clusters", "stateDir": "state"}))
        .listening()
        .await;
    assert_eq!(gateway.page("/readyz").await.0, 200);
    let tasks = gateway.metric("tasks", &[]).await;
    replace(&dir.join("blue.yaml"), &blue.file(json!({})));
    blue.until_served(&gateway).await;

    ask(&rig.sandbox, &gateway, &["block", "--cluster", "blue", "--user", "bob"]).await.ok();
    let state = rig.sandbox.path("state/clusters/blue");
    lab::until("the block is saved", async || state.join("overrides.json").exists()).await;

    let client = blue.alice(&gateway).client();
    let remove = async {
        lab::until("the request has arrived", async || rig.count("POST") == 1).await;
        std::fs::remove_file(dir.join("blue.yaml")).unwrap();
    };
    let (reply, ()) =
        tokio::join!(lab::promptly("the end", client.call("POST", "/api/v1/nodes").try_reply()), remove);
    assert!(reply.is_err(), "{reply:?}");
    lab::until("the saved state is gone", async || !state.exists()).await;
    lab::until("the cluster's tasks have ended", async || gateway.metric("tasks", &[]).await == tasks).await;
}
