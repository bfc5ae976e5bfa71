//! The error responses that the gateway generates itself.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};

use crate::kube::request_info::{RequestInfo, RequestKind};
use crate::kube::status::Status;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The client's certificate is invalid and it has no token. This is never used for a fault of the gateway, because
    /// a 401 makes a client drop its credentials.
    Unauthorized,
    /// The client has a certificate and no token, and the gateway is in `tokens-only` mode.
    TokenRequired,
    /// A SubjectAccessReview has not allowed the request's impersonation. The string is the apiserver's usual message.
    MayNotImpersonate(String),
    BadRequest(&'static str),
    Connect,
    HeadersTooLarge,
    /// No backend ran the request. The string says why.
    Unavailable(String),
    /// The backend failed after the request was sent, so the request may have run.
    Lost,
    Draining,
    /// The named rule has denied the request.
    Denied(String),
    /// The named rule has limited the request. The client should wait about this long.
    Limited(String, std::time::Duration),
    /// A block has refused the request. The string says which and why, and the client should wait about this long.
    Blocked(String, std::time::Duration),
    /// The guard has held a list for as long as it may, or has too many waiting.
    Overloaded,
    /// The request is a backend probe from a gateway, which may be this one. A gateway cannot be a backend.
    NotAnApiserver,
    /// A limit has been reached. The string names its setting.
    TooMany(&'static str),
}

impl Refusal {
    /// client-go retries any verb that gets a `Retry-After`, so a write gets one only if it never ran.
    pub fn response(&self, info: &RequestInfo) -> Response<Bytes> {
        // A reflector relists after a 5xx, and only watches again after a 429.
        let busy = if info.kind == RequestKind::Watch {
            StatusCode::TOO_MANY_REQUESTS
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        };
        let (code, message, retry) = match self {
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "Unauthorized".into(), false),
            Self::TokenRequired => (
                StatusCode::UNAUTHORIZED,
                "evenkeel: this gateway runs with --identity tokens-only and cannot pass a client certificate on; use a \
                 bearer token, or connect to an apiserver directly"
                    .into(),
                false,
            ),
            Self::MayNotImpersonate(message) => (StatusCode::FORBIDDEN, message.clone(), false),
            Self::BadRequest(why) => (StatusCode::BAD_REQUEST, format!("evenkeel: {why}"), false),
            Self::Connect => {
                (StatusCode::METHOD_NOT_ALLOWED, "evenkeel: CONNECT is not served".into(), false)
            }
            Self::HeadersTooLarge => (
                StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
                "evenkeel: the headers are over 256 KiB".into(),
                false,
            ),
            Self::Denied(rule) => {
                (StatusCode::FORBIDDEN, format!("evenkeel: denied by the rule {rule}"), false)
            }
            Self::Limited(rule, _) => {
                (StatusCode::TOO_MANY_REQUESTS, format!("evenkeel: limited by the rule {rule}"), true)
            }
            Self::Blocked(why, _) => (StatusCode::TOO_MANY_REQUESTS, format!("evenkeel: {why}"), true),
            Self::Overloaded => (
                StatusCode::TOO_MANY_REQUESTS,
                "evenkeel: the apiservers are overloaded, and the guard has no turn for this list".into(),
                true,
            ),
            Self::NotAnApiserver => {
                (StatusCode::LOOP_DETECTED, "evenkeel: a gateway cannot be a backend".into(), false)
            }
            Self::Unavailable(why) => {
                (busy, format!("evenkeel: no apiserver can take the request: {why}"), true)
            }
            Self::Draining => (busy, "evenkeel: this gateway is shutting down".into(), true),
            Self::TooMany(limit) => (
                StatusCode::TOO_MANY_REQUESTS,
                format!("evenkeel: too many requests are open ({limit})"),
                true,
            ),
            Self::Lost if info.is_read() => {
                (busy, "evenkeel: the apiserver failed before it answered".into(), true)
            }
            Self::Lost => (
                busy,
                "evenkeel: the apiserver failed before it answered; the request may have been carried out"
                    .into(),
                false,
            ),
        };
        let wait = if let Self::Limited(_, wait) | Self::Blocked(_, wait) = self {
            wait.as_secs_f64().ceil() as u32
        } else {
            1
        };
        let retry_after = retry.then_some(wait.max(1));
        let body = Status::new(code, message).to_json(retry_after) + "\n";
        let mut response = Response::new(Bytes::from(body));
        *response.status_mut() = code;
        let length = response.body().len();
        let headers = response.headers_mut();
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(header::CONTENT_LENGTH, length.into());
        headers.extend(retry_after.map(|seconds| (header::RETRY_AFTER, seconds.into())));
        response
    }

    /// Returns the metric label.
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Unauthorized | Self::TokenRequired => "unauthorized",
            Self::MayNotImpersonate(_) => "impersonation",
            Self::BadRequest(_) | Self::Connect | Self::HeadersTooLarge => "bad_request",
            Self::Unavailable(_) => "unavailable",
            Self::Lost => "lost",
            Self::Draining => "draining",
            Self::Denied(_) | Self::Limited(..) => "rule",
            Self::Blocked(..) => "blocked",
            Self::Overloaded => "guard",
            Self::NotAnApiserver => "loop",
            Self::TooMany(_) => "too_many",
        }
    }
}
