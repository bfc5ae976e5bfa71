//! Decides which backends are in use. A backend is left out only while a better one exists.
//!
//! A fault that all backends share, such as a frozen etcd or an overload, appears on each at a slightly different time.
//! So a backend counts as better than a failing one only if it has responded well since that failure began.

use std::time::Duration;

use tokio::time::Instant;

use super::condition::Condition;
use super::dial::DialError;
use super::fault::Severity;

/// The times of a backend's recent probe and ping results, which complement its `Condition`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Evidence {
    /// The time at which the backend last sent anything, if that is more than `health.timeout` ago.
    pub silent_since: Option<Instant>,
    /// The backend has answered `MIN_PONGS_TO_BLAME` pings that were sent at this moment or later.
    pub answering_since: Option<Instant>,
    /// The send time of the last readiness probe that this apiserver process passed, even if the response was late.
    pub passed_at: Option<Instant>,
}

/// The facts about one backend that the decision depends on.
#[derive(Clone, Copy, Debug)]
pub struct BackendHealth<'a> {
    pub condition: &'a Condition,
    /// The time at which the backend entered its condition.
    pub since: Instant,
    pub evidence: Evidence,
    /// How bad the faults are that comparisons with other backends have found.
    pub severity: Severity,
    pub drained: bool,
    pub accepts_front_proxy: bool,
    /// The result of the previous decision.
    pub was_usable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decision {
    pub usable: bool,
    pub abandon: Abandon,
}

/// Selects which in-flight requests on a backend the gateway stops waiting for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Abandon {
    #[default]
    Nothing,
    /// Abandons the requests that can be retried on another backend without their clients noticing.
    Repeatable,
    /// Also abandons writes, and requests whose responses have begun. Their clients get an error.
    Everything,
}

/// Returns one decision for each backend. `recovering` means that no backend was ready a moment ago, so those that
/// still fail may be about to pass.
pub fn decide(backends: &[BackendHealth<'_>], recovering: bool, now: Instant) -> Vec<Decision> {
    let candidates: Vec<_> = backends.iter().filter(|backend| backend.is_candidate(now)).collect();
    // A backend that cannot serve certificate users never replaces one that can.
    let any_accepts = candidates.iter().any(|backend| backend.accepts_front_proxy && !backend.is_silent());
    let alternatives: Vec<_> = candidates
        .iter()
        .filter(|backend| !backend.is_silent() && (backend.accepts_front_proxy || !any_accepts))
        .collect();
    let ready: Vec<_> =
        alternatives.iter().map(|backend| **backend).filter(|backend| backend.is_ready()).collect();
    let sound = ready.iter().filter(|backend| backend.severity <= Severity::Recovering).count();
    let most_are_ready = 2 * sound > candidates.len();

    let is_replaced_by = |backend: &BackendHealth<'_>, other: &BackendHealth<'_>| {
        let is_later = |proof: Option<Instant>, trouble| !backend.was_usable || proof > Some(trouble);
        let passes = matches!(other.condition, Condition::Ready | Condition::Slow) && other.has_passed();
        match (backend.evidence.silent_since, backend.condition) {
            (Some(silence), _) => is_later(other.evidence.answering_since, silence),
            (None, Condition::Ready) => false,
            (None, Condition::Stopping) => passes,
            (None, _) if recovering && backend.was_usable => false,
            // Only a minority of backends may be ejected for slowness. Otherwise an overload would spread to the rest.
            (None, Condition::Slow) if backend.has_passed() => {
                most_are_ready
                    && *other.condition == Condition::Ready
                    && is_later(other.evidence.passed_at, backend.since)
            }
            (None, _) => passes && is_later(other.evidence.passed_at, backend.since),
        }
    };
    let decide_one = |backend: &BackendHealth<'_>| {
        let usable =
            backend.is_candidate(now) && !alternatives.iter().any(|other| is_replaced_by(backend, other));
        let abandon =
            if usable || alternatives.is_empty() { Abandon::Nothing } else { backend.to_abandon(now) };
        Decision { usable, abandon }
    };
    let mut decisions: Vec<_> = backends.iter().map(decide_one).collect();
    for index in faulty_to_leave_out(backends, &ready, candidates.len(), now) {
        decisions[index].usable = false;
    }
    decisions
}

/// Returns the indexes of the backends that are left out although they are ready. The worst go first, and among equals
/// those that are out already.
fn faulty_to_leave_out(
    backends: &[BackendHealth<'_>],
    ready: &[&BackendHealth<'_>],
    candidates: usize,
    now: Instant,
) -> Vec<usize> {
    let Some(best) = ready.iter().map(|backend| backend.severity).min() else { return Vec::new() };
    let is_worse = |index: &usize| {
        let backend = &backends[*index];
        backend.is_candidate(now) && backend.is_ready() && backend.severity > best
    };
    let mut faulty: Vec<_> = (0..backends.len()).filter(is_worse).collect();
    faulty.sort_by_key(|index| (std::cmp::Reverse(backends[*index].severity), backends[*index].was_usable));
    // The ready backends that remain have to be a majority of all that could serve.
    let spare = ready.len().saturating_sub(candidates / 2 + 1);
    let may_go =
        |(place, index): &(usize, usize)| *place < spare || backends[*index].severity == Severity::Stalled;
    faulty.into_iter().enumerate().filter(may_go).map(|(_, index)| index).collect()
}

impl BackendHealth<'_> {
    /// Whether the backend would be used if there were no better one.
    fn is_candidate(&self, now: Instant) -> bool {
        let age = now.saturating_duration_since(self.since);
        match self.condition {
            _ if self.drained => false,
            Condition::Unknown | Condition::Gateway | Condition::Down(_) => false,
            Condition::Starting => age >= MAX_START,
            Condition::UnexpectedStatus(_) => self.has_passed() || age >= MAX_EARLY_START,
            Condition::Ready | Condition::Slow | Condition::Stopping | Condition::NotReady(_) => true,
        }
    }

    fn to_abandon(self, now: Instant) -> Abandon {
        match (self.condition, self.evidence.silent_since) {
            // An apiserver that has closed its listener still finishes what it has begun.
            (Condition::Down(error), _) if !matches!(error, DialError::TimedOut | DialError::Network(_)) => {
                Abandon::Nothing
            }
            (_, Some(silence)) if now.saturating_duration_since(silence) >= MAX_PAUSE => Abandon::Everything,
            (_, Some(_)) | (Condition::NotReady(_) | Condition::UnexpectedStatus(_), None) => {
                Abandon::Repeatable
            }
            (_, None) => Abandon::Nothing,
        }
    }

    fn is_ready(&self) -> bool {
        *self.condition == Condition::Ready && !self.is_silent()
    }

    fn is_silent(&self) -> bool {
        self.evidence.silent_since.is_some()
    }

    fn has_passed(&self) -> bool {
        self.evidence.passed_at.is_some()
    }
}

/// A starting backend is not used for this long, because an apiserver returns 403 to everyone until it has loaded RBAC,
/// and clients do not retry that. One that takes longer is stuck, and an administrator may need it to fix the cause.
const MAX_START: Duration = Duration::from_secs(60);
/// A new backend with an unexpected status is not used for this long, because an apiserver that has just started
/// returns 403 even for `/readyz`.
pub const MAX_EARLY_START: Duration = Duration::from_secs(10);
/// Writes are abandoned only after a backend has been silent for this long. client-go waits equally long for the
/// response to a ping.
const MAX_PAUSE: Duration = Duration::from_secs(15);

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `decide` on a comma-separated list of backends. Each backend is written as its condition, followed by any
    /// of these words, in which a number is an age in seconds: `since=`, `silent=`, `answering=`, `passed=` (0 by
    /// default), `new` (it has never passed), `out` (it was not usable), `drained`, `rejects` (it rejects the
    /// front-proxy certificate), and a severity: `recovering`, `degraded` or `stalled`.
    ///
    /// The result has one character for each backend: `+` is usable, `-` is unusable, `r` is unusable with
    /// `Abandon::Repeatable`, and `e` is unusable with `Abandon::Everything`.
    fn outcome(backends: &str, recovering: bool) -> String {
        let now = Instant::now() + Duration::from_secs(1000);
        let condition = |backend: &str| match backend.split(' ').next().unwrap() {
            "unknown" => Condition::Unknown,
            "ready" => Condition::Ready,
            "slow" => Condition::Slow,
            "starting" => Condition::Starting,
            "stopping" => Condition::Stopping,
            "failing" => Condition::NotReady("etcd".into()),
            "forbidden" => Condition::UnexpectedStatus(http::StatusCode::FORBIDDEN),
            "refused" => Condition::Down(DialError::Refused),
            "unreachable" => Condition::Down(DialError::TimedOut),
            other => panic!("{other} is not a condition"),
        };
        let conditions: Vec<_> = backends.split(", ").map(condition).collect();
        let health = backends.split(", ").zip(&conditions).map(|(backend, condition)| {
            let has = |word| backend.split(' ').any(|found| found == word);
            let moment = |key| {
                let age = backend.split(' ').find_map(|word| word.strip_prefix(key))?;
                Some(now - Duration::from_secs(age.parse().unwrap()))
            };
            let passed_at = moment("passed=").or(Some(now)).filter(|_| !has("new"));
            BackendHealth {
                condition,
                since: moment("since=").unwrap_or(now - Duration::from_secs(2)),
                evidence: Evidence {
                    silent_since: moment("silent="),
                    answering_since: moment("answering="),
                    passed_at,
                },
                severity: [
                    ("recovering", Severity::Recovering),
                    ("degraded", Severity::Degraded),
                    ("stalled", Severity::Stalled),
                ]
                .into_iter()
                .find_map(|(word, severity)| has(word).then_some(severity))
                .unwrap_or_default(),
                drained: has("drained"),
                accepts_front_proxy: !has("rejects"),
                was_usable: !has("out"),
            }
        });
        let letter = |decision: Decision| match (decision.usable, decision.abandon) {
            (true, _) => '+',
            (false, Abandon::Nothing) => '-',
            (false, Abandon::Repeatable) => 'r',
            (false, Abandon::Everything) => 'e',
        };
        decide(&health.collect::<Vec<_>>(), recovering, now).into_iter().map(letter).collect()
    }

    #[test]
    fn a_backend_is_left_out_only_while_a_better_one_exists() {
        for (backends, expected) in [
            // One backend fails. Another has passed a probe since then, or has not yet.
            ("ready, failing", "+r"),
            ("slow, failing", "+r"),
            ("ready passed=3, failing", "++"),
            ("ready passed=3, failing out", "+r"),
            ("failing, failing new out", "++"),
            ("ready drained, failing", "-+"),
            ("ready rejects, failing", "++"),
            ("ready rejects, failing rejects", "+r"),
            ("ready passed=3, stopping", "+-"),
            ("failing, stopping", "++"),
            // One backend is silent.
            ("ready answering=2, ready silent=3", "+r"),
            ("ready answering=2, slow silent=15", "+e"),
            ("failing answering=2, slow silent=3", "+r"),
            ("ready rejects answering=2, slow silent=3", "+r"),
            ("ready answering=9, slow silent=4", "++"),
            ("slow silent=60, slow silent=90 out", "++"),
            ("refused, slow silent=60 out", "-+"),
            // Some backends are slow.
            ("ready, ready, slow", "++-"),
            ("ready, slow, slow", "+++"),
            ("ready, slow", "++"),
            ("ready, slow new out", "+-"),
            ("slow new out, slow new out", "++"),
            // Comparisons have found faults. Only a stalled cache can take out more than a minority.
            ("ready, ready, ready degraded", "++-"),
            ("ready, ready degraded", "++"),
            ("ready, refused, ready degraded out", "+-+"),
            ("ready, failing, ready degraded out", "+r+"),
            ("ready, slow, ready degraded out", "+++"),
            ("ready, slow, ready recovering out", "+-+"),
            ("ready, ready degraded, ready degraded out", "++-"),
            ("ready, ready degraded, ready recovering out", "+-+"),
            ("ready, ready stalled, ready degraded out", "+-+"),
            ("ready, ready stalled, ready stalled", "+--"),
            ("ready degraded, ready stalled", "+-"),
            ("ready stalled, ready stalled", "++"),
            ("ready drained, ready stalled out", "-+"),
            ("ready rejects, ready stalled", "++"),
            ("ready, ready, ready, ready degraded, ready degraded", "+++--"),
            // A backend that accepts no connection, or may be starting, is not used even as a last resort.
            ("refused, unreachable silent=60, unknown", "---"),
            ("ready, refused silent=60, unreachable silent=60", "+-e"),
            ("starting new since=59 out, forbidden new since=9 out", "--"),
            ("starting new since=60 out, forbidden new since=10 out", "++"),
            ("forbidden since=0", "+"),
        ] {
            assert_eq!(outcome(backends, false), expected, "{backends}");
        }
    }

    #[test]
    fn the_first_to_recover_from_a_common_fault_puts_nobody_out() {
        assert_eq!(outcome("ready, failing, slow, failing out, stopping", true), "+++r-");
    }
}
