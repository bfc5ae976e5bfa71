//! Builds the responses that a simulated apiserver's script returns.

use bytes::Bytes;
use http::Response;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use serde_json::Value;
use tokio::sync::mpsc;

pub type Answer = Response<UnsyncBoxBody<Bytes, std::io::Error>>;

/// Writes a streamed body. Dropping it ends the body cleanly.
pub struct Feed(mpsc::Sender<std::io::Result<Frame<Bytes>>>);

const FLOW_SCHEMA: &str = "x-kubernetes-pf-flowschema-uid";

/// Builds a response as an apiserver's handler would send it, with the header that Priority and Fairness has added.
pub fn text(code: u16, body: impl Into<Bytes>) -> Answer {
    let body = Full::new(body.into()).map_err(|never| match never {}).boxed_unsync();
    Response::builder().status(code).header(FLOW_SCHEMA, "sim").header("audit-id", "sim").body(body).unwrap()
}

pub fn json(code: u16, object: &Value) -> Answer {
    let mut answer = text(code, object.to_string());
    answer.headers_mut().insert("content-type", "application/json".parse().unwrap());
    answer
}

pub fn status(code: u16, message: &str) -> Value {
    serde_json::json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "message": message, "code": code})
}

/// Builds the 410 event that a watch cache sends for a version older than `floor`, where its history begins.
pub fn expired(floor: u64) -> Answer {
    let status = status(410, &format!("too old resource version: 1 ({floor})"));
    json(200, &serde_json::json!({"type": "ERROR", "object": status}))
}

/// Makes `answer` look as if it came from a filter that runs before Priority and Fairness.
pub fn early(mut answer: Answer) -> Answer {
    answer.headers_mut().remove(FLOW_SCHEMA);
    answer
}

pub fn feed(content_type: &str) -> (Answer, Feed) {
    let (sender, mut receiver) = mpsc::channel(1);
    let body =
        StreamBody::new(futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx))).boxed_unsync();
    let mut answer = text(200, "").map(|_| body);
    answer.headers_mut().insert("content-type", content_type.parse().unwrap());
    (answer, Feed(sender))
}

impl Feed {
    /// Sends one frame. Returns false if the reader has gone.
    pub async fn send(&self, bytes: impl Into<Bytes>) -> bool {
        self.0.send(Ok(Frame::data(bytes.into()))).await.is_ok()
    }

    pub async fn event(&self, kind: &str, object: &Value) -> bool {
        self.send(format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n")).await
    }

    /// Resets the stream. What is still queued may be lost.
    pub async fn reset(self) {
        let _ = self.0.send(Err(std::io::Error::other("reset by the script"))).await;
    }

    pub async fn closed(&self) {
        self.0.closed().await;
    }
}
