//! What the workers tell the comparison of backends, and what they ask of it.
//!
//! A client's experience is only a hint at what to compare next. It never counts against a backend, so that no client
//! can get one taken out.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::{Instant, timeout};

use crate::balance::BackendId;
use crate::kube::api_resource::ApiResource;

/// The workers' end of the channels.
#[derive(Clone)]
pub struct Hints {
    hints: mpsc::Sender<(Hint, ApiResource)>,
    questions: mpsc::Sender<(Question, oneshot::Sender<bool>)>,
    requests_wait: Arc<Notify>,
}

pub struct HintReceivers {
    pub hints: mpsc::Receiver<(Hint, ApiResource)>,
    pub questions: mpsc::Receiver<(Question, oneshot::Sender<bool>)>,
    pub requests_wait: Arc<Notify>,
}

/// What has happened to a client's request for a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Hint {
    /// It was answered from the cache.
    CachedRead,
    /// It changed an object, so the resource's watches should see an event.
    Written,
    /// It got a 5xx. The cause may be the request itself, or a webhook.
    Failed,
    /// It read one object, and took over a second.
    Delayed,
    /// It failed on one backend and succeeded on another, which a bad request does not.
    ServedElsewhere,
}

pub enum Question {
    /// Does this backend's cache now hold all that etcd held at `moment`?
    HasReached { backend: BackendId, resource: ApiResource, moment: Instant },
    /// Does this backend answer 429 where another would not?
    IsThrottling(BackendId),
    /// Has discovery shown within the last seconds that the apiservers store this resource themselves?
    IsStored(ApiResource),
}

impl Hints {
    pub fn channel() -> (Self, HintReceivers) {
        let ((hints, hint_receiver), (questions, question_receiver)) =
            (mpsc::channel(QUEUE), mpsc::channel(QUEUE));
        let requests_wait = Arc::<Notify>::default();
        let receivers = HintReceivers {
            hints: hint_receiver,
            questions: question_receiver,
            requests_wait: requests_wait.clone(),
        };
        (Self { hints, questions, requests_wait }, receivers)
    }

    /// Reports that a request for one object has been open for over a second. It may be queued for a seat, and its 429
    /// would come only after 15 s.
    pub fn note_waiting_request(&self) {
        self.requests_wait.notify_one();
    }

    /// A hint that finds the queue full is dropped. If the trouble lasts, another follows.
    pub fn send(&self, hint: Hint, resource: ApiResource) {
        let _ = self.hints.try_send((hint, resource));
    }

    /// Returns `None` if the question cannot be answered, and false if the answer takes longer than `limit`.
    pub async fn ask(&self, question: Question, limit: Duration) -> Option<bool> {
        let (reply, answer) = oneshot::channel();
        self.questions.try_send((question, reply)).ok()?;
        timeout(limit, answer).await.map_or(Some(false), Result::ok)
    }
}

/// When a backend dies, each of its clients may have a question at the same moment.
const QUEUE: usize = 8192;
