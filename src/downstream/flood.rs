//! Counts the HTTP/2 frames that cost the gateway work but carry no part of a request, such as pings and resets.
//!
//! h2 bounds the memory that such frames can take, but it would go on answering them forever, which takes time from the
//! worker's other clients.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::io::{FrameHeader, FrameScanner};
use crate::limits::TokenBucket;

/// Wraps a connection and takes a token for each such frame. When the token bucket is empty, it notifies `alarm` and
/// stops reading.
pub struct FloodGuard<T> {
    io: T,
    scanner: Scanner,
    token_bucket: TokenBucket,
    alarm: Option<Rc<Notify>>,
}

struct Scanner {
    frames: FrameScanner,
    /// The number of bytes sent to the client that no WINDOW_UPDATE has accounted for yet.
    unanswered: usize,
}

impl<T> FloodGuard<T> {
    pub fn new(io: T, alarm: Rc<Notify>) -> Self {
        let token_bucket = TokenBucket::new(BURST, PER_SECOND, Instant::now());
        Self { io, scanner: Scanner::new(), token_bucket, alarm: Some(alarm) }
    }
}

impl Scanner {
    fn new() -> Self {
        Self { frames: FrameScanner::for_client(), unanswered: 0 }
    }

    fn sent(&mut self, length: usize) -> usize {
        self.unanswered = (self.unanswered + length).min(MAX_UNANSWERED);
        length
    }

    fn count_overhead(&mut self, mut bytes: &[u8]) -> usize {
        let mut overhead = 0;
        while !bytes.is_empty() {
            let (taken, header) = self.frames.take(bytes);
            bytes = &bytes[taken..];
            overhead += usize::from(header.is_some_and(|header| self.is_overhead(header)));
        }
        overhead
    }

    fn is_overhead(&mut self, header: FrameHeader) -> bool {
        match header.kind {
            FrameHeader::DATA => header.length == 0 && header.flags & END_STREAM == 0,
            FrameHeader::HEADERS | FrameHeader::CONTINUATION => false,
            FrameHeader::WINDOW_UPDATE => {
                self.unanswered.checked_sub(BYTES_PER_UPDATE).map(|left| self.unanswered = left).is_none()
            }
            _ => true,
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for FloodGuard<T> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (Self { io, scanner, token_bucket, alarm }, before) = (self.get_mut(), into.filled().len());
        if alarm.is_none() {
            return Poll::Pending;
        }
        ready!(Pin::new(io).poll_read(cx, into))?;
        let overhead_frames = scanner.count_overhead(&into.filled()[before..]);
        if overhead_frames > 0 {
            let now = Instant::now();
            if !(0..overhead_frames).all(|_| token_bucket.take(now)) {
                alarm.take().inspect(|alarm| alarm.notify_one());
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for FloodGuard<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, bytes).map_ok(|length| self.scanner.sent(length))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, slices).map_ok(|length| self.scanner.sent(length))
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

const END_STREAM: u8 = 1;

/// A client may send one free WINDOW_UPDATE for every this many bytes that it is sent. Even a client that answers each
/// small frame with two updates stays within that.
const BYTES_PER_UPDATE: usize = 32;
const MAX_UNANSWERED: usize = 4 << 20;
/// Go sends a ping with a reset, so this lets a client cancel 10,000 requests at once.
const BURST: u32 = 20_000;
const PER_SECOND: u32 = 2_000;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::frame;

    #[test]
    fn frames_are_counted_alike_however_they_are_split() {
        let (data, ping) = (FrameHeader::DATA, frame(6, 0, 0, &[0; 8]));
        let useful = [
            frame(FrameHeader::HEADERS, 4, 1, b"abc"),
            frame(data, 0, 1, &ping),
            frame(data, END_STREAM, 1, b""),
        ];
        let overhead = [frame(4, 0, 0, b""), ping, frame(data, 0, 1, b""), frame(3, 0, 1, &[0; 4])];
        let bytes = [vec![0; 24], useful.concat(), overhead.concat()].concat();
        for step in 1..=bytes.len() {
            let mut scanner = Scanner::new();
            assert_eq!(
                bytes.chunks(step).map(|chunk| scanner.count_overhead(chunk)).sum::<usize>(),
                4,
                "{step}"
            );
        }
    }
}
