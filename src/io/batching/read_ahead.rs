//! Reads all that a socket has available in one call, because rustls asks for only 4 KiB at a time.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::buffer::Buffer;

#[derive(Debug)]
pub struct ReadAhead<T> {
    io: T,
    unread: Buffer,
}

impl<T> ReadAhead<T> {
    pub fn new(io: T) -> Self {
        Self { io, unread: Buffer::default() }
    }

    pub fn get_ref(&self) -> &T {
        &self.io
    }
}

impl<T: AsyncRead + Unpin> ReadAhead<T> {
    /// Returns the bytes that the next read will return. The slice is empty only at the end of the stream.
    pub async fn peek(&mut self) -> io::Result<&[u8]> {
        std::future::poll_fn(|cx| self.poll_fill(cx)).await?;
        Ok(self.unread.bytes())
    }

    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let (Self { io, unread }, mut outcome) = (self, Poll::Ready(Ok(())));
        if unread.is_empty() {
            unread.fill(|room| {
                let mut room = ReadBuf::new(room);
                outcome = Pin::new(io).poll_read(cx, &mut room);
                room.filled().len()
            });
        }
        outcome
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for ReadAhead<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_fill(cx))?;
        let unread = &mut self.unread;
        let length = unread.bytes().len().min(into.remaining());
        into.put_slice(&unread.bytes()[..length]);
        unread.consume(length);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for ReadAhead<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match slices {
            // `send` takes a shorter path through the kernel than `writev`.
            [only] => Pin::new(&mut self.io).poll_write(cx, only),
            _ => Pin::new(&mut self.io).poll_write_vectored(cx, slices),
        }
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

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    #[tokio::test]
    async fn connections_that_take_turns_each_get_their_own_bytes_and_then_the_end() {
        let sent: Vec<Vec<u8>> =
            (0..3).map(|seed| (0..200_000u32).map(|n| (n % 251 + seed) as u8).collect()).collect();
        let mut readers = Vec::new();
        for bytes in &sent {
            let (mut near, far) = duplex(1 << 20);
            near.write_all(bytes).await.unwrap();
            readers.push((ReadAhead::new(far), Vec::new()));
        }
        for _ in 0..70 {
            for (reader, received) in &mut readers {
                reader.take(3000).read_to_end(received).await.unwrap();
            }
        }
        assert!(readers.iter().map(|(_, received)| received).eq(&sent));
    }
}
