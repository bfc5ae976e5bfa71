//! Asks a backend's `/readyz`, for as long as the backend is configured.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{HeaderName, Method, Response, StatusCode, Uri};
use tokio::time::sleep;

use super::Condition;
use super::line::{self, Line};
use crate::api::answer;
use crate::backend::cluster::Board;
use crate::backend::{Backend, DialError};
use crate::config::Config;
use crate::identity::{Dialect, StripList, User};
use crate::tls::Pki;

pub async fn keep_probing(board: Rc<Board>, backend: Arc<Backend>) {
    let mut prober = Prober { backend: &backend, line: None, anonymous: false };
    let (mut condition, mut passes) = (Condition::Unknown, 0);
    loop {
        let (config, pki) = board.settings();
        let found = match line::within(config.health.timeout, prober.ask(&config, &pki)).await {
            Some(Ok(answer)) => {
                if answer::passed_flow_control(answer.headers()) || answer.status().is_success() {
                    let marks = answer::passed_flow_control(answer.headers());
                    board.amend(&backend, |member| member.marks_flow_control = marks);
                }
                Condition::from_readyz(answer.status(), answer.body())
            }
            Some(Err(DialError::Local(_))) => condition.clone(),
            Some(Err(DialError::TimedOut)) | None => Condition::Unresponsive,
            Some(Err(error)) => Condition::Down(error),
        };
        passes = if found == Condition::Ready { passes + 1 } else { 0 };
        if found != condition && (passes == 0 || passes >= condition.passes_needed()) {
            change(&board, &backend, &condition, &found).await;
            condition = found;
        }
        board.publish();

        let interval = config.health.interval;
        let interval = if condition == Condition::Ready { interval } else { interval.min(WHILE_OUT) };
        let into_interval =
            Duration::from_nanos((board.epoch.elapsed().as_nanos() % interval.as_nanos()) as u64);
        tokio::select! {
            () = sleep(interval - into_interval) => {}
            () = async { sleep(SHORTEST_GAP).await; prober.alarm().await } => {}
        }
    }
}

async fn change(board: &Board, backend: &Backend, from: &Condition, to: &Condition) {
    board.amend(backend, |member| member.enter(to.clone(), Instant::now()));
    backend.vet_now.notify_one();
    if *to == Condition::Ready {
        return tracing::info!(backend = &*backend.name, "backend is ready");
    }
    tracing::warn!(backend = &*backend.name, reason = to.to_string().as_str(), "backend is not ready");
    if *from == Condition::Ready {
        backend.metrics.ejections.inc();
        if matches!(to, Condition::NotReady(_)) {
            sleep(COMMON_CAUSE).await;
        }
    }
}

struct Prober<'a> {
    backend: &'a Backend,
    /// With the keys that it was opened with.
    line: Option<(Line, Arc<Pki>)>,
    /// A probe names the gateway's user, which works where anonymous calls are off. If the backend
    /// rejects the front-proxy certificate, token users can still be served, so it tries without.
    anonymous: bool,
}

impl Prober<'_> {
    async fn ask(&mut self, config: &Config, pki: &Arc<Pki>) -> Result<Response<Bytes>, DialError> {
        let answer = self.ask_once(config, pki).await?;
        if !matches!(answer.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            return Ok(answer);
        }
        (self.line, self.anonymous) = (None, !self.anonymous);
        self.ask_once(config, pki).await
    }

    /// The line is put back only after a whole answer, so a timeout drops it.
    async fn ask_once(&mut self, config: &Config, pki: &Arc<Pki>) -> Result<Response<Bytes>, DialError> {
        let request = || {
            // Without the etcd check, a lost etcd fails `etcd-readiness` in 2 s; with it, in 4.
            let mut request =
                Line::request(self.backend, Method::GET, Uri::from_static("/readyz?exclude=etcd"));
            request.headers_mut().insert(PROBE_HEADER, 1.into());
            let dialect = Dialect::new(&config.identity, None, StripList::default());
            if self.anonymous { request } else { dialect.assert(&User::gateway(), request).into_request() }
        };
        if let Some((mut line, keys)) = self.line.take()
            && keys.backend_fingerprint == pki.backend_fingerprint
            && let Ok(answer) = line.call(request(), "").await
        {
            self.line = Some((line, keys));
            return Ok(answer);
        }
        let tls = if self.anonymous { &pki.plain } else { &pki.front_proxy };
        let mut line = Line::open(self.backend, tls.http1.clone()).await?;
        let answer = line.call(request(), "").await?;
        self.line = Some((line, pki.clone()));
        // Another process may be at the end of a new connection.
        self.backend.vet_now.notify_one();
        Ok(answer)
    }

    /// With default flags a stopping apiserver never fails a probe: it just closes its connections.
    async fn alarm(&mut self) {
        let Some((line, _)) = &mut self.line else { return self.backend.probe_now.notified().await };
        tokio::select! {
            () = line.closed() => self.line = None,
            () = self.backend.probe_now.notified() => {}
        }
    }
}

/// A gateway has the same certificate as an apiserver, and would pass a probe on. With this it says 508.
pub const PROBE_HEADER: HeaderName = HeaderName::from_static("evenkeel-probe");

/// Probes come faster while a backend is out, so that it is back soon after it is ready.
const WHILE_OUT: Duration = Duration::from_millis(250);
/// Bounds the probes that a stream of GOAWAYs or errors can cause.
const SHORTEST_GAP: Duration = Duration::from_millis(50);
/// When etcd fails, every probe does. This lets the others come in before anything is cut off.
const COMMON_CAUSE: Duration = Duration::from_millis(300);
