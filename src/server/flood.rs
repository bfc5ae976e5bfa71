//! Counts the HTTP/2 frames that cost the gateway work and ask it for nothing.
//!
//! h2 bounds the memory that such frames can take, but would go on answering them for ever, in time that
//! belongs to the worker's other clients. Since it sees where frames end, it also feeds h2 one request at a time.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Notify;

use super::frames::Frames;
use crate::balance::allowance::Allowance;

/// Once the allowance is spent it rings the alarm, and reads no more.
pub struct FloodGuard<T> {
    io: T,
    scanner: Scanner,
    allowance: Allowance,
    alarm: Option<Rc<Notify>>,
    /// Makes h2 hand a request over before it reads the next. Its queue of them would never shrink again.
    pauses: bool,
}

struct Scanner {
    frames: Frames<9>,
    /// Bytes sent to the client that no window update has answered yet.
    unanswered: usize,
}

impl<T> FloodGuard<T> {
    pub fn new(io: T, alarm: Rc<Notify>) -> Self {
        let scanner = Scanner { frames: Frames::new(PREFACE), unanswered: 0 };
        let allowance = Allowance::new(BURST, PER_SECOND, Instant::now());
        Self { io, scanner, allowance, alarm: Some(alarm), pauses: false }
    }
}

impl Scanner {
    fn sent(&mut self, length: usize) -> usize {
        self.unanswered = (self.unanswered + length).min(MOST_UNANSWERED);
        length
    }

    /// Stops at the end of a HEADERS frame. Returns the bytes taken, and the idle frames among them.
    fn scan(&mut self, bytes: &[u8]) -> (usize, usize) {
        let (mut taken, mut idle, mut has_request) = (0, 0, false);
        while taken < bytes.len() && !has_request {
            taken += self.frames.take(&bytes[taken..], |[a, b, c, kind, flags, ..]| {
                let length = u32::from_be_bytes([0, a, b, c]) as usize;
                has_request = kind == HEADERS;
                idle += usize::from(match kind {
                    DATA => length == 0 && flags & END_STREAM == 0,
                    HEADERS | CONTINUATION => false,
                    WINDOW_UPDATE => self
                        .unanswered
                        .checked_sub(BYTES_PER_UPDATE)
                        .map(|left| self.unanswered = left)
                        .is_none(),
                    _ => true,
                });
                length
            });
        }
        (taken, idle)
    }
}

impl<T: AsyncBufRead + Unpin> AsyncRead for FloodGuard<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { io, scanner, allowance, alarm, pauses } = self.get_mut();
        if alarm.is_none() {
            return Poll::Pending;
        } else if std::mem::take(pauses) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let available = ready!(Pin::new(&mut *io).poll_fill_buf(cx))?;
        let fitting = &available[..available.len().min(buffer.remaining())];
        let (taken, idle_frames) = scanner.scan(fitting);
        buffer.put_slice(&fitting[..taken]);
        *pauses = taken < fitting.len();
        Pin::new(io).consume(taken);
        if idle_frames > 0 {
            let now = Instant::now();
            if !(0..idle_frames).all(|_| allowance.take(now)) {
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

const PREFACE: usize = 24;
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const WINDOW_UPDATE: u8 = 8;
const CONTINUATION: u8 = 9;
const END_STREAM: u8 = 1;

/// Even a client that answers each small frame with two updates stays within this.
const BYTES_PER_UPDATE: usize = 32;
const MOST_UNANSWERED: usize = 4 << 20;
/// Go sends a ping with a reset, so this lets a client cancel 10,000 requests at once.
const BURST: u32 = 20_000;
const PER_SECOND: u32 = 2_000;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_counted_alike_however_they_are_split() {
        let frame = |kind, flags, payload: &[u8]| {
            [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, 1], payload].concat()
        };
        let ping = frame(6, 0, &[0; 8]);
        let useful =
            [frame(HEADERS, 4, b"abc"), frame(DATA, 0, &ping), frame(DATA, END_STREAM, b"")].concat();
        let stream =
            [vec![0; PREFACE], frame(4, 0, b""), useful, ping, frame(DATA, 0, b""), frame(3, 0, &[0; 4])]
                .concat();
        for step in 1..=stream.len() {
            let (mut scanner, mut count) = (Scanner { frames: Frames::new(PREFACE), unanswered: 0 }, 0);
            for mut piece in stream.chunks(step) {
                while !piece.is_empty() {
                    let (taken, idle) = scanner.scan(piece);
                    (piece, count) = (&piece[taken..], count + idle);
                }
            }
            assert_eq!(count, 4, "{step}");
        }
    }
}
