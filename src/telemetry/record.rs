//! One request's entry in the metrics, its caller's account and the access log.

use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use http::{HeaderMap, Method, StatusCode, header};
use tokio::runtime::Handle;
use tokio::time::Instant;

use super::log::ACCESS;
use super::series::{Series, SeriesCache};
use crate::callers::{Account, Meter};
use crate::config::ClusterName;
use crate::kube::request_info::RequestInfo;
use crate::text::{MAX_FIELD_LENGTH, clip};

/// The record of one request. Its log line is written on drop, so that a cancelled request is logged too.
pub struct Record {
    series: Option<Rc<Series>>,
    line: Option<Box<AccessLine>>,
    /// It is boxed to keep an open watch's task small.
    pub meter: Box<Meter>,
}

/// One line of the access log. The query is left out, because it can hold an exec's command line or a secret meant for
/// a pod.
struct AccessLine {
    started: Instant,
    cluster: Option<ClusterName>,
    client: SocketAddr,
    agent: String,
    method: Method,
    verb: &'static str,
    path: String,
    code: u16,
    backend: String,
    received: u64,
    sent: u64,
}

impl Record {
    pub fn new(account: Rc<Account>) -> Self {
        Self { series: None, line: None, meter: Box::new(Meter::new(account)) }
    }

    pub fn log_access(
        &mut self,
        cluster: Option<ClusterName>,
        client: SocketAddr,
        method: &Method,
        info: &RequestInfo,
        headers: &HeaderMap,
        started: Instant,
    ) {
        let agent = headers.get(header::USER_AGENT).map(|agent| String::from_utf8_lossy(agent.as_bytes()));
        let clipped = |text: &str| clip(text, MAX_FIELD_LENGTH).to_owned();
        self.line = Some(Box::new(AccessLine {
            started,
            cluster,
            client,
            agent: clipped(&agent.unwrap_or_default()),
            method: method.clone(),
            verb: info.verb.as_str(),
            path: clipped(info.path()),
            code: 0,
            backend: String::new(),
            received: 0,
            sent: 0,
        }));
    }

    /// Counts the response and its latency. `cache` belongs to the backend that has answered.
    pub fn answered(
        &mut self,
        cache: &SeriesCache,
        info: &RequestInfo,
        status: StatusCode,
        latency: Duration,
    ) {
        let series = self.series.insert(cache.get(info, status));
        series.requests.inc();
        self.meter.answered(&series.operation, status);
        series.latency.observe(latency.as_secs_f64());
        if let Some(line) = &mut self.line {
            (line.code, line.backend) = (status.as_u16(), cache.backend().to_owned());
        }
    }

    /// Counts a watch's further bytes towards the backend that it has moved to.
    pub fn moved(&mut self, cache: &SeriesCache, info: &RequestInfo) {
        self.meter.moved(&self.series.insert(cache.get(info, StatusCode::OK)).operation);
    }

    pub fn received(&mut self, bytes: u64) {
        if bytes == 0 {
            return;
        }
        self.meter.received(bytes);
        self.series.iter().for_each(|series| series.request_bytes.inc_by(bytes));
        self.line.iter_mut().for_each(|line| line.received += bytes);
    }

    pub fn sent(&mut self, bytes: u64) {
        self.meter.sent(bytes);
        self.series.iter().for_each(|series| series.response_bytes.inc_by(bytes));
        self.line.iter_mut().for_each(|line| line.sent += bytes);
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let Some(line) = self.line.take() else { return };
        let (principal, took) = (self.meter.account().principal().clone(), line.started.elapsed());
        match Handle::try_current() {
            // A token's first request can end before the lookup of its user does.
            Ok(runtime) if principal.is_being_looked_up() => drop(runtime.spawn(async move {
                principal.settled().await;
                line.write(principal.name(), took);
            })),
            _ => line.write(principal.name(), took),
        }
    }
}

impl AccessLine {
    fn write(&self, user: &str, took: Duration) {
        tracing::info!(
            target: ACCESS,
            cluster = self.cluster.as_ref().map(ClusterName::as_str),
            client = %self.client,
            user = clip(user, MAX_FIELD_LENGTH),
            method = self.method.as_str(),
            verb = self.verb,
            path = self.path.as_str(),
            code = self.code,
            backend = self.backend.as_str(),
            seconds = took.as_micros() as f64 / 1e6,
            received = self.received,
            sent = self.sent,
            agent = self.agent.as_str(),
            "request",
        );
    }
}
