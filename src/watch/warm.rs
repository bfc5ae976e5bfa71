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
use crate::kube::version::Version;
use crate::kube::watch::{Event, EventKind, WatchRequest, list_version};
use crate::upstream::{Load, Target};

/// Why a version could not be learned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Untold {
    NotNow,
    /// This caller is not allowed, or the backend does not serve the resource.
    Never,
}

impl Watch {
    /// The backend's version as of now, or an earlier finding if that was `enough`.
    pub(super) async fn current_version(
        &self,
        target: &Rc<Target>,
        enough: Version,
    ) -> Result<Version, Untold> {
        let (cache, asked) = (target.member().caches.of(&self.resource()), Instant::now());
        // Whoever holds the lock has a deadline.
        let mut listing = cache.listing.lock().await;
        if let Some(known) = listing.filter(|known| known.version >= enough || known.asked >= asked) {
            return Ok(known.version);
        }
        // Lists that fail are not shared, and are made one after another at the pace of refreshes.
        let turn = target.refreshes.borrow_mut().book(Instant::now());
        tokio::time::sleep(turn.min(Duration::from_millis(20))).await;
        let asked = Instant::now();
        let version = tokio::time::timeout(PATIENCE, Box::pin(self.list(target)))
            .await
            .map_err(|_| Untold::NotNow)??;
        *listing = Some(Listing { version, asked });
        Ok(version)
    }

    /// Opens a watch for the gateway's own use, and gives the version of its first event if that is a
    /// bookmark. No event lies between where that watch started and there.
    pub(super) async fn first_bookmark(&self, target: &Rc<Target>, path: &str) -> Result<Version, Untold> {
        let mut request =
            self.call.head.get(path).filter(|_| self.caller_is_current()).ok_or(Untold::Never)?;
        request.headers_mut().remove(AUDIT_ID);
        let answer = self
            .proxy
            .attempt(target, &self.call, request, &mut Upload::none())
            .await
            .map_err(|_| Untold::NotNow)?;
        if answer.head.status != StatusCode::OK || !self.has_content_type_of(&answer.head.headers) {
            return Err(answer.head.status.into());
        }
        let mut stream = Stream::new(self, answer.body, Load::weightless(target.clone()), false);
        let Item::Event(frame) = poll_fn(|cx| stream.poll_item(cx)).await else { return Err(Untold::NotNow) };
        let event = self.encoding.and_then(|encoding| Event::parse(encoding, &frame)).ok_or(Untold::Never)?;
        match event.kind {
            EventKind::Bookmark => self.learn_type(&event),
            EventKind::Error => return Err(Untold::Never),
            _ => return Err(Untold::NotNow),
        }
        event.version().ok_or(Untold::Never)
    }

    async fn list(&self, target: &Rc<Target>) -> Result<Version, Untold> {
        const METADATA: &str =
            "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
        let (uri, resource) = (&self.call.head.uri, self.resource());
        let path = WatchRequest::list_target(uri, &resource);
        loop {
            let request = self
                .call
                .head
                .errand(&path, METADATA)
                .filter(|_| self.caller_is_current())
                .ok_or(Untold::Never)?;
            match self.proxy.errand(target, &self.call, request).await.ok_or(Untold::NotNow)? {
                (StatusCode::OK, list) => return list_version(&list).ok_or(Untold::Never),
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

impl From<StatusCode> for Untold {
    /// A definition reaches each server a moment apart, so a 404 may pass.
    fn from(status: StatusCode) -> Self {
        if matches!(status.as_u16(), 404 | 429 | 500..) { Self::NotNow } else { Self::Never }
    }
}

const PATIENCE: Duration = Duration::from_secs(10);
