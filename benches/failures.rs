//! Measures what 60 clients notice of each apiserver failure, behind evenkeel and behind HAProxy in TCP mode.
//!
//! `cargo bench --bench failures [-- WORD]` prints the table in `docs/failures.md`, or only the rows whose
//! names contain WORD.

use std::time::Duration;

use lab::client::Dial;
use lab::fleet::{Harm, Plan};
use lab::gateway::Launch;
use lab::haproxy::HaProxy;
use lab::scenario::{self, Scenario, Stage};
use tokio::time::sleep;

const ROWS: [(&str, Scenario); 7] = [
    ("Rolling restart", Scenario::RollingRestart),
    ("One restart, `--rebalance-watches`", Scenario::OneRestart),
    ("Rolling restart, custom resource", Scenario::RollingRestartWithCustomResource),
    ("SIGKILL to one", Scenario::Kill),
    ("SIGSTOP to one", Scenario::Freeze),
    ("One cut off from etcd", Scenario::EtcdCut),
    ("SIGTERM to one", Scenario::Terminate),
];

#[tokio::main]
async fn main() {
    let word = std::env::args().skip(1).find(|arg| !arg.starts_with('-')).unwrap_or_default();
    println!(
        "| Event | Behind | Relists | Ended watches | Failed reads | Missed or repeated | Latest event | And |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for (name, scenario) in ROWS.into_iter().filter(|(name, _)| name.contains(&word)) {
        println!("| {name} | evenkeel | {} |", measure(scenario, true).await);
        println!("| | HAProxy | {} |", measure(scenario, false).await);
    }
}

async fn measure(scenario: Scenario, evenkeel: bool) -> String {
    let mut stage = Stage::set(scenario).await;
    let plane = &stage.plane;
    let (mut gateway, mut haproxy) = (None, None);
    let address = if evenkeel {
        let flags: &[_] = if scenario == Scenario::OneRestart { &["--rebalance-watches"] } else { &[] };
        let launch =
            Launch::new(env!("CARGO_BIN_EXE_evenkeel"), &plane.sandbox, &plane.pki, &plane.addresses());
        gateway.insert(launch.args(flags).start().await).address()
    } else {
        haproxy.insert(HaProxy::start(&plane.sandbox, &plane.pki, &plane.addresses()).await).address()
    };
    let mut fleet =
        stage.fleet(Plan::default(), Dial::to(address, &plane.pki).credential(plane.pki.admin())).await;
    fleet.reads(360).await;
    fleet.take_tally();

    let (began, exit) = (std::time::Instant::now(), stage.play().await);
    let pause = |seconds| sleep(Duration::from_secs(seconds));
    let remark = match (scenario, &gateway) {
        (Scenario::RollingRestart | Scenario::RollingRestartWithCustomResource, _) => {
            pause(10).await;
            format!("reads {}", shares(&scenario::sample_reads(&stage.plane, &fleet).await))
        }
        (Scenario::OneRestart, _) => {
            pause(30).await;
            format!("watches {}", shares(&stage.plane.watches("configmaps")))
        }
        (Scenario::Terminate, _) => format!("it exits in {:.1} s", exit.unwrap_or_default().as_secs_f64()),
        (Scenario::Freeze | Scenario::EtcdCut, Some(gateway)) => {
            gateway.until_usable(2).await;
            format!("out in {:.1} s", began.elapsed().as_secs_f64())
        }
        _ => String::new(),
    };
    // A silent failure has to last long enough for client-go's health check to give up on the connection.
    let lasts = if matches!(scenario, Scenario::Freeze | Scenario::EtcdCut) { 50 } else { 5 };
    pause(lasts).await;
    stage.heal();
    fleet.catch_up().await;

    let tally = fleet.tally();
    let Harm { relists, ended_watches, failed_reads, missed_events, repeated_events } = tally.harm;
    let (wrong, latest) = (missed_events + repeated_events, tally.latest_event.as_secs_f64());
    format!("{relists} | {ended_watches} | {failed_reads} | {wrong} | {latest:.2} s | {remark}")
}

fn shares(counts: &[f64]) -> String {
    let shares: Vec<_> =
        counts.iter().map(|count| format!("{:.0}", 100.0 * count / counts.iter().sum::<f64>())).collect();
    shares.join(" / ") + " %"
}
