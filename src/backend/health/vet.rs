//! Checks that a backend takes the gateway's word for who is calling, before any client depends on it.
//!
//! Unchecked, a certificate from the wrong CA would run every request as the gateway itself, and an expired
//! one would give everyone 401 while `/readyz` stays 200.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use serde_json::Value;
use tokio::time::sleep;

use super::line::{self, Line};
use super::{Condition, asserted_user};
use crate::api::version::Release;
use crate::backend::cluster::Board;
use crate::backend::{Backend, DialError, Member, NoPass};
use crate::config::Config;
use crate::identity::{Dialect, StripList, User};
use crate::tls::Pki;

/// Proof that a backend has passed. The front-proxy lane uses the keys in here, so a rotated
/// certificate carries no client's request before it has passed too.
pub struct Pass {
    pub dialect: Dialect,
    pub pki: Arc<Pki>,
    pub release: Option<Release>,
    /// Whether the backend has also told its release and the headers that it trusts. A new cluster has not
    /// published those yet.
    is_complete: bool,
}

pub enum Failed {
    /// The backend has said no.
    Rejected(String),
    /// Its answers do not say. An earlier pass stands.
    Inconclusive(String),
    /// It has given no answer. An earlier result of any kind stands.
    Unanswered(String),
}

pub async fn keep_vetting(board: Rc<Board>, backend: Arc<Backend>) {
    let mut complaint = None;
    while let Some(member) = board.member(&backend) {
        if member.condition.may_hide_a_restart() && !member.usable {
            // A change of condition rings this.
            let _ = tokio::time::timeout(Duration::from_secs(1), backend.vet_now.notified()).await;
            continue;
        }
        let settled = renew(&board, &member, &mut complaint).await;
        let is_new = member.condition == Condition::Unknown || member.since.elapsed() < YOUNG;
        let pause = match (settled, is_new) {
            (true, _) => Duration::from_secs(10),
            (false, true) => Duration::from_millis(250),
            (false, false) => Duration::from_secs(1),
        };
        sleep(SHORTEST_GAP).await;
        tokio::select! {
            () = sleep(pause) => {}
            () = backend.vet_now.notified() => {}
        }
    }
}

/// Returns whether there is nothing left to wait for.
async fn renew(board: &Board, member: &Member, last_complaint: &mut Option<String>) -> bool {
    let (backend, (config, pki)) = (&member.backend, board.settings());
    let mut outcome = vet(backend, &config, &pki, member.pass.as_deref().ok()).await;
    let complaint = outcome.as_ref().err().map(|failed| failed.reason().to_owned());
    if let (Err(Failed::Rejected(_)), Ok(earlier)) = (&outcome, &member.pass)
        && earlier.pki.backend_fingerprint != pki.backend_fingerprint
    {
        // A bad rotation need not be an outage while the certificate before it still works.
        outcome = vet(backend, &config, &earlier.pki, Some(earlier)).await;
    }
    let settled = outcome.as_ref().is_ok_and(|pass| pass.is_complete);
    let open = board.amend(backend, |current| {
        // The answer may have come from a process that has since been replaced.
        if current.restarts == member.restarts {
            record(&mut current.pass, outcome);
        }
        current.pass.is_ok()
    });
    board.publish();
    backend.vetted.send_replace(open == Some(true));

    // A backend that has gone out in the meantime has been reported already.
    if complaint != *last_complaint && board.member(backend).is_some_and(|member| member.usable) {
        let backend = &*backend.name;
        match (complaint.as_deref(), open) {
            (None, _) => tracing::info!(backend, "backend accepts the front-proxy certificate"),
            (Some(reason), Some(true)) => {
                tracing::warn!(backend, reason, "front-proxy check failed; the last good one stands")
            }
            (Some(reason), _) => {
                tracing::error!(backend, reason, "backend cannot serve users with certificates")
            }
        }
        *last_complaint = complaint;
    }
    settled
}

fn record(pass: &mut Result<Arc<Pass>, NoPass>, outcome: Result<Pass, Failed>) {
    let unchanged = |a: &Pass, b: &Pass| {
        (&a.dialect, a.release, &a.pki.backend_fingerprint)
            == (&b.dialect, b.release, &b.pki.backend_fingerprint)
    };
    *pass = match (outcome, &*pass) {
        (Ok(new), Ok(old)) if unchanged(&new, old) => return,
        (Err(Failed::Unanswered(_)), _) | (Err(Failed::Inconclusive(_)), Ok(_)) => return,
        (Ok(new), _) => Ok(Arc::new(new)),
        (Err(Failed::Rejected(why) | Failed::Inconclusive(why)), _) => Err(NoPass::Refused(why.into())),
    };
}

/// `earlier` is the last pass of the same process. What that has learned is kept unless it is told anew.
pub async fn vet(
    backend: &Backend,
    config: &Config,
    pki: &Arc<Pki>,
    earlier: Option<&Pass>,
) -> Result<Pass, Failed> {
    let known = earlier.map(|pass| pass.dialect.strip_list().clone()).unwrap_or_default();
    let (mut strip, mut release) =
        (known.with_configured(&config.identity), earlier.and_then(|pass| pass.release));
    let dialect = Dialect::new(&config.identity, None, StripList::default());
    let connect = async || Line::open(backend, pki.front_proxy.http1.clone(), config.timeouts.dial).await;
    let confirmed = line::within(CHECK_TIMEOUT, asserted_user::confirm(backend, &dialect, connect)).await;
    let mut line = confirmed.ok_or(DialError::TimedOut)??;

    let mut read = async |target| {
        let request = Line::request(backend, Method::GET, http::Uri::from_static(target));
        line.call(dialect.assert(&User::gateway_as_admin(), request).into_request(), "").await
    };
    let details = async {
        release = Release::from_version_info(read("/version").await?.body()).or(release);
        let names = read(NAMES_PATH).await?;
        learn_names(names.status(), names.body(), &mut strip)
    };
    // Nobody's safety depends on the details, so they get little time while clients are waiting for a pass.
    let limit = if earlier.is_some() { CHECK_TIMEOUT } else { FIRST_DETAILS_TIMEOUT };
    let is_complete = match line::within(limit, details).await {
        Some(Err(rejected @ Failed::Rejected(_))) => return Err(rejected),
        Some(Ok(has_names)) => has_names && release.is_some(),
        Some(Err(_)) | None => false,
    };
    Ok(Pass {
        dialect: Dialect::new(&config.identity, release, strip),
        pki: pki.clone(),
        release,
        is_complete,
    })
}

/// Adds every header that the backend's `--requestheader-*` flags trust. False if none are published.
fn learn_names(status: StatusCode, body: &[u8], strip: &mut StripList) -> Result<bool, Failed> {
    let unreadable =
        || Failed::Inconclusive(format!("reading the names that it trusts gave status {}", status.as_u16()));
    match status {
        StatusCode::OK => {}
        StatusCode::NOT_FOUND => return Ok(false),
        StatusCode::FORBIDDEN => {
            let why = "it ignores the gateway's groups; identity.groupHeader must be among its --requestheader-group-headers";
            return Err(Failed::Rejected(why.into()));
        }
        _ => return Err(unreadable()),
    }
    let config_map: Value = serde_json::from_slice(body).map_err(|_| unreadable())?;
    let list = |key: &str| match config_map["data"][format!("requestheader-{key}")].as_str() {
        None | Some("" | "null") => Ok(Vec::new()),
        Some(list) => serde_json::from_str::<Vec<String>>(list).map_err(|_| unreadable()),
    };
    let names = [list("username-headers")?, list("group-headers")?, list("uid-headers")?].concat();
    strip.add(names.iter().map(String::as_str), list("extra-headers-prefix")?.iter().map(String::as_str));
    Ok(!names.is_empty())
}

impl Failed {
    pub fn reason(&self) -> &str {
        let (Self::Rejected(why) | Self::Inconclusive(why) | Self::Unanswered(why)) = self;
        why
    }
}

impl From<DialError> for Failed {
    fn from(error: DialError) -> Self {
        Self::Unanswered(error.to_string())
    }
}

/// Where apiservers publish the CAs and the headers that they trust. Version 0 is read from the watch cache,
/// and needs no etcd.
pub const NAMES_PATH: &str =
    "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication?resourceVersion=0";

/// Priority and Fairness can queue a call for 15 s.
const CHECK_TIMEOUT: Duration = Duration::from_secs(20);
const FIRST_DETAILS_TIMEOUT: Duration = Duration::from_secs(2);
/// For this long after a change of condition, a check that is not settled is repeated sooner.
const YOUNG: Duration = Duration::from_secs(10);
/// Bounds the checks that a stream of 401s from a pod can cause.
const SHORTEST_GAP: Duration = Duration::from_millis(100);
