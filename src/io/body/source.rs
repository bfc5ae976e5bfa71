//! A body that is being received.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Incoming};

use super::chunk::{Broken, Chunk};

#[derive(Debug)]
pub enum Source {
    Empty,
    Http2(h2::RecvStream),
    Http1(Incoming),
}

impl Source {
    /// Whether nothing more is to come.
    pub fn is_finished(&self) -> bool {
        match self {
            Self::Empty => true,
            Self::Http2(stream) => stream.is_end_stream(),
            Self::Http1(body) => body.is_end_stream(),
        }
    }

    /// Reads the next chunk. That lets the peer send as many bytes again, so a caller applies back-pressure by not
    /// reading.
    pub fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Chunk, Broken>> {
        let with_trailers =
            |trailers: Option<_>| trailers.map_or(Chunk::END, |trailers| Chunk::Trailers(Box::new(trailers)));
        let data = match self {
            Self::Empty => return Poll::Ready(Ok(Chunk::END)),
            Self::Http2(stream) => match ready!(stream.poll_data(cx)).transpose().map_err(|_| Broken)? {
                Some(data) => {
                    stream.flow_control().release_capacity(data.len()).map_err(|_| Broken)?;
                    data
                }
                None => return stream.poll_trailers(cx).map_ok(with_trailers).map_err(|_| Broken),
            },
            Self::Http1(body) => {
                match ready!(Pin::new(body).poll_frame(cx)).transpose().map_err(|_| Broken)? {
                    Some(frame) => match frame.into_data() {
                        Ok(data) => data,
                        Err(frame) => return Poll::Ready(Ok(with_trailers(frame.into_trailers().ok()))),
                    },
                    None => return Poll::Ready(Ok(Chunk::END)),
                }
            }
        };
        Poll::Ready(Ok(if self.is_finished() { Chunk::Last(data) } else { Chunk::Data(data) }))
    }
}
