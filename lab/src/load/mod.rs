//! Tools for heavy loads: a stand-in apiserver that uses very little CPU, and nodes that check all that it sends.

mod node;
mod objects;
mod stand_in;

pub use node::{Node, Nodes, Subscription};
pub use objects::{Encoding, OBJECT_SIZE, now_version};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
pub use stand_in::StandIn;

/// Returns the first two cores that this process may use.
pub fn two_cores() -> [usize; 2] {
    let allowed = sched_getaffinity(None).unwrap();
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).take(2).collect();
    cores.try_into().expect("this needs two cores")
}

/// Pins this thread to `cores`. Threads and processes that it starts afterwards inherit the setting.
pub fn pin_to(cores: &[usize]) {
    let mut set = CpuSet::new();
    cores.iter().for_each(|core| set.set(*core));
    sched_setaffinity(None, &set).unwrap();
}

pub fn allow_open_files(count: u64) {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    assert!(maximum.is_none_or(|most| most >= count), "this needs {count} open files; raise `ulimit -Hn`");
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

/// Returns the quantile `share` of the samples, where `share` is from 0 to 1.
pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}
