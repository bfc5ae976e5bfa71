//! evenkeel beside HAProxy and Envoy: CPU for each unit of work, memory, and latency.
//! `docs/performance.md` has the method.

mod contenders;
mod latency;
mod report;
mod work;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use lab::control_plane::ControlPlane;
use lab::load::{self, Nodes, StandIn};

use self::contenders::{Contender, Ring};
use self::report::Row;
use self::work::{MOST_CLIENTS, Work};

#[derive(Parser)]
struct Args {
    /// [default: all, and the latency]
    work: Vec<Work>,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    only: Vec<Contender>,
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// How long each round measures each proxy
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
    /// Write the plot here
    #[arg(long)]
    plot: Option<PathBuf>,
    /// Another build of the gateway
    #[arg(long)]
    gateway: Option<PathBuf>,
    /// cargo passes it
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let args = Args::parse();
    // The one that cargo builds for a benchmark has the features that tests ask of its dependencies.
    let gateway = args.gateway.unwrap_or_else(|| lab::parts::build_gateway(true));
    let contenders = if args.only.is_empty() { Contender::value_variants() } else { &args.only };
    let works = if args.work.is_empty() { Work::value_variants() } else { &args.work };
    load::allow_open_files(10_000);
    let (cores, mut plane) = (load::two_cores(), ControlPlane::prepare(1, &["--audit-log-path="]).await);
    load::pin_to(&cores[1..]);
    let ring = Ring { sandbox: plane.sandbox.clone(), pki: plane.pki.clone(), gateway, cores };
    let (nodes, backend) = (Nodes::new(&ring.pki, MOST_CLIENTS), StandIn::start(&ring.pki, Duration::ZERO));

    println!("{}\n", report::hardware());
    println!("{}", report::heading(contenders));
    let mut rows = Vec::new();
    for work in works {
        let mut row =
            Row { work: *work, costs: contenders.iter().map(|contender| (*contender, Vec::new())).collect() };
        // Each round begins with another, so that none is always first.
        for turn in (0..args.rounds).flat_map(|round| round..round + contenders.len()) {
            let (contender, costs) = &mut row.costs[turn % contenders.len()];
            for tries in 1.. {
                let proxy = ring.start(*contender, backend.address()).await;
                match work.cost(&proxy, &nodes, Duration::from_secs_f64(args.seconds)).await {
                    Some(cost) => {
                        costs.push(cost);
                        break;
                    }
                    None => assert!(tries < 5, "this machine cannot keep up with the events"),
                }
            }
        }
        println!("{}", row.line());
        rows.push(row);
    }
    if let Some(path) = args.plot {
        std::fs::write(path, report::plot(&rows)).unwrap();
    }
    if args.work.is_empty() {
        latency::report(&ring, &mut plane, contenders).await;
    }
    for row in rows.iter().filter(|row| row.falls_short()) {
        println!("Short of its target: {}", row.work.describe().0);
    }
}
