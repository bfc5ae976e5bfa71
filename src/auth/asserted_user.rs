//! Asks a backend whom it takes the gateway for.
//!
//! The answer must not depend on admission, on etcd or on a free seat in Priority and Fairness, or a fault in
//! one of those would lock every user with a certificate out. No single call is free of all three and of the
//! authorizer too, so there are several, and the first that names a user decides.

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

/// A call whose answer names the caller.
#[derive(Clone, Copy, Debug)]
enum Question {
    /// A 403 names the user, and a read skips admission. It needs a seat.
    ForbiddenRead,
    /// Impersonation is refused before Priority and Fairness. It comes second because intrusion detection
    /// takes note of it.
    ForbiddenImpersonation,
    /// It is asked in `system:masters`, which no authorizer can hold up. It is a create, so webhooks see it.
    Review,
}

/// Succeeds if the backend takes the gateway for the user that it asserts, and gives the connection that showed it.
pub async fn confirm<C: ProbeConnection>(
    identity_headers: &IdentityHeaders,
    connect: impl AsyncFn() -> Result<C, CheckError>,
) -> Result<C, CheckError> {
    let ask = async |question: Question| {
        let (request, body) = question.request();
        let user =
            if matches!(question, Question::Review) { User::gateway_as_admin() } else { User::gateway() };
        let request = identity_headers.assert(&user, request).into_request();
        let (connection, response) = connect().await?.ask(request, body).await?;
        judge(&response)?;
        Ok(connection)
    };
    let mut unasked =
        [Question::ForbiddenRead, Question::ForbiddenImpersonation, Question::Review].into_iter();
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
            Self::Review => (probe_request(Method::POST, review::PATH), review::BODY),
        }
    }
}

fn judge(answer: &Response<Bytes>) -> Result<(), CheckError> {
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
            "it does not say whom it takes the gateway for: its last answer had status {}",
            answer.status().as_u16()
        ))),
    }
}

const REJECTED: &str = "it rejects the front-proxy certificate; check its expiry, that it comes from the \
    apiserver's --requestheader-client-ca-file, and the apiserver's --requestheader-allowed-names and \
    -username-headers";
/// A question that has no answer by then stays open, and the next one is asked as well.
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
            let found = match judge(&Response::builder().status(code).body(body.clone().into()).unwrap()) {
                Ok(()) => "accepted",
                Err(CheckError::Rejected(_)) => "rejected",
                Err(_) => "inconclusive",
            };
            assert_eq!(found, expected, "{code} {body}");
        }
    }
}
