//! Compares evenkeel with HAProxy and Envoy on CPU for each unit of work, on memory and on latency.
//! `docs/performance.md` describes the method.

mod contenders;
mod real;
mod report;
mod work;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use futures_util::future::join_all;
use lab::control_plane::ControlPlane;
use lab::load::{self, Nodes, StandIn};

use self::contenders::{BenchSetup, Contender};
use self::report::Row;
use self::work::{MAX_CLIENTS, Work, Workload};

#[derive(Parser)]
struct Args {
    /// [default: all, and the figures in front of a real apiserver]
    work: Vec<Work>,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    only: Vec<Contender>,
    /// The number of rounds. Memory hardly varies, so it gets three at most
    #[arg(long, default_value_t = 10)]
    rounds: usize,
    /// How long each round measures each proxy. The gateway's periodic work under load recurs within the default
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
    /// Write the plot here
    #[arg(long)]
    plot: Option<PathBuf>,
    /// The path of the gateway binary to measure
    #[arg(long)]
    gateway: Option<PathBuf>,
    /// Compare with this build of the gateway, in place of the peers
    #[arg(long, conflicts_with_all = ["only", "plot"])]
    baseline: Option<PathBuf>,
    /// `cargo bench` passes this flag to every benchmark
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let args = Args::parse();
    // The gateway is built again, because the binary that cargo builds for a benchmark has the extra features
    // that the tests enable in its dependencies.
    let gateway = args.gateway.unwrap_or_else(|| lab::parts::build_gateway(true));
    let contenders = match (&args.baseline, &args.only[..]) {
        (Some(_), _) => &[Contender::Evenkeel, Contender::Baseline],
        (None, []) => Contender::value_variants(),
        (None, only) => only,
    };
    let works = if args.work.is_empty() { Work::value_variants() } else { &args.work };
    load::allow_open_files(10_000);
    let (cores, mut plane) = (load::two_cores(), ControlPlane::prepare(1, &["--audit-log-path="]).await);
    load::pin_to(&cores[1..]);
    let setup = BenchSetup {
        sandbox: plane.sandbox.clone(),
        pki: plane.pki.clone(),
        gateway,
        baseline: args.baseline,
        cores,
    };
    let (nodes, backend) = (Nodes::new(&setup.pki, MAX_CLIENTS), StandIn::start(&setup.pki, Duration::ZERO));

    println!("{}\n", report::hardware());
    println!("{}", report::heading(contenders));
    let (mut rows, window) = (Vec::new(), Duration::from_secs_f64(args.seconds));
    let before_stand_in = setup.start_all(contenders, backend.address()).await;
    for work in works {
        // The real apiserver runs only for its own row, because it shares the clients' core.
        let before_real = match work {
            Work::WatchList => Some(real::start(&setup, &mut plane, contenders).await),
            _ => None,
        };
        let proxies = before_real.as_ref().unwrap_or(&before_stand_in);
        let mut row =
            Row { work: *work, turns: contenders.iter().map(|contender| (*contender, Vec::new())).collect() };
        let workloads = join_all(proxies.iter().map(|proxy| Workload::new(*work, proxy, &nodes))).await;
        for workload in &workloads {
            workload.warm_up().await;
        }
        let rounds = if work.at_once().is_some() { args.rounds.min(3) } else { args.rounds };
        // A shared machine's speed drifts, so the proxies take turns, and each round
        // begins with a different proxy.
        for turn in (0..rounds).flat_map(|round| round..round + contenders.len()) {
            let (contender, turns) = &mut row.turns[turn % contenders.len()];
            turns.push(match work.at_once() {
                Some(at_once) => {
                    work::memory(&setup.start(*contender, backend.address()).await, &nodes, at_once).await
                }
                None => workloads[turn % contenders.len()].take_turn(window).await,
            });
        }
        println!("{}", row.line());
        rows.push(row);
        if before_real.is_some() {
            plane.servers[0].kill();
        }
    }
    drop(before_stand_in);
    if let Some(path) = args.plot {
        std::fs::write(path, report::plot(&rows)).unwrap();
    }
    if args.work.is_empty() {
        real::report(&setup, &mut plane, contenders).await;
    }
    for row in rows.iter().filter(|row| setup.baseline.is_none() && row.falls_short()) {
        println!("Short of its target: {}", row.work.describe().0);
    }
}
