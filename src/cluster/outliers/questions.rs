//! Answers the questions for which a client's request waits.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use super::reader::Read;
use super::runner::ComparisonRunner;
use super::verdict::{CACHE_WAIT, Outcome};
use crate::balance::BackendId;
use crate::cluster::fault::Comparison;
use crate::cluster::hints::Question;
use crate::kube::api_resource::ApiResource;

#[derive(Default)]
pub struct Answerer {
    /// All the clients that move to a backend at the same time share one read of each resource.
    caches: RefCell<HashMap<(BackendId, ApiResource), Rc<CacheProgress>>>,
}

struct CacheProgress {
    created_at: Instant,
    /// When the last read was sent, and whether the cache answered it.
    last_read: Mutex<Option<(Instant, bool)>>,
}

impl Answerer {
    /// Returns `None` if the answer cannot be had.
    pub async fn answer(&self, runner: &ComparisonRunner, question: &Question) -> Option<bool> {
        match question {
            Question::HasReached { backend, resource, moment } => {
                self.has_reached(runner, *backend, resource, *moment).await
            }
            Question::IsThrottling(backend) => is_throttling(runner, *backend).await,
            Question::IsStored(resource) => Some(runner.is_stored(resource).await),
        }
    }

    pub fn forget_old(&self, now: Instant) {
        self.caches.borrow_mut().retain(|_, progress| now < progress.created_at + MAX_AGE);
    }

    /// A consistent list returns once the cache holds all that etcd held when the list was sent.
    async fn has_reached(
        &self,
        runner: &ComparisonRunner,
        backend: BackendId,
        resource: &ApiResource,
        moment: Instant,
    ) -> Option<bool> {
        let from = runner.participants().into_iter().find(|participant| participant.backend.id == backend)?;
        let collection = runner.find(resource).await?;
        let new = || Rc::new(CacheProgress { created_at: Instant::now(), last_read: Mutex::default() });
        let progress =
            self.caches.borrow_mut().entry((backend, resource.clone())).or_insert_with(new).clone();
        let mut last_read = progress.last_read.lock().await;
        match *last_read {
            Some((sent, true)) if sent >= moment => return Some(true),
            Some((sent, false)) if sent.elapsed() < CACHE_WAIT + RETRY_PAUSE => return Some(false),
            _ => {}
        }
        let sent = Instant::now();
        let outcome = runner.reader.read(&from, &collection, Read::Consistent, CACHE_WAIT).await.outcome;
        // A backend that lacks the resource has no older state of it to show.
        let has_reached = matches!(outcome, Outcome::Served(_) | Outcome::NotApplicable);
        *last_read = Some((sent, has_reached));
        Some(has_reached)
    }
}

async fn is_throttling(runner: &ComparisonRunner, backend: BackendId) -> Option<bool> {
    let has_fault = || {
        let draft = runner.publisher.draft.borrow();
        Some(draft.state_of(backend)?.faults.get(&Comparison::Seats)?.sound_since.is_none())
    };
    if has_fault() != Some(true) {
        runner.wait_for(Comparison::Seats).await;
    }
    has_fault()
}

const RETRY_PAUSE: Duration = Duration::from_millis(500);
const MAX_AGE: Duration = Duration::from_secs(60);
