//! Caches the addresses of a backend that has a DNS name. They stay in use if the resolver fails or hangs.

use std::io;
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::config::Endpoint;

/// The result of the last successful lookup. The address that accepted the last connection comes first.
#[derive(Debug, Default)]
pub struct Addresses(Mutex<Vec<SocketAddr>>);

impl Addresses {
    /// Returns the cached addresses. It waits for a lookup only if none has succeeded yet.
    pub async fn get(&self, endpoint: &Endpoint) -> io::Result<Vec<SocketAddr>> {
        if self.known().is_empty() {
            self.resolve(endpoint).await?;
        }
        Ok(self.known().clone())
    }

    pub fn prefer(&self, address: SocketAddr) {
        self.known().sort_by_key(|other| *other != address);
    }

    pub(super) async fn resolve(&self, endpoint: &Endpoint) -> io::Result<()> {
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

    pub(super) fn known(&self) -> MutexGuard<'_, Vec<SocketAddr>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
