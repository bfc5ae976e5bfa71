//! Hands the listening sockets from a running gateway to its successor.
//!
//! The sockets themselves are passed, over a Unix socket. With `SO_REUSEPORT` each process would have its own accept
//! queue, and the connections left in the old queue would be reset.
//!
//! The old process sends one byte with the sockets attached. The new one answers with one byte when it has them.
//! Without that answer, the old process keeps serving.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::time::timeout;

use super::listeners::{self, Listeners};
use super::start_error::StartError;
use crate::cluster::ClusterSnapshot;
use crate::config::Config;

/// A running gateway that listens on the address that this process wants.
pub struct Predecessor(SocketAddr);

impl Predecessor {
    pub fn find(address: SocketAddr) -> Result<Option<Self>, StartError> {
        match UnixListener::bind(listeners::takeover_address(address)) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => Ok(Some(Self(address))),
            Err(error) => Err(StartError::Takeover(error.to_string())),
            Ok(_free) => Ok(None),
        }
    }

    /// Takes the sockets over. It first waits until this process can serve, so that a bad config cannot replace a good
    /// one.
    pub async fn take_over(
        self,
        config: &Config,
        snapshot: &mut watch::Receiver<Arc<ClusterSnapshot>>,
    ) -> Result<Listeners, StartError> {
        if timeout(TIMEOUT, snapshot.wait_for(|snapshot| snapshot.can_serve())).await.is_err() {
            return Err(StartError::Takeover(format!(
                "no backend can serve: {}",
                snapshot.borrow().why_unavailable()
            )));
        }
        let _ = timeout(FIRST_PROBES_TIMEOUT, snapshot.wait_for(|snapshot| snapshot.is_settled())).await;

        let failed = |error: io::Error| StartError::Takeover(error.to_string());
        let mut stream = UnixStream::connect(listeners::takeover_address(self.0)).await.map_err(failed)?;
        check_peer(&stream).map_err(failed)?;
        let receiving = stream.async_io(Interest::READABLE, || receive(&stream));
        let [clients, admin, takeover] =
            timeout(TIMEOUT, receiving).await.map_err(|e| failed(e.into()))?.map_err(failed)?;
        let admin = TcpListener::from_std(admin.into())?;
        let admin = match config.admin_listen {
            Some(wanted) if wanted != admin.local_addr()? => listeners::bind_admin(Some(wanted))?,
            _ => {
                tracing::info!(admin = %admin.local_addr()?, "admin listener is up");
                Rc::new(admin)
            }
        };
        let (clients, takeover) =
            (TcpListener::from_std(clients.into())?, UnixListener::from_std(takeover.into())?);
        stream.write_u8(PROTOCOL).await.map_err(failed)?;
        tracing::info!("took the port over");
        Ok(Listeners { clients, admin, takeover: Some(takeover) })
    }
}

/// Offers the listening sockets, and returns when a successor has taken them.
pub async fn offer(listeners: &Listeners) {
    let Some(listener) = &listeners.takeover else { return std::future::pending().await };
    loop {
        let hand_over = async |mut stream: UnixStream| {
            check_peer(&stream)?;
            stream.async_io(Interest::WRITABLE, || send(&stream, listeners, listener)).await?;
            timeout(TIMEOUT, stream.read_u8()).await?
        };
        match async { hand_over(listener.accept().await?.0).await }.await {
            Ok(_) => return tracing::info!("a new process has taken the port over"),
            Err(error) => tracing::warn!(%error, "a takeover failed; this process keeps serving"),
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// An abstract socket has no permissions, so each end checks the other's user.
fn check_peer(stream: &UnixStream) -> io::Result<()> {
    let (peer, own) = (stream.peer_cred()?.uid(), rustix::process::geteuid().as_raw());
    match peer == own {
        true => Ok(()),
        false => {
            Err(io::Error::other(format!("the other process runs as user {peer}, and this one as {own}")))
        }
    }
}

fn send(stream: &UnixStream, listeners: &Listeners, takeover: &UnixListener) -> io::Result<usize> {
    let sockets = [listeners.clients.as_fd(), listeners.admin.as_fd(), takeover.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(&sockets));
    Ok(rustix::net::sendmsg(stream, &[IoSlice::new(&[PROTOCOL])], &mut attached, SendFlags::empty())?)
}

fn receive(stream: &UnixStream) -> io::Result<[OwnedFd; 3]> {
    let (mut protocol, mut space) = ([0], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))]);
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(stream, &mut [IoSliceMut::new(&mut protocol)], &mut attached, RecvFlags::empty())?;
    let sockets: Vec<_> = match (protocol, attached.drain().next()) {
        ([PROTOCOL], Some(RecvAncillaryMessage::ScmRights(sockets))) => sockets.collect(),
        _ => Vec::new(),
    };
    sockets.try_into().map_err(|_| io::Error::other("the other process did not hand its sockets over"))
}

const PROTOCOL: u8 = 1;
const TIMEOUT: Duration = Duration::from_secs(10);
/// How long a new process waits for the first probes of all its backends.
pub const FIRST_PROBES_TIMEOUT: Duration = Duration::from_secs(1);
