//! Sends one request to one backend, in the lane that its caller belongs in.

use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Request, StatusCode};
use tokio::time::timeout;

use super::head::remove_hop_by_hop;
use super::held::Held;
use super::tokens::Standing;
use super::{Call, Proxy};
use crate::api::call::Kind;
use crate::backend::{Answer, DialError, Failure, Outbound, Target, Traffic};
use crate::body::Upload;
use crate::identity::{Caller, TokenHash};

impl Proxy {
    /// `request` is the call's own, or one derived from it.
    pub(super) async fn attempt(
        &self,
        target: &Target,
        call: &Call,
        mut request: Request<()>,
        upload: &mut Upload,
    ) -> Result<Answer, Failure> {
        let mut answer = match &call.caller {
            Caller::Certificate(user) => {
                let pass = target
                    .member()
                    .pass
                    .clone()
                    .map_err(|_| Failure::Unreachable(Box::new(DialError::Refused)))?;
                if !target.member().has_published_its_headers() {
                    Box::pin(self.drop_trusted_headers(target, &pass, &mut request)).await;
                }
                target
                    .send(Outbound::FrontProxy(pass.dialect.assert(user, request)), traffic(call), upload)
                    .await?
            }
            Caller::Token(_) | Caller::Anonymous => {
                self.view().strip.apply(request.headers_mut());
                Box::pin(self.send_unvouched(target, call, request, upload)).await?
            }
        };
        if answer.head.version != http::Version::HTTP_2
            && answer.head.status != StatusCode::SWITCHING_PROTOCOLS
        {
            remove_hop_by_hop(&mut answer.head.headers);
        }
        Ok(answer)
    }

    /// A short call on the caller's behalf, whose answer is for the gateway.
    pub(super) async fn errand(
        &self,
        target: &Target,
        call: &Call,
        request: Request<()>,
    ) -> Option<(StatusCode, Bytes)> {
        let fetch = async {
            let mut answer = self.attempt(target, call, request, &mut Upload::none()).await.ok()?;
            Some((answer.head.status, Held::beginning(&mut answer.body).await?))
        };
        timeout(ERRAND_TIMEOUT, Box::pin(fetch)).await.ok()?
    }

    /// Asks the backend whether it knows the call's token, with a call that does nothing else.
    pub(super) async fn try_token(&self, target: &Target, call: &Call, token: TokenHash) -> Standing {
        let Some(mut request) = call.head.errand("/version", "application/json") else {
            return Standing::Unknown;
        };
        self.view().strip.apply(request.headers_mut());
        let ask = async {
            let mut answer =
                target.send(Outbound::Unproven(request), traffic(call), &mut Upload::none()).await.ok()?;
            // Reading it to the end keeps the connection usable.
            Held::beginning(&mut answer.body).await;
            Some(answer.head.status)
        };
        let standing = match timeout(ERRAND_TIMEOUT, Box::pin(ask)).await {
            Ok(Some(StatusCode::UNAUTHORIZED)) => Standing::Rejected,
            Ok(Some(status)) if shows_acceptance(status) => Standing::Accepted,
            _ => return Standing::Unknown,
        };
        self.tokens.borrow_mut().note(token, target.backend.id, standing, Instant::now());
        standing
    }

    async fn send_unvouched(
        &self,
        target: &Target,
        call: &Call,
        request: Request<()>,
        upload: &mut Upload,
    ) -> Result<Answer, Failure> {
        let token = if let Caller::Token(token) = call.caller { Some(token) } else { None };
        let known =
            || token.map(|token| self.tokens.borrow().standing(token, target.backend.id, Instant::now()));
        let (mut standing, mut turn) = (known(), None);
        if standing != Some(Standing::Accepted) {
            // The wait is for this client's own earlier calls, one of which may prove the token.
            let crowded = |_| Failure::Unreachable(Box::new(DialError::Crowded));
            turn = timeout(SLOW_UPLOAD, call.client.unproven_turns.acquire()).await.map_err(crowded)?.ok();
            standing = known();
        }
        if standing != Some(Standing::Accepted) && !upload.is_whole() {
            timeout(GATHER, upload.gather()).await.unwrap_or(Ok(())).map_err(|_| Failure::Abandoned)?;
        }
        // A stream or a slow upload would hold an HTTP/1.1 connection for its whole life.
        let lasts = call.api.kind != Kind::Plain || !upload.is_whole();
        if let (Some(token), Some(Standing::Unknown), true) = (token, standing, lasts) {
            standing = Some(self.try_token(target, call, token).await);
        }
        let answer = if standing == Some(Standing::Accepted) {
            drop(turn);
            target.send(Outbound::Proven(request), traffic(call), upload).await?
        } else if upload.is_whole() {
            target.send(Outbound::Unproven(request), traffic(call), upload).await?
        } else {
            let sent =
                timeout(SLOW_UPLOAD, target.send(Outbound::UnprovenAndSlow(request), traffic(call), upload));
            sent.await.map_err(|_| Failure::Abandoned)??
        };
        let seen = match answer.head.status {
            status if shows_acceptance(status) => Some(Standing::Accepted),
            // Whose 401 it is gets decided later. Until then the token stays off shared connections.
            StatusCode::UNAUTHORIZED if standing == Some(Standing::Accepted) => Some(Standing::Unknown),
            _ => None,
        };
        if let (Some(token), Some(seen)) = (token, seen) {
            self.tokens.borrow_mut().note(token, target.backend.id, seen, Instant::now());
        }
        Ok(answer)
    }
}

fn traffic(call: &Call) -> Traffic {
    match call.api.kind {
        Kind::Upgrade => Traffic::Upgrade,
        Kind::Watch | Kind::LongRunning => Traffic::Lasting,
        Kind::Plain if call.api.is_bulky() => Traffic::Bulk,
        Kind::Plain => Traffic::Prompt,
    }
}

/// A bad token gets no further than a 401. A 400, 429 or 5xx can come before authentication.
pub(super) fn shows_acceptance(status: StatusCode) -> bool {
    matches!(status.as_u16(), 101 | 200..=299 | 304 | 403..=422)
}

/// A body that was sent with its head is here by then.
const GATHER: Duration = Duration::from_millis(100);
/// The apiserver's own request timeout, which it does not apply to a request that it is about to reject.
const SLOW_UPLOAD: Duration = Duration::from_secs(60);
/// Priority and Fairness can queue a call for 15 s.
const ERRAND_TIMEOUT: Duration = Duration::from_secs(20);
