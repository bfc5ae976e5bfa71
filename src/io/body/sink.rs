//! A body that is being sent.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::sync::oneshot;

use super::chunk::{Broken, Chunk};
use super::pipe::{self, PipeBody, PipeWriter};

/// Dropping a sink before its last chunk aborts the body in a way that the peer can see.
#[derive(Debug)]
pub struct Sink(Inner);

#[derive(Debug)]
enum Inner {
    Http2 {
        stream: h2::SendStream<Bytes>,
        /// The number of bytes queued since the peer was last seen to keep up.
        unchecked: usize,
        /// Whether the body is large enough that `poll_flushed` has to wait for it.
        is_large: bool,
        flushed: Option<oneshot::Receiver<()>>,
    },
    Http1(PipeWriter),
}

impl Sink {
    pub fn http2(stream: h2::SendStream<Bytes>) -> Self {
        Self(Inner::Http2 { stream, unchecked: 0, is_large: false, flushed: None })
    }

    /// Returns the sink, and the body to hand to hyper.
    pub fn http1() -> (Self, PipeBody) {
        let (writer, body) = pipe::pipe();
        (Self(Inner::Http1(writer)), body)
    }

    /// Queues a chunk no matter how far behind the peer is. Callers bound the queue by waiting for `poll_ready`.
    pub fn send(&mut self, chunk: Chunk) -> Result<(), Broken> {
        match &mut self.0 {
            Inner::Http1(writer) => writer.send(chunk),
            Inner::Http2 { stream, unchecked, is_large, flushed } => {
                *unchecked += chunk.data().len() + FRAME_COST;
                *is_large |= *unchecked > SMALL;
                match chunk {
                    Chunk::Last(data) if *is_large => {
                        let (_dropped, receiver) = oneshot::channel();
                        *flushed = Some(receiver);
                        stream.send_data(Bytes::from_owner(Tracked { data, _dropped }), true)
                    }
                    Chunk::Data(data) => stream.send_data(data, false),
                    Chunk::Last(data) => stream.send_data(data, true),
                    Chunk::Trailers(trailers) => stream.send_trailers(*trailers),
                }
                .map_err(|_| Broken)
            }
        }
    }

    /// Is ready when the peer has room for more.
    pub fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Broken>> {
        match &mut self.0 {
            Inner::Http1(writer) => return writer.poll_ready(cx),
            Inner::Http2 { unchecked: ..CHECK_EVERY, .. } => {}
            Inner::Http2 { stream, unchecked, .. } => {
                // One byte of flow-control credit beyond what is queued shows that the peer is reading. The byte is
                // released at once, because credit held by an idle watch could be the last that the connection has.
                stream.reserve_capacity(1);
                while stream.capacity() == 0 {
                    ready!(stream.poll_capacity(cx)).ok_or(Broken)?.map_err(|_| Broken)?;
                }
                stream.reserve_capacity(0);
                *unchecked = 0;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Is ready when the last chunk of a large body has been written. Without this wait, a client could leave finished
    /// responses in h2's buffers, where they would not be counted as stalled.
    pub fn poll_flushed(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Broken>> {
        if let Inner::Http2 { flushed: flushed @ Some(_), .. } = &mut self.0 {
            ready!(
                flushed.as_mut().map_or(Poll::Ready(()), |receiver| Pin::new(receiver).poll(cx).map(drop))
            );
            *flushed = None;
        }
        Poll::Ready(Ok(()))
    }

    /// Is ready when the peer has reset the stream or closed the connection.
    pub fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match &mut self.0 {
            Inner::Http2 { stream, .. } => stream.poll_reset(cx).map(drop),
            Inner::Http1(writer) => writer.poll_closed(cx),
        }
    }

    /// Aborts the body in the way that a failed server would.
    pub fn abort(self) {
        if let Inner::Http2 { mut stream, .. } = self.0 {
            stream.send_reset(h2::Reason::INTERNAL_ERROR);
        }
    }
}

/// Data that signals when h2 drops it, which h2 does once it has written or discarded the bytes.
struct Tracked {
    data: Bytes,
    _dropped: oneshot::Sender<()>,
}

impl AsRef<[u8]> for Tracked {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

const SMALL: usize = 8 * 1024;
const CHECK_EVERY: usize = 16 * 1024;
/// The approximate memory that h2 needs for a queued frame. It is added so that tiny frames count too.
const FRAME_COST: usize = 256;
