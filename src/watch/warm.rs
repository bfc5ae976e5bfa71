//! Learns a backend's current version of a watched resource, as the watch's own user.
//!
//! The consistent list that tells it also starts the backend's cache for a custom resource, and brings
//! a running cache up to date.

use std::future::poll_fn;
use std::rc::Rc;
use std::time::Duration;

use http::StatusCode;
use tokio::time::Instant;

use super::session::Watch;
use super::stream::{Item, Stream};
use crate::cluster::Listing;
use crate::io::Upload;
use crate::kube::responses::AUDIT_ID;
use crate::kube::version::ResourceVersion;
use crate::kube::watch::{Event, EventKind, WatchRequest, list_version};
use crate::upstream::{BackendHandle, InFlightGuard};

/// Why a version could not be learned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LookupError {
    Transient,
    /// This caller is not allowed, or the backend does not serve the resource.
    Permanent,
}

impl Watch {
    /// The backend's version as of now, or an earlier finding if that was `enough`.
    pub(super) async fn current_version(
        &self,
        target: &Rc<BackendHandle>,
        enough: ResourceVersion,
    ) -> Result<ResourceVersion, LookupError> {
        let (cache, asked) = (target.state().caches.of(&self.resource()), Instant::now());
        // Whoever holds the lock has a deadline.
        let mut listing = cache.listing.lock().await;
        if let Some(known) = listing.filter(|known| known.version >= enough || known.asked >= asked) {
            return Ok(known.version);
        }
        // Lists that fail are not shared, and are made one after another at the pace of refreshes.
        let turn = target.refreshes.borrow_mut().reserve(Instant::now());
        tokio::time::sleep(turn.min(Duration::from_millis(20))).await;
        let asked = Instant::now();
        let version = tokio::time::timeout(TIMEOUT, Box::pin(self.list(target)))
            .await
            .map_err(|_| LookupError::Transient)??;
        *listing = Some(Listing { version, asked });
        Ok(version)
    }

    /// Opens a watch for the gateway's own use, and gives the version of its first event if that is a
    /// bookmark. No event lies between where that watch started and there.
    pub(super) async fn first_bookmark(
        &self,
        target: &Rc<BackendHandle>,
        path: &str,
    ) -> Result<ResourceVersion, LookupError> {
        let mut request =
            self.call.head.get(path).filter(|_| self.caller_is_current()).ok_or(LookupError::Permanent)?;
        request.headers_mut().remove(AUDIT_ID);
        let answer = self
            .watches
            .sender
            .send(target, &self.call, request, &mut Upload::none())
            .await
            .map_err(|_| LookupError::Transient)?;
        if answer.head.status != StatusCode::OK || !self.has_content_type_of(&answer.head.headers) {
            return Err(answer.head.status.into());
        }
        let mut stream = Stream::new(self, answer.body, InFlightGuard::uncounted(target.clone()), false);
        let Item::Event(frame) = poll_fn(|cx| stream.poll_item(cx)).await else {
            return Err(LookupError::Transient);
        };
        let event = self
            .encoding
            .and_then(|encoding| Event::parse(encoding, &frame))
            .ok_or(LookupError::Permanent)?;
        match event.kind {
            EventKind::Bookmark => self.learn_type(&event),
            EventKind::Error => return Err(LookupError::Permanent),
            _ => return Err(LookupError::Transient),
        }
        event.version().ok_or(LookupError::Permanent)
    }

    async fn list(&self, target: &Rc<BackendHandle>) -> Result<ResourceVersion, LookupError> {
        const METADATA: &str =
            "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
        let (uri, resource) = (&self.call.head.uri, self.resource());
        let path = WatchRequest::list_target(uri, &resource);
        loop {
            let request = self
                .call
                .head
                .internal_get(&path, METADATA)
                .filter(|_| self.caller_is_current())
                .ok_or(LookupError::Permanent)?;
            match self
                .watches
                .sender
                .fetch(target, &self.call, request)
                .await
                .ok_or(LookupError::Transient)?
            {
                (StatusCode::OK, list) => return list_version(&list).ok_or(LookupError::Permanent),
                (StatusCode::FORBIDDEN, _) => {
                    let path = WatchRequest::empty_watch_list_target(uri, &resource);
                    return self.first_bookmark(target, &path).await;
                }
                // The cache is starting.
                (StatusCode::TOO_MANY_REQUESTS, _) => tokio::time::sleep(Duration::from_millis(200)).await,
                (status, _) => return Err(status.into()),
            }
        }
    }
}

impl From<StatusCode> for LookupError {
    /// A definition reaches each server a moment apart, so a 404 may pass.
    fn from(status: StatusCode) -> Self {
        if matches!(status.as_u16(), 404 | 429 | 500..) { Self::Transient } else { Self::Permanent }
    }
}

const TIMEOUT: Duration = Duration::from_secs(10);
