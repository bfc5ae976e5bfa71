//! What a client connection needs from the rest of the gateway.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use http::Request;

use super::client::Client;
use super::reply::Reply;
use super::totals::WorkerTotals;
use super::worker_state::WorkerState;
use crate::cluster::ClusterSnapshot;
use crate::config::ProcessConfig;
use crate::io::Source;
use crate::telemetry::ProcessMetrics;

/// The clusters, as one worker can serve them.
pub trait Services: 'static {
    type Service: Service;

    fn config(&self) -> Arc<ProcessConfig>;

    fn metrics(&self) -> &ProcessMetrics;

    fn totals(&self) -> &WorkerTotals;

    fn by_address(&self, local: SocketAddr) -> Option<Rc<Self::Service>>;

    /// `name` is the TLS server name. It does not count on an address that a cluster has to itself, served or not.
    fn by_hello(&self, local: SocketAddr, name: Option<&str>) -> Option<Rc<Self::Service>>;
}

/// One cluster on one worker. The request path implements this, so that the code for connections does not depend on it.
pub trait Service: 'static {
    fn worker(&self) -> &Rc<WorkerState>;

    fn snapshot(&self) -> Arc<ClusterSnapshot>;

    /// Starts a task for the request. The task ends with the response, or as soon as the client is gone.
    fn serve(self: &Rc<Self>, client: &Rc<Client>, request: Request<Source>, reply: Reply);

    fn until_draining(&self) -> impl Future<Output = ()>;
}
