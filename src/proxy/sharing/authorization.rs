//! Has an apiserver authenticate, authorise and audit a caller, in its own name, before the caller gets a shared byte.
//!
//! Only `Authorization::obtain` makes an `Authorization`, and only from a 200. The value owns the way back to the client that
//! was checked, so it can neither be lent to another nor used twice. `Answer::new` takes it in exchange for a snapshot's bytes.

use std::time::Duration;

use http::{HeaderValue, StatusCode, header};
use tokio::time::Instant;

use super::herd::Unshared;
use super::shareable::{Exit, Shareable};
use crate::downstream::{Call, Responder};
use crate::io::Upload;
use crate::kube::responses;
use crate::kube::version::{Release, ResourceVersion};
use crate::kube::watch::WatchRequest;
use crate::proxy::dispatcher::Dispatcher;
use crate::proxy::pending_response::PendingResponse;

pub struct Authorization {
    shareable: Shareable,
    check: Check,
    response: PendingResponse,
    release: Option<Release>,
    sent_at: Instant,
    took: Duration,
}

/// The request that stands for the caller's own. It has the same headers, path and selectors, which are all that an
/// authoriser is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// The same list, of one item.
    List,
    /// The same watch without its initial events. It stays open, and carries the events after this version.
    Watch(ResourceVersion),
}

impl Authorization {
    /// Sends the check. It is given up if `give_up` ends first.
    pub async fn obtain(
        mut shareable: Shareable,
        check: Check,
        dispatcher: &Dispatcher,
        give_up: impl Future<Output = Unshared>,
    ) -> Result<Self, (Shareable, Exit)> {
        let sent_at = Instant::now();
        let checked = shareable.run(async |call| {
            tokio::select! {
                response = check.send(call, dispatcher) => response.ok_or(Unshared::CheckFailed.into()),
                why = give_up => Err(why.into()),
            }
        });
        match checked.await {
            Ok(response) => {
                let release = response.in_flight.handle.state().release();
                Ok(Self { shareable, check, response, release, sent_at, took: sent_at.elapsed() })
            }
            Err(exit) => Err((shareable, exit)),
        }
    }

    pub fn shareable(&self) -> &Shareable {
        &self.shareable
    }

    pub fn check(&self) -> Check {
        self.check
    }

    pub fn sent_at(&self) -> Instant {
        self.sent_at
    }

    pub fn took(&self) -> Duration {
        self.took
    }

    /// Whether it covers objects that were read at `moment`. The caller's right may have been revoked since the check.
    pub fn still_holds_at(&self, moment: Instant) -> bool {
        moment <= self.sent_at + MAX_AGE
    }

    pub fn release(&self) -> Option<Release> {
        self.release
    }

    pub fn content_type(&self) -> Option<&HeaderValue> {
        self.response.head.headers.get(header::CONTENT_TYPE)
    }

    /// Runs `work`, unless the client leaves first. An exit ends the authorisation.
    pub async fn run<T>(
        mut self,
        work: impl AsyncFnOnce(&Call) -> Result<T, Exit>,
    ) -> Result<(Self, T), (Shareable, Exit)> {
        match self.shareable.run(work).await {
            Ok(value) => Ok((self, value)),
            Err(exit) => Err((self.shareable, exit)),
        }
    }

    pub fn into_shareable(self) -> Shareable {
        self.shareable
    }

    /// Returns the caller's own response too, whose head goes with the shared body.
    pub fn into_parts(self) -> (Call, Responder, PendingResponse) {
        let (call, responder) = self.shareable.into_parts();
        (call, responder, self.response)
    }
}

impl Check {
    /// Returns the response only if the apiserver itself has answered 200.
    async fn send(self, call: &Call, dispatcher: &Dispatcher) -> Option<PendingResponse> {
        let (target, cursor) = match self {
            Self::List => (WatchRequest::one_item_target(&call.head.uri), None),
            Self::Watch(version) => {
                (WatchRequest::live_events_target(&call.head.uri, version), Some(version))
            }
        };
        let request = call.head.get(&target)?;
        let mut response =
            dispatcher.dispatch(call, || request.clone(), cursor, &mut Upload::none()).await.ok()?;
        if self == Self::List {
            // Only the head is kept, and it puts no load on the backend.
            response.buffered.chunks.clear();
            (response.rest, response.at_backend) = (None, None);
            response.in_flight.stop_counting();
        }
        let head = &response.head;
        (head.status == StatusCode::OK && !responses::has_passed_two_servers(&head.headers))
            .then_some(response)
    }
}

/// A direct list is read some time after its authorisation too, when it has to wait for the watch cache or for etcd.
const MAX_AGE: Duration = Duration::from_secs(1);
