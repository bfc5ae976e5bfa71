//! The listening sockets.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, UnixListener};

use super::start_error::StartError;
use crate::config::{Config, DEFAULT_ADMIN_LISTEN};

pub struct Listeners {
    pub clients: TcpListener,
    pub admin: Rc<TcpListener>,
    /// The Unix socket on which a successor process asks for these listeners.
    pub takeover: Option<UnixListener>,
}

impl Listeners {
    pub fn bind(config: &Config, admin: Option<Rc<TcpListener>>) -> Result<Self, StartError> {
        let clients = bind(config.listen).map_err(|error| {
            let remedy = match error.kind() {
                ErrorKind::AddrInUse => {
                    "stop what is listening there, or add --takeover if that is another evenkeel"
                }
                ErrorKind::AddrNotAvailable => "this host lacks that address; for a VIP, listen on 0.0.0.0",
                _ => "choose another address with --listen",
            };
            StartError::Listen { address: config.listen, error, remedy }
        })?;
        let admin = admin.map_or_else(|| bind_admin(config.admin_listen), Ok)?;
        Ok(Self { takeover: listen_for_takeover(clients.local_addr()?), clients, admin })
    }
}

/// Binds the admin listener. If no address is configured and the default port is taken, it uses a free port, so that a
/// second gateway on a host starts without extra flags.
pub fn bind_admin(wanted: Option<SocketAddr>) -> Result<Rc<TcpListener>, StartError> {
    let address = wanted.unwrap_or(DEFAULT_ADMIN_LISTEN);
    let listener = match bind(address) {
        Err(error) if wanted.is_none() && error.kind() == ErrorKind::AddrInUse => {
            tracing::warn!(%address, "the default admin port is taken; using a free one. Set --admin-listen to choose");
            bind((Ipv4Addr::LOCALHOST, 0).into())
        }
        bound => bound,
    }
    .map_err(|error| StartError::Listen { address, error, remedy: "choose another address with --admin-listen" })?;
    tracing::info!(admin = %listener.local_addr()?, "admin listener is up");
    Ok(Rc::new(listener))
}

/// The usual soft limit of 1,024 would stop the gateway at a thousand clients.
pub fn raise_file_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // If the limit cannot be raised, the gateway runs with the current one.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Returns how many clients the limit on open files allows. A quarter of the file descriptors are reserved for
/// backends, key files and the admin listener.
pub fn max_clients() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |files| (files - files / 4) as usize)
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() && address.ip().is_unspecified() {
        socket.set_only_v6(false)?;
    }
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

/// This is enough for every node of the largest cluster to reconnect at once. The kernel caps it at `somaxconn`.
const BACKLOG: i32 = 16_384;

fn listen_for_takeover(address: SocketAddr) -> Option<UnixListener> {
    let listener = UnixListener::bind(takeover_address(address));
    listener.inspect_err(|error| tracing::warn!(%error, "--takeover will not work on this process")).ok()
}

/// The abstract Unix socket on which the gateway that listens on `address` offers its sockets to a successor.
pub fn takeover_address(address: SocketAddr) -> String {
    format!("\0evenkeel/takeover/{address}")
}
