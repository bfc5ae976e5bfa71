//! Judges the answers that all backends have given to the same reads at the same moment. Nothing here does I/O.
//!
//! A backend is at fault only if another has done better. So a fault that all share is nobody's.

use std::time::Duration;

use crate::balance::pressure::BusiestClient;
use crate::cluster::fault::FaultKind;
use crate::kube::version::ResourceVersion;

#[derive(Clone, Copy, Debug)]
pub struct Answer {
    pub outcome: Outcome,
    pub took: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The read has worked. A list names its version.
    Served(Option<ResourceVersion>),
    /// The backend has answered 429.
    Busy,
    /// The backend has answered with a 5xx other than 504.
    Failed,
    /// The backend has answered 504, or not in time.
    TimedOut,
    /// The backend does not serve the resource, as during an upgrade.
    NotApplicable,
    /// The connection has failed, or the backend has stopped being ready.
    Unreachable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Sound,
    Faulty(FaultKind),
    /// The answers say nothing either way.
    Unknown,
}

/// One backend's answers to two reads that were made together.
#[derive(Clone, Copy, Debug)]
pub struct ReadSample {
    pub direct: Answer,
    pub consistent: Answer,
}

/// What one backend's answers show of a watch cache.
#[derive(Clone, Copy, Debug)]
pub struct CacheSample {
    pub reads: ReadSample,
    /// The cache's version before and after the other reads.
    pub cached: [Option<ResourceVersion>; 2],
    /// The version of the newest event that a client's watch has got from any backend, and the outcome of a list that
    /// had to be at least as new.
    pub event: Option<(ResourceVersion, Outcome)>,
}

/// Turns one backend's verdicts on a series of samples into a final one.
#[derive(Clone, Copy, Debug)]
pub enum Confirmation {
    /// The backend has been found faulty in this way so many times in a row.
    Pending(Option<FaultKind>, u32),
    Final(Verdict),
}

impl Answer {
    /// How long the backend takes for such a read. A read that has failed, or has been cut short, does not show that.
    pub fn read_time(self) -> Option<Duration> {
        match self.outcome {
            Outcome::Served(_) | Outcome::NotApplicable => Some(self.took),
            Outcome::TimedOut => Some(Duration::MAX),
            Outcome::Busy | Outcome::Failed | Outcome::Unreachable => None,
        }
    }
}

impl Outcome {
    pub fn is_served(self) -> bool {
        matches!(self, Self::Served(_))
    }

    pub fn version(self) -> Option<ResourceVersion> {
        if let Self::Served(version) = self { version } else { None }
    }
}

impl Confirmation {
    pub const NEW: Self = Self::Pending(None, 0);

    /// `known` is the fault that the backend has already, which needs no confirmation. The samples can go on for seconds
    /// for another backend's sake, so a later one replaces `Sound` or `Unknown`, but never a confirmed fault.
    pub fn after(self, verdict: Verdict, known: Option<FaultKind>) -> Self {
        let (kind, count) = match (self, verdict) {
            (Self::Final(Verdict::Faulty(_)), _) => return self,
            // A slow backend may miss a readiness probe before each fifth sample, and would then never be found.
            (Self::Pending(Some(FaultKind::Slow), 3..), Verdict::Unknown) => {
                return Self::Final(Verdict::Faulty(FaultKind::Slow));
            }
            (_, Verdict::Sound | Verdict::Unknown) => return Self::Final(verdict),
            (Self::Pending(Some(earlier), count), Verdict::Faulty(kind)) if earlier == kind => {
                (kind, count + 1)
            }
            (_, Verdict::Faulty(kind)) => (kind, 1),
        };
        // A garbage collection or a busy host can slow a backend down for a second or two.
        let needed = if kind == FaultKind::Slow { 5 } else { 3 };
        if count >= needed || known == Some(kind) {
            Self::Final(verdict)
        } else {
            Self::Pending(Some(kind), count)
        }
    }
}

pub fn judge_reads(samples: &[ReadSample]) -> Vec<Verdict> {
    let has_error = |sample: &ReadSample| {
        matches!(sample.direct.outcome, Outcome::Failed | Outcome::Busy)
            || sample.consistent.outcome == Outcome::Failed
    };
    let serves = |sample: &&ReadSample| sample.direct.outcome.is_served() && !has_error(sample);
    let judge = |own: &ReadSample| {
        let faster =
            samples.iter().filter(serves).filter(|other| is_much_slower(own.direct.took, other.direct.took));
        if own.direct.outcome == Outcome::Unreachable {
            Verdict::Unknown
        } else if has_error(own) && samples.iter().any(|other| serves(&other)) {
            Verdict::Faulty(FaultKind::Errors)
        // Where most backends are slow, the cause is the load, and the one that is fast could not carry it.
        } else if 2 * faster.count() > samples.len() {
            Verdict::Faulty(FaultKind::Slow)
        } else if own.consistent.outcome == Outcome::Busy
            && samples.iter().any(|other| other.consistent.outcome.is_served())
        {
            Verdict::Faulty(FaultKind::ColdCache)
        } else {
            Verdict::Sound
        }
    };
    samples.iter().map(judge).collect()
}

/// A cache's version proves nothing by being lower than another's: before 1.31, or on an older etcd, a quiet cache stays
/// at its last event for minutes. So there are two other proofs.
pub fn judge_caches(samples: &[CacheSample]) -> Vec<Verdict> {
    let judge = |own: &CacheSample| {
        let (ReadSample { direct, consistent }, [Some(before), Some(after)]) = (own.reads, own.cached) else {
            let is_gone = own.reads.direct.outcome == Outcome::NotApplicable;
            return if is_gone { Verdict::Sound } else { Verdict::Unknown };
        };
        // The apiserver itself has waited for its cache in vain, while etcd answered.
        let has_waited = direct.outcome.is_served()
            && consistent.took >= direct.took + CACHE_WAIT
            && consistent.outcome.version().is_none_or(|current| before < current);
        // The cache lacks an event that is in etcd. After a restore the event is ahead of etcd, and does not count.
        let lacks_event = own.event.is_some_and(|(event, outcome)| {
            outcome == Outcome::TimedOut && before < event && consistent.outcome.version() >= Some(event)
        });
        match (has_waited || lacks_event) && samples.iter().any(is_fresh) {
            true if before == after => Verdict::Faulty(FaultKind::StalledCache),
            true => Verdict::Faulty(FaultKind::LaggingCache),
            false => Verdict::Sound,
        }
    };
    samples.iter().map(judge).collect()
}

fn is_fresh(sample: &CacheSample) -> bool {
    let consistent = sample.reads.consistent;
    consistent.outcome.is_served()
        && consistent.took < CACHE_WAIT
        && sample
            .event
            .is_none_or(|(event, outcome)| outcome.is_served() || consistent.outcome.version() < Some(event))
}

pub fn judge_seats(outcomes: &[Outcome]) -> Vec<Verdict> {
    let judge = |own: &Outcome| match own {
        Outcome::Busy if outcomes.iter().any(|other| other.is_served()) => {
            Verdict::Faulty(FaultKind::Throttling)
        }
        Outcome::Busy | Outcome::Served(_) => Verdict::Sound,
        Outcome::Failed | Outcome::TimedOut | Outcome::NotApplicable | Outcome::Unreachable => {
            Verdict::Unknown
        }
    };
    outcomes.iter().map(judge).collect()
}

/// Whether one client's load may be what causes a fault. Taking the backend out would then only carry that client, and
/// the fault, to the next. `latency` is the time that the gateway's own read took.
pub fn may_be_caused_by(client: BusiestClient, kind: FaultKind, latency: Duration) -> bool {
    match kind {
        _ if client.in_flight < MIN_IN_FLIGHT => false,
        FaultKind::Throttling => !client.is_turned_away,
        // On a backend that is late by itself, a client's requests take about as long as the gateway's own.
        FaultKind::Slow | FaultKind::LaggingCache => {
            client.mean_age / 2 > latency || client.in_flight >= FLOOD_IN_FLIGHT * client.connections
        }
        FaultKind::Errors | FaultKind::ColdCache | FaultKind::StalledCache => false,
    }
}

fn is_much_slower(own: Duration, other: Duration) -> bool {
    own >= other + SLOW_MARGIN && own >= other * 4
}

/// No distance within a region comes near this.
pub const SLOW_MARGIN: Duration = Duration::from_millis(250);
/// An apiserver waits 3 s for its cache. A consistent list that takes less than this has been answered by the cache, if
/// the release uses the cache at all.
pub const CACHE_WAIT: Duration = Duration::from_millis(2500);
/// A list can take ten seats, and `global-default` has about 50.
const MIN_IN_FLIGHT: usize = 4;
/// This many on one connection can keep an apiserver busy even if each is cheap.
const FLOOD_IN_FLIGHT: usize = 64;

#[cfg(test)]
mod tests {
    use super::*;

    /// An answer is `ok`, a version, `429`, `500`, `late`, `404` or `down`, and then perhaps `@` and milliseconds.
    fn answer(text: &str) -> Answer {
        let (outcome, millis) = text.split_once('@').unwrap_or((text, "2"));
        let outcome = match outcome {
            "ok" => Outcome::Served(None),
            "429" => Outcome::Busy,
            "500" => Outcome::Failed,
            "late" => Outcome::TimedOut,
            "404" => Outcome::NotApplicable,
            "down" => Outcome::Unreachable,
            version => Outcome::Served(Some(ResourceVersion(version.parse().unwrap()))),
        };
        Answer { outcome, took: Duration::from_millis(millis.parse().unwrap()) }
    }

    /// Backends are separated by commas, and each one's answers by blanks.
    fn answers(backends: &str) -> impl Iterator<Item = Vec<Answer>> {
        backends.split(", ").map(|backend| backend.split(' ').map(answer).collect())
    }

    fn words(verdicts: Vec<Verdict>) -> String {
        let word = |verdict| match verdict {
            Verdict::Sound => "+",
            Verdict::Unknown => "?",
            Verdict::Faulty(kind) => kind.as_str(),
        };
        verdicts.into_iter().map(word).collect::<Vec<_>>().join(" ")
    }

    /// Each backend has a direct and a consistent read.
    #[test]
    fn errors_need_one_better_backend_and_slowness_a_majority() {
        for (backends, expected) in [
            ("500 500, ok ok, ok ok", "errors + +"),
            ("ok 500, 500 429, ok ok", "errors errors +"),
            ("500 500, 500 500, 500 500", "+ + +"),
            ("500 500, down down", "+ ?"),
            ("404 404, ok ok, ok ok", "+ + +"),
            ("ok 429, ok ok", "cold_cache +"),
            ("ok 429, ok 429", "+ +"),
            ("ok@500 ok, ok ok, ok ok", "slow + +"),
            ("late@2000 late, ok@90 ok, ok ok", "slow + +"),
            ("ok@200 ok, ok ok, ok ok", "+ + +"),
            ("ok@900 ok, ok@300 ok, ok@300 ok", "+ + +"),
            ("ok@500 ok, ok@500 ok, ok ok", "+ + +"),
            ("ok@500 ok, ok ok", "+ +"),
            ("ok@500 ok, 500 500, ok ok", "+ errors +"),
            ("ok late@1000, ok ok, ok ok", "+ + +"),
        ] {
            let samples: Vec<_> =
                answers(backends).map(|own| ReadSample { direct: own[0], consistent: own[1] }).collect();
            assert_eq!(words(judge_reads(&samples)), expected, "{backends}");
        }
    }

    /// Each backend has a direct read, a consistent read, its cache's version before and after, and perhaps a list that
    /// has to reach the event at version 80.
    #[test]
    fn a_cache_is_stalled_only_if_it_lacks_what_etcd_has_and_another_does_not() {
        for (what, backends, expected) in [
            ("from 1.31", "ok 90@3002 50 50, ok 90 70 90", "stalled_cache +"),
            ("with no fallback to etcd", "ok late@3002 50 50, ok 90 70 90", "stalled_cache +"),
            ("behind but moving", "ok 90@3002 50 60, ok 90 70 90", "lagging_cache +"),
            ("all stalled", "ok 90@3002 50 50, ok 90@3002 70 70", "+ +"),
            ("etcd is slow", "ok@3000 90@3002 50 50, ok 90 70 90", "+ +"),
            ("quiet on 1.29", "ok 90 50 50, ok 90 70 70", "+ +"),
            ("stalled on 1.29", "ok 90 50 50 late, ok 90 80 80 80", "stalled_cache +"),
            ("no cache has the event", "ok 90 50 50 late, ok 90 60 60 late", "+ +"),
            ("restored, and only the first restarted", "ok 30 30 30 late, ok 80 80 80 80", "+ +"),
            ("stalled after a restore", "ok 30@3002 20 20 late, ok 30 30 30 late", "stalled_cache +"),
            ("not ready", "ok 429 429 429, ok 90 70 90", "? +"),
            ("the definition is gone", "404 404 404 404, 404 404 404 404", "+ +"),
        ] {
            let sample = |own: Vec<Answer>| CacheSample {
                reads: ReadSample { direct: own[0], consistent: own[1] },
                cached: [own[2], own[3]].map(|answer| answer.outcome.version()),
                event: own.get(4).map(|answer| (ResourceVersion(80), answer.outcome)),
            };
            assert_eq!(
                words(judge_caches(&answers(backends).map(sample).collect::<Vec<_>>())),
                expected,
                "{what}"
            );
        }
    }

    #[test]
    fn a_429_counts_only_while_another_backend_has_a_seat() {
        for (backends, expected) in
            [("429, ok, late", "throttling + ?"), ("429, 429", "+ +"), ("429, down", "+ ?")]
        {
            let outcomes: Vec<_> = answers(backends).map(|own| own[0].outcome).collect();
            assert_eq!(words(judge_seats(&outcomes)), expected, "{backends}");
        }
    }

    #[test]
    fn a_new_fault_has_to_show_several_times_in_a_row() {
        let (slow, errors) = (Verdict::Faulty(FaultKind::Slow), Verdict::Faulty(FaultKind::Errors));
        for (verdicts, known, expected) in [
            (&[errors; 2][..], None, None),
            (&[errors; 3], None, Some(errors)),
            (&[slow; 4], None, None),
            (&[slow, slow, Verdict::Unknown], None, Some(Verdict::Unknown)),
            (&[slow, slow, slow, Verdict::Unknown], None, Some(slow)),
            (&[slow; 5], None, Some(slow)),
            (&[errors, errors, slow, errors], None, None),
            (&[errors, errors, Verdict::Sound], None, Some(Verdict::Sound)),
            (&[errors, Verdict::Sound, errors, errors], None, None),
            (&[errors, Verdict::Sound, errors, errors, errors, Verdict::Sound], None, Some(errors)),
            (&[Verdict::Sound, errors], Some(FaultKind::Errors), Some(errors)),
            (&[slow], Some(FaultKind::Slow), Some(slow)),
        ] {
            let end = verdicts.iter().fold(Confirmation::NEW, |state, verdict| state.after(*verdict, known));
            assert_eq!(
                if let Confirmation::Final(verdict) = end { Some(verdict) } else { None },
                expected,
                "{verdicts:?}"
            );
        }
    }

    #[test]
    fn a_read_that_ends_early_does_not_make_a_slow_backend_look_fast() {
        let took = Some(Duration::from_millis(900));
        for (text, expected) in [
            ("ok@900", took),
            ("404@900", took),
            ("late@2000", Some(Duration::MAX)),
            ("down@1", None),
            ("429@1", None),
            ("500@1", None),
        ] {
            assert_eq!(answer(text).read_time(), expected, "{text}");
        }
    }

    #[test]
    fn a_client_explains_a_fault_only_if_it_is_more_than_a_victim() {
        for (in_flight, connections, millis, is_turned_away, kind, expected) in [
            (20, 1, 250, false, FaultKind::Slow, false),
            (20, 1, 2000, false, FaultKind::Slow, true),
            (100, 1, 250, false, FaultKind::Slow, true),
            (100, 50, 250, false, FaultKind::Slow, false),
            (3, 1, 9000, false, FaultKind::Throttling, false),
            (4, 4, 9000, false, FaultKind::Throttling, true),
            (100, 1, 9000, true, FaultKind::Throttling, false),
            (100, 1, 9000, false, FaultKind::Errors, false),
        ] {
            let client = BusiestClient {
                in_flight,
                connections,
                mean_age: Duration::from_millis(millis),
                is_turned_away,
            };
            assert_eq!(
                may_be_caused_by(client, kind, Duration::from_millis(500)),
                expected,
                "{client:?} {kind:?}"
            );
        }
    }
}
