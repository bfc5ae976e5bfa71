//! Hands the listening sockets from a running gateway to its successor.
//!
//! The sockets themselves are passed, over a Unix socket. With `SO_REUSEPORT` each process would have its own accept
//! queue, and the connections left in the old queue would be reset.
//!
//! The old process sends one byte with the sockets attached. The new one answers with one byte when it has them.
//! The listeners that clusters have to themselves come first, each with a byte of its own.
//! Without that answer, the old process keeps serving. An old process that refuses sends `REFUSED` and its reason.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

use super::admin_server::{self, AdminServer};
use super::cluster_listeners::ClusterListeners;
use super::clusters::Clusters;
use super::inheritance;
use super::listeners::{self, Listeners};
use super::start_error::StartError;
use crate::admin::client::AdminClient;
use crate::text::printable;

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

    /// Takes the sockets, the drains and the blocks over, and returns the admin listener with the others. `broken` is as
    /// for `inheritance::inherit`. If this process `has_same_flags` as the old one, an admin address that is not set has
    /// been removed from the config.
    pub async fn take_over(
        self,
        clusters: &Clusters,
        broken: &[String],
        has_same_flags: bool,
    ) -> Result<(Listeners, TcpListener), StartError> {
        inheritance::until_probed(clusters, TIMEOUT).await?;

        let failed = |error: io::Error| StartError::Takeover(error.to_string());
        let mut stream = UnixStream::connect(listeners::takeover_address(self.0)).await.map_err(failed)?;
        check_peer(&stream).map_err(failed)?;
        let receiving = receive_all(&stream, &clusters.listeners);
        let [clients, admin, takeover] =
            timeout(TIMEOUT, receiving).await.map_err(|e| failed(e.into()))?.map_err(failed)?;
        let admin = TcpListener::from_std(admin.into())?;
        inheritance::inherit(&AdminClient::new(admin.local_addr()?), clusters, broken).await?;
        let admin = match clusters.config().admin_listen {
            Some(wanted) if wanted != admin.local_addr()? => admin_server::bind(Some(wanted))?,
            None if has_same_flags && !admin.local_addr()?.ip().is_loopback() => admin_server::bind(None)?,
            _ => admin,
        };
        let (clients, takeover) =
            (TcpListener::from_std(clients.into())?, UnixListener::from_std(takeover.into())?);
        stream.write_u8(PROTOCOL).await.map_err(failed)?;
        tracing::info!("took the port over");
        Ok((Listeners { clients, takeover: Some(takeover) }, admin))
    }
}

/// Puts the clusters' own listeners into `of_clusters`, and returns the three sockets that every gateway has.
async fn receive_all(stream: &UnixStream, of_clusters: &ClusterListeners) -> io::Result<[OwnedFd; 3]> {
    loop {
        let (kind, sockets) = stream.async_io(Interest::READABLE, || receive(stream)).await?;
        if kind != CLUSTER_LISTENER {
            return sockets
                .try_into()
                .map_err(|_| io::Error::other("the other process did not hand its sockets over"));
        }
        for socket in sockets {
            of_clusters.inherit(TcpListener::from_std(socket.into())?)?;
        }
    }
}

/// The running gateway's side of a takeover.
pub struct Offer<'a> {
    pub listeners: &'a Listeners,
    pub of_clusters: &'a ClusterListeners,
    pub admin: &'a AdminServer,
}

/// A process that asks for the sockets.
pub struct Candidate(UnixStream);

impl Offer<'_> {
    pub async fn next_candidate(&self) -> Candidate {
        let Some(listener) = &self.listeners.takeover else { return std::future::pending().await };
        loop {
            match listener.accept().await {
                Ok((stream, _)) if check_peer(&stream).is_ok() => return Candidate(stream),
                // Another user's process is dropped with no pause, so that it cannot keep a real successor waiting.
                Ok(_) => tokio::task::yield_now().await,
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        }
    }

    /// Hands the sockets over, unless there is a `refusal`. Returns whether the candidate has taken them.
    pub async fn hand_over(&self, Candidate(mut stream): Candidate, refusal: Option<&str>) -> bool {
        let exchange = async {
            if let Some(reason) = refusal {
                stream.write_all(&[&[REFUSED], reason.as_bytes()].concat()).await?;
                return Err(io::Error::other(reason));
            }
            let takeover = self.listeners.takeover.as_ref().ok_or(ErrorKind::NotFound)?;
            let admin = self.admin.listener();
            let sockets = [self.listeners.clients.as_fd(), admin.as_fd(), takeover.as_fd()];
            let of_clusters = self.of_clusters.subscribe().borrow().clone();
            for listener in of_clusters.values() {
                stream
                    .async_io(Interest::WRITABLE, || send(&stream, CLUSTER_LISTENER, &[listener.as_fd()]))
                    .await?;
            }
            stream.async_io(Interest::WRITABLE, || send(&stream, PROTOCOL, &sockets)).await?;
            stream.read_u8().await
        };
        match timeout(TIMEOUT, exchange).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(_) => {
                tracing::info!("a new process has taken the port over");
                true
            }
            Err(error) => {
                tracing::warn!(%error, "a takeover failed; this process keeps serving");
                drop(stream);
                sleep(RETRY_PAUSE).await;
                false
            }
        }
    }
}

impl Candidate {
    pub fn pid(&self) -> Option<u32> {
        self.0.peer_cred().ok()?.pid()?.try_into().ok()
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

fn send(stream: &UnixStream, kind: u8, sockets: &[BorrowedFd<'_>]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(sockets));
    Ok(rustix::net::sendmsg(stream, &[IoSlice::new(&[kind])], &mut attached, SendFlags::empty())?)
}

/// Returns one message's byte and its sockets. The kernel ends a read after a message that has sockets attached.
fn receive(stream: &UnixStream) -> io::Result<(u8, Vec<OwnedFd>)> {
    let (mut message, mut space) = ([0; 256], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))]);
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::net::recvmsg(
        stream,
        &mut [IoSliceMut::new(&mut message)],
        &mut attached,
        RecvFlags::empty(),
    )?;
    let sockets: Vec<_> = match (&message[..received.bytes], attached.drain().next()) {
        ([PROTOCOL | CLUSTER_LISTENER], Some(RecvAncillaryMessage::ScmRights(sockets))) => sockets.collect(),
        ([REFUSED, reason @ ..], _) => {
            return Err(io::Error::other(printable(&String::from_utf8_lossy(reason))));
        }
        _ => Vec::new(),
    };
    // A copy that a successor inherited by accident would keep the port open after that process had closed it.
    sockets.iter().try_for_each(|socket| fcntl_setfd(socket, FdFlags::CLOEXEC))?;
    Ok((message[0], sockets))
}

const PROTOCOL: u8 = 1;
const CLUSTER_LISTENER: u8 = 2;
const REFUSED: u8 = 0;
const TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
