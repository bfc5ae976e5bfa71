//! What a client connection needs from the rest of the gateway.

use std::rc::Rc;
use std::sync::Arc;

use http::Request;

use super::client::Client;
use super::reply::Reply;
use super::worker_state::WorkerState;
use crate::cluster::ClusterSnapshot;
use crate::io::Source;

/// The request path implements this, so that the code for connections does not depend on it.
pub trait Service: 'static {
    fn worker(&self) -> &Rc<WorkerState>;

    fn snapshot(&self) -> Arc<ClusterSnapshot>;

    /// Starts a task for the request. The task ends with the response, or as soon as the client is gone.
    fn serve(self: &Rc<Self>, client: &Rc<Client>, request: Request<Source>, reply: Reply);

    fn until_draining(&self) -> impl Future<Output = ()>;
}
