//! The three comparisons. Each makes the same reads on all backends at once, and returns a verdict for each backend.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep_until};

use super::reader::{Collection, Participant, Read, Reader};
use super::verdict::{self, CacheSample, Confirmation, Outcome, ReadSample, Verdict};
use crate::cluster::fault::FaultKind;
use crate::kube::version::ResourceVersion;

pub struct Comparer<'a> {
    pub reader: &'a Reader,
    pub participants: &'a [Participant],
    /// The fault that this comparison has found earlier in each participant.
    pub known: &'a [Option<FaultKind>],
}

impl Comparer<'_> {
    /// Finds errors, slowness and a cache that is not ready. `on_sample` sees each participant's samples.
    pub async fn reads(
        &self,
        collection: &Collection,
        on_sample: impl Fn(&Participant, ReadSample),
    ) -> Vec<Verdict> {
        let sample = async |from| {
            let sample = self.read_sample(from, collection, [DIRECT_TIMEOUT, SHORT_LIST_TIMEOUT]).await;
            on_sample(from, sample);
            sample
        };
        self.confirm(async || verdict::judge_reads(&join_all(self.participants.iter().map(sample)).await))
            .await
    }

    /// Finds a cache that is behind. One sample is enough, because a cache has to stay behind for 3 s to fail it.
    pub async fn caches(&self, collection: &Collection, event: Option<ResourceVersion>) -> Vec<Verdict> {
        let sample = async |from| {
            let read = async |read| self.reader.read(from, collection, read, CACHE_TIMEOUT).await.outcome;
            let before = read(Read::Cached).await.version();
            let ask_for_event = async { Some((event?, read(Read::NotOlderThan(event?)).await)) };
            let (reads, event) =
                tokio::join!(self.read_sample(from, collection, [CACHE_TIMEOUT; 2]), ask_for_event);
            CacheSample { reads, event, cached: [before, read(Read::Cached).await.version()] }
        };
        verdict::judge_caches(&join_all(self.participants.iter().map(sample)).await)
    }

    /// Finds a backend that has no seat for an ordinary user.
    pub async fn seats(&self, collection: Option<&Collection>) -> Vec<Verdict> {
        let sample = async || {
            let mut outcomes =
                join_all(self.participants.iter().map(|from| self.reader.ask_for_seat(from))).await;
            // While etcd is slow for all, the seats run out on one backend after another. Taking the first out would
            // hasten that, so a backend that has a seat counts only if it reads from etcd in good time.
            if let Some(collection) = collection.filter(|_| outcomes.contains(&Outcome::Busy)) {
                let witnesses =
                    self.participants.iter().zip(&mut outcomes).filter(|(_, seat)| seat.is_served());
                join_all(witnesses.map(async |(from, outcome)| {
                    let direct = self.reader.read(from, collection, Read::Direct, WITNESS_TIMEOUT).await;
                    if matches!(direct.outcome, Outcome::TimedOut | Outcome::Unreachable) {
                        *outcome = Outcome::TimedOut;
                    }
                }))
                .await;
            }
            verdict::judge_seats(&outcomes)
        };
        self.confirm(sample).await
    }

    async fn read_sample(
        &self,
        from: &Participant,
        collection: &Collection,
        limits: [Duration; 2],
    ) -> ReadSample {
        let (direct, consistent) = tokio::join!(
            self.reader.read(from, collection, Read::Direct, limits[0]),
            self.reader.read(from, collection, Read::Consistent, limits[1]),
        );
        ReadSample { direct, consistent }
    }

    /// Takes samples until every participant's verdict is final.
    async fn confirm(&self, judge_sample: impl AsyncFn() -> Vec<Verdict>) -> Vec<Verdict> {
        let mut states = vec![Confirmation::NEW; self.participants.len()];
        for _ in 0..MAX_SAMPLES {
            let next_sample = Instant::now() + SAMPLE_INTERVAL;
            for ((state, verdict), known) in states.iter_mut().zip(judge_sample().await).zip(self.known) {
                *state = state.after(verdict, *known);
            }
            if states.iter().all(|state| matches!(state, Confirmation::Final(_))) {
                break;
            }
            sleep_until(next_sample).await;
        }
        let verdict =
            |state| if let Confirmation::Final(verdict) = state { verdict } else { Verdict::Unknown };
        states.into_iter().map(verdict).collect()
    }
}

/// Three samples span over a second, so the clients' load has been measured anew before a backend is blamed.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(600);
const MAX_SAMPLES: usize = 8;
const WITNESS_TIMEOUT: Duration = Duration::from_millis(400);
const DIRECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A list that waits for a stalled cache must not hold up the verdict on errors.
const SHORT_LIST_TIMEOUT: Duration = Duration::from_secs(1);
/// This leaves the apiserver its 3 s for the cache, and time to ask etcd afterwards.
const CACHE_TIMEOUT: Duration = Duration::from_secs(5);
