//! Finds out whether the apiservers store a custom resource themselves. An aggregated server may answer each user
//! differently, and need not show in its response that it has answered.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use http::StatusCode;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::cluster::{ClusterSnapshot, Question};
use crate::config::IdentityMode;
use crate::downstream::Call;
use crate::kube::api_resource::ApiResource;
use crate::kube::responses;
use crate::limits::{RecentMap, WeakMap};
use crate::routing::{PickConstraints, Router, Sender};

/// One worker's knowledge of stored resources.
pub struct StoredResources {
    router: Rc<Router>,
    sender: Rc<Sender>,
    /// What callers' own discovery requests have shown, and when those were sent.
    findings: RefCell<RecentMap<ApiResource, (bool, Instant), 1024>>,
    fetching: WeakMap<ApiResource, Mutex<()>>,
}

impl StoredResources {
    pub fn new(router: Rc<Router>, sender: Rc<Sender>) -> Self {
        Self { router, sender, findings: RefCell::default(), fetching: WeakMap::default() }
    }

    /// Whether the call's resource is known to be stored. A gateway with no credential asks in the caller's name.
    pub async fn includes(&self, call: &Call, snapshot: &ClusterSnapshot) -> bool {
        let Some(resource) = call.info.resource().as_ref().and_then(ApiResource::of) else { return false };
        if resource.is_built_in() {
            return true;
        }
        let is_stored = match snapshot.config.pki.mode() {
            IdentityMode::TokensOnly => {
                timeout(DISCOVERY_TIMEOUT, self.ask_as_caller(call, resource)).await.ok().flatten()
            }
            _ => snapshot.hints.ask(Question::IsStored(resource), DISCOVERY_TIMEOUT).await,
        };
        is_stored == Some(true)
    }

    /// A refusal is about one caller, and so is not remembered.
    async fn ask_as_caller(&self, call: &Call, resource: ApiResource) -> Option<bool> {
        let fetching = self.fetching.get_or_insert_with(resource.clone(), Mutex::default);
        let _only_one = fetching.lock().await;
        let now = Instant::now();
        if let Some((is_stored, _)) =
            self.findings.borrow().get(&resource).filter(|(_, at)| now < *at + MAX_AGE)
        {
            return Some(*is_stored);
        }
        let request = call.head.internal_get(&resource.as_resource().api_path(), "application/json")?;
        let backend = self.router.pick(call, PickConstraints::default(), now)?;
        let response = self
            .sender
            .fetch(&backend, call, request)
            .await
            .filter(|response| response.status() == StatusCode::OK)?;
        let is_stored = !responses::has_passed_two_servers(response.headers())
            && responses::stored_resources(response.body())
                .any(|(plural, _)| plural == resource.as_resource().plural);
        self.findings.borrow_mut().insert(resource, (is_stored, now));
        Some(is_stored)
    }
}

const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(2);
/// An aggregated server can take a custom resource's place.
const MAX_AGE: Duration = Duration::from_secs(3);
