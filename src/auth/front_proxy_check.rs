//! Checks that a backend takes the gateway's word for who is calling, before any client depends on it.
//!
//! Unchecked, a certificate from the wrong CA would run every request as the gateway itself, and an expired
//! one would give everyone 401 while `/readyz` stays 200.

use std::time::Duration;

use http::{Method, StatusCode};

use super::asserted_user;
use super::assertion::IdentityHeaders;
use super::probe_connection::{AUTHENTICATION_CONFIG_MAP, CheckError, ProbeConnection, probe_request};
use super::strip::StripList;
use super::user::User;
use crate::clock::within;
use crate::config::Identity;
use crate::kube::objects::ConfigMap;
use crate::kube::version::Release;

/// What a check has learned about a backend that believes the gateway's identity headers.
pub struct PassedCheck {
    pub identity_headers: IdentityHeaders,
    pub release: Option<Release>,
    /// Whether the backend has also told its release and the headers that it trusts. A new cluster has not
    /// published those yet.
    pub is_complete: bool,
}

/// `earlier` is the last passed check of the same process. What it learned is kept unless the backend says otherwise.
pub async fn check_front_proxy<C: ProbeConnection>(
    connect: impl AsyncFn() -> Result<C, CheckError>,
    identity: &Identity,
    earlier: Option<&PassedCheck>,
) -> Result<PassedCheck, CheckError> {
    let known = earlier.map(|check| check.identity_headers.strip_list().clone()).unwrap_or_default();
    let mut strip = known.with_configured(identity);
    let mut release = earlier.and_then(|check| check.release);
    let identity_headers = IdentityHeaders::new(identity, None, StripList::default());
    let confirmed = within(CHECK_TIMEOUT, asserted_user::confirm(&identity_headers, connect)).await;
    let connection = confirmed.ok_or_else(|| CheckError::Unanswered("it does not answer".into()))??;

    let read = |path| {
        identity_headers.assert(&User::gateway_as_admin(), probe_request(Method::GET, path)).into_request()
    };
    let details = async {
        let (connection, version) = connection.ask(read("/version"), "").await?;
        release = Release::from_version_info(version.body()).or(release);
        let (_, names) = connection.ask(read(AUTHENTICATION_CONFIG_MAP), "").await?;
        learn_names(names.status(), names.body(), &mut strip)
    };
    // Nobody's safety depends on the details, so they get little time while clients wait for the first check.
    let limit = if earlier.is_some() { CHECK_TIMEOUT } else { FIRST_DETAILS_TIMEOUT };
    let is_complete = match within(limit, details).await {
        Some(Err(rejected @ CheckError::Rejected(_))) => return Err(rejected),
        Some(Ok(has_names)) => has_names && release.is_some(),
        Some(Err(_)) | None => false,
    };
    Ok(PassedCheck { identity_headers: IdentityHeaders::new(identity, release, strip), release, is_complete })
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
    let config_map: ConfigMap = serde_json::from_slice(body).map_err(|_| unreadable())?;
    let list = |key: &str| match config_map.data.get(&format!("requestheader-{key}")).map(String::as_str) {
        None | Some("" | "null") => Ok(Vec::new()),
        Some(list) => serde_json::from_str::<Vec<String>>(list).map_err(|_| unreadable()),
    };
    let names = [list("username-headers")?, list("group-headers")?, list("uid-headers")?].concat();
    strip.add(names.iter().map(String::as_str), list("extra-headers-prefix")?.iter().map(String::as_str));
    Ok(!names.is_empty())
}

/// Priority and Fairness can queue a call for 15 s.
const CHECK_TIMEOUT: Duration = Duration::from_secs(20);

const FIRST_DETAILS_TIMEOUT: Duration = Duration::from_secs(2);
