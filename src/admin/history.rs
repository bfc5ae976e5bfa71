//! The last ten minutes of traffic and the latest health changes, for the status page.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;

use super::report::{BackendSample, Change, Health, Sample};
use crate::balance::BackendId;
use crate::callers::NODE_PREFIX;
use crate::callers::report::NODES;
use crate::clock::UnixSeconds;
use crate::cluster::ClusterSnapshot;
use crate::telemetry::{Metrics, total};

#[derive(Default)]
pub struct History {
    samples: VecDeque<Sample>,
    changes: VecDeque<Change>,
    /// Each backend's health when `note_changes` last ran.
    health: HashMap<BackendId, Health>,
    /// Each backend's counts of requests and of errors at the last sample.
    counts: HashMap<BackendId, [u64; 2]>,
    /// The totals of GOAWAYs, watch moves and replays at the last sample.
    totals: [u64; 3],
}

/// The body of `/history`. Both lists have their oldest entry first.
#[derive(Serialize)]
pub struct HistoryResponse<'a> {
    samples: Vec<&'a Sample>,
    changes: &'a VecDeque<Change>,
}

impl History {
    pub fn note_changes(&mut self, snapshot: &ClusterSnapshot, time: UnixSeconds) {
        let before = std::mem::take(&mut self.health);
        for state in &snapshot.backends {
            let (backend, health) = (&state.backend, Health::of(state));
            if before.get(&backend.id).is_some_and(|earlier| *earlier != health) {
                let change = Change { time, backend: backend.name.to_string(), health: health.clone() };
                keep_last(&mut self.changes, MAX_CHANGES, change);
            }
            self.health.insert(backend.id, health);
        }
    }

    /// Records one sample. It has to be called once a second.
    pub fn sample(
        &mut self,
        snapshot: &ClusterSnapshot,
        metrics: &Metrics,
        costs: HashMap<Arc<str>, f64>,
        time: UnixSeconds,
    ) {
        let before = std::mem::take(&mut self.counts);
        let backends = snapshot.backends.iter().map(|state| {
            let backend = &state.backend;
            let [requests, errors] = [&backend.requests, &backend.errors].map(|count| count.load(Relaxed));
            let [requests_before, errors_before] = before.get(&backend.id).copied().unwrap_or_default();
            self.counts.insert(backend.id, [requests, errors]);
            BackendSample {
                name: backend.name.to_string(),
                state: Health::of(state).state,
                requests: requests - requests_before,
                errors: errors - errors_before,
                watches: backend.watch_count() as u64,
            }
        });
        let backends = backends.collect();
        let totals = [&metrics.goaways, &metrics.watch_moves, &metrics.replays].map(total);
        let [goaways, moves, replays] = std::array::from_fn(|index| totals[index] - self.totals[index]);
        self.totals = totals;
        let cost = costs.values().sum();
        let mut callers: Vec<_> = costs.iter().collect();
        callers.sort_unstable_by(|a, b| b.1.total_cmp(a.1));
        let nodes: f64 =
            costs.iter().filter(|(user, _)| user.starts_with(NODE_PREFIX)).map(|(_, cost)| cost).sum();
        let callers = callers.iter().take(SAMPLED_CALLERS).map(|(user, cost)| (user.to_string(), **cost));
        let callers = callers.chain((nodes > 0.0).then(|| (NODES.to_owned(), nodes))).collect();
        // An idle cluster has fewer samples, and gives the room of the others back.
        while self.samples.pop_front_if(|oldest| oldest.time < time - MAX_SAMPLES as UnixSeconds).is_some() {}
        self.samples.shrink_to(2 * self.samples.len());
        keep_last(
            &mut self.samples,
            MAX_SAMPLES,
            Sample { time, backends, goaways, moves, replays, cost, callers },
        );
    }

    pub fn requests_per_second(&self, backend: &str) -> f64 {
        self.per_second(backend, |sample| sample.requests)
    }

    /// Returns `None` if the backend has had no request lately.
    pub fn error_rate(&self, backend: &str) -> Option<f64> {
        let requests = self.requests_per_second(backend);
        // A request is counted when it is sent, and its error perhaps in a later sample.
        (requests > 0.0).then(|| (self.per_second(backend, |sample| sample.errors) / requests).min(1.0))
    }

    fn per_second(&self, backend: &str, count: fn(&BackendSample) -> u64) -> f64 {
        let recent = self.samples.iter().rev().take(RATE_WINDOW_SAMPLES);
        let seconds = recent.len().max(1);
        let own = recent.flat_map(|sample| &sample.backends).filter(|sample| sample.name == backend);
        own.map(count).sum::<u64>() as f64 / seconds as f64
    }

    pub fn after(&self, time: UnixSeconds) -> HistoryResponse<'_> {
        HistoryResponse {
            samples: self.samples.iter().filter(|sample| sample.time > time).collect(),
            changes: &self.changes,
        }
    }
}

fn keep_last<T>(list: &mut VecDeque<T>, max: usize, item: T) {
    if list.len() == max {
        list.pop_front();
    }
    list.push_back(item);
}

const MAX_SAMPLES: usize = 600;
const MAX_CHANGES: usize = 100;
const RATE_WINDOW_SAMPLES: usize = 10;
const SAMPLED_CALLERS: usize = 8;
