//! The addresses of a backend that is named by DNS. A resolver that fails or hangs changes nothing.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::Backend;
use super::cluster::Board;
use crate::config::Endpoint;

/// The resolver's last good answer. The address that took the last connection comes first.
#[derive(Debug, Default)]
pub struct Addresses(Mutex<Vec<SocketAddr>>);

impl Addresses {
    /// It waits for the resolver only if that has never answered.
    pub async fn get(&self, endpoint: &Endpoint) -> io::Result<Vec<SocketAddr>> {
        if self.known().is_empty() {
            self.resolve(endpoint).await?;
        }
        Ok(self.known().clone())
    }

    pub fn prefer(&self, address: SocketAddr) {
        self.known().sort_by_key(|other| *other != address);
    }

    async fn resolve(&self, endpoint: &Endpoint) -> io::Result<()> {
        let mut found: Vec<_> =
            tokio::net::lookup_host((endpoint.host.as_str(), endpoint.port)).await?.collect();
        if found.is_empty() {
            return Err(io::Error::other("its name has no address"));
        }
        let mut known = self.known();
        found.sort_by_key(|address| Some(address) != known.first());
        *known = found;
        Ok(())
    }

    fn known(&self) -> MutexGuard<'_, Vec<SocketAddr>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// It makes one lookup at a time and sets no deadline, because a lookup holds a thread until it ends.
pub(super) async fn keep_resolving(board: Rc<Board>, backend: Arc<Backend>) {
    let endpoint = &backend.config.endpoint;
    if endpoint.host.parse::<IpAddr>().is_ok() {
        return;
    }
    let mut has_warned = false;
    loop {
        let is_ready = board.amend(&backend, |member| member.is_ready()) == Some(true);
        tokio::time::sleep(if is_ready { INTERVAL } else { INTERVAL_WHILE_OUT }).await;
        match backend.addresses.resolve(endpoint).await {
            Ok(()) => has_warned = false,
            // With no address at all, the readiness probe reports the failure.
            Err(_) if has_warned || backend.addresses.known().is_empty() => {}
            Err(error) => {
                has_warned = true;
                tracing::warn!(
                    backend = &*backend.name,
                    reason = error.to_string().as_str(),
                    "the backend's name cannot be resolved; its last address stays in use"
                );
            }
        }
    }
}

const INTERVAL: Duration = Duration::from_secs(5);
/// The backend may have come back at another address.
const INTERVAL_WHILE_OUT: Duration = Duration::from_secs(1);
