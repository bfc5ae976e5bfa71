//! A client's request while it takes part in a herd.

use std::pin::pin;

use super::herd::Unshared;
use super::key::ListRequest;
use crate::config::Pattern;
use crate::downstream::{Call, Refusal, Responder, Stop};
use crate::proxy::pending_response::PendingResponse;

/// A call that may be shared, with the way back to its client. The fields are private, so that they stay together.
pub struct Shareable {
    call: Call,
    responder: Responder,
    request: ListRequest,
}

/// Why a request leaves its herd without a shared answer.
pub enum Exit {
    /// The request is to be sent as it is.
    Direct(Unshared),
    /// The fetch in this caller's name has got an error, which is this caller's answer.
    Answered(Box<PendingResponse>),
    Stop(Stop),
}

impl Shareable {
    /// Gives the call back if it must not be shared.
    pub fn new(
        call: Call,
        responder: Responder,
        resources: &[Pattern<String>],
    ) -> Result<Self, Box<(Call, Responder)>> {
        let head = &call.head;
        match ListRequest::parse(&head.method, &call.info, &head.uri, &head.headers, resources) {
            Some(request) => Ok(Self { call, responder, request }),
            None => Err(Box::new((call, responder))),
        }
    }

    pub fn call(&self) -> &Call {
        &self.call
    }

    pub fn request(&self) -> &ListRequest {
        &self.request
    }

    pub fn note_held(&mut self) {
        self.responder.meter().note_held();
    }

    /// Runs `work`, unless the client leaves first.
    pub async fn run<T>(&mut self, work: impl AsyncFnOnce(&Call) -> Result<T, Exit>) -> Result<T, Exit> {
        let work = pin!(async { Ok(work(&self.call).await) });
        self.responder.unless_client_gone(work).await.map_err(Exit::Stop)?
    }

    pub fn into_parts(self) -> (Call, Responder) {
        (self.call, self.responder)
    }
}

impl From<Refusal> for Exit {
    fn from(refusal: Refusal) -> Self {
        Self::Stop(Stop::Refused(refusal))
    }
}

impl From<Unshared> for Exit {
    fn from(why: Unshared) -> Self {
        Self::Direct(why)
    }
}
