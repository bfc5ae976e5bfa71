//! Gets a request answered, sending it again wherever that is safe.
//!
//! A read can always be sent again. A write can only if it provably never ran.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, StatusCode, header, response};
use tokio::time::Instant;

use super::buffered_response::{BufferedResponse, MAX_BUFFERED};
use super::rejection::{self, RetryReason};
use super::serve::{Call, Proxy};
use crate::auth::{Caller, TokenStatus};
use crate::balance::BackendId;
use crate::cluster::{Backend, BackendState, Condition, NoTrust};
use crate::downstream::Refusal;
use crate::io::Upload;
use crate::kube::request_info::RequestKind;
use crate::kube::responses;
use crate::kube::version::ResourceVersion;
use crate::limits::TokenBucket;
use crate::routing::PickConstraints;
use crate::upstream::{BackendResponse, Failure, InFlightGuard, ResponseBody};

/// An answer on its way to the client.
pub struct PendingResponse {
    pub head: response::Parts,
    pub buffered: BufferedResponse,
    /// What is still to come after `buffered`.
    pub rest: Option<ResponseBody>,
    pub load: InFlightGuard,
}

/// What the attempts so far have come to.
#[derive(Default)]
struct RetryState {
    tried: Vec<BackendId>,
    /// Those of `tried` that were only slow to give a connection.
    delayed: Vec<BackendId>,
    /// When the request stops waiting for a backend. It is set at the first wait.
    deadline: Option<Instant>,
    refusals: u32,
    was_lost: bool,
    rejected_token: Vec<Arc<Backend>>,
    /// What the client gets if no other backend does better.
    outcome: Option<Box<Result<PendingResponse, Refusal>>>,
}

/// A worker's budget for reads that may have run. It covers all that a dying backend has in hand, but
/// a read that kills apiservers cannot be multiplied without end.
pub fn read_replays(now: Instant) -> TokenBucket {
    TokenBucket::new(5_000, 200, now)
}

impl Proxy {
    /// `request` makes the request anew for each attempt. `cursor` is where a watch starts.
    pub async fn dispatch(
        &self,
        call: &Call,
        request: impl Fn() -> Request<()>,
        cursor: Option<ResourceVersion>,
        upload: &mut Upload,
    ) -> Result<PendingResponse, Refusal> {
        let mut setbacks = RetryState::default();
        let mut replaying = None;
        loop {
            let Some(load) =
                self.route(call, PickConstraints { not: &setbacks.tried, cursor, rebalancing: false })
            else {
                match Box::pin(self.wait_for_backend(call, &mut setbacks)).await {
                    true => continue,
                    false => break,
                }
            };
            if let Some(reason) = replaying {
                self.shared.metrics.replays.with_label_values(&[reason]).inc();
            }
            let backend = load.target.backend.id;
            replaying = match self.deliver(call, request(), load, upload).await {
                Ok(delivery) => {
                    let verdict = match rejection::needs_a_look(delivery.head.status) {
                        true => Box::pin(self.judge(call, &delivery)).await,
                        false => None,
                    };
                    let Some(verdict) = verdict else { return Ok(self.accept(delivery, &setbacks)) };
                    self.after_verdict(call, verdict, delivery, &mut setbacks)
                }
                Err(failure) => self.after_failure(call, backend, failure, &mut setbacks),
            };
            if replaying.is_none() || !upload.rewind() {
                break;
            }
        }
        if setbacks.rejected_token.len() > 1 {
            self.tokens.borrow_mut().all_agreed(Instant::now());
        }
        setbacks
            .outcome
            .map_or_else(|| Err(Refusal::Unavailable(self.snapshot().why_unavailable())), |outcome| *outcome)
    }

    /// With no backend left to try, the request waits for one that is only slow, as it would on a direct
    /// connection. Returns whether to look again.
    async fn wait_for_backend(&self, call: &Call, setbacks: &mut RetryState) -> bool {
        let now = Instant::now();
        let deadline = *setbacks.deadline.get_or_insert(now + MAX_WAIT_FOR_BACKEND);
        if now >= deadline || matches!(setbacks.outcome.as_deref(), Some(Ok(_))) {
            return false;
        }
        if !setbacks.delayed.is_empty() {
            let delayed = std::mem::take(&mut setbacks.delayed);
            setbacks.tried.retain(|backend| !delayed.contains(backend));
            return true;
        }
        let needs_trust = matches!(call.caller, Caller::Certificate(_));
        let is_being_checked = |state: &BackendState| match (&state.condition, &state.trust) {
            _ if state.drained || setbacks.tried.contains(&state.backend.id) => false,
            (Condition::Unknown, _) => true,
            (_, trust) => needs_trust && state.usable && matches!(trust, Err(NoTrust::Pending)),
        };
        self.snapshot().backends.iter().any(is_being_checked)
            && tokio::time::timeout_at(deadline, self.snapshot_changed.notified()).await.is_ok()
    }

    /// One attempt, up to the point where its answer can be judged.
    async fn deliver(
        &self,
        call: &Call,
        request: Request<()>,
        mut load: InFlightGuard,
        upload: &mut Upload,
    ) -> Result<PendingResponse, Failure> {
        // The wait for a pod, or for a client's slow upload, is no load on the apiserver.
        let (target, may_idle) =
            (load.target.clone(), !upload.is_empty() || call.info.kind != RequestKind::Plain);
        let BackendResponse { head, mut body } = tokio::select! {
            biased;
            answer = self.attempt(&target, call, request, upload) => answer?,
            never = lift_later(&mut load), if may_idle && call.info.kind != RequestKind::Watch => match never {},
        };
        let mut buffered = BufferedResponse::new(&call.client.replay_quota);
        if rejection::needs_a_look(head.status) || is_worth_holding(call, &head) {
            let filled = load
                .target
                .unless_abandoned(
                    call.abandon_level(),
                    pin!(tokio::time::timeout(MAX_HOLD, buffered.fill(&mut body, upload))),
                )
                .await;
            if matches!(filled, None | Some(Ok(Err(_)))) {
                return Err(Failure::Lost);
            }
        }
        Ok(PendingResponse { head, rest: (!buffered.is_whole()).then_some(body), buffered, load })
    }

    fn accept(&self, delivery: PendingResponse, setbacks: &RetryState) -> PendingResponse {
        let is_accepted = || responses::shows_authentication(delivery.head.status, &delivery.head.headers);
        for odd in setbacks.rejected_token.iter().filter(|_| is_accepted()) {
            self.tokens.borrow_mut().disagreed(odd, &delivery.load.target.backend, Instant::now());
        }
        delivery
    }

    /// Returns the reason for a replay, if there is to be one.
    fn after_verdict(
        &self,
        call: &Call,
        verdict: RetryReason,
        mut delivery: PendingResponse,
        setbacks: &mut RetryState,
    ) -> Option<&'static str> {
        let (backend, now) = (delivery.load.target.backend.clone(), Instant::now());
        delivery.load.stop_counting();
        setbacks.tried.push(backend.id);
        let (mut outcome, mut again) = (Ok(delivery), true);
        match verdict {
            RetryReason::ShuttingDown => {}
            RetryReason::MissingApi => {
                for odd in setbacks.rejected_token.drain(..) {
                    self.tokens.borrow_mut().disagreed(&odd, &backend, now);
                }
            }
            RetryReason::FrontProxy => {
                outcome = Err(Refusal::Unavailable(format!(
                    "{}: it rejects the front-proxy certificate",
                    backend.name
                )));
            }
            RetryReason::Token(token) => {
                let mut tokens = self.tokens.borrow_mut();
                let others = self.able_targets(call).into_iter().map(|target| target.backend.id);
                setbacks.tried.extend(
                    others.filter(|other| tokens.standing(token, *other, now) == TokenStatus::Rejected),
                );
                again = tokens.doubts(backend.id, now);
                setbacks.rejected_token.push(backend);
            }
        }
        // A "try again" from a backend that might have served the call beats a 404 from another, and that
        // beats a 401, which would make the client drop a token that works.
        let was_401 = matches!(setbacks.outcome.as_deref(), Some(Ok(earlier)) if earlier.head.status == StatusCode::UNAUTHORIZED);
        if verdict == RetryReason::ShuttingDown || was_401 || setbacks.outcome.is_none() {
            setbacks.outcome = Some(Box::new(outcome));
        }
        again.then_some(verdict.as_str())
    }

    /// Returns the reason for a replay, if there is to be one.
    fn after_failure(
        &self,
        call: &Call,
        backend: BackendId,
        failure: Failure,
        setbacks: &mut RetryState,
    ) -> Option<&'static str> {
        setbacks.refusals += u32::from(failure == Failure::Refused);
        // After a GOAWAY the same backend may well take the request on a new connection.
        if failure != Failure::Refused || setbacks.refusals >= MAX_REFUSALS {
            setbacks.tried.push(backend);
        }
        if matches!(&failure, Failure::Unreachable(error) if error.is_delay()) {
            setbacks.delayed.push(backend);
        }
        let (refusal, reason) = match failure {
            Failure::Unreachable(error) => (Refusal::Unavailable(error.to_string()), Some("unreachable")),
            Failure::Refused => (Refusal::Unavailable("it refused the request".into()), Some("refused")),
            Failure::Abandoned => (Refusal::BadRequest("the request's body did not arrive"), None),
            Failure::Malformed => (Refusal::BadRequest("the apiserver found the request malformed"), None),
            Failure::Lost => {
                let again = call.is_repeatable() && self.read_replays.borrow_mut().take(Instant::now());
                // Only the connection may have failed, so a lone backend gets one more attempt.
                if again && setbacks.tried.len() == 1 && !std::mem::replace(&mut setbacks.was_lost, true) {
                    setbacks.delayed.extend((self.able_targets(call).len() == 1).then_some(backend));
                }
                (Refusal::Lost, again.then_some("lost"))
            }
        };
        if reason != Some("refused") || setbacks.refusals >= MAX_REFUSALS {
            setbacks.outcome = Some(Box::new(Err(refusal)));
        }
        reason
    }
}

async fn lift_later(load: &mut InFlightGuard) -> Infallible {
    tokio::time::sleep(MAX_LOAD).await;
    load.stop_counting();
    std::future::pending().await
}

/// A small answer is held until it is whole, so that a backend's death in the middle can be hidden.
fn is_worth_holding(call: &Call, head: &response::Parts) -> bool {
    let length = head
        .headers
        .get(header::CONTENT_LENGTH)
        .and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
    // An aggregated server may stream from a path that looks like any other.
    let may_stream = || {
        responses::is_aggregated(&call.info, &head.headers) || head.status == StatusCode::SWITCHING_PROTOCOLS
    };
    call.info.kind == RequestKind::Plain
        && length.map_or_else(|| !may_stream(), |length| length <= MAX_BUFFERED)
}

const MAX_LOAD: Duration = Duration::from_secs(1);
/// The apiserver's own request timeout.
const MAX_WAIT_FOR_BACKEND: Duration = Duration::from_secs(60);
const MAX_REFUSALS: u32 = 10;
/// Longer than it takes to find a backend frozen. An answer that is slower than this is a stream.
const MAX_HOLD: Duration = Duration::from_secs(5);
