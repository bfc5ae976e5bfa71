//! Checks that a backend takes the gateway's word for who is calling, before any client depends on it.
//!
//! Unchecked, a certificate from the wrong CA would run every request as the gateway itself, and an expired
//! one would give everyone 401 while `/readyz` stays 200.

use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use serde_json::Value;

use super::asserted_user;
use super::assertion::IdentityHeaders;
use super::strip::StripList;
use super::user::User;
use crate::clock::within;
use crate::cluster::{Backend, ControlConnection, DialError};
use crate::config::Config;
use crate::kube::version::Release;
use crate::tls::Pki;

/// Proof that a backend has passed. The front-proxy lane uses the keys in here, so a rotated
/// certificate carries no client's request before it has passed too.
pub struct FrontProxyTrust {
    pub identity_headers: IdentityHeaders,
    pub pki: Arc<Pki>,
    pub release: Option<Release>,
    /// Whether the backend has also told its release and the headers that it trusts. A new cluster has not
    /// published those yet.
    pub is_complete: bool,
}

pub enum CheckError {
    /// The backend has said no.
    Rejected(String),
    /// Its answers do not say. An earlier pass stands.
    Inconclusive(String),
    /// It has given no answer. An earlier result of any kind stands.
    Unanswered(String),
}

/// `earlier` is the last pass of the same process. What that has learned is kept unless it is told anew.
pub async fn check_front_proxy(
    backend: &Backend,
    config: &Config,
    pki: &Arc<Pki>,
    earlier: Option<&FrontProxyTrust>,
) -> Result<FrontProxyTrust, CheckError> {
    let known = earlier.map(|trust| trust.identity_headers.strip_list().clone()).unwrap_or_default();
    let (mut strip, mut release) =
        (known.with_configured(&config.identity), earlier.and_then(|trust| trust.release));
    let identity_headers = IdentityHeaders::new(&config.identity, None, StripList::default());
    let connect =
        async || ControlConnection::open(backend, pki.front_proxy.http1.clone(), config.timeouts.dial).await;
    let confirmed = within(CHECK_TIMEOUT, asserted_user::confirm(backend, &identity_headers, connect)).await;
    let mut connection = confirmed.ok_or(DialError::TimedOut)??;

    let mut read = async |target| {
        let request = ControlConnection::request(backend, Method::GET, http::Uri::from_static(target));
        connection.call(identity_headers.assert(&User::gateway_as_admin(), request).into_request(), "").await
    };
    let details = async {
        release = Release::from_version_info(read("/version").await?.body()).or(release);
        let names = read(NAMES_PATH).await?;
        learn_names(names.status(), names.body(), &mut strip)
    };
    // Nobody's safety depends on the details, so they get little time while clients are waiting for a pass.
    let limit = if earlier.is_some() { CHECK_TIMEOUT } else { FIRST_DETAILS_TIMEOUT };
    let is_complete = match within(limit, details).await {
        Some(Err(rejected @ CheckError::Rejected(_))) => return Err(rejected),
        Some(Ok(has_names)) => has_names && release.is_some(),
        Some(Err(_)) | None => false,
    };
    Ok(FrontProxyTrust {
        identity_headers: IdentityHeaders::new(&config.identity, release, strip),
        pki: pki.clone(),
        release,
        is_complete,
    })
}

/// Adds every header that the backend's `--requestheader-*` flags trust. False if none are published.
fn learn_names(status: StatusCode, body: &[u8], strip: &mut StripList) -> Result<bool, CheckError> {
    let unreadable = || {
        CheckError::Inconclusive(format!("reading the names that it trusts gave status {}", status.as_u16()))
    };
    match status {
        StatusCode::OK => {}
        StatusCode::NOT_FOUND => return Ok(false),
        StatusCode::FORBIDDEN => {
            let why = "it ignores the gateway's groups; identity.groupHeader must be among its --requestheader-group-headers";
            return Err(CheckError::Rejected(why.into()));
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

impl CheckError {
    pub fn reason(&self) -> &str {
        let (Self::Rejected(why) | Self::Inconclusive(why) | Self::Unanswered(why)) = self;
        why
    }
}

impl From<DialError> for CheckError {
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
