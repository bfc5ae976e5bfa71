//! Checks that a backend trusts the gateway's identity headers, before any client's request depends on that.
//!
//! Without this check, a front-proxy certificate from the wrong CA would make every request run as the gateway itself.
//! An expired one would give every user a 401 while `/readyz` still returned 200.

use std::time::Duration;

use http::{Method, StatusCode};

use super::asserted_user;
use super::assertion::{AssertionMethod, IdentityHeaders};
use super::probe_connection::{AUTHENTICATION_CONFIG_MAP, CheckError, ProbeConnection, probe_request};
use super::strip::StripList;
use super::user::User;
use crate::clock::within;
use crate::config::Identity;
use crate::kube::objects::ConfigMap;
use crate::kube::version::Release;

/// The result of a successful front-proxy check.
pub struct PassedCheck {
    pub identity_headers: IdentityHeaders,
    pub release: Option<Release>,
    /// Whether the check has also learned the backend's release and the header names that it trusts. A new cluster has
    /// not published those names yet.
    pub is_complete: bool,
    /// Whether the gateway can make its own calls as a member of `system:masters`. An impersonator's role may forbid it.
    pub may_act_as_admin: bool,
}

/// Runs the front-proxy check. `earlier` is the last successful check of the same apiserver process. The release and
/// header names learned then are kept, and updated with what the backend reports now.
pub async fn check_front_proxy<C: ProbeConnection>(
    connect: impl AsyncFn() -> Result<C, CheckError>,
    identity: &Identity,
    method: &AssertionMethod,
    earlier: Option<&PassedCheck>,
) -> Result<PassedCheck, CheckError> {
    let known = earlier.map(|check| check.identity_headers.strip_list().clone()).unwrap_or_default();
    let mut strip = known.with_configured(identity);
    let mut release = earlier.and_then(|check| check.release);
    let identity_headers = IdentityHeaders::new(identity, method, None, StripList::default());
    let confirmed = within(CHECK_TIMEOUT, asserted_user::confirm(&identity_headers, connect)).await;
    let connection = confirmed.ok_or_else(|| CheckError::Unanswered("it does not answer".into()))??;

    let mut may_act_as_admin = earlier.is_none_or(|check| check.may_act_as_admin);
    let impersonates = identity_headers.impersonates();
    let read = |user, path| identity_headers.assert(&user, probe_request(Method::GET, path)).into_request();
    let details = async {
        let user = if impersonates { User::gateway() } else { User::gateway_as_admin() };
        let (connection, version) = connection.send(read(user, "/version"), "").await?;
        release = Release::from_version_info(version.body()).or(release);
        let (_, names) =
            connection.send(read(User::gateway_as_admin(), AUTHENTICATION_CONFIG_MAP), "").await?;
        if impersonates {
            may_act_as_admin = names.status() != StatusCode::FORBIDDEN;
            return Ok(true);
        }
        learn_names(names.status(), names.body(), &mut strip)
    };
    // Security does not depend on the release or the published header names. Clients are waiting during the first
    // check, so these two reads then get a short timeout.
    let limit = if earlier.is_some() { CHECK_TIMEOUT } else { FIRST_DETAILS_TIMEOUT };
    let is_complete = match within(limit, details).await {
        Some(Err(rejected @ CheckError::Rejected(_))) => return Err(rejected),
        Some(Ok(has_names)) => has_names && release.is_some(),
        Some(Err(_)) | None => false,
    };
    let identity_headers = IdentityHeaders::new(identity, method, release, strip);
    Ok(PassedCheck { identity_headers, release, is_complete, may_act_as_admin })
}

/// Adds to `strip` every header that the backend's `--requestheader-*` flags trust. Returns false if the cluster has
/// published none.
fn learn_names(status: StatusCode, body: &[u8], strip: &mut StripList) -> Result<bool, CheckError> {
    let unreadable = || {
        CheckError::Inconclusive(format!(
            "its list of trusted identity headers cannot be read (status {})",
            status.as_u16()
        ))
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
