//! Learns from API discovery whether a resource can be compared, and how to read it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use http::StatusCode;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::reader::{Collection, Participant, Reader};
use crate::kube::api_resource::ApiResource;
use crate::kube::responses;
use crate::limits::{RecentMap, TokenBucket, WeakMap};

/// The discovery documents, by their paths.
pub struct Catalog {
    documents: RefCell<RecentMap<String, Rc<Document>, MAX_DOCUMENTS>>,
    fetching: WeakMap<String, Mutex<()>>,
    /// Limits the requests for documents that only a client has named, and that may not exist.
    lookup_limiter: RefCell<TokenBucket>,
}

struct Document {
    fetched_at: Instant,
    /// Whether the last fetch has failed, so that `resources` are those of an earlier one.
    has_failed: bool,
    /// Whether each stored resource is namespaced, by its plural.
    resources: HashMap<String, bool>,
}

impl Catalog {
    pub fn new(now: Instant) -> Self {
        let lookup_limiter = RefCell::new(TokenBucket::new(MAX_LOOKUP_BURST, LOOKUPS_PER_SECOND, now));
        Self { documents: RefCell::default(), fetching: WeakMap::default(), lookup_limiter }
    }

    /// Looks a resource up without a request.
    pub fn known(&self, resource: &ApiResource) -> Option<Collection> {
        let is_namespaced = *self.document(resource)?.resources.get(resource.as_resource().plural)?;
        Some(Collection::new(resource.clone(), is_namespaced))
    }

    /// Returns `None` if the resource is not one that apiservers store, or if no backend says so now.
    pub async fn find(
        &self,
        resource: &ApiResource,
        reader: &Reader,
        participants: &[Participant],
    ) -> Option<Collection> {
        let max_age = if self.known(resource).is_some() { MAX_AGE } else { FRESH };
        self.refresh(resource, reader, participants, max_age, || true).await?;
        self.known(resource)
    }

    /// Whether a fresh document lists the resource. An aggregated server can take a custom resource's place.
    pub async fn confirms(
        &self,
        resource: &ApiResource,
        reader: &Reader,
        participants: &[Participant],
    ) -> bool {
        let may_fetch =
            || self.known(resource).is_some() || self.lookup_limiter.borrow_mut().take(Instant::now());
        let document = self.refresh(resource, reader, participants, FRESH, may_fetch).await;
        document.is_some_and(|document| !document.has_failed) && self.known(resource).is_some()
    }

    /// Returns `None` if the document is too old and cannot be fetched.
    async fn refresh(
        &self,
        resource: &ApiResource,
        reader: &Reader,
        participants: &[Participant],
        max_age: Duration,
        may_fetch: impl FnOnce() -> bool,
    ) -> Option<Rc<Document>> {
        let is_current =
            || self.document(resource).is_some_and(|document| document.fetched_at.elapsed() < max_age);
        if is_current() {
            return self.document(resource);
        }
        let path = resource.as_resource().api_path();
        let fetching = self.fetching.get_or_insert_with(path.clone(), Mutex::default);
        let _only_one = fetching.lock().await;
        if !is_current() {
            let from = choose(participants).filter(|_| may_fetch())?;
            let response = reader.discover(from, resource, TIMEOUT).await;
            let resources = match response {
                Some(response)
                    if responses::has_passed_two_servers(response.headers()) && !resource.is_built_in() =>
                {
                    Some(HashMap::new())
                }
                Some(response) if matches!(response.status(), StatusCode::OK | StatusCode::NOT_FOUND) => {
                    Some(responses::stored_resources(response.body()).collect())
                }
                _ => None,
            };
            // A failure is recorded too, so that those who wait for the lock do not each try again.
            let has_failed = resources.is_none();
            let resources =
                resources.or_else(|| Some(self.document(resource)?.resources.clone())).unwrap_or_default();
            self.documents
                .borrow_mut()
                .insert(path, Rc::new(Document { fetched_at: Instant::now(), has_failed, resources }));
        }
        self.document(resource)
    }

    fn document(&self, resource: &ApiResource) -> Option<Rc<Document>> {
        self.documents.borrow().get(&resource.as_resource().api_path()).cloned()
    }
}

/// A backend that is in step answers soon, and knows the newest definitions.
fn choose(participants: &[Participant]) -> Option<&Participant> {
    let in_step: Vec<_> =
        participants.iter().filter(|participant| participant.backend.timing.is_in_step()).collect();
    fastrand::choice(in_step).or_else(|| fastrand::choice(participants))
}

const MAX_LOOKUP_BURST: u32 = 64;
const LOOKUPS_PER_SECOND: f64 = 2.0;
const MAX_DOCUMENTS: usize = 1024;
/// A document that lacks a resource is fetched again once it is this old, in case the resource is new.
const FRESH: Duration = Duration::from_secs(3);
/// A custom resource can be deleted, and defined again with another scope.
const MAX_AGE: Duration = Duration::from_mins(10);
const TIMEOUT: Duration = Duration::from_secs(2);
