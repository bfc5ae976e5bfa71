//! The listening sockets of the clusters that have an address of their own.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use tokio::net::TcpListener;
use tokio::sync::watch;

use super::listeners;
use crate::config::{ClusterConfig, covers};

pub type Sockets = BTreeMap<SocketAddr, Rc<TcpListener>>;

#[derive(Default)]
pub struct ClusterListeners {
    sockets: watch::Sender<Sockets>,
    /// Why each address that is wanted and not bound could not be.
    failures: RefCell<BTreeMap<SocketAddr, String>>,
}

impl ClusterListeners {
    pub fn subscribe(&self) -> watch::Receiver<Sockets> {
        self.sockets.subscribe()
    }

    /// Takes a socket over from the process before. The next `bind` closes it if no cluster wants it.
    pub fn inherit(&self, socket: TcpListener) -> std::io::Result<()> {
        let address = socket.local_addr()?;
        self.sockets.send_modify(|sockets| drop(sockets.insert(address, Rc::new(socket))));
        Ok(())
    }

    /// Opens and closes sockets, so that they are those that `clusters` need beside the `shared` one.
    pub fn bind(&self, shared: SocketAddr, clusters: &[Arc<ClusterConfig>]) {
        let own = clusters.iter().filter_map(|cluster| Some((cluster.selection.listen()?, cluster.name())));
        let wanted: BTreeMap<_, _> = own.filter(|(address, _)| !covers(shared, *address)).collect();
        let (mut sockets, failed_before) = (self.sockets.borrow().clone(), self.failures.take());
        sockets.retain(|address, _| wanted.contains_key(address));
        let bound: BTreeSet<_> = sockets.keys().copied().collect();
        for (address, cluster) in wanted.into_iter().filter(|(address, _)| !bound.contains(address)) {
            match listeners::bind(address) {
                Ok(socket) => drop(sockets.insert(address, Rc::new(socket))),
                Err(error) => {
                    if !failed_before.contains_key(&address) {
                        tracing::warn!(cluster, %address, %error, "cannot listen on the cluster's own address");
                    }
                    let failure =
                        format!("listen: cannot listen on {address}: {error}; the gateway keeps trying");
                    self.failures.borrow_mut().insert(address, failure);
                }
            }
        }
        if !sockets.keys().eq(self.sockets.borrow().keys()) {
            self.sockets.send_replace(sockets);
        }
    }

    pub fn failure(&self, address: SocketAddr) -> Option<String> {
        self.failures.borrow().get(&address).cloned()
    }

    pub fn has_failures(&self) -> bool {
        !self.failures.borrow().is_empty()
    }

    pub fn close(&self) {
        self.sockets.send_replace(Sockets::new());
    }
}
