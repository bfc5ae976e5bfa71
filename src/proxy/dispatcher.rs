//! Sends a request to a backend, and sends it again whenever the retry policy allows.

use std::cell::RefCell;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::{Request, StatusCode, header, response};
use tokio::time::{Instant, timeout_at};

use super::buffered_response::{BufferedResponse, MAX_BUFFERED};
use super::hint_reporter::HintReporter;
use super::latency_sampler::LatencySampler;
use super::one_view::{OnForbidden, OneView};
use super::pending_response::PendingResponse;
use super::rejection::{self, RejectionDetector};
use super::retry_policy::{Exhausted, FailedAttempt, RetryPolicy, RetryReason, RetryState};
use super::token_namer::TokenNamer;
use crate::auth::{Caller, TokenCache, TokenStatus};
use crate::balance::BackendId;
use crate::cluster::{Backend, BackendState, Condition, NoTrust};
use crate::config::Mode;
use crate::downstream::{Call, Refusal};
use crate::io::Upload;
use crate::kube::api_resource::ResourceKey;
use crate::kube::cache_use::CacheUse;
use crate::kube::request_info::RequestKind;
use crate::kube::responses;
use crate::kube::version::ResourceVersion;
use crate::routing::{PickConstraints, Router, Sender};
use crate::upstream::{BackendResponse, CurrentView, Failure, InFlightGuard};

/// One worker's dispatcher.
pub struct Dispatcher {
    view: Rc<CurrentView>,
    router: Rc<Router>,
    sender: Rc<Sender>,
    tokens: Rc<RefCell<TokenCache>>,
    policy: RefCell<RetryPolicy>,
    pub reporter: HintReporter,
    namer: Rc<TokenNamer>,
    sampler: LatencySampler,
}

/// The state that one request carries from attempt to attempt.
#[derive(Default)]
struct Attempts {
    retry: RetryState,
    rejected_token: Vec<Arc<Backend>>,
    /// The number of backends that have failed the read.
    server_errors: u8,
    /// Whether a backend has said that it lacks the API or rejects the token. That may well be right, and a faulty backend
    /// must not overrule it.
    has_been_declined: bool,
    /// The result that the client gets unless another backend gives a better one.
    outcome: Option<Box<Result<PendingResponse, Refusal>>>,
}

impl Attempts {
    fn has_response(&self) -> bool {
        matches!(self.outcome.as_deref(), Some(Ok(_)))
    }
}

impl Dispatcher {
    pub fn new(
        view: Rc<CurrentView>,
        router: Rc<Router>,
        sender: Rc<Sender>,
        tokens: Rc<RefCell<TokenCache>>,
        namer: Rc<TokenNamer>,
    ) -> Rc<Self> {
        Rc::new(Self {
            namer,
            sampler: LatencySampler::default(),
            reporter: HintReporter::new(view.clone()),
            view,
            router,
            sender,
            tokens,
            policy: RefCell::new(RetryPolicy::new(Instant::now())),
        })
    }

    /// Sends the request until it has a final result. `request` builds it anew for each attempt. `cursor` is the
    /// resource version after which a watch starts.
    pub async fn dispatch(
        &self,
        call: &Call,
        request: impl Fn() -> Request<()>,
        cursor: Option<ResourceVersion>,
        upload: &mut Upload,
    ) -> Result<PendingResponse, Refusal> {
        let (started, cache_use) = (Instant::now(), CacheUse::of(&call.info, &call.head.uri));
        let is_adaptive = self.view.get().snapshot.config.balance.mode == Mode::Adaptive;
        let mut one_view = is_adaptive.then(|| OneView::begin(call, cache_use, started));
        let mut attempts = Attempts::default();
        let mut retry: Option<RetryReason> = None;
        loop {
            let now = Instant::now();
            let constraints = PickConstraints {
                excluded: &attempts.retry.tried,
                cursor,
                may_use_faulty: !attempts.has_been_declined,
                ..PickConstraints::default()
            };
            let constraints =
                one_view.as_ref().map_or(constraints, |one_view| one_view.constrain(constraints));
            let Some(in_flight) = self.router.route(call, constraints, now) else {
                match Box::pin(self.wait_for_backend(call, &mut attempts)).await {
                    true => continue,
                    false => break,
                }
            };
            let backend = in_flight.handle.backend.id;
            if let Some(one_view) = &mut one_view
                && let Some(moment) = one_view.must_reach(call, backend, now)
                && !Box::pin(one_view.wait_for(call, &self.view.snapshot().hints, backend, moment)).await
            {
                continue;
            }
            if let Some(reason) = retry {
                call.client.metrics().replays.with_label_values(&[reason.as_str()]).inc();
            }
            let timer = self.reporter.time(call, now);
            let attempt = self.attempt(call, request(), in_flight, upload, now).await;
            drop(timer);
            let on_forbidden = match (&attempt, &mut one_view) {
                (Ok(response), Some(one_view)) if response.head.status == StatusCode::FORBIDDEN => {
                    one_view.on_forbidden(call, backend, !attempts.has_response(), now)
                }
                _ => OnForbidden::PassOn,
            };
            retry = match (attempt, on_forbidden) {
                (_, OnForbidden::AskHome) => Some(RetryReason::Forbidden),
                (_, OnForbidden::KeepEarlierAnswer) => None,
                (Ok(response), OnForbidden::PassOn) => {
                    self.sampler.sample(call, &response, now);
                    self.reporter.response(call, cache_use, &response, attempts.server_errors > 0, now);
                    let rejection = match rejection::may_be_rejection(response.head.status) {
                        true => Box::pin(self.detect_rejection(call, &response)).await,
                        false => None,
                    };
                    let Some(reason) = rejection else {
                        if let Some(one_view) = &one_view {
                            one_view.end(call, &response.in_flight.handle.backend, &response.head, now);
                        }
                        return Ok(self.accept(response, &attempts));
                    };
                    self.after_rejection(call, reason, response, &mut attempts, started)
                }
                (Err(failure), OnForbidden::PassOn) => {
                    self.after_failure(call, backend, failure, &mut attempts)
                }
            };
            if retry.is_none() || !upload.rewind() {
                break;
            }
        }
        if attempts.rejected_token.len() > 1 {
            self.tokens.borrow_mut().record_unanimous_rejection(Instant::now());
        }
        if attempts.server_errors > 1 {
            self.policy.borrow_mut().record_fruitless_retry(read_key(call), Instant::now());
        }
        match attempts.outcome {
            Some(outcome) => *outcome,
            None => Err(Refusal::Unavailable(self.view.snapshot().why_unavailable())),
        }
    }

    async fn detect_rejection(&self, call: &Call, response: &PendingResponse) -> Option<RetryReason> {
        let hints = &self.view.snapshot().hints;
        RejectionDetector { router: &self.router, sender: &self.sender, tokens: &self.tokens, hints }
            .detect(call, response)
            .await
    }

    /// Returns whether to look for a backend again.
    async fn wait_for_backend(&self, call: &Call, attempts: &mut Attempts) -> bool {
        let has_response = attempts.has_response();
        let deadline = match attempts.retry.when_exhausted(has_response, Instant::now()) {
            Exhausted::GiveUp => return false,
            Exhausted::TryAgain => return true,
            Exhausted::WaitUntil(deadline) => deadline,
        };
        let needs_trust = matches!(call.caller, Caller::Certificate(_));
        let is_being_checked = |state: &BackendState| match (&state.condition, &state.trust) {
            _ if state.drained || attempts.retry.tried.contains(&state.backend.id) => false,
            (Condition::Unknown, _) => true,
            (_, trust) => needs_trust && state.usable && matches!(trust, Err(NoTrust::Pending)),
        };
        self.view.snapshot().backends.iter().any(is_being_checked)
            && timeout_at(deadline, self.view.changed()).await.is_ok()
    }

    /// Makes one attempt, and reads enough of the response to decide whether to retry.
    async fn attempt(
        &self,
        call: &Call,
        request: Request<()>,
        mut in_flight: InFlightGuard,
        upload: &mut Upload,
        now: Instant,
    ) -> Result<PendingResponse, Failure> {
        // Waiting for a pod or for a client's slow upload puts no load on the apiserver, so such a request stops
        // counting as load after `MAX_COUNTED_TIME`.
        let (handle, may_idle) =
            (in_flight.handle.clone(), !upload.is_empty() || call.info.kind != RequestKind::Plain);
        let at_backend = (call.info.kind == RequestKind::Plain)
            .then(|| call.client.handle.send_to(handle.backend.id, now));
        let BackendResponse { head, mut body } = tokio::select! {
            biased;
            answer = self.sender.send(&handle, call, request, upload) => answer?,
            never = stop_counting_later(&mut in_flight), if may_idle && call.info.kind != RequestKind::Watch => match never {},
        };
        if (head.status.is_server_error() || head.status == StatusCode::TOO_MANY_REQUESTS)
            && call.info.kind != RequestKind::Watch
        {
            handle.backend.errors.fetch_add(1, Relaxed);
        }
        self.namer.note_response(call, &head);
        let at_backend = at_backend.and_then(|request| request.answered(head.status));
        let mut buffered = BufferedResponse::new(&call.client.replay_quota);
        if rejection::may_be_rejection(head.status) || is_worth_buffering(call, &head) {
            let filled = in_flight
                .handle
                .unless_abandoned(
                    call.abandon_level(),
                    pin!(tokio::time::timeout(BUFFERING_TIMEOUT, buffered.fill(&mut body, upload))),
                )
                .await;
            if matches!(filled, None | Some(Ok(Err(_)))) {
                return Err(Failure::Lost);
            }
        }
        Ok(PendingResponse {
            head,
            rest: (!buffered.is_whole()).then_some(body),
            buffered,
            in_flight,
            at_backend,
        })
    }

    fn accept(&self, response: PendingResponse, attempts: &Attempts) -> PendingResponse {
        if !attempts.rejected_token.is_empty()
            && responses::shows_authentication(response.head.status, &response.head.headers)
        {
            self.report_disagreement(&attempts.rejected_token, &response.in_flight.handle.backend);
        }
        response
    }

    /// Returns the reason for a retry, if there is to be one.
    fn after_rejection(
        &self,
        call: &Call,
        reason: RetryReason,
        mut response: PendingResponse,
        attempts: &mut Attempts,
        started: Instant,
    ) -> Option<RetryReason> {
        let (backend, now) = (response.in_flight.handle.backend.clone(), Instant::now());
        response.in_flight.stop_counting();
        response.at_backend = None;
        attempts.retry.tried.push(backend.id);
        attempts.has_been_declined |= matches!(reason, RetryReason::MissingApi | RetryReason::Token(_));
        let (mut outcome, mut may_retry) = (Ok(response), true);
        match reason {
            // A 404 comes after authentication, so this backend has accepted the token.
            RetryReason::MissingApi => {
                self.report_disagreement(&std::mem::take(&mut attempts.rejected_token), &backend)
            }
            RetryReason::FrontProxy => {
                outcome = Err(Refusal::Unavailable(format!(
                    "{}: it rejects the gateway's credential",
                    backend.name
                )));
            }
            RetryReason::Token(token) => {
                let others = self.router.eligible(call).into_iter().map(|handle| handle.backend.id);
                let mut tokens = self.tokens.borrow_mut();
                attempts.retry.tried.extend(
                    others.filter(|other| tokens.status(token, *other, now) == TokenStatus::Rejected),
                );
                may_retry = tokens.may_retry_elsewhere(backend.id, now);
                attempts.rejected_token.push(backend);
            }
            RetryReason::ServerError => {
                attempts.server_errors = attempts.server_errors.saturating_add(1);
                may_retry = self.policy.borrow_mut().may_retry_error(read_key(call), now - started, now);
            }
            RetryReason::ShuttingDown
            | RetryReason::Throttled
            | RetryReason::Forbidden
            | RetryReason::Unreachable
            | RetryReason::Refused
            | RetryReason::Lost => {}
        }
        let status = |earlier: &Result<PendingResponse, Refusal>| {
            earlier.as_ref().ok().map(|response| response.head.status)
        };
        if attempts.outcome.as_deref().is_none_or(|earlier| reason.replaces(status(earlier))) {
            attempts.outcome = Some(Box::new(outcome));
        }
        may_retry.then_some(reason)
    }

    /// Returns the reason for a retry, if there is to be one.
    fn after_failure(
        &self,
        call: &Call,
        backend: BackendId,
        failure: Failure,
        attempts: &mut Attempts,
    ) -> Option<RetryReason> {
        let is_only_backend = self.router.eligible(call).len() == 1;
        let attempt =
            FailedAttempt { backend, failure, is_repeatable: call.is_repeatable(), is_only_backend };
        let decision = self.policy.borrow_mut().after_failure(&mut attempts.retry, attempt, Instant::now());
        if let Some(refusal) = decision.refusal {
            attempts.outcome = Some(Box::new(Err(refusal)));
        }
        decision.retry
    }

    fn report_disagreement(&self, rejected_by: &[Arc<Backend>], accepted_by: &Backend) {
        for backend in rejected_by {
            backend.metrics.token_disagreements.inc();
            if self.tokens.borrow_mut().record_disagreement(backend.id, Instant::now()) {
                tracing::warn!(
                    cluster = backend.cluster(),
                    backend = &*backend.name,
                    accepted_by = &*accepted_by.name,
                    "backend rejects a token that another accepts; compare their sa.key, sa.pub and authentication flags",
                );
            }
        }
    }
}

fn read_key(call: &Call) -> (SocketAddr, ResourceKey) {
    (call.client.address, ResourceKey::of(&call.info.resource().unwrap_or_default()))
}

async fn stop_counting_later(in_flight: &mut InFlightGuard) -> Infallible {
    tokio::time::sleep(MAX_COUNTED_TIME).await;
    in_flight.stop_counting();
    std::future::pending().await
}

/// A small response is buffered until it is complete, so that the request can be retried if the backend dies halfway
/// through.
fn is_worth_buffering(call: &Call, head: &response::Parts) -> bool {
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

const MAX_COUNTED_TIME: Duration = Duration::from_secs(1);
/// This is longer than it takes to detect a frozen backend. A response that takes longer is treated as a stream.
const BUFFERING_TIMEOUT: Duration = Duration::from_secs(5);
