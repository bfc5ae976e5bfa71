//! Hands the listening sockets from a running gateway to its successor.
//!
//! The sockets themselves are passed, over a Unix socket. With `SO_REUSEPORT` each process would have its own accept
//! queue, and the connections left in the old queue would be reset.
//!
//! The old process sends one byte with the sockets attached. The new one answers with one byte when it has them.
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
use super::listeners::{self, Listeners};
use super::start_error::StartError;
use crate::admin::client::{AdminClient, Scope};
use crate::cluster::Cluster;
use crate::config::{Config, Endpoint};
use crate::overrides::Overrides;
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

    /// Takes the sockets, the drains and the blocks over, and returns the admin listener with the others. It first waits until this
    /// process can serve, so that a bad config cannot replace a good one. If it `has_same_flags` as the old process, an admin
    /// address that is not set has been removed from the config.
    pub async fn take_over(
        self,
        config: &Config,
        cluster: &Cluster,
        overrides: &Overrides,
        has_same_flags: bool,
    ) -> Result<(Listeners, TcpListener), StartError> {
        until_able_to_serve(cluster, TIMEOUT).await?;
        let _ = timeout(FIRST_PROBES_TIMEOUT, cluster.snapshot().wait_for(|snapshot| snapshot.is_settled()))
            .await;

        let failed = |error: io::Error| StartError::Takeover(error.to_string());
        let mut stream = UnixStream::connect(listeners::takeover_address(self.0)).await.map_err(failed)?;
        check_peer(&stream).map_err(failed)?;
        let receiving = stream.async_io(Interest::READABLE, || receive(&stream));
        let [clients, admin, takeover] =
            timeout(TIMEOUT, receiving).await.map_err(|e| failed(e.into()))?.map_err(failed)?;
        let admin = TcpListener::from_std(admin.into())?;
        let old = AdminClient(admin.local_addr()?);
        tokio::join!(inherit_drains(&old, cluster), inherit_orders(&old, overrides));
        until_able_to_serve(cluster, HANDOVER_STEP_TIMEOUT).await?;
        let admin = match config.admin_listen {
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

async fn until_able_to_serve(cluster: &Cluster, limit: Duration) -> Result<(), StartError> {
    let mut snapshot = cluster.snapshot();
    if timeout(limit, snapshot.wait_for(|snapshot| snapshot.can_serve())).await.is_err() {
        return Err(StartError::Takeover(format!(
            "no backend can serve: {}",
            snapshot.borrow().why_unavailable()
        )));
    }
    Ok(())
}

/// The drains are read from `/status`, because every release shows them there.
async fn inherit_drains(old: &AdminClient, cluster: &Cluster) {
    let status = timeout(HANDOVER_STEP_TIMEOUT, old.status(Scope::Local)).await;
    match status.unwrap_or(Err("it does not answer".into())) {
        Ok(status) => {
            cluster.restore_drains(status.drains().filter_map(|name| Endpoint::parse(name).ok()).collect())
        }
        Err(why) => tracing::warn!(reason = why.as_str(), "cannot ask the old process for its drains"),
    }
}

/// An older release has no orders, and `inherit_drains` reports a process that does not answer.
async fn inherit_orders(old: &AdminClient, overrides: &Overrides) {
    if let Ok(Ok(orders)) = timeout(HANDOVER_STEP_TIMEOUT, old.orders()).await {
        overrides.inherit(&orders);
    }
}

/// The running gateway's side of a takeover.
pub struct Offer<'a> {
    pub listeners: &'a Listeners,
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
            stream.async_io(Interest::WRITABLE, || send(&stream, &sockets)).await?;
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

fn send(stream: &UnixStream, sockets: &[BorrowedFd<'_>; 3]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(sockets));
    Ok(rustix::net::sendmsg(stream, &[IoSlice::new(&[PROTOCOL])], &mut attached, SendFlags::empty())?)
}

fn receive(stream: &UnixStream) -> io::Result<[OwnedFd; 3]> {
    let (mut message, mut space) = ([0; 256], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))]);
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::net::recvmsg(
        stream,
        &mut [IoSliceMut::new(&mut message)],
        &mut attached,
        RecvFlags::empty(),
    )?;
    let sockets: Vec<_> = match (&message[..received.bytes], attached.drain().next()) {
        ([PROTOCOL], Some(RecvAncillaryMessage::ScmRights(sockets))) => sockets.collect(),
        ([REFUSED, reason @ ..], _) => {
            return Err(io::Error::other(printable(&String::from_utf8_lossy(reason))));
        }
        _ => Vec::new(),
    };
    // A copy that a successor inherited by accident would keep the port open after that process had closed it.
    sockets.iter().try_for_each(|socket| fcntl_setfd(socket, FdFlags::CLOEXEC))?;
    sockets.try_into().map_err(|_| io::Error::other("the other process did not hand its sockets over"))
}

const PROTOCOL: u8 = 1;
const REFUSED: u8 = 0;
const TIMEOUT: Duration = Duration::from_secs(10);
/// The new process takes two such steps while the old one waits for `TIMEOUT`.
const HANDOVER_STEP_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How long a new process waits for the first probes of all its backends.
pub const FIRST_PROBES_TIMEOUT: Duration = Duration::from_secs(1);
