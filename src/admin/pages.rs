//! Builds the admin listener's responses.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::Full;

pub type Page = Response<Full<Bytes>>;

pub fn page(content_type: &'static str, body: impl Into<Bytes>) -> Page {
    let mut response = Response::new(Full::new(body.into()));
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn text(status: StatusCode, line: impl Into<String>) -> Page {
    let mut response = page("text/plain; charset=utf-8", line.into() + "\n");
    *response.status_mut() = status;
    response
}

pub fn json(report: &impl serde::Serialize) -> Page {
    match serde_json::to_vec(report) {
        Ok(body) => page("application/json", body),
        Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
    }
}
