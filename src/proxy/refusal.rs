//! Every answer that the gateway gives in a backend's place.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};

use crate::api::call::{ApiCall, Kind};
use crate::api::status::Status;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The client's certificate is bad and it has no token. Never used for a fault of the gateway's,
    /// because a 401 makes a client drop its credentials.
    Unauthorized,
    BadRequest(&'static str),
    Connect,
    HeadersTooLarge,
    /// No backend ran the request, for this reason.
    Unavailable(String),
    /// The backend failed with the request in its hands.
    Lost,
    Draining,
    /// With the setting whose limit has been reached.
    TooMany(&'static str),
}

impl Refusal {
    /// client-go retries any verb that gets a `Retry-After`, so a write gets one only if it never ran.
    pub fn response(&self, call: &ApiCall) -> Response<Bytes> {
        // A reflector relists after a 5xx, and only watches again after a 429.
        let busy = if call.kind == Kind::Watch {
            StatusCode::TOO_MANY_REQUESTS
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        };
        let (code, message, retry) = match self {
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "Unauthorized".into(), false),
            Self::BadRequest(why) => (StatusCode::BAD_REQUEST, format!("evenkeel: {why}"), false),
            Self::Connect => {
                (StatusCode::METHOD_NOT_ALLOWED, "evenkeel: CONNECT is not served".into(), false)
            }
            Self::HeadersTooLarge => (
                StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
                "evenkeel: the headers are over 256 KiB".into(),
                false,
            ),
            Self::Unavailable(why) => {
                (busy, format!("evenkeel: no apiserver can take the request: {why}"), true)
            }
            Self::Draining => (busy, "evenkeel: this gateway is shutting down".into(), true),
            Self::TooMany(limit) => (
                StatusCode::TOO_MANY_REQUESTS,
                format!("evenkeel: too many requests are open ({limit})"),
                true,
            ),
            Self::Lost if call.is_read() => {
                (busy, "evenkeel: the apiserver failed before it answered".into(), true)
            }
            Self::Lost => (
                busy,
                "evenkeel: the apiserver failed before it answered; the request may have been carried out"
                    .into(),
                false,
            ),
        };
        let body = Status::new(code, message).to_json(retry.then_some(1)) + "\n";
        let mut response = Response::new(Bytes::from(body));
        *response.status_mut() = code;
        let length = response.body().len();
        let headers = response.headers_mut();
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(header::CONTENT_LENGTH, length.into());
        headers.extend(retry.then(|| (header::RETRY_AFTER, HeaderValue::from(1))));
        response
    }

    /// The metric label.
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Unauthorized => "unauthorized",
            Self::BadRequest(_) | Self::Connect | Self::HeadersTooLarge => "bad_request",
            Self::Unavailable(_) => "unavailable",
            Self::Lost => "lost",
            Self::Draining => "draining",
            Self::TooMany(_) => "too_many",
        }
    }
}
