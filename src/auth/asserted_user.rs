//! Asks a backend which user it authenticates the gateway's requests as.
//!
//! The answer must not depend on admission, on etcd or on a free seat in Priority and Fairness. Otherwise a fault in
//! one of those would lock out every user with a certificate. No single call is independent of all three and of the
//! authorizer too, so the gateway tries several calls. The first response that names a user decides.

use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::{HeaderValue, Method, Request, Response, StatusCode};

use super::assertion::IdentityHeaders;
use super::probe_connection::{AUTHENTICATION_CONFIG_MAP, CheckError, ProbeConnection, probe_request};
use super::user::User;
use crate::kube::review;
use crate::kube::status::Status;

/// A call whose response contains the name of the authenticated user.
#[derive(Clone, Copy, Debug)]
enum Question {
    /// A read that the gateway's user is not allowed to make. The 403 names the user, and a read skips admission. It
    /// does need a seat in Priority and Fairness.
    ForbiddenRead,
    /// An impersonation that is not allowed. The apiserver refuses it before Priority and Fairness. It is only the
    /// second choice, because intrusion detection systems flag it.
    ForbiddenImpersonation,
    /// A SelfSubjectReview, sent as a member of `system:masters` so that no authorizer can delay it. It is a create, so
    /// admission webhooks see it.
    Review,
    /// The same with no group, for an impersonator whose role leaves `system:masters` out.
    UnprivilegedReview,
}

/// Succeeds if the backend authenticates the gateway as the user named in the identity headers. Returns the connection
/// on which it did so.
pub async fn confirm<C: ProbeConnection>(
    identity_headers: &IdentityHeaders,
    connect: impl AsyncFn() -> Result<C, CheckError>,
) -> Result<C, CheckError> {
    let impersonates = identity_headers.impersonates();
    let ask = async |question: Question| {
        let (request, body) = question.request();
        let user = match question {
            Question::Review => User::gateway_as_admin(),
            _ if impersonates => User::gateway_with_extra(),
            _ => User::gateway(),
        };
        let request = identity_headers.assert(&user, request).into_request();
        let (connection, response) = connect().await?.send(request, body).await?;
        if impersonates {
            check_impersonation(question, &response)?;
        }
        check_user(&response)?;
        Ok(connection)
    };
    let questions: &[_] = match impersonates {
        true => &[Question::ForbiddenRead, Question::Review, Question::UnprivilegedReview],
        false => &[Question::ForbiddenRead, Question::ForbiddenImpersonation, Question::Review],
    };
    let mut unasked = questions.iter().copied();
    let mut waiting = FuturesUnordered::new();
    loop {
        waiting.extend(unasked.next().map(&ask));
        tokio::select! {
            Some(outcome) = waiting.next() => {
                let is_last = waiting.is_empty() && unasked.len() == 0;
                if is_last || matches!(outcome, Ok(_) | Err(CheckError::Rejected(_))) {
                    return outcome;
                }
            }
            () = tokio::time::sleep(HEDGE_DELAY), if unasked.len() > 0 => {}
        }
    }
}

impl Question {
    fn request(self) -> (Request<()>, &'static str) {
        let mut read = probe_request(Method::GET, AUTHENTICATION_CONFIG_MAP);
        match self {
            Self::ForbiddenRead => (read, ""),
            Self::ForbiddenImpersonation => {
                read.headers_mut().insert("impersonate-user", HeaderValue::from_static("evenkeel:nobody"));
                (read, "")
            }
            Self::Review | Self::UnprivilegedReview => {
                (probe_request(Method::POST, review::PATH), review::BODY)
            }
        }
    }
}

/// Recognises the answers that mean something else when the gateway impersonates. Its role need not include
/// `system:masters`, so a refused `Question::Review` proves nothing.
fn check_impersonation(question: Question, answer: &Response<Bytes>) -> Result<(), CheckError> {
    let status = Status::parse(answer.body()).filter(|_| answer.status() == StatusCode::FORBIDDEN);
    let user = status.as_ref().and_then(Status::forbidden_user);
    match (&status, user) {
        _ if answer.status() == StatusCode::UNAUTHORIZED => {
            Err(CheckError::Rejected(REJECTED_IMPERSONATOR.into()))
        }
        (Some(status), Some(user)) if status.refuses_impersonation() => {
            let why = format!(
                "it does not let \"{user}\" impersonate the gateway's user; apply deploy/impersonate.yaml, with that \
                 name in its binding"
            );
            Err(if matches!(question, Question::Review) {
                CheckError::Inconclusive(why)
            } else {
                CheckError::Rejected(why)
            })
        }
        (_, Some(user)) if user != User::GATEWAY_NAME => Err(CheckError::Rejected(format!(
            "it ignores Impersonate-User and takes the gateway for \"{user}\"; check what stands in front of it"
        ))),
        _ => Ok(()),
    }
}

fn check_user(answer: &Response<Bytes>) -> Result<(), CheckError> {
    let user = match answer.status() {
        StatusCode::UNAUTHORIZED => return Err(CheckError::Rejected(REJECTED.into())),
        StatusCode::FORBIDDEN => {
            Status::parse(answer.body()).and_then(|status| status.forbidden_user().map(str::to_owned))
        }
        _ => review::user_info(answer.body()).map(|user| user.username),
    };
    match user.as_deref() {
        Some(User::GATEWAY_NAME) => Ok(()),
        Some(user) => Err(CheckError::Rejected(format!(
            "it ignores the identity headers and takes the gateway for \"{user}\"; pki.frontProxyCert must come \
             from its --requestheader-client-ca-file, and identity.userHeader be among its \
             --requestheader-username-headers"
        ))),
        None => Err(CheckError::Inconclusive(format!(
            "it does not report which user it sees the gateway as; its last response had status {}",
            answer.status().as_u16()
        ))),
    }
}

const REJECTED: &str = "it rejects the front-proxy certificate; check its expiry, that it comes from the \
    apiserver's --requestheader-client-ca-file, and the apiserver's --requestheader-allowed-names and \
    -username-headers";
const REJECTED_IMPERSONATOR: &str = "it rejects the gateway's credential; check the expiry and the issuer of \
    pki.backendCert or pki.backendTokenFile";
/// If a call has no response after this long, it keeps running and the next call is sent in parallel.
const HEDGE_DELAY: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_401_or_another_user_is_a_rejection() {
        let forbidden = |message: &str| Status::new(StatusCode::FORBIDDEN, message).to_json(None);
        let denied =
            |user| forbidden(&format!(r#"configmaps "a" is forbidden: User "{user}" cannot get resource"#));
        let review = |user| format!(r#"{{"status":{{"userInfo":{{"username":"{user}"}}}}}}"#);
        let from_a_webhook =
            forbidden(r#"admission webhook "w" denied the request: a is forbidden: User "b" cannot get"#);
        for (code, body, expected) in [
            (403, denied("evenkeel:gateway"), "accepted"),
            (201, review("evenkeel:gateway"), "accepted"),
            (403, denied("front-proxy-client"), "rejected"),
            (201, review("admin"), "rejected"),
            (401, String::new(), "rejected"),
            (403, from_a_webhook, "inconclusive"),
            (200, r#"{"kind":"ConfigMap"}"#.into(), "inconclusive"),
            (429, "Too many requests".into(), "inconclusive"),
            (500, String::new(), "inconclusive"),
        ] {
            let response = Response::builder().status(code).body(body.clone().into()).unwrap();
            let found = match check_user(&response) {
                Ok(()) => "accepted",
                Err(CheckError::Rejected(_)) => "rejected",
                Err(_) => "inconclusive",
            };
            assert_eq!(found, expected, "{code} {body}");
        }
    }
}
