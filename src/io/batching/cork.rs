//! Gathers everything that one poll of a connection writes, on all its streams, and sends it when that poll ends.
//!
//! On its own, h2 flushes after every frame of 256 bytes or more, and each flush costs a TLS record and a system call.

use std::cell::RefCell;
use std::io::{self, ErrorKind, IoSlice, Write};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;

use super::buffer::Buffer;
use super::read_limiter::ReadLimiter;

/// The I/O object that h2 is given. Its flushes do nothing, and a `ReadLimiter` divides its reads into batches.
pub struct Corked<T>(Rc<RefCell<CorkState<T>>>);

/// The handle that sends the gathered writes. The connection has to be polled through it, or its writes are not sent.
pub struct Cork<T>(Rc<RefCell<CorkState<T>>>);

struct CorkState<T> {
    io: T,
    unsent: Buffer,
    unflushed: bool,
    /// Whether bytes have been read since `take_received` was last called.
    received: bool,
    read_limiter: ReadLimiter,
    /// The error with which a write has failed. h2 sees it only when there is nothing more to read, because the peer's
    /// last responses and its GOAWAY say which requests have run.
    failure: Option<ErrorKind>,
}

impl<T: AsyncWrite + Unpin> Cork<T> {
    pub fn new(io: T, read_limiter: ReadLimiter) -> (Self, Corked<T>) {
        let state = Rc::new(RefCell::new(CorkState {
            io,
            unsent: Buffer::default(),
            unflushed: false,
            received: false,
            read_limiter,
            failure: None,
        }));
        (Self(state.clone()), Corked(state))
    }

    /// Polls `connection`, and sends what it has written if it returns `Pending`. After `Ready`, the caller must either
    /// poll again, as an accept loop does, or be finished with the connection.
    pub fn poll<R>(
        &self,
        cx: &mut Context<'_>,
        connection: impl FnOnce(&mut Context<'_>) -> Poll<R>,
    ) -> Poll<R> {
        let outcome = connection(cx);
        if outcome.is_pending() {
            // If the socket is full, it wakes this task when it has room.
            let _ = self.0.borrow_mut().poll_send(cx);
        }
        outcome
    }

    /// Whether the last poll left received bytes unread.
    pub fn has_unread(&self) -> bool {
        self.0.borrow().read_limiter.is_paused()
    }

    /// Whether bytes have been read since the last call.
    pub fn take_received(&self) -> bool {
        std::mem::take(&mut self.0.borrow_mut().received)
    }

    pub async fn drive<F: Future + Unpin>(&self, mut connection: F) -> F::Output {
        std::future::poll_fn(|cx| self.poll(cx, |cx| Pin::new(&mut connection).poll(cx))).await
    }
}

impl<T: AsyncWrite + Unpin> CorkState<T> {
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.failure.is_none()
            && let Err(error) = ready!(self.poll_write_all(cx))
        {
            self.failure = Some(error.kind());
            cx.waker().wake_by_ref();
        }
        self.unsent.clear();
        Poll::Ready(())
    }

    fn poll_write_all(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.io).poll_write(cx, self.unsent.bytes()))? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                length => self.unsent.consume(length),
            }
            self.unflushed = true;
        }
        if self.unflushed {
            ready!(Pin::new(&mut self.io).poll_flush(cx))?;
            self.unflushed = false;
        }
        Poll::Ready(Ok(()))
    }

    fn check(&self) -> io::Result<()> {
        self.failure.map_or(Ok(()), |kind| Err(kind.into()))
    }
}

impl<T: AsyncBufRead + AsyncWrite + Unpin> AsyncRead for Corked<T> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let state = &mut *self.0.borrow_mut();
        let Poll::Ready(available) = Pin::new(&mut state.io).poll_fill_buf(cx)? else {
            state.read_limiter.reset();
            state.check()?;
            return Poll::Pending;
        };
        if state.read_limiter.is_batch_full() {
            state.read_limiter.pause(Instant::now());
            cx.waker().wake_by_ref();
            return Poll::Pending;
        } else if state.read_limiter.is_paused() {
            state.read_limiter.resume(Instant::now());
        }
        let taken = state.read_limiter.take(&available[..available.len().min(into.remaining())]);
        into.put_slice(&available[..taken]);
        state.received |= taken > 0;
        Pin::new(&mut state.io).consume(taken);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Corked<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut state = self.0.borrow_mut();
        // While the socket is full, h2 keeps its frames, and can still drop those of a stream that is reset.
        if state.unsent.is_full() || state.unflushed {
            ready!(state.poll_send(cx));
        }
        Poll::Ready(Ok(state.unsent.fill(|mut room| room.write_vectored(slices).unwrap_or(0))))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.0.borrow_mut();
        ready!(state.poll_send(cx));
        state.check()?;
        Pin::new(&mut state.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, duplex};

    use super::*;
    use crate::io::batching::frames::{FrameHeader, FrameScanner, frame};
    use crate::io::batching::read_limiter::{FrameLimit, MAX_BATCHING_DELAY, ReadLimit};

    fn cork<T: AsyncRead + AsyncWrite + Unpin>(io: T) -> (Cork<BufReader<T>>, Corked<BufReader<T>>) {
        let size = ReadLimit { bytes: Buffer::SIZE, frame_limit: FrameLimit::Request };
        Cork::new(BufReader::new(io), ReadLimiter::new(FrameScanner::for_server(), size))
    }

    #[tokio::test]
    async fn what_a_poll_writes_leaves_together_when_it_ends() {
        let (near, mut far) = duplex(1024);
        let ((cork, mut corked), mut received) = (cork(near), [0; 16]);
        let connection = async {
            for frame in [b"one", b"two"] {
                corked.write_all(frame).await.unwrap();
                corked.flush().await.unwrap();
            }
            assert!(far.read(&mut received).now_or_never().is_none());
            std::future::pending::<()>().await;
        };
        assert!(cork.drive(Box::pin(connection)).now_or_never().is_none());
        assert_eq!(far.read(&mut received).now_or_never().unwrap().unwrap(), 6);
    }

    #[tokio::test]
    async fn a_pause_between_batches_ends_by_itself_and_shows_that_there_is_more() {
        let (near, mut far) = duplex(1024);
        far.write_all(&[1, 3].map(|id| frame(FrameHeader::HEADERS, 0, id, b"x")).concat()).await.unwrap();
        let ((cork, mut corked), mut received) = (cork(near), [0; 20]);
        let mut both = Box::pin(corked.read_exact(&mut received));
        let mut polls = Vec::new();
        let watched = std::future::poll_fn(|cx| {
            let outcome = both.as_mut().poll(cx);
            polls.push(cork.has_unread());
            outcome
        });
        watched.await.unwrap();
        assert_eq!(polls, [true, false]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_divided_however_long_ago_the_last_one_was() {
        let (near, mut far) = duplex(1024);
        let (_cork, mut corked) = cork(near);
        let burst = [1, 3, 5].map(|id| frame(FrameHeader::HEADERS, 0, id, b"x")).concat();
        for _ in 0..2 {
            far.write_all(&burst).await.unwrap();
            let reads = [(); 6].map(|()| corked.read(&mut [0; 30]).now_or_never().map(Result::unwrap));
            assert_eq!(reads, [Some(10), None, Some(10), None, Some(10), None]);
            tokio::time::advance(2 * MAX_BATCHING_DELAY).await;
        }
    }

    #[tokio::test]
    async fn a_slow_reader_holds_the_writer_back_and_gets_everything_before_the_end() {
        let (near, mut far) = duplex(1000);
        let ((cork, mut corked), mut received) = (cork(near), Vec::new());
        let sent: Vec<_> = (0..300_000u32).map(|n| (n % 251) as u8).collect();
        let mut connection = Box::pin(async { corked.write_all(&sent).await.and(corked.shutdown().await) });
        assert!(cork.drive(&mut connection).now_or_never().is_none());
        tokio::try_join!(cork.drive(connection), far.read_to_end(&mut received)).unwrap();
        assert!(received == sent);
    }

    #[tokio::test]
    async fn all_that_a_peer_sent_before_it_left_is_read_although_writes_fail() {
        let (near, mut far) = duplex(1 << 20);
        far.write_all(&vec![7; 5 * Buffer::SIZE]).await.unwrap();
        drop(far);
        let ((cork, mut corked), mut received) = (cork(near), 0);
        let connection = async {
            while let length @ 1.. = corked.read(&mut [0; 16_384]).await.unwrap() {
                received += length;
                corked.write_all(b"window update").await.unwrap();
            }
        };
        cork.drive(Box::pin(connection)).await;
        assert_eq!(received, 5 * Buffer::SIZE);
    }

    #[tokio::test]
    async fn a_write_that_fails_after_its_poll_ends_a_connection_that_only_reads() {
        let ((silent, _peer), (broken, _)) = (duplex(16), duplex(16));
        let (cork, mut corked) = cork(tokio::io::join(silent, broken));
        let connection = async { corked.write_all(b"frame").await.map(drop).and(corked.read_u8().await) };
        assert_eq!(cork.drive(Box::pin(connection)).await.unwrap_err().kind(), ErrorKind::BrokenPipe);
    }
}
