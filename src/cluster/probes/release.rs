//! Learns a backend's release in `tokens-only` mode, which has no front-proxy check to do that.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, Uri};
use tokio::time::{sleep, timeout};

use crate::clock::within;
use crate::cluster::backend::Backend;
use crate::cluster::control_connection::ControlConnection;
use crate::cluster::publisher::SnapshotPublisher;
use crate::kube::version::Release;

pub async fn keep_reading_release(publisher: Rc<SnapshotPublisher>, backend: Arc<Backend>) {
    while let Some(state) = publisher.state_of(&backend) {
        if !state.condition.may_have_restarted()
            && let Some(release) =
                within(TIMEOUT, Box::pin(read_release(&publisher, &backend))).await.flatten()
        {
            publisher.update_backend(&backend, |state| state.public_release = Some(release));
            publisher.publish();
        }
        sleep(MIN_GAP).await;
        // The readiness probe sends this notification whenever it may have reached a new process.
        let _ = timeout(INTERVAL, backend.check_front_proxy_now.notified()).await;
    }
}

/// Returns `None` if the backend does not show anonymous callers its version.
async fn read_release(publisher: &SnapshotPublisher, backend: &Backend) -> Option<Release> {
    let (config, pki) = publisher.settings();
    let tls = pki.without_certificate.http1.clone();
    let mut connection = ControlConnection::open(backend, tls, config.timeouts.dial).await.ok()?;
    let request = ControlConnection::request(backend, Method::GET, Uri::from_static("/version"));
    Release::from_version_info(connection.call(request, "").await.ok()?.body())
}

const INTERVAL: Duration = Duration::from_secs(60);
const MIN_GAP: Duration = Duration::from_millis(100);
const TIMEOUT: Duration = Duration::from_secs(20);
