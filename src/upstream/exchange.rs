//! Sends one request on an HTTP/2 stream or an HTTP/1.1 connection, and reads its response.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response, response};

use super::failure::{Failure, ResponseResult};
use super::{http1, http2};
use crate::auth::ProbedHeaders;
use crate::io::{Broken, Chunk, Sink, Source, Upload};

/// A stream or a connection that is reserved for one request, until both the request and response bodies are done.
#[derive(Debug)]
pub enum RequestSlot {
    Http2(http2::StreamSlot),
    Http1(Box<http1::PooledConnection>),
}

#[derive(Debug)]
pub struct BackendResponse {
    pub head: response::Parts,
    pub body: ResponseBody,
}

#[derive(Debug)]
pub struct ResponseBody {
    source: Source,
    /// The sink for the request body, if the response began before the whole body was sent.
    unfinished: Option<Box<Sink>>,
    request_slot: RequestSlot,
}

impl RequestSlot {
    /// Returns the results of the header probes on this slot's connection.
    pub fn probed_headers(&self) -> Rc<ProbedHeaders> {
        match self {
            Self::Http2(slot) => slot.probed_headers(),
            // An HTTP/1.1 front-proxy connection carries only one client request, so it has no earlier results.
            Self::Http1(_) => Rc::default(),
        }
    }

    pub async fn exchange(
        mut self,
        request: Request<()>,
        upload: &mut Upload,
    ) -> Result<BackendResponse, Failure> {
        let (response, unfinished) = match &mut self {
            Self::Http2(slot) => {
                let (response, sink) = slot.send(request, upload.is_empty())?;
                slot.awaiting = true;
                let answered = while_uploading(response, sink, upload).await?;
                slot.awaiting = false;
                answered
            }
            Self::Http1(pooled) => {
                let (response, sink) = pooled.send(request, upload.is_empty());
                while_uploading(Box::pin(response), sink, upload).await?
            }
        };
        let (head, source) = response.into_parts();
        Ok(BackendResponse {
            head,
            body: ResponseBody { source, unfinished: unfinished.map(Box::new), request_slot: self },
        })
    }
}

/// Sends the request body while waiting for the response. A backend may respond before it has read the whole body, as
/// it does with a 413.
async fn while_uploading(
    response: impl Future<Output = ResponseResult>,
    mut sink: Option<Sink>,
    upload: &mut Upload,
) -> Result<(Response<Source>, Option<Sink>), Failure> {
    let mut response = pin!(response);
    let answered = poll_fn(|cx| {
        if let Some(open) = &mut sink
            && upload.poll_send(cx, open).map_err(|Broken| Failure::ClientAborted)?.is_ready()
        {
            sink = None;
        }
        response.as_mut().poll(cx)
    });
    Ok((answered.await?, sink))
}

impl ResponseBody {
    pub fn is_finished(&self) -> bool {
        self.source.is_finished()
    }

    /// Whether a chunk of this body may have arrived, but still be queued behind other streams' frames on the
    /// connection.
    pub fn may_be_queued(&self) -> bool {
        matches!(&self.request_slot, RequestSlot::Http2(slot) if slot.has_unread())
    }

    pub fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Chunk, Broken>> {
        self.source.poll_chunk(cx)
    }

    /// Reads the body until it ends or exceeds `MAX_READ`, which is enough for the gateway's own calls. Returns `None`
    /// if the stream fails.
    pub async fn read_limited(&mut self) -> Option<Bytes> {
        let mut bytes = Vec::new();
        loop {
            let chunk = poll_fn(|cx| self.poll_chunk(cx)).await.ok()?;
            bytes.extend_from_slice(chunk.data());
            if chunk.is_end() || bytes.len() > MAX_READ {
                return Some(bytes.into());
            }
        }
    }

    /// Returns the slot for a second request, or `None` if its connection cannot take one.
    pub async fn into_slot(self) -> Option<RequestSlot> {
        let Self { source, unfinished, request_slot } = self;
        drop((source, unfinished));
        match &request_slot {
            RequestSlot::Http1(pooled) => pooled.until_reusable().await.then_some(request_slot),
            RequestSlot::Http2(_) => Some(request_slot),
        }
    }

    /// Continues to send the request body after the response has begun.
    pub fn keep_uploading(&mut self, cx: &mut Context<'_>, upload: &mut Upload) {
        self.unfinished.take_if(|sink| upload.poll_send(cx, sink).is_ready());
    }
}

const MAX_READ: usize = 256 * 1024;
