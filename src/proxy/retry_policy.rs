//! Decides whether a request is sent again, and which outcome its client gets in the end. Nothing here does I/O.
//!
//! A read can always be sent again. A write can only if it provably never ran.

use std::net::SocketAddr;
use std::time::Duration;

use http::StatusCode;
use tokio::time::Instant;

use crate::auth::{ImpersonationError, TokenHash};
use crate::balance::BackendId;
use crate::downstream::Refusal;
use crate::kube::api_resource::ResourceKey;
use crate::limits::{RecentMap, TokenBucket};
use crate::upstream::Failure;

/// One worker's policy.
pub struct RetryPolicy {
    /// The budget for replaying reads that may have run. It is large enough for all requests in flight on a dying
    /// backend, but it stops a read that crashes apiservers from being replayed without end.
    read_replays: TokenBucket,
    /// When a connection's read of a resource last failed on every backend. The fault then lies with the request, or with
    /// all backends, and trying the others again would only multiply the load.
    failed_everywhere: RecentMap<(SocketAddr, ResourceKey), Instant, 4096>,
    /// The budget for such reads over all connections. It runs out when etcd fails for all backends.
    fruitless_retries: TokenBucket,
    /// When each connection last took from that budget, so that one cannot use it up.
    charged_at: RecentMap<SocketAddr, Instant, 4096>,
}

/// The history of one request's attempts.
#[derive(Debug, Default)]
pub struct RetryState {
    pub tried: Vec<BackendId>,
    /// The backends in `tried` that get another attempt once all others have been tried.
    deferred: Vec<BackendId>,
    /// When the request stops waiting for a backend. It is set at the first wait.
    deadline: Option<Instant>,
    refused_streams: u32,
    was_lost: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetryReason {
    /// No connection to the backend could be made.
    Unreachable,
    /// The backend refused the stream, or its GOAWAY came first.
    Refused,
    /// The connection failed while the request was open.
    Lost,
    ShuttingDown,
    /// The backend cannot verify the caller's token.
    Token(TokenHash),
    /// The backend does not accept the gateway's own certificate.
    FrontProxy,
    MissingApi,
    /// The backend has failed a read.
    ServerError,
    /// The backend has no seat for anyone, and another has.
    Throttled,
    /// A backend other than the connection's home has forbidden a read.
    Forbidden,
}

/// An attempt that got no response.
pub struct FailedAttempt {
    pub backend: BackendId,
    pub failure: Failure,
    pub is_repeatable: bool,
    pub is_only_backend: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Decision {
    /// The reason to send the request again. It is `None` if the request must not be sent again.
    pub retry: Option<RetryReason>,
    /// The error that the client gets unless a later attempt does better. If it is `None`, the earlier outcome stands.
    pub refusal: Option<Refusal>,
}

/// What a request does when every backend has been tried.
#[derive(Debug, PartialEq, Eq)]
pub enum Exhausted {
    GiveUp,
    /// Some backends were only slow, and may be tried again.
    TryAgain,
    /// The request may wait until this deadline for a backend whose first checks are still running.
    WaitUntil(Instant),
}

impl RetryPolicy {
    pub fn new(now: Instant) -> Self {
        Self {
            read_replays: TokenBucket::new(5_000, 200, now),
            failed_everywhere: RecentMap::default(),
            fruitless_retries: TokenBucket::new(MAX_FRUITLESS_RETRIES, FRUITLESS_RETRIES_PER_SECOND, now),
            charged_at: RecentMap::default(),
        }
    }

    /// Whether a read that a backend has failed after `elapsed` is tried on another.
    pub fn may_retry_error(
        &mut self,
        read: (SocketAddr, ResourceKey),
        elapsed: Duration,
        now: Instant,
    ) -> bool {
        elapsed < MAX_TIME_TO_RETRY_ERROR
            && !self.has_failed_everywhere(read, now)
            && self.fruitless_retries.has_token(now)
    }

    /// Records that a read has failed on every backend that it was tried on.
    pub fn record_fruitless_retry(&mut self, read: (SocketAddr, ResourceKey), now: Instant) {
        if !self.has_failed_everywhere(read, now) {
            self.failed_everywhere.insert(read, now);
        }
        if self.charged_at.get(&read.0).is_none_or(|at| now >= *at + PAUSE_AFTER_FRUITLESS_RETRY) {
            self.charged_at.insert(read.0, now);
            self.fruitless_retries.take(now);
        }
    }

    fn has_failed_everywhere(&self, read: (SocketAddr, ResourceKey), now: Instant) -> bool {
        self.failed_everywhere.get(&read).is_some_and(|at| now < *at + PAUSE_AFTER_FRUITLESS_RETRY)
    }

    pub fn after_failure(
        &mut self,
        state: &mut RetryState,
        attempt: FailedAttempt,
        now: Instant,
    ) -> Decision {
        if attempt.failure == Failure::Refused {
            state.refused_streams += 1;
            // After a GOAWAY the same backend may well take the request on a new connection.
            if state.refused_streams < MAX_REFUSED_STREAMS {
                return Decision { retry: Some(RetryReason::Refused), refusal: None };
            }
        }
        state.tried.push(attempt.backend);
        let (refusal, retry) = match attempt.failure {
            Failure::Unreachable(error) => {
                if error.is_delay() {
                    state.deferred.push(attempt.backend);
                }
                (Refusal::Unavailable(error.to_string()), Some(RetryReason::Unreachable))
            }
            Failure::Refused => {
                (Refusal::Unavailable("it refused the request".into()), Some(RetryReason::Refused))
            }
            Failure::ClientAborted => (Refusal::BadRequest("the request's body did not arrive"), None),
            Failure::Malformed => (Refusal::BadRequest("the apiserver found the request malformed"), None),
            Failure::Impersonation(error) => match *error {
                ImpersonationError::NotUnderstood(why) => (Refusal::BadRequest(why), None),
                ImpersonationError::Forbidden(message) => (Refusal::MayNotImpersonate(message), None),
                ImpersonationError::Unreviewed => {
                    let why = "its answer to a SubjectAccessReview has no verdict";
                    (Refusal::Unavailable(why.into()), Some(RetryReason::Unreachable))
                }
            },
            Failure::Lost if attempt.is_repeatable && self.read_replays.take(now) => {
                // Only the connection may have failed, so a lone backend gets one more attempt.
                if attempt.is_only_backend && state.tried.len() == 1 && !state.was_lost {
                    state.deferred.push(attempt.backend);
                }
                state.was_lost = true;
                (Refusal::Lost, Some(RetryReason::Lost))
            }
            Failure::Lost => (Refusal::Lost, None),
        };
        Decision { retry, refusal: Some(refusal) }
    }
}

impl RetryState {
    /// Decides what to do when no backend is left to try. The request waits for a backend that is only slow, as it
    /// would on a direct connection, unless another backend has already responded.
    pub fn when_exhausted(&mut self, has_response: bool, now: Instant) -> Exhausted {
        let deadline = *self.deadline.get_or_insert(now + MAX_WAIT_FOR_BACKEND);
        if now >= deadline || has_response {
            return Exhausted::GiveUp;
        }
        if self.deferred.is_empty() {
            return Exhausted::WaitUntil(deadline);
        }
        let deferred = std::mem::take(&mut self.deferred);
        self.tried.retain(|backend| !deferred.contains(backend));
        Exhausted::TryAgain
    }
}

impl RetryReason {
    /// Whether the client should get the response that was rejected for this reason instead of an earlier outcome.
    /// `earlier_status` is that outcome's status, if it came from a backend.
    ///
    /// An error from a backend that might have served the request is better than a 404 from another. A 404 is better
    /// than a 401, which would make the client drop a token that works.
    pub fn replaces(self, earlier_status: Option<StatusCode>) -> bool {
        match self {
            Self::ShuttingDown | Self::Throttled => true,
            Self::ServerError => {
                matches!(earlier_status, None | Some(StatusCode::UNAUTHORIZED | StatusCode::NOT_FOUND))
            }
            _ => earlier_status == Some(StatusCode::UNAUTHORIZED),
        }
    }

    /// Returns the metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Unreachable => "unreachable",
            Self::Refused => "refused",
            Self::Lost => "lost",
            Self::ShuttingDown => "shutting_down",
            Self::Token(_) => "token",
            Self::FrontProxy => "front_proxy",
            Self::MissingApi => "missing_api",
            Self::ServerError => "server_error",
            Self::Throttled => "throttled",
            Self::Forbidden => "forbidden",
        }
    }
}

/// This is the apiserver's own request timeout.
const MAX_WAIT_FOR_BACKEND: Duration = Duration::from_secs(60);
const MAX_REFUSED_STREAMS: u32 = 10;
/// 25 connections whose reads always fail do not use the budget up. When etcd fails for all, a worker adds five retries a
/// second to the load.
const FRUITLESS_RETRIES_PER_SECOND: u32 = 5;
const MAX_FRUITLESS_RETRIES: u32 = 100;
const PAUSE_AFTER_FRUITLESS_RETRY: Duration = Duration::from_secs(5);
/// A read that fails slowly may be too costly for any backend, and its client should not wait several times as long.
const MAX_TIME_TO_RETRY_ERROR: Duration = Duration::from_secs(10);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::DialError;
    use crate::kube::request_info::Resource;

    fn attempt(failure: impl Into<Failure>, is_repeatable: bool) -> FailedAttempt {
        FailedAttempt { backend: BackendId(1), failure: failure.into(), is_repeatable, is_only_backend: true }
    }

    #[test]
    fn a_write_is_sent_again_only_if_it_never_ran() {
        let now = Instant::now();
        for (failure, read, write) in [
            (Failure::from(DialError::Refused), true, true),
            (Failure::Refused, true, true),
            (Failure::Lost, true, false),
            (Failure::Malformed, false, false),
            (Failure::ClientAborted, false, false),
        ] {
            let retries = [true, false].map(|is_repeatable| {
                let attempt = attempt(failure.clone(), is_repeatable);
                RetryPolicy::new(now).after_failure(&mut RetryState::default(), attempt, now).retry.is_some()
            });
            assert_eq!(retries, [read, write], "{failure:?}");
        }
    }

    #[test]
    fn a_backend_that_keeps_refusing_streams_is_given_up() {
        let now = Instant::now();
        let (mut policy, mut state) = (RetryPolicy::new(now), RetryState::default());
        for count in 1..=MAX_REFUSED_STREAMS {
            policy.after_failure(&mut state, attempt(Failure::Refused, false), now);
            assert_eq!(state.tried.is_empty(), count < MAX_REFUSED_STREAMS);
        }
    }

    #[test]
    fn lost_reads_are_replayed_within_a_budget() {
        let now = Instant::now();
        let mut policy = RetryPolicy::new(now);
        let decisions = (0..6_000)
            .map(|_| policy.after_failure(&mut RetryState::default(), attempt(Failure::Lost, true), now));
        assert_eq!(decisions.filter(|decision| decision.retry.is_some()).count(), 5_000);
    }

    #[test]
    fn reads_that_fail_everywhere_stop_their_own_retries_and_only_in_great_numbers_those_of_others() {
        let (now, pods) = (Instant::now(), ResourceKey::of(&Default::default()));
        let (mut policy, read) =
            (RetryPolicy::new(now), |port| (SocketAddr::from(([192, 0, 2, 1], port)), pods));
        policy.record_fruitless_retry(read(1), now);
        for plural in (0..1000).map(|number| number.to_string()) {
            policy.record_fruitless_retry(
                (read(1).0, ResourceKey::of(&Resource { plural: &plural, ..Resource::default() })),
                now,
            );
        }
        for (port, elapsed, later, expected) in
            [(1, 0, 4, false), (2, 0, 0, true), (2, 10, 0, false), (1, 0, 5, true)]
        {
            let [elapsed, later] = [elapsed, later].map(Duration::from_secs);
            assert_eq!(
                policy.may_retry_error(read(port), elapsed, now + later),
                expected,
                "{port} {elapsed:?} {later:?}"
            );
        }
        let later = now + Duration::from_secs(5);
        (100..200).for_each(|port| policy.record_fruitless_retry(read(port), later));
        assert!(!policy.may_retry_error(read(2), Duration::ZERO, later));
    }

    #[test]
    fn a_slow_backend_is_tried_until_the_deadline_and_a_lone_one_twice() {
        let now = Instant::now();
        let wait = || Exhausted::WaitUntil(now + MAX_WAIT_FOR_BACKEND);
        for (failure, expected) in [
            (Failure::from(DialError::HandshakeStalled), [Exhausted::TryAgain, Exhausted::TryAgain]),
            (Failure::from(DialError::Refused), [wait(), wait()]),
            (Failure::Lost, [Exhausted::TryAgain, wait()]),
        ] {
            let (mut policy, mut state) = (RetryPolicy::new(now), RetryState::default());
            let rounds = [(); 2].map(|()| {
                policy.after_failure(&mut state, attempt(failure.clone(), true), now);
                state.when_exhausted(false, now)
            });
            assert_eq!(rounds, expected, "{failure:?}");
            assert_eq!(state.when_exhausted(true, now), Exhausted::GiveUp);
            assert_eq!(state.when_exhausted(false, now + MAX_WAIT_FOR_BACKEND), Exhausted::GiveUp);
        }
    }
}
