//! Checks that a backend takes the gateway's word for who is calling, before any client depends on it.
//!
//! Unchecked, a certificate from the wrong CA would run every request as the gateway itself, an expired
//! one would give everyone 401 while `/readyz` stays 200, and a header that the backend trusts and the
//! gateway does not know would let any client choose its groups.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use serde_json::Value;
use tokio::time::sleep;

use super::Condition;
use super::line::{self, Line};
use crate::api::review;
use crate::api::version::Release;
use crate::backend::cluster::Board;
use crate::backend::{Backend, DialError, Member};
use crate::config;
use crate::identity::{Dialect, StripList, User};
use crate::tls::Pki;

/// Proof that a backend has passed. The front-proxy lane uses the keys in here, so a rotated
/// certificate carries no client's request before it has passed too.
pub struct Pass {
    pub dialect: Dialect,
    pub pki: Arc<Pki>,
    pub release: Option<Release>,
    /// False until a new cluster has published the headers that it trusts.
    pub(in crate::backend) knows_headers: bool,
}

pub enum Failed {
    /// The backend has said no.
    Rejected(String),
    /// It has not said; an earlier pass stands.
    Inconclusive(String),
}

pub async fn keep_vetting(board: Rc<Board>, backend: Arc<Backend>) {
    let mut complaint = None;
    while let Some(member) = board.member(&backend) {
        if member.condition != Condition::Ready && !member.usable {
            // A change of condition rings this.
            let _ = tokio::time::timeout(Duration::from_secs(1), backend.vet_now.notified()).await;
            continue;
        }
        let settled = renew(&board, &member, &mut complaint).await;
        // An apiserver publishes its header names a moment after it turns ready.
        let pause = match (settled, member.since.elapsed() < YOUNG) {
            (true, false) => Duration::from_secs(10),
            (false, true) => Duration::from_millis(250),
            _ => Duration::from_secs(1),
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
    // Names that were learned are not forgotten because someone has deleted the ConfigMap.
    let known = member.pass.as_ref().map(|pass| pass.dialect.strip_list().clone()).unwrap_or_default();
    let mut outcome = vet(backend, &config.identity, &pki, &known).await;
    let complaint =
        outcome.as_ref().err().map(|(Failed::Rejected(why) | Failed::Inconclusive(why))| why.clone());
    if let (Err(Failed::Rejected(_)), Ok(earlier)) = (&outcome, &member.pass)
        && earlier.pki.backend_fingerprint != pki.backend_fingerprint
    {
        // A bad rotation need not be an outage while the certificate before it still works.
        outcome = vet(backend, &config.identity, &earlier.pki, &known).await;
    }
    let settled = outcome.as_ref().is_ok_and(|pass| pass.knows_headers);
    let open = board.amend(backend, |current| {
        // The answer may have come from a process that has since been replaced.
        if Arc::ptr_eq(&current.caches, &member.caches) {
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

fn record(pass: &mut Result<Arc<Pass>, Arc<str>>, outcome: Result<Pass, Failed>) {
    let unchanged = |a: &Pass, b: &Pass| {
        (&a.dialect, a.release, a.knows_headers, &a.pki.backend_fingerprint)
            == (&b.dialect, b.release, b.knows_headers, &b.pki.backend_fingerprint)
    };
    *pass = match (outcome, &*pass) {
        (Ok(new), Ok(old)) if unchanged(&new, old) => return,
        (Err(Failed::Inconclusive(_)), Ok(_)) => return,
        (Ok(new), _) => Ok(Arc::new(new)),
        (Err(Failed::Rejected(why) | Failed::Inconclusive(why)), _) => Err(why.into()),
    };
}

pub async fn vet(
    backend: &Backend,
    identity: &config::Identity,
    pki: &Arc<Pki>,
    known: &StripList,
) -> Result<Pass, Failed> {
    let checks = async {
        let mut line = Line::open(backend, pki.front_proxy.http1.clone()).await?;
        let mut strip = known.clone().with_configured(identity);
        let dialect = Dialect::new(identity, None, strip.clone());
        let mut call = async |user: User, method, target, body| {
            line.call(
                dialect
                    .assert(&user, Line::request(backend, method, http::Uri::from_static(target)))
                    .into_request(),
                body,
            )
            .await
        };

        let review = call(User::gateway(), Method::POST, review::PATH, review::BODY).await?;
        check_review(review.status(), review.body())?;
        let names = call(User::gateway_as_admin(), Method::GET, NAMES_PATH, "").await?;
        let knows_headers = learn_names(names.status(), names.body(), &mut strip)?;
        let version = call(User::gateway(), Method::GET, "/version", "").await?;
        if version.status() == StatusCode::TOO_MANY_REQUESTS || version.status().is_server_error() {
            return Err(Failed::Inconclusive(format!(
                "it answers /version with status {}",
                version.status().as_u16()
            )));
        }
        let release = Release::from_version_info(version.body());
        Ok(Pass { dialect: Dialect::new(identity, release, strip), pki: pki.clone(), release, knows_headers })
    };
    line::within(Duration::from_secs(5), checks).await.unwrap_or(Err(DialError::TimedOut.into()))
}

fn check_review(status: StatusCode, body: &[u8]) -> Result<(), Failed> {
    let user = review::user_info(body).unwrap_or_default();
    match (status, user["username"].as_str()) {
        (_, Some(User::GATEWAY_NAME)) if status.is_success() => Ok(()),
        (_, Some(user)) => Err(Failed::Rejected(format!(
            "it ignores the identity headers and takes the gateway for {user:?}; pki.frontProxyCert must come from \
             its --requestheader-client-ca-file, and identity.userHeader be among its --requestheader-username-headers"
        ))),
        (StatusCode::UNAUTHORIZED, _) => Err(Failed::Rejected(
            "it rejects the front-proxy certificate; check its expiry, that it comes from the apiserver's \
             --requestheader-client-ca-file, and the apiserver's --requestheader-allowed-names and -username-headers"
                .into(),
        )),
        (StatusCode::FORBIDDEN, _) => Err(Failed::Rejected(
            "it forbids a SelfSubjectReview, which the system:basic-user role allows any known user".into(),
        )),
        _ => Err(Failed::Inconclusive(format!("it answers a SelfSubjectReview with status {}", status.as_u16()))),
    }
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

impl From<DialError> for Failed {
    fn from(error: DialError) -> Self {
        Self::Inconclusive(error.to_string())
    }
}

/// Where apiservers publish the CAs and the headers that they trust.
pub const NAMES_PATH: &str = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";

/// For this long after a change of condition, the check is repeated every second.
pub const YOUNG: Duration = Duration::from_secs(10);
/// Bounds the checks that a stream of 401s from a pod can cause.
const SHORTEST_GAP: Duration = Duration::from_millis(100);
