//! Asks the backend that is to get a request whether its caller may impersonate. No verdict is kept, so a revoked right
//! ends as soon as it would on a direct connection.

use bytes::Bytes;
use http::{Request, StatusCode, header};

use crate::auth::{AssertedRequest, IdentityHeaders, Impersonation, User};
use crate::cluster::{Abandon, DialError};
use crate::io::Upload;
use crate::kube::access_review;
use crate::upstream::{BackendHandle, Failure, Outbound, Traffic};

/// Writes into `request` the user that its `Impersonate-*` headers name, if `caller` may act as that user.
pub async fn assert_impersonated(
    handle: &BackendHandle,
    identity_headers: &IdentityHeaders,
    caller: &User,
    request: Request<()>,
) -> Result<AssertedRequest, Failure> {
    let Some(asked) = Impersonation::parse(request.headers())? else {
        return Ok(identity_headers.assert(caller, request));
    };
    let authorized =
        asked.authorize(caller, async |body| review(handle, identity_headers, body).await).await?;
    Ok(identity_headers.assert_impersonated(authorized, request))
}

/// The client's own request has not been sent yet, so every failure here allows a retry. Like that request, a review has no
/// deadline but the client's patience and the backend's health.
async fn review(
    handle: &BackendHandle,
    identity_headers: &IdentityHeaders,
    body: String,
) -> Result<Bytes, Failure> {
    let request = Request::post(format!("https://{}{}", handle.backend.name, access_review::PATH))
        .header(header::USER_AGENT, crate::USER_AGENT)
        .header(header::CONTENT_TYPE, "application/json")
        .body(())
        .map_err(|_| Failure::Malformed)?;
    let outbound = Outbound::FrontProxy(identity_headers.assert(&User::reviewer(), request));
    let exchange = async {
        let mut response =
            handle.send(outbound, Traffic::Short, &mut Upload::of(body), Abandon::Repeatable).await?;
        let body = response.body.read_limited().await.ok_or(Failure::Lost)?;
        match response.head.status {
            StatusCode::CREATED => Ok(body),
            status => Err(DialError::ReviewFailed(status).into()),
        }
    };
    let outcome = handle.unless_abandoned(Abandon::Repeatable, std::pin::pin!(exchange)).await;
    match outcome.unwrap_or(Err(DialError::TimedOut.into())) {
        Err(Failure::Lost) => Err(Failure::Refused),
        outcome => outcome,
    }
}
