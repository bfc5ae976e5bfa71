//! `cargo demo`: restarts three apiservers in turn behind the gateway, and shows what clients notice.

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use lab::client::Protocol;
use lab::control_plane::{Apiserver, ControlPlane};
use lab::fleet::{Fleet, Format, Harm, Plan};
use lab::gateway::{Gateway, Launch};
use lab::parts;
use lab::sim::SimCluster;

/// Restarts three apiservers in turn behind evenkeel, under the load of 60 clients.
#[derive(Parser)]
#[command(name = "cargo demo")]
struct Args {
    /// Use real kube-apiservers, which are installed into a cache folder first
    #[arg(long)]
    real: bool,
    /// Keep everything running afterwards, until Ctrl-C [default: with --real, in a terminal]
    #[arg(long)]
    keep: bool,
}

enum Servers {
    Simulated(SimCluster),
    Real(ControlPlane),
}

#[tokio::main]
async fn main() -> ExitCode {
    let args = Args::parse();
    if args.real && ["kubernetes", "etcd"].iter().any(|part| parts::folder(part).is_none()) {
        return ExitCode::FAILURE;
    }
    let binary = parts::build_gateway(false);
    let (mut servers, launch, direct, plan) = if args.real {
        println!("Starting etcd and three real kube-apiservers.");
        let plane = ControlPlane::start().await;
        let launch = Launch::new(binary, &plane.sandbox, &plane.pki, &plane.addresses());
        let direct = plane.servers.iter().map(Apiserver::client).collect();
        (Servers::Real(plane), launch, direct, Plan::default())
    } else {
        println!("Starting three SIMULATED apiservers. `cargo demo --real` uses real ones.");
        let cluster = SimCluster::start(3);
        let (launch, direct) =
            (Launch::new(binary, &cluster.sandbox, &cluster.pki, &cluster.addresses()), cluster.direct());
        (
            Servers::Simulated(cluster),
            launch,
            direct,
            Plan { kinds: vec![(Protocol::Http2, Format::Json)], ..Plan::default() },
        )
    };
    let gateway = launch.start().await;
    println!(
        "evenkeel is on https://{}, with metrics on http://{}/metrics",
        gateway.address(),
        gateway.admin_address()
    );
    let invitation = match &servers {
        Servers::Real(plane) => {
            let (kubectl, kubeconfig) =
                (parts::program("kubernetes", "kubectl"), plane.kubeconfig(&gateway.admin_dial()));
            format!(
                "\nTry it:\n  {} --kubeconfig {} get configmaps -n busy --watch\n",
                kubectl.display(),
                kubeconfig.display()
            )
        }
        Servers::Simulated(_) => String::new(),
    };
    println!("{invitation}\n60 clients each watch a busy and a quiet collection, and read twice a second.\n");

    let mut fleet = Fleet::start(plan, gateway.admin_dial(), direct).await;
    tokio::select! {
        () = show(&gateway, &fleet) => {}
        () = roll(&mut servers) => {}
    }
    fleet.catch_up().await;
    let tally = fleet.tally();
    let Harm { relists, ended_watches, failed_reads, missed_events, repeated_events } = tally.harm;
    println!(
        "\nAll three have restarted. The clients made {} reads and got {} events, with",
        tally.reads, tally.events
    );
    println!("  {failed_reads} failed reads, {ended_watches} ended watches, {relists} relists,");
    println!("  {missed_events} missed events and {repeated_events} repeated events.");

    if args.keep || (args.real && std::io::stdin().is_terminal()) {
        println!("{invitation}\nCtrl-C stops everything and removes its files.");
        let _ = tokio::signal::ctrl_c().await;
    }
    if tally.harm == Harm::default() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

async fn roll(servers: &mut Servers) {
    let pause = |seconds| tokio::time::sleep(Duration::from_secs(seconds));
    pause(3).await;
    for (index, name) in ["A", "B", "C"].into_iter().enumerate() {
        println!("-- restarting {name}");
        match servers {
            Servers::Real(plane) => plane.servers[index].restart().await,
            Servers::Simulated(cluster) => {
                cluster.servers[index].kill().await;
                pause(2).await;
                cluster.revive(index);
            }
        }
        println!("-- {name} is back");
        pause(4).await;
    }
    pause(4).await;
}

/// Prints a line every second with each server's share of the reads, as the gateway counts them, and with the
/// failures that the clients have counted.
async fn show(gateway: &Gateway, fleet: &Fleet) {
    println!("{:<22}{:<22}{:<22}failed reads / ended watches", "share of reads: A", "B", "C");
    let mut before = vec![0.0; 3];
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let metrics = gateway.metrics().await;
        let reads = |url: &String| {
            metrics
                .try_sum("evenkeel_requests_total", &[("verb", "GET"), ("backend", &url["https://".len()..])])
                .unwrap_or(0.0)
        };
        let now: Vec<f64> = gateway.launch.backends.iter().map(reads).collect();
        let fresh: Vec<f64> = now.iter().zip(&before).map(|(now, before)| now - before).collect();
        for count in &fresh {
            let share = count / fresh.iter().sum::<f64>().max(1.0);
            print!("{:>3.0} % {:<16}", share * 100.0, "#".repeat((share * 28.0).min(15.0).round() as usize));
        }
        let harm = fleet.tally().harm;
        println!("{} / {}", harm.failed_reads, harm.ended_watches);
        before = now;
    }
}
