//! Measures how much slower cheap requests are than when the cluster is calm.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::class::CheapKind;

pub struct Slowdown {
    samples: Vec<(CheapKind, Duration)>,
    samples_of_user: HashMap<Arc<str>, usize>,
    window_start: Instant,
    baselines: [Baseline; CheapKind::ALL.len()],
    last_reading: f64,
}

/// The usual latency of one kind of request. It is averaged as a logarithm, so that a single slow window moves it little.
#[derive(Clone, Copy)]
struct Baseline {
    log_seconds: f64,
    windows: u32,
}

impl Slowdown {
    pub fn new(now: Instant) -> Self {
        let baseline = Baseline { log_seconds: ASSUMED_LATENCY.as_secs_f64().ln(), windows: 0 };
        Self {
            samples: Vec::new(),
            samples_of_user: HashMap::new(),
            window_start: now,
            baselines: [baseline; _],
            last_reading: 1.0,
        }
    }

    /// One user gives only a few samples, so that it can neither stage a slowdown nor hide one among other users.
    pub fn add(&mut self, kind: CheapKind, user: &Arc<str>, latency: Duration) {
        if self.samples.len() >= MAX_SAMPLES {
            return;
        }
        let count = self.samples_of_user.entry(user.clone()).or_default();
        if *count < MAX_SAMPLES_OF_A_USER {
            *count += 1;
            self.samples.push((kind, latency + SLACK));
        }
    }

    /// Returns the ratio to the usual latency, if there are enough new samples. The baselines learn from them only if
    /// `is_quiet`, which says that lists cannot have delayed them.
    pub fn read(&mut self, is_quiet: bool, now: Instant) -> Option<f64> {
        if self.samples.len() < MIN_SAMPLES && now - self.window_start < MAX_WINDOW {
            return None;
        }
        let ratio = |(kind, latency): &(CheapKind, Duration)| {
            latency.as_secs_f64() / self.baselines[*kind as usize].log_seconds.exp()
        };
        let reading = upper_quartile(self.samples.iter().map(ratio))?;
        for kind in CheapKind::ALL.into_iter().filter(|_| is_quiet) {
            let own = self.samples.iter().filter(|sample| sample.0 == kind);
            if let Some(seconds) = upper_quartile(own.map(|sample| sample.1.as_secs_f64())) {
                self.baselines[kind as usize].learn(seconds.ln());
            }
        }
        self.samples.clear();
        self.samples_of_user.clear();
        self.window_start = now;
        Some((reading * std::mem::replace(&mut self.last_reading, reading)).sqrt())
    }
}

impl Baseline {
    /// A latency far above the baseline is probably an incident, so it has to last for many minutes to become usual.
    fn learn(&mut self, log_seconds: f64) {
        let is_unusual = self.windows >= FIRST_WINDOWS && log_seconds > self.log_seconds + 3f64.ln();
        self.windows = self.windows.saturating_add(1);
        let weight = if is_unusual { 0.002 } else { (1.0 / f64::from(self.windows)).max(0.02) };
        self.log_seconds += weight * (log_seconds - self.log_seconds);
    }
}

/// The median would miss an overload of one apiserver in three.
fn upper_quartile(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len().checked_sub(1)? * 3 / 4).copied()
}

/// This stands in until a quiet moment has been measured, as on a gateway that starts during an overload.
const ASSUMED_LATENCY: Duration = Duration::from_millis(8);
/// It is added to every sample, so that a fraction of a millisecond never counts as a slowdown.
const SLACK: Duration = Duration::from_micros(500);
const FIRST_WINDOWS: u32 = 4;
const MIN_SAMPLES: usize = 8;
const MAX_SAMPLES: usize = 1024;
const MAX_SAMPLES_OF_A_USER: usize = 12;
const MAX_WINDOW: Duration = Duration::from_millis(1900);
