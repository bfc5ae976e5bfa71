//! One request and its answer on one link, and what a failure says about sending it again.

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

/// Room for one request. It stays taken until both bodies are done.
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
    /// The request's body, if the answer began before it was all sent.
    unfinished: Option<Box<Sink>>,
    request_slot: RequestSlot,
}

impl RequestSlot {
    /// What is known of the headers that the process at the other end trusts.
    pub fn probed_headers(&self) -> Rc<ProbedHeaders> {
        match self {
            Self::Http2(slot) => slot.probed_headers(),
            // A connection with the front-proxy certificate takes one client's request and no other.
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

/// A backend may answer before it has read the request, as it does with a 413.
async fn while_uploading(
    response: impl Future<Output = ResponseResult>,
    mut sink: Option<Sink>,
    upload: &mut Upload,
) -> Result<(Response<Source>, Option<Sink>), Failure> {
    let mut response = pin!(response);
    let answered = poll_fn(|cx| {
        if let Some(open) = &mut sink
            && upload.poll_send(cx, open).map_err(|Broken| Failure::Abandoned)?.is_ready()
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

    /// Whether a piece may have arrived, and be waiting behind other streams' on its connection.
    pub fn may_be_queued(&self) -> bool {
        matches!(&self.request_slot, RequestSlot::Http2(slot) if slot.is_behind())
    }

    pub fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Chunk, Broken>> {
        self.source.poll_chunk(cx)
    }

    /// Reads as much of the body as the gateway's own calls ever need. `None` if it breaks off.
    pub async fn read_start(&mut self) -> Option<Bytes> {
        let mut bytes = Vec::new();
        loop {
            let chunk = poll_fn(|cx| self.poll_chunk(cx)).await.ok()?;
            bytes.extend_from_slice(chunk.data());
            if chunk.is_end() || bytes.len() > MAX_READ {
                return Some(bytes.into());
            }
        }
    }

    /// Gives the link back for a second exchange. `None` if its connection cannot take one.
    pub async fn into_slot(self) -> Option<RequestSlot> {
        let Self { source, unfinished, request_slot } = self;
        drop((source, unfinished));
        match &request_slot {
            RequestSlot::Http1(pooled) => pooled.until_reusable().await.then_some(request_slot),
            RequestSlot::Http2(_) => Some(request_slot),
        }
    }

    /// Sends whatever the client has added to its request since the answer began.
    pub fn keep_uploading(&mut self, cx: &mut Context<'_>, upload: &mut Upload) {
        self.unfinished.take_if(|sink| upload.poll_send(cx, sink).is_ready());
    }
}

const MAX_READ: usize = 256 * 1024;
