//! Looks a backend's name up again at intervals.

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use crate::cluster::backend::Backend;
use crate::cluster::publisher::SnapshotPublisher;
use crate::cluster::snapshot::until_idleness_is;

/// Refreshes the backend's addresses. It runs one lookup at a time and sets no deadline, because a lookup occupies a
/// thread until it ends.
pub async fn keep_resolving(publisher: Rc<SnapshotPublisher>, backend: Arc<Backend>) {
    let endpoint = &backend.config.endpoint;
    if endpoint.host.parse::<IpAddr>().is_ok() {
        return;
    }
    let mut has_warned = false;
    loop {
        let is_ready = publisher.update_backend(&backend, |state| state.is_ready()) == Some(true);
        let pause = publisher.draft.borrow().pace(if is_ready { INTERVAL } else { NOT_READY_INTERVAL });
        let (is_idle, snapshots) = (publisher.draft.borrow().is_idle, publisher.published.subscribe());
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            () = until_idleness_is(false, &snapshots), if is_idle => {}
        }
        match backend.addresses.resolve(endpoint).await {
            Ok(()) => has_warned = false,
            // With no address at all, the readiness probe reports the failure.
            Err(_) if has_warned || backend.addresses.known().is_empty() => {}
            Err(error) => {
                has_warned = true;
                tracing::warn!(
                    cluster = backend.cluster(),
                    backend = &*backend.name,
                    reason = error.to_string().as_str(),
                    "the backend's name cannot be resolved; its last address stays in use"
                );
            }
        }
    }
}

const INTERVAL: Duration = Duration::from_secs(5);

/// Lookups are more frequent while a backend is not ready, because it may have come back at another address.
const NOT_READY_INTERVAL: Duration = Duration::from_secs(1);
