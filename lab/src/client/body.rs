//! Responses, and the ways in which they fail.

use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body_util::BodyExt;
use serde_json::Value;

pub enum Body {
    Http2(h2::RecvStream),
    Http1(hyper::body::Incoming),
}

/// The ways in which a request can fail to get a whole response. client-go handles each of them differently.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cut {
    NoConnection(String),
    /// The stream alone was reset.
    Reset(String),
    /// The connection ended.
    Closed(String),
}

#[derive(Clone)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Body {
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Cut> {
        match self {
            Self::Http2(stream) => {
                let chunk = stream.data().await.transpose()?;
                let _ = stream.flow_control().release_capacity(chunk.as_ref().map_or(0, Bytes::len));
                Ok(chunk)
            }
            Self::Http1(body) => {
                let frame = body.frame().await.transpose().map_err(|error| Cut::Closed(error.to_string()))?;
                Ok(frame.and_then(|frame| frame.into_data().ok()))
            }
        }
    }
}

impl From<h2::Error> for Cut {
    fn from(error: h2::Error) -> Self {
        if error.is_reset() { Self::Reset(error.to_string()) } else { Self::Closed(error.to_string()) }
    }
}

impl Reply {
    pub async fn read(response: Response<Body>) -> Result<Self, Cut> {
        let (head, mut body) = response.into_parts();
        let mut whole = Vec::new();
        while let Some(chunk) = body.chunk().await? {
            whole.extend_from_slice(&chunk);
        }
        Ok(Self { status: head.status.as_u16(), headers: head.headers, body: whole.into() })
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// Returns the body as JSON. Panics unless the status is 2xx.
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert!((200..300).contains(&self.status), "{self:?}");
        self.json()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }
}

impl std::fmt::Debug for Reply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {:?} {:.600}", self.status, self.headers, self.text())
    }
}
