//! Learns a backend's current version of a watched resource, as the watch's own user.
//!
//! The consistent list that tells it also starts the backend's cache for a custom resource, and brings
//! a running cache up to date.

use std::future::poll_fn;
use std::rc::Rc;
use std::time::{Duration, Instant};

use http::StatusCode;

use super::Watch;
use super::stream::{Item, Stream};
use crate::api::version::Version;
use crate::api::watch::{Event, EventKind, WatchRequest, list_version};
use crate::backend::{Listing, Load, Target};
use crate::body::Upload;

impl Watch {
    /// The backend's version as of now, or an earlier finding if that was `enough`.
    pub(super) async fn current_version(&self, target: &Rc<Target>, enough: Version) -> Option<Version> {
        let (cache, asked) = (target.member().caches.of(&self.resource()), Instant::now());
        // Whoever holds the lock has a deadline.
        let mut listing = cache.listing.lock().await;
        if let Some(known) = listing.filter(|known| known.version >= enough || known.asked >= asked) {
            return Some(known.version);
        }
        let asked = Instant::now();
        let version = tokio::time::timeout(PATIENCE, self.list(target)).await.ok()??;
        *listing = Some(Listing { version, asked });
        Some(version)
    }

    /// Opens a watch for the gateway's own use, and gives the version of its first event if that is a
    /// bookmark. No event lies between where that watch started and there.
    pub(super) async fn first_bookmark(&self, target: &Rc<Target>, path: &str) -> Option<Version> {
        let mut request = self.call.head.get(path).filter(|_| self.caller_is_current())?;
        request.headers_mut().remove("audit-id");
        let answer = self.proxy.attempt(target, &self.call, request, &mut Upload::none()).await.ok()?;
        if answer.head.status != StatusCode::OK
            || answer.head.headers.get("content-type") != self.content_type.as_ref()
        {
            return None;
        }
        let mut load = Load::request(target.clone());
        load.lift();
        let mut stream = Stream::new(self, answer.body, load, false);
        let Item::Event(frame) = poll_fn(|cx| stream.poll_item(cx)).await else { return None };
        let bookmark =
            Event::parse(self.encoding?, &frame).filter(|event| event.kind == EventKind::Bookmark)?;
        self.learn_type(&bookmark);
        bookmark.version()
    }

    async fn list(&self, target: &Rc<Target>) -> Option<Version> {
        const METADATA: &str =
            "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
        let (uri, resource) = (&self.call.head.uri, self.resource());
        let path = WatchRequest::list_target(uri, &resource);
        loop {
            let request = self.call.head.errand(&path, METADATA).filter(|_| self.caller_is_current())?;
            match self.proxy.errand(target, &self.call, request).await? {
                (StatusCode::OK, list) => return list_version(&list),
                (StatusCode::FORBIDDEN, _) => {
                    return self
                        .first_bookmark(target, &WatchRequest::empty_watch_list_target(uri, &resource))
                        .await;
                }
                // The cache is starting.
                (StatusCode::TOO_MANY_REQUESTS, _) => tokio::time::sleep(Duration::from_millis(200)).await,
                _ => return None,
            }
        }
    }
}

const PATIENCE: Duration = Duration::from_secs(10);
