//! Binds the admin listener, and serves it until a successor does.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::listeners;
use super::start_error::StartError;
use crate::admin::{Admin, serve_admin};
use crate::config::DEFAULT_ADMIN_LISTEN;

pub struct AdminServer {
    /// The socket to hand to a successor. It changes when the default port becomes free.
    listener: watch::Sender<Rc<TcpListener>>,
    is_closing: watch::Sender<bool>,
    tasks: JoinSet<()>,
}

/// If no address is configured and the default port is taken, this uses a free port, so that a second gateway on a host
/// starts without extra flags.
pub fn bind(wanted: Option<SocketAddr>) -> Result<TcpListener, StartError> {
    let address = wanted.unwrap_or(DEFAULT_ADMIN_LISTEN);
    match listeners::bind(address) {
        Err(error) if wanted.is_none() && error.kind() == ErrorKind::AddrInUse => {
            tracing::warn!(
                %address,
                "the default admin port is taken; using another until it is free. Set --admin-listen to choose"
            );
            listeners::bind((Ipv4Addr::LOCALHOST, 0).into())
        }
        bound => bound,
    }
    .map_err(|error| StartError::Listen { address, error, remedy: "choose another address with --admin-listen" })
}

impl AdminServer {
    pub fn start(admin: &Admin, listener: TcpListener, wanted: Option<SocketAddr>) -> Self {
        let lacks_default_port = wanted.is_none() && listener.local_addr().ok() != Some(DEFAULT_ADMIN_LISTEN);
        let listener = watch::Sender::new(Rc::new(listener));
        let is_closing = watch::Sender::new(false);
        let mut tasks = JoinSet::new();
        tasks.spawn_local(serve(admin.clone(), listener.borrow().clone(), is_closing.subscribe()));
        if lacks_default_port {
            let (admin, listener, mut is_closing) = (admin.clone(), listener.clone(), is_closing.subscribe());
            tasks.spawn_local(async move {
                let default = tokio::select! {
                    default = wait_for_default_port() => Rc::new(default),
                    _ = is_closing.changed() => return,
                };
                listener.send_replace(default.clone());
                serve(admin, default, is_closing).await;
            });
        }
        Self { listener, is_closing, tasks }
    }

    pub fn listener(&self) -> Rc<TcpListener> {
        self.listener.borrow().clone()
    }

    /// Stops accepting, and lets the requests that are under way finish.
    pub async fn close(self) {
        self.is_closing.send_replace(true);
        drop(self.listener);
        self.tasks.join_all().await;
    }
}

async fn serve(admin: Admin, listener: Rc<TcpListener>, mut is_closing: watch::Receiver<bool>) {
    if let Ok(address) = listener.local_addr() {
        tracing::info!(admin = %address, "admin listener is up");
    }
    serve_admin(admin, listener, async { drop(is_closing.changed().await) }).await;
}

/// Binds the default port once it has been free for a while. A shorter gap may be the restart of another gateway, whose
/// health checks must not be answered by this one.
async fn wait_for_default_port() -> TcpListener {
    let mut free_for = Duration::ZERO;
    loop {
        sleep(POLL).await;
        free_for = if listeners::is_free(DEFAULT_ADMIN_LISTEN) { free_for + POLL } else { Duration::ZERO };
        if free_for >= MIN_FREE_TIME
            && let Ok(listener) = listeners::bind(DEFAULT_ADMIN_LISTEN)
        {
            return listener;
        }
    }
}

const POLL: Duration = Duration::from_millis(250);
/// systemd starts a gateway that has crashed again after 1 s.
const MIN_FREE_TIME: Duration = Duration::from_secs(3);
