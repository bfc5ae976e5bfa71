//! Tests how one gateway process follows another: takeovers, `evenkeel upgrade`, and what the new process inherits.

use std::os::unix::fs::symlink;
use std::path::Path;

use lab::client::Protocol;
use lab::fleet::{Fleet, Format, Harm, Plan};
use lab::gateway::{Gateway, Launch, plain_get};
use lab::sandbox::{self, Signal};
use lab::sim::SimCluster;
use serde_json::Value;
use tokio::net::UnixDatagram;

use crate::rig::{BINARY, Scripted, ask, evenkeel};

async fn status(gateway: &Gateway) -> Value {
    serde_json::from_str(&gateway.page("/status").await.1).unwrap()
}

/// Points the symlink `program` at `binary`.
fn install(program: &Path, binary: &str) {
    let _ = std::fs::remove_file(program);
    symlink(binary, program).unwrap();
}

async fn notification(systemd: &UnixDatagram) -> String {
    let mut message = [0; 256];
    let length = lab::promptly("a notification", systemd.recv(&mut message)).await.unwrap();
    String::from_utf8_lossy(&message[..length]).into_owned()
}

#[tokio::test]
async fn takeovers_refuse_no_connection() {
    let rig = Scripted::numbered(1);
    let launch = rig.launch().args(&["--takeover"]);
    let mut current = launch.clone().start().await;
    let dial = current.admin_dial();
    let connect = async {
        for protocol in [Protocol::Http2, Protocol::Http1].iter().cycle() {
            assert_eq!(dial.clone().protocol(*protocol).client().get("/api").await.status, 200);
        }
    };
    let replace = async {
        for _ in 0..3 {
            let next = launch.clone().listening().await;
            assert!(current.process.exit().await.success());
            current = next;
            lab::until("it has served", async || {
                current.try_metric("requests_total", &[]).await > Some(10.0)
            })
            .await;
        }
    };
    tokio::select! {
        () = connect => {}
        () = replace => {}
    }
}

#[tokio::test]
async fn a_successor_that_cannot_serve_leaves_the_running_gateway_alone() {
    let rig = Scripted::numbered(1);
    let gateway = rig.gateway().await;
    let successor = gateway.launch.clone().args(&["--takeover", "--server-name", "wrong"]);
    let run = sandbox::run(successor.command("run")).await;
    assert!(!run.success && run.stderr.contains("cannot take over: no backend can serve"), "{run:?}");
    assert_eq!((gateway.client().get("/api").await.status, gateway.page("/readyz").await.0), (200, 200));
}

#[tokio::test]
async fn an_upgrade_fails_no_request_and_a_failed_one_changes_nothing() {
    let cluster = SimCluster::start(2);
    let (sandbox, program) = (&cluster.sandbox, cluster.sandbox.path("evenkeel"));
    let (config, drained) =
        (sandbox.write("config", "apiVersion: evenkeel/v1\n"), cluster.addresses()[0].to_string());
    install(&program, BINARY);
    let launch = Launch::new(&program, sandbox, &cluster.pki, &cluster.addresses());
    let mut gateway = launch.args(&["--config", config.to_str().unwrap()]).start().await;
    ask(sandbox, &gateway, &["drain", &drained]).await.ok();
    let kinds = vec![(Protocol::Http2, Format::Json), (Protocol::Http1, Format::Json)];
    let plan = Plan { clients: 4, reads_per_second: 20.0, kinds, ..Plan::default() };
    let mut fleet = Fleet::start(plan, gateway.admin_dial(), cluster.direct()).await;

    for (binary, setting, cause) in [
        ("/nonexistent", "", "cannot start"),
        ("/bin/false", "", "has ended (exit status: 1)"),
        (BINARY, "balanse: {}", "did you mean balance?"),
        (BINARY, "pki: {wait: true, servingKey: absent}", "absent does not exist"),
    ] {
        install(&program, binary);
        lab::pki::replace(&config, &format!("apiVersion: evenkeel/v1\n{setting}\n"));
        let upgrade = ask(sandbox, &gateway, &["upgrade"]).await;
        assert!(!upgrade.success && upgrade.stderr.contains(cause), "{upgrade:?}");
        assert_eq!(status(&gateway).await["pid"], gateway.process.id());
    }
    fleet.assert_unharmed().await;

    lab::pki::replace(&config, "apiVersion: evenkeel/v1\nworkers: 3\n");
    for _ in 0..2 {
        let (old, message) =
            (status(&gateway).await["pid"].clone(), ask(sandbox, &gateway, &["upgrade"]).await.ok());
        let new = lab::until_some("the new process answers", async || {
            Some(status(&gateway).await).filter(|new| new["pid"] != old)
        })
        .await;
        assert!(message.contains(&new["pid"].to_string()), "{message}");
        assert_eq!(
            (&new["backends"][0]["state"], &new["unapplied"]),
            (&"drained".into(), &Value::Array(Vec::new()))
        );
        lab::until("the watches have come over", async || {
            gateway.metric("backend_watches", &[]).await == 8.0
        })
        .await;
    }
    assert!(gateway.process.exit().await.success());
    fleet.catch_up().await;
    let harm = fleet.tally().harm;
    assert_eq!(harm, Harm { ended_watches: 16, ..Default::default() }, "{:#?}", fleet.tally().notes);
    assert_eq!(cluster.servers[0].count("GET /api/v1/namespaces/quiet/podtemplates"), 0);
}

#[tokio::test]
async fn a_stop_during_an_upgrade_leaves_no_process_behind() {
    let rig = Scripted::numbered(1);
    let (program, slow) = (rig.sandbox.path("evenkeel"), rig.sandbox.path("slow"));
    install(&program, BINARY);
    let mut gateway = Launch::new(&program, &rig.sandbox, &rig.pki, &rig.addresses()).start().await;
    // With the arguments `run ...`, a shell reads the script `run` from its working folder.
    std::fs::write(rig.sandbox.path("run"), format!("echo $$ > {}; exec sleep 1000", slow.display()))
        .unwrap();
    install(&program, "/bin/sh");
    let pid = gateway.process.id().to_string();
    let stop = async {
        let read_pid = async || std::fs::read_to_string(&slow).ok()?.trim().parse::<u32>().ok();
        let successor = lab::until_some("the new process runs", read_pid).await;
        gateway.process.signal(Signal::TERM);
        successor
    };
    let args = ["upgrade", "--pid", &pid];
    let (upgrade, successor) = tokio::join!(evenkeel(&rig.sandbox, &args), stop);
    assert!(!upgrade.success && upgrade.stderr.contains("may be stopping"), "{upgrade:?}");
    assert!(gateway.process.exit().await.success());
    // A process that has exited has no command line, even if nobody has reaped it.
    let has_exited =
        async || std::fs::read(format!("/proc/{successor}/cmdline")).unwrap_or_default().is_empty();
    lab::until("the new process has exited", has_exited).await;
}

#[tokio::test]
async fn systemd_is_told_of_readiness_and_of_the_new_main_process() {
    let rig = Scripted::numbered(1);
    let (socket, keys, hidden) = (rig.sandbox.path("notify"), &rig.pki.dir, rig.sandbox.path("hidden"));
    let systemd = UnixDatagram::bind(&socket).unwrap();
    std::fs::rename(keys, &hidden).unwrap();
    let launch = rig.launch().args(&["--wait-for-pki"]);
    let mut gateway = launch.clone().in_a_unit().env("NOTIFY_SOCKET", socket.to_str().unwrap()).spawn();
    assert_eq!(notification(&systemd).await, "READY=1\nSTATUS=waiting for the key files\n");
    let pid = gateway.process.id().to_string();
    evenkeel(&rig.sandbox, &["reload", "--pid", &pid]).await.ok();
    assert!(evenkeel(&rig.sandbox, &["upgrade", "--pid", &pid]).await.stderr.contains("restart it"));
    std::fs::rename(&hidden, keys).unwrap();
    assert_eq!(notification(&systemd).await, "READY=1\nSTATUS=serving\n");

    evenkeel(&rig.sandbox, &["upgrade", "--pid", &pid]).await.ok();
    assert!(gateway.process.exit().await.success());
    assert_eq!(notification(&systemd).await, format!("MAINPID={}\n", status(&gateway).await["pid"]));
    assert_eq!(gateway.client().get("/api").await.status, 200);
}

#[tokio::test]
async fn a_unit_that_cannot_be_told_of_a_new_process_refuses_an_upgrade() {
    let rig = Scripted::numbered(1);
    let gateway = rig.launch().in_a_unit().start().await;
    let upgrade = ask(&rig.sandbox, &gateway, &["upgrade"]).await;
    assert!(!upgrade.success && upgrade.stderr.contains("lacks Type=notify"), "{upgrade:?}");
}

#[tokio::test]
async fn a_gateway_that_is_waiting_to_stop_can_be_taken_over() {
    let rig = Scripted::numbered(1);
    let mut old = rig.launch().config("timeouts: {drainDelay: 1h}").start().await;
    old.process.signal(Signal::TERM);
    old.process.logs("received a stop signal").await;
    let new = old.launch.clone().args(&["--takeover"]).listening().await;
    assert!(old.process.exit().await.success());
    assert_eq!((new.client().get("/api").await.status, new.page("/readyz").await.0), (200, 200));
}

#[tokio::test]
async fn a_drain_lasts_through_a_restart_and_a_broken_file_stops_nothing() {
    let rig = Scripted::numbered(2);
    let (launch, file) =
        (rig.launch().args(&["--state-dir", "state"]), rig.sandbox.path("state/drains.json"));
    let backend = rig.addresses()[0].to_string();
    for (command, state) in [("drain", "drained"), ("undrain", "ready")] {
        let mut gateway = launch.clone().listening().await;
        ask(&rig.sandbox, &gateway, &[command, &backend]).await.ok();
        let is_saved = |text: String| text.contains(&backend) == (command == "drain");
        lab::until("the change is saved", async || std::fs::read_to_string(&file).is_ok_and(is_saved)).await;
        gateway.process.signal(Signal::KILL);
        gateway.process.exit().await;
        let restarted = launch.clone().start().await;
        assert_eq!(status(&restarted).await["backends"][0]["state"], state);
    }
    std::fs::write(&file, r#"{"version":1,"drained":["192.0.2.1:6443"]}"#).unwrap();
    let gateway = launch.clone().start().await;
    let is_forgotten = async || !std::fs::read_to_string(&file).unwrap().contains("192.0.2.1");
    lab::until("the drain of a backend that has been removed is forgotten", is_forgotten).await;
    drop(gateway);
    std::fs::write(&file, "{").unwrap();
    launch.start().await.process.logs("cannot read the saved drains").await;
}

#[tokio::test]
async fn the_default_admin_port_is_taken_once_it_is_free_and_handed_on() {
    let Some(_) = lab::namespace::enter() else { return };
    let (rig, default) = (Scripted::numbered(1), "127.0.0.1:9643".parse().unwrap());
    let squatter = std::net::TcpListener::bind(default).unwrap();
    let mut command = rig.with_default_admin_port("127.0.0.1:8443");
    let mut gateway = rig.sandbox.spawn("gateway", &mut command);
    gateway.logs("serving listen").await;
    drop(squatter);
    let is_ready = async || plain_get(default, "/readyz").await.is_some_and(|(status, _)| status == 200);
    lab::until("the default port answers", is_ready).await;
    evenkeel(&rig.sandbox, &["upgrade"]).await.ok();
    assert!(gateway.exit().await.success() && is_ready().await);
}
