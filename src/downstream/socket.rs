//! A client's TCP connection, with a lingering close.
//!
//! Closing a socket that has unread input sends a reset, which can destroy the end of a response that the client has
//! not read yet.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;

use crate::io::ReadAhead;
use crate::limits::CountGuard;

pub type ClientStream = tokio_rustls::server::TlsStream<ReadAhead<ClientSocket>>;

pub struct ClientSocket {
    /// This is `None` only during `drop`.
    open: Option<(TcpStream, CountGuard)>,
    has_written: bool,
}

impl ClientSocket {
    /// Also returns the local address, which is the one that the client dialled.
    pub fn new(socket: std::net::TcpStream, counted: CountGuard) -> io::Result<(Self, SocketAddr)> {
        let socket = TcpStream::from_std(socket)?;
        socket.set_nodelay(true)?;
        // Without TCP keepalive, the quiet watches of a node that has lost power would stay open for up to an hour.
        let keepalive =
            TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));
        SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
        let local = socket.local_addr()?;
        Ok((Self { open: Some((socket, counted)), has_written: false }, local))
    }

    /// Waits for a byte or the end, and reads nothing. The runtime's readiness would not do, because it stays set after a
    /// PROXY header has been read.
    pub async fn until_client_sends(&mut self) -> io::Result<()> {
        self.socket()?.peek(&mut [0]).await.map(drop)
    }

    /// Whether the client has closed its side, even if bytes before that are still unread. This asks the kernel, because what
    /// the runtime knows is a whole pass of the event loop old.
    pub fn has_peer_closed(&self) -> bool {
        self.open.as_ref().is_none_or(|(socket, _)| {
            poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
        })
    }

    fn socket(&mut self) -> io::Result<Pin<&mut TcpStream>> {
        self.open.as_mut().map(|(socket, _)| Pin::new(socket)).ok_or(io::ErrorKind::NotConnected.into())
    }
}

impl Drop for ClientSocket {
    fn drop(&mut self) {
        let Some((mut socket, counted)) = self.open.take().filter(|_| self.has_written) else { return };
        tokio::task::spawn_local(tokio::time::timeout(LINGER, async move {
            let _ = socket.shutdown().await;
            let _ = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await;
            drop(counted);
        }));
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.socket()?.poll_read(cx, buffer)
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.has_written = true;
        self.socket()?.poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.has_written = true;
        self.socket()?.poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket()?.poll_shutdown(cx)
    }
}

const LINGER: Duration = Duration::from_secs(1);
