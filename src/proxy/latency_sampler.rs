//! Tells the guard how long cheap requests take.

use std::cell::Cell;
use std::time::Duration;

use http::StatusCode;
use tokio::time::Instant;

use super::pending_response::PendingResponse;
use crate::downstream::Call;
use crate::guard::CheapKind;

/// One worker's sampler.
#[derive(Default)]
pub struct LatencySampler {
    last_sample: Cell<Option<Instant>>,
}

impl LatencySampler {
    /// The choice depends only on when the request was `sent`, so that it favours neither fast nor slow ones.
    pub fn sample(&self, call: &Call, response: &PendingResponse, sent: Instant) {
        if self.last_sample.get().is_some_and(|last| sent.max(last) - sent.min(last) < MIN_GAP) {
            return;
        }
        let Some(user) = call.account.principal().user() else { return };
        let is_served = response.head.status.is_success() || response.head.status == StatusCode::NOT_FOUND;
        // A large object is slow by itself, and would let its reader stage an overload.
        if let Some(kind) =
            CheapKind::of(&call.info, &call.head.uri).filter(|_| is_served && response.rest.is_none())
        {
            self.last_sample.set(Some(sent));
            call.client.worker.shared.guard.observe(kind, &user.name, sent.elapsed());
        }
    }
}

const MIN_GAP: Duration = Duration::from_millis(5);
