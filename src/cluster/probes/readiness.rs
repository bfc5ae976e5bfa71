//! Polls a backend's `/readyz` for as long as the backend is configured.

use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderName, Method, Response, StatusCode, Uri};
use tokio::time::{Instant, sleep};

use crate::auth::{IdentityHeaders, StripList, User};
use crate::clock::within;
use crate::cluster::backend::Backend;
use crate::cluster::condition::Condition;
use crate::cluster::control_connection::ControlConnection;
use crate::cluster::dial::DialError;
use crate::cluster::eligibility::MAX_EARLY_START;
use crate::cluster::publisher::SnapshotPublisher;
use crate::config::ClusterConfig;
use crate::kube::responses;
use crate::tls::Pki;

pub async fn keep_checking_readiness(publisher: Rc<SnapshotPublisher>, backend: Arc<Backend>) {
    let mut prober =
        Prober { backend: &backend, connection: None, anonymous: false, retries: 0, retried_at: None };
    let mut findings = Findings {
        publisher: &publisher,
        backend: &backend,
        condition: Condition::Unknown,
        passes: 0,
        forbidden_since: None,
    };
    loop {
        let (config, pki) = publisher.settings();
        prober.retries = if publisher.draft.borrow().backends.len() == 1 { LONE_BACKEND_RETRIES } else { 0 };
        // A probe's state is boxed, because an idle cluster's task is asleep nearly all the time.
        Box::pin(probe(&mut prober, &mut findings, &config, &pki)).await;

        let (is_idle, interval) =
            (publisher.draft.borrow().is_idle, publisher.draft.borrow().pace(config.health.interval));
        let interval = match (findings.condition == Condition::Ready, is_idle) {
            (true, _) => interval,
            (false, false) => interval.min(NOT_READY_INTERVAL),
            (false, true) => interval.min(IDLE_NOT_READY_INTERVAL),
        };
        let since_epoch =
            publisher.epoch.elapsed() + if is_idle { publisher.idle_phase } else { Duration::ZERO };
        let into_interval = Duration::from_nanos((since_epoch.as_nanos() % interval.as_nanos()) as u64);
        tokio::select! {
            () = sleep(interval - into_interval) => {}
            () = async { sleep(MIN_GAP).await; prober.probe_needed().await } => {}
        }
    }
}

/// `/readyz` runs its checks one after another, so a failing one can take many seconds. A late answer is still
/// awaited, because only that tells a failing backend from a busy one.
async fn probe(prober: &mut Prober<'_>, findings: &mut Findings<'_>, config: &ClusterConfig, pki: &Arc<Pki>) {
    let (mut limit, mut sent) = (config.health.timeout, Instant::now());
    if findings.condition == Condition::Ready {
        if let Some(answer) = within(limit, prober.ask(config, pki)).await {
            return findings.record(answer, sent, Timing::InTime).await;
        }
        // The probe's own connection may be all that has failed, so a new one gets a short chance.
        (limit, sent) = (limit / 5, Instant::now());
    }
    let mut asking = pin!(prober.ask(config, pki));
    if let Some(answer) = within(limit, &mut asking).await {
        return findings.record(answer, sent, Timing::InTime).await;
    }
    if matches!(findings.condition, Condition::Ready | Condition::Unknown) {
        findings.enter(Condition::Slow).await;
    }
    match within(MAX_WAIT, asking).await {
        Some(answer) => findings.record(answer, sent, Timing::Late).await,
        None => findings.enter(Condition::NotReady("it gives no answer".into())).await,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Timing {
    InTime,
    Late,
}

/// Turns the results of one backend's probes into its `Condition`, and publishes that.
struct Findings<'a> {
    publisher: &'a SnapshotPublisher,
    backend: &'a Backend,
    condition: Condition,
    /// The number of consecutive probes that have passed in time.
    passes: u32,
    /// Since when every probe has got 403.
    forbidden_since: Option<Instant>,
}

impl Findings<'_> {
    async fn record(&mut self, answer: Result<Response<Bytes>, DialError>, sent: Instant, timing: Timing) {
        let is_forbidden = answer.as_ref().is_ok_and(|answer| answer.status() == StatusCode::FORBIDDEN);
        self.forbidden_since = is_forbidden.then(|| self.forbidden_since.unwrap_or(sent));
        let answer = match answer {
            Ok(answer) => answer,
            Err(DialError::Local(_)) => return,
            Err(error) => {
                let answering_since =
                    self.publisher.update_backend(self.backend, |state| state.evidence.answering_since);
                return self
                    .enter(Condition::from_dial_error(error, answering_since.flatten() > Some(sent)))
                    .await;
            }
        };
        let hides_readiness = self.publisher.settings().1.assertion_method.is_none()
            && is_lasting_refusal(
                answer.status(),
                self.forbidden_since.filter(|_| !self.has_open_peer()),
                sent,
            );
        let found = if hides_readiness {
            Condition::Ready
        } else {
            Condition::from_readyz(answer.status(), answer.body())
        };
        let marks_flow_control = responses::passed_flow_control(answer.headers());
        self.backend.heartbeat.note_received();
        self.backend.timing.figures().new_probe = (found == Condition::Ready).then(|| sent.elapsed());
        self.publisher.update_backend(self.backend, |state| {
            state.evidence.silent_since = None;
            state.hides_readiness = hides_readiness;
            if found == Condition::Ready {
                state.evidence.passed_at = Some(sent);
            }
            if found == Condition::Ready || marks_flow_control {
                state.marks_flow_control = marks_flow_control;
            }
        });
        self.enter(if found == Condition::Ready && timing == Timing::Late { Condition::Slow } else { found })
            .await;
    }

    /// Whether another backend answers anonymous probes. A 403 then shows a slow start, because all have the same RBAC.
    fn has_open_peer(&self) -> bool {
        let draft = self.publisher.draft.borrow();
        draft
            .backends
            .iter()
            .any(|peer| peer.backend.id != self.backend.id && peer.is_ready() && !peer.hides_readiness)
    }

    async fn enter(&mut self, found: Condition) {
        self.passes = if found == Condition::Ready { self.passes.saturating_add(1) } else { 0 };
        if found != self.condition && (self.passes == 0 || self.passes >= self.condition.passes_needed()) {
            let backend = &*self.backend.name;
            match &found {
                Condition::Ready => {
                    tracing::info!(cluster = self.backend.cluster(), backend, "backend is ready")
                }
                _ => tracing::warn!(
                    cluster = self.backend.cluster(),
                    backend,
                    reason = found.to_string().as_str(),
                    "backend is not ready"
                ),
            }
            let found_at = Instant::now();
            if self.condition == Condition::Ready
                && !found.may_have_restarted()
                && found != Condition::Stopping
            {
                // This backend is ejected only after another one has passed a later probe. A healthy backend does so
                // during this sleep, so the workers see one change instead of two.
                self.publisher.probe_others(self.backend);
                sleep(3 * MIN_GAP).await;
            }
            self.publisher.update_backend(self.backend, |state| state.enter(found.clone(), found_at));
            self.backend.check_front_proxy_now.notify_one();
            self.condition = found;
        }
        self.publisher.publish();
    }
}

struct Prober<'a> {
    backend: &'a Backend,
    /// The open connection, and the keys that it was opened with.
    connection: Option<(ControlConnection, Arc<Pki>)>,
    /// Whether probes are sent anonymously. They normally name the gateway's user, which works even if anonymous
    /// authentication is off. A backend that rejects the front-proxy certificate can still serve token users, so the
    /// prober then tries without it.
    anonymous: bool,
    /// How often a failed probe is repeated at once, on a new connection.
    retries: u32,
    /// When the last probe began that has failed in spite of its repeats.
    retried_at: Option<Instant>,
}

impl Prober<'_> {
    async fn ask(&mut self, config: &ClusterConfig, pki: &Arc<Pki>) -> Result<Response<Bytes>, DialError> {
        let start = Instant::now();
        let mut answer = self.ask_once(config, pki).await;
        if self.retried_at.is_some_and(|at| start < at + 2 * RETRY_TIME) {
            return answer;
        }
        for _ in 0..self.retries {
            match &answer {
                Ok(response) if response.status().is_server_error() => self.connection = None,
                Err(DialError::Refused | DialError::Broken(_)) => {}
                _ => return answer,
            }
            if start.elapsed() < RETRY_TIME {
                answer = self.ask_once(config, pki).await;
            }
        }
        self.retried_at =
            (!answer.as_ref().is_ok_and(|answer| answer.status().is_success())).then_some(start);
        answer
    }

    async fn ask_once(
        &mut self,
        config: &ClusterConfig,
        pki: &Arc<Pki>,
    ) -> Result<Response<Bytes>, DialError> {
        let answer = self.ask_as(&User::gateway(), config, pki).await?;
        if !is_refusal(&answer) || pki.assertion_method.is_none() {
            return Ok(answer);
        }
        if answer.status() == StatusCode::FORBIDDEN && !self.anonymous && config.health.compare {
            // Until a starting apiserver has loaded RBAC, only system:masters may see which of its checks fail.
            let answer = self.ask_as(&User::gateway_as_admin(), config, pki).await?;
            if !is_refusal(&answer) {
                return Ok(answer);
            }
        }
        (self.connection, self.anonymous) = (None, !self.anonymous);
        self.ask_as(&User::gateway(), config, pki).await
    }

    /// Sends one probe, in which `user` is named unless probes are anonymous. The connection is stored again only after a complete response, so a timeout closes it.
    async fn ask_as(
        &mut self,
        user: &User,
        config: &ClusterConfig,
        pki: &Arc<Pki>,
    ) -> Result<Response<Bytes>, DialError> {
        let request = || {
            // Excluding the `etcd` check makes the probe detect a lost etcd in 2 s, through `etcd-readiness`. With both
            // checks it would take 4 s.
            let mut request = ControlConnection::request(
                self.backend,
                Method::GET,
                Uri::from_static("/readyz?exclude=etcd"),
            );
            request.headers_mut().insert(PROBE_HEADER, 1.into());
            let Some(method) = pki.assertion_method.as_ref().filter(|_| !self.anonymous) else {
                return request;
            };
            let identity_headers = IdentityHeaders::new(&config.identity, method, None, StripList::default());
            identity_headers.assert(user, request).into_request()
        };
        if let Some((mut connection, keys)) = self.connection.take()
            && keys.backend_fingerprint == pki.backend_fingerprint
            && let Ok(answer) = connection.call(request(), "").await
        {
            self.connection = Some((connection, keys));
            return Ok(answer);
        }
        let tls =
            if self.anonymous { &pki.without_certificate } else { pki.front_proxy(&self.backend.config) };
        let mut connection =
            ControlConnection::open(self.backend, tls.http1.clone(), config.timeouts.dial).await?;
        let answer = connection.call(request(), "").await?;
        self.connection = Some((connection, pki.clone()));
        // A new connection may have reached a different apiserver process.
        self.backend.check_front_proxy_now.notify_one();
        Ok(answer)
    }

    /// Waits until an early probe is needed, because one was requested or the connection has closed. With default
    /// flags, an apiserver that is shutting down never fails a probe. It just closes its connections.
    async fn probe_needed(&mut self) {
        let Some((connection, _)) = &mut self.connection else {
            return self.backend.probe_now.notified().await;
        };
        tokio::select! {
            () = connection.closed() => self.connection = None,
            () = self.backend.probe_now.notified() => {}
        }
    }
}

fn is_refusal(answer: &Response<Bytes>) -> bool {
    matches!(answer.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
}

/// Whether an anonymous probe's status shows that the backend will never answer one. A starting apiserver forbids
/// `/readyz` too, for a few seconds.
fn is_lasting_refusal(status: StatusCode, forbidden_since: Option<Instant>, now: Instant) -> bool {
    status == StatusCode::UNAUTHORIZED || forbidden_since.is_some_and(|since| now >= since + MAX_EARLY_START)
}

/// Marks a readiness probe. A gateway has the same certificate as an apiserver and would forward the probe, so it could
/// be mistaken for one. A gateway that sees this header responds with 508 instead.
pub const PROBE_HEADER: HeaderName = HeaderName::from_static("evenkeel-probe");

/// The probe interval while a backend is not ready. It is short, so that the backend is used again soon after it
/// recovers.
const NOT_READY_INTERVAL: Duration = Duration::from_millis(250);
/// The first client of an idle cluster must not be refused because its backends were down several seconds ago.
const IDLE_NOT_READY_INTERVAL: Duration = Duration::from_secs(1);
/// A cluster's only backend may be a load balancer, as a managed cluster's is. One apiserver's failure must not take all
/// the others behind that address out of use.
pub(super) const LONE_BACKEND_RETRIES: u32 = 3;
/// The repeats of one probe end after this time, and the next ones begin no sooner than twice that after their start.
const RETRY_TIME: Duration = Duration::from_secs(1);
/// The minimum time between probes. It limits the probes that a stream of GOAWAYs or errors can trigger.
const MIN_GAP: Duration = Duration::from_millis(50);
/// How long a late probe is awaited. A KMS plugin takes 3 s to fail its check, and each etcd takes 2 s.
const MAX_WAIT: Duration = Duration::from_secs(15);
