//! Decides whether an answer is the apiserver's way of saying that it did not run the request, and that
//! another might. An answer that a webhook, an aggregated server or a pod wrote never is.

use std::time::Duration;

use http::StatusCode;
use tokio::time::Instant;

use super::dispatcher::Delivery;
use super::serve::{Call, Proxy};
use crate::auth::{Caller, Standing, TokenHash};
use crate::kube::request_info::Kind;
use crate::kube::responses::{self, NotFound};
use crate::upstream::Target;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TurnedAway {
    ShuttingDown,
    /// It cannot verify the caller's token.
    Token(TokenHash),
    /// It does not accept the gateway's own certificate.
    FrontProxy,
    MissingApi,
}

/// Whether an answer with this status has to be read before it can be passed on.
pub fn needs_a_look(status: StatusCode) -> bool {
    matches!(status.as_u16(), 401 | 404 | 429 | 503)
}

impl Proxy {
    pub async fn judge(&self, call: &Call, delivery: &Delivery) -> Option<TurnedAway> {
        let (head, target) = (&delivery.head, &*delivery.load.target);
        if !delivery.held.is_whole() || responses::is_aggregated(&call.api, &head.headers) {
            return None;
        }
        // Where this holds, a missing mark proves that no handler ran. Elsewhere a pod can forge anything.
        let is_handled_here = matches!(call.api.kind, Kind::Plain | Kind::Watch);
        let marked = is_handled_here && target.member().marks_flow_control;
        match head.status {
            StatusCode::UNAUTHORIZED if responses::passed_flow_control(&head.headers) => None,
            StatusCode::UNAUTHORIZED => self.judge_401(call, target, marked).await,
            StatusCode::NOT_FOUND if is_handled_here => {
                let not_found = NotFound::of(&delivery.held.to_vec());
                self.lacks_api(call, target, not_found).await.then_some(TurnedAway::MissingApi)
            }
            status if marked || call.api.is_read() => {
                responses::says_shutting_down(status, &head.headers, &delivery.held.to_vec())
                    .then_some(TurnedAway::ShuttingDown)
            }
            _ => None,
        }
    }

    /// Unless it is `certain` that the apiserver wrote the 401, the credential is tried by itself.
    async fn judge_401(&self, call: &Call, target: &Target, certain: bool) -> Option<TurnedAway> {
        match call.caller {
            Caller::Anonymous => None,
            Caller::Token(token) if certain => {
                self.tokens.borrow_mut().note(token, target.backend.id, Standing::Rejected, Instant::now());
                Some(TurnedAway::Token(token))
            }
            Caller::Token(token) => (self.try_token(target, call, token).await == Standing::Rejected)
                .then_some(TurnedAway::Token(token)),
            Caller::Certificate(_) => {
                let mut vetted = target.backend.vet_again();
                let closed = async { vetted.changed().await.is_ok() && !*vetted.borrow() };
                let rejected = certain || tokio::time::timeout(VETTING, closed).await == Ok(true);
                rejected.then_some(TurnedAway::FrontProxy)
            }
        }
    }

    /// An aggregated server can answer in the apiserver's very words, so discovery has to agree.
    async fn lacks_api(&self, call: &Call, target: &Target, not_found: NotFound) -> bool {
        if not_found == NotFound::Object || self.able_targets(call).len() < 2 {
            return false;
        }
        // A write goes elsewhere only with proof that no handler ran.
        let is_convincing = not_found == NotFound::Path || call.api.is_read();
        let resource = match call.api.resource() {
            None => return call.api.is_read(),
            Some(resource) if resource.is_built_in() && is_convincing => return true,
            Some(resource) => resource,
        };
        let path = match resource.group {
            "" => format!("/api/{}", resource.version),
            group => format!("/apis/{group}/{}", resource.version),
        };
        let Some(request) = call.head.errand(&path, "application/json") else { return false };
        match tokio::time::timeout(DISCOVERY_TIMEOUT, self.errand(target, call, request)).await.ok().flatten()
        {
            Some((StatusCode::NOT_FOUND, _)) => true,
            Some((StatusCode::OK, discovery)) => {
                !responses::is_served_elsewhere(&discovery, resource.plural)
                    && (is_convincing || responses::is_unlisted(&discovery, resource.plural))
            }
            _ => call.api.is_read(),
        }
    }
}

impl TurnedAway {
    /// The metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ShuttingDown => "shutting_down",
            Self::Token(_) => "token",
            Self::FrontProxy => "front_proxy",
            Self::MissingApi => "missing_api",
        }
    }
}

/// The client has an answer already, and must not wait long for a second opinion on it.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(3);
const VETTING: Duration = Duration::from_secs(6);
