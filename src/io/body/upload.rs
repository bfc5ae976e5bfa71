//! A request's body. It is passed on as it arrives, and a copy is kept so that it can be sent again.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use super::chunk::{Broken, Chunk};
use super::request_body::RequestBody;
use super::sink::Sink;
use super::source::Source;
use crate::limits::{Quota, Reservation};

#[derive(Debug)]
pub struct Upload {
    source: RequestBody,
    chunks: VecDeque<Chunk>,
    /// How many of `chunks` the current attempt has sent.
    sent: usize,
    /// The memory reserved for the replay copy. It is present as long as `chunks` starts at the beginning of the body.
    copy: Option<Reservation>,
    received: u64,
    empty: bool,
}

impl Upload {
    pub fn new(source: RequestBody, quota: &Rc<Quota>) -> Self {
        if source.0.is_finished() {
            return Self::none();
        }
        Self { source, copy: Some(Reservation::new(quota)), empty: false, ..Self::none() }
    }

    pub fn none() -> Self {
        Self {
            source: RequestBody(Source::Empty),
            chunks: VecDeque::new(),
            sent: 0,
            copy: None,
            received: 0,
            empty: true,
        }
    }

    /// Creates a fixed body for a request that the gateway makes itself. It can be sent only once.
    pub fn of(body: impl Into<bytes::Bytes>) -> Self {
        Self { chunks: [Chunk::Last(body.into())].into(), empty: false, ..Self::none() }
    }

    /// Reads ahead until the body is complete, `MAX_GATHERED` bytes have arrived, or the budget is used up. Cancelling
    /// this loses no data.
    pub async fn prefetch(&mut self) -> Result<(), Broken> {
        while !self.is_whole() && self.received < MAX_GATHERED {
            let (chunk, cost) = poll_fn(|cx| self.poll_source(cx)).await?;
            self.received += chunk.data().len() as u64;
            self.chunks.push_back(chunk);
            if !self.copy.as_mut().is_some_and(|copy| copy.grow(cost, MAX_KEPT)) {
                self.discard_replay_copy();
                break;
            }
        }
        Ok(())
    }

    pub fn is_whole(&self) -> bool {
        self.empty || self.chunks.back().is_some_and(Chunk::is_end)
    }

    pub fn is_empty(&self) -> bool {
        self.empty
    }

    pub fn bytes_received(&self) -> u64 {
        self.received
    }

    /// Goes back to the beginning for another attempt. Returns false if the body was too large to keep.
    pub fn rewind(&mut self) -> bool {
        if self.copy.is_some() {
            self.sent = 0;
        }
        self.empty || self.copy.is_some()
    }

    /// Discards the replay copy. This is called once the response has begun, or when the copy cannot grow.
    pub fn discard_replay_copy(&mut self) {
        self.copy = None;
        self.chunks.drain(..std::mem::take(&mut self.sent));
    }

    /// Is ready when the whole body has been sent or the backend wants no more. An error means that the client aborted
    /// its request.
    pub fn poll_send(&mut self, cx: &mut Context<'_>, sink: &mut Sink) -> Poll<Result<(), Broken>> {
        while ready!(sink.poll_ready(cx)).is_ok() {
            let chunk = ready!(self.poll_chunk(cx))?;
            let is_end = chunk.is_end();
            if sink.send(chunk).is_err() || is_end {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Trailers are dropped. The apiserver reads none, and closes the whole connection if they arrive
    /// for a stream that it has already answered.
    fn poll_source(&mut self, cx: &mut Context<'_>) -> Poll<Result<(Chunk, usize), Broken>> {
        self.source
            .0
            .poll_chunk(cx)
            .map_ok(|chunk| if let Chunk::Trailers(_) = chunk { Chunk::END } else { chunk }.into_retained())
    }

    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Chunk, Broken>> {
        if self.sent == self.chunks.len() {
            let (chunk, cost) = ready!(self.poll_source(cx))?;
            self.received += chunk.data().len() as u64;
            if !self.copy.as_mut().is_some_and(|copy| copy.grow(cost, MAX_KEPT)) {
                self.discard_replay_copy();
                return Poll::Ready(Ok(chunk));
            }
            self.chunks.push_back(chunk);
        }
        self.sent += 1;
        Poll::Ready(Ok(self.chunks[self.sent - 1].clone()))
    }
}

const MAX_GATHERED: u64 = 64 * 1024;
/// The apiserver takes objects of up to 3 MiB. The rest is room for the bookkeeping.
const MAX_KEPT: usize = (3 << 20) + (256 << 10);
