//! Sends one request to one backend, in the lane that its caller belongs in.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use tokio::time::{Instant, timeout};

use super::impersonation_review::assert_impersonated;
use crate::auth::{Caller, TokenCache, TokenHash, TokenStatus, is_impersonation_header};
use crate::cluster::{Abandon, DialError};
use crate::downstream::{Call, remove_hop_by_hop};
use crate::io::Upload;
use crate::kube::request_info::RequestKind;
use crate::kube::responses::shows_authentication;
use crate::kube::watch::WatchRequest;
use crate::upstream::{
    BackendHandle, BackendResponse, CurrentView, Failure, Outbound, Traffic, hold_permit_briefly,
};

/// One worker's sender.
pub struct Sender {
    view: Rc<CurrentView>,
    tokens: Rc<RefCell<TokenCache>>,
}

impl Sender {
    pub fn new(view: Rc<CurrentView>, tokens: Rc<RefCell<TokenCache>>) -> Rc<Self> {
        Rc::new(Self { view, tokens })
    }

    /// Sends `request` with the caller's credentials. It is either the call's own request or one derived from it.
    pub async fn send(
        &self,
        handle: &BackendHandle,
        call: &Call,
        mut request: Request<()>,
        upload: &mut Upload,
    ) -> Result<BackendResponse, Failure> {
        let mut answer = match &call.caller {
            Caller::Certificate(user) => {
                let trust = handle.state().trust.clone().map_err(|_| DialError::NotTrusted)?;
                let traffic = traffic(call, &request);
                let headers = &trust.check.identity_headers;
                let asserted =
                    match headers.impersonates() && request.headers().keys().any(is_impersonation_header) {
                        true => Box::pin(assert_impersonated(handle, headers, user, request)).await?,
                        false => headers.assert(user, request),
                    };
                handle.send(Outbound::FrontProxy(asserted), traffic, upload, call.abandon_level()).await?
            }
            Caller::Token(_) | Caller::Anonymous => {
                self.view.get().strip.apply(request.headers_mut());
                Box::pin(self.send_unvouched(handle, call, request, upload)).await?
            }
        };
        if answer.head.version != http::Version::HTTP_2
            && answer.head.status != StatusCode::SWITCHING_PROTOCOLS
        {
            remove_hop_by_hop(&mut answer.head.headers);
        }
        Ok(answer)
    }

    /// Makes a short request with the client's credentials, and returns the response for the gateway's own use. The
    /// code that calls this must set a deadline.
    pub async fn fetch(
        &self,
        handle: &BackendHandle,
        call: &Call,
        request: Request<()>,
    ) -> Option<Response<Bytes>> {
        let fetch = async {
            let mut answer = self.send(handle, call, request, &mut Upload::none()).await.ok()?;
            let body = answer.body.read_limited().await?;
            Some(Response::from_parts(answer.head, body))
        };
        Box::pin(fetch).await
    }

    /// Tests whether the backend accepts the call's token, with a request that has no other effect.
    pub async fn try_token(&self, handle: &BackendHandle, call: &Call, token: TokenHash) -> TokenStatus {
        // Priority and Fairness never queues `/livez`, and excluding the etcd check makes it independent of etcd.
        let Some(mut request) = call.head.internal_get("/livez?exclude=etcd", "*/*") else {
            return TokenStatus::Unknown;
        };
        self.view.get().strip.apply(request.headers_mut());
        let ask = async {
            let traffic = traffic(call, &request);
            let (outbound, upload) = (Outbound::Unproven(request), &mut Upload::none());
            let mut answer = handle.send(outbound, traffic, upload, Abandon::Repeatable).await.ok()?;
            // Reading it to the end keeps the connection usable.
            answer.body.read_limited().await;
            Some(answer.head)
        };
        let status = match timeout(TOKEN_TRIAL_TIMEOUT, Box::pin(ask)).await {
            Ok(Some(head)) if head.status == StatusCode::UNAUTHORIZED => TokenStatus::Rejected,
            Ok(Some(head)) if shows_authentication(head.status, &head.headers) => TokenStatus::Accepted,
            _ => return TokenStatus::Unknown,
        };
        self.tokens.borrow_mut().record(token, handle.backend.id, status, Instant::now());
        status
    }

    async fn send_unvouched(
        &self,
        handle: &BackendHandle,
        call: &Call,
        request: Request<()>,
        upload: &mut Upload,
    ) -> Result<BackendResponse, Failure> {
        let token = if let Caller::Token(token) = call.caller { Some(token) } else { None };
        let known =
            || token.map(|token| self.tokens.borrow().status(token, handle.backend.id, Instant::now()));
        let (mut status, mut permit) = (known(), None);
        if status != Some(TokenStatus::Accepted) {
            // This waits for the same client's earlier calls. One of them may show that the backend accepts the token.
            let waited = timeout(SLOW_UPLOAD_TIMEOUT, call.client.unproven_permits.acquire()).await;
            permit = waited.map_err(|_| DialError::QueueTimeout)?.ok();
            status = known();
        }
        if status != Some(TokenStatus::Accepted) && !upload.is_whole() {
            timeout(GATHER_TIMEOUT, upload.prefetch())
                .await
                .unwrap_or(Ok(()))
                .map_err(|_| Failure::ClientAborted)?;
        }
        // A stream or a slow upload would occupy an HTTP/1.1 connection until it ends. So its token is tested first,
        // which lets it use HTTP/2 if the token is accepted.
        let is_long_lived = call.info.kind != RequestKind::Plain || !upload.is_whole();
        if let (Some(token), Some(TokenStatus::Unknown), true) = (token, status, is_long_lived) {
            status = Some(self.try_token(handle, call, token).await);
        }
        let (traffic, abandon_level) = (traffic(call, &request), call.abandon_level());
        let answer = if status == Some(TokenStatus::Accepted) {
            drop(permit);
            handle.send(Outbound::Proven(request), traffic, upload, abandon_level).await?
        } else if upload.is_whole() {
            let sent = handle.send(Outbound::Unproven(request), traffic, upload, abandon_level);
            Box::pin(hold_permit_briefly(permit, sent)).await?
        } else {
            let sent = handle.send(Outbound::UnprovenAndSlow(request), traffic, upload, abandon_level);
            timeout(SLOW_UPLOAD_TIMEOUT, sent).await.map_err(|_| Failure::ClientAborted)??
        };
        let seen = match answer.head.status {
            status if shows_authentication(status, &answer.head.headers) => Some(TokenStatus::Accepted),
            // The 401 may come from the apiserver or from a server behind it, and that is decided later. Until then the
            // token is kept off the shared HTTP/2 connections.
            StatusCode::UNAUTHORIZED if status == Some(TokenStatus::Accepted) => Some(TokenStatus::Unknown),
            _ => None,
        };
        if let (Some(token), Some(seen)) = (token, seen) {
            self.tokens.borrow_mut().record(token, handle.backend.id, seen, Instant::now());
        }
        Ok(answer)
    }
}

fn traffic(call: &Call, request: &Request<()>) -> Traffic {
    match call.info.kind {
        RequestKind::Upgrade => Traffic::Upgrade,
        // The initial events of such a watch would delay the live events of the other watches on a streaming
        // connection.
        RequestKind::Watch
            if WatchRequest::lists_a_collection(request.uri(), &call.info.resource().unwrap_or_default()) =>
        {
            Traffic::Bulk
        }
        RequestKind::Watch | RequestKind::LongRunning => Traffic::Streaming,
        RequestKind::Plain if call.info.may_be_large() => Traffic::Bulk,
        RequestKind::Plain => Traffic::Short,
    }
}

/// How long to wait for the rest of a request body. A body that was sent together with its headers arrives within this
/// time.
const GATHER_TIMEOUT: Duration = Duration::from_millis(100);
/// This matches the apiserver's request timeout, which the apiserver does not apply to a request that it is about to
/// reject.
const SLOW_UPLOAD_TIMEOUT: Duration = Duration::from_secs(60);
/// The timeout of `try_token`. That request is slow only if authentication is slow, as with a token webhook, and then
/// the call itself would be slow too.
const TOKEN_TRIAL_TIMEOUT: Duration = Duration::from_secs(20);
