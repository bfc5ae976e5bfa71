//! One request's entry in the metrics and the access log.

use std::net::SocketAddr;
use std::rc::Rc;

use http::{HeaderMap, Method, StatusCode, header};
use tokio::time::Instant;

use super::log::ACCESS;
use super::series::{Series, SeriesCache};
use crate::kube::request_info::RequestInfo;
use crate::text::{MAX_FIELD_LENGTH, clip};

/// The record of one request. Its log line is written on drop, so that a cancelled request is logged too.
pub struct Record {
    started: Instant,
    series: Option<Rc<Series>>,
    line: Option<Box<AccessLine>>,
}

/// One line of the access log. The query is left out, because it can hold an exec's command line or a secret meant for
/// a pod.
struct AccessLine {
    client: SocketAddr,
    user: String,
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
    pub fn start(now: Instant) -> Self {
        Self { started: now, series: None, line: None }
    }

    pub fn log_access(
        &mut self,
        client: SocketAddr,
        user: &str,
        method: &Method,
        info: &RequestInfo,
        headers: &HeaderMap,
    ) {
        let agent = headers.get(header::USER_AGENT).map(|agent| String::from_utf8_lossy(agent.as_bytes()));
        let clipped = |text: &str| clip(text, MAX_FIELD_LENGTH).to_owned();
        self.line = Some(Box::new(AccessLine {
            client,
            user: clipped(user),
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
    pub fn answered(&mut self, cache: &SeriesCache, info: &RequestInfo, status: StatusCode) {
        let series = self.series.insert(cache.get(info, status));
        series.requests.inc();
        series.latency.observe(self.started.elapsed().as_secs_f64());
        if let Some(line) = &mut self.line {
            (line.code, line.backend) = (status.as_u16(), cache.backend().to_owned());
        }
    }

    /// Counts a watch's further bytes towards the backend that it has moved to.
    pub fn moved(&mut self, cache: &SeriesCache, info: &RequestInfo) {
        self.series = Some(cache.get(info, StatusCode::OK));
    }

    pub fn received(&mut self, bytes: u64) {
        self.series.iter().filter(|_| bytes > 0).for_each(|series| series.request_bytes.inc_by(bytes));
        self.line.iter_mut().for_each(|line| line.received += bytes);
    }

    pub fn sent(&mut self, bytes: u64) {
        self.series.iter().for_each(|series| series.response_bytes.inc_by(bytes));
        self.line.iter_mut().for_each(|line| line.sent += bytes);
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let Some(line) = &self.line else { return };
        tracing::info!(
            target: ACCESS,
            client = %line.client,
            user = line.user.as_str(),
            method = line.method.as_str(),
            verb = line.verb,
            path = line.path.as_str(),
            code = line.code,
            backend = line.backend.as_str(),
            seconds = self.started.elapsed().as_micros() as f64 / 1e6,
            received = line.received,
            sent = line.sent,
            agent = line.agent.as_str(),
            "request",
        );
    }
}
