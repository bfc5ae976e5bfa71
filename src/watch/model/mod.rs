//! Checks the watch machine against a model of three apiservers over one etcd, on a simulated clock.
//!
//! Each seed makes one watch and one history of writes and faults. `history` knows what a direct watch would
//! deliver, `servers` are the apiservers and the gateway's view of them, `run` stands in for the driver, and `client`
//! checks everything that reaches the client. `EVENKEEL_SEED` chooses other cases.

mod client;
mod history;
mod run;
mod scripted;
mod servers;

use std::collections::BTreeMap;

use self::run::{Faults, Run};

/// Runs the cases, and requires that each of these outcomes has occurred, so that no check passes for want of cases.
fn check(faults: Faults, cases: u64, required: &str) {
    let first = std::env::var("EVENKEEL_SEED").map_or(0, |seed| seed.parse::<u64>().unwrap()) * cases;
    let mut counts: BTreeMap<String, u32> = BTreeMap::new();
    for seed in first..first + cases {
        let mut run = Run::new(seed, faults);
        if let Err(violation) = run.play() {
            panic!("case {seed}: {violation}\n{}", run.describe());
        }
        for outcome in run.outcomes {
            *counts.entry(outcome).or_default() += 1;
        }
    }
    println!("{counts:#?}");
    for outcome in required.split_whitespace() {
        assert!(counts.contains_key(outcome), "no case had the outcome {outcome}");
    }
}

#[test]
fn under_any_faults_a_watch_loses_nothing_and_resumes_wherever_it_can() {
    let required = "move:broken move:ended move:unready move:drained move:expired move:rebalance move:failback \
        move:lane_change end:timeout end:drain end:slow_client end:expired end:no_backend end:in_snapshot end:no_cursor \
        finish:reset finish:gone refreshed found_unchanged dropped_repeat retry_after survived \
        drained_while_behind cut_while_moving shared_then:expired shared_then:broken";
    check(Faults::Any, 6000, required);
}

#[test]
fn a_watch_outlives_a_rolling_restart_and_goes_back_to_its_origin() {
    check(Faults::RollingRestart, 1500, "move:failback refreshed found_unchanged survived");
}
