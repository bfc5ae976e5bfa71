//! Asks an apiserver which user a token belongs to, and caches the answer.
//!
//! Rules, blocks and reports use this. The token is still sent with every request, and the apiserver still decides who is calling.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use http::{HeaderValue, Method, StatusCode, header};
use tokio::time::{Instant, timeout};

use crate::auth::{TokenCache, TokenHash, remove_impersonation_headers};
use crate::callers::{LookupFailure, UserInfo};
use crate::cluster::Backend;
use crate::downstream::Call;
use crate::io::Upload;
use crate::kube::review;
use crate::limits::RecentMap;
use crate::routing::{PickConstraints, Router, Sender};

pub struct TokenUserCache {
    router: Rc<Router>,
    sender: Rc<Sender>,
    tokens: Rc<RefCell<TokenCache>>,
    /// Each token's user, and the time at which to look it up again.
    users: RefCell<RecentMap<TokenHash, (Rc<UserInfo>, Instant), 16_384>>,
}

impl TokenUserCache {
    pub fn new(router: Rc<Router>, sender: Rc<Sender>, tokens: Rc<RefCell<TokenCache>>) -> Rc<Self> {
        Rc::new(Self { router, sender, tokens, users: RefCell::default() })
    }

    /// Returns the token's user. If no apiserver names one, it returns the last known user, or else a user with an
    /// empty name.
    pub async fn user_of(self: &Rc<Self>, token: TokenHash, call: &Call) -> Rc<UserInfo> {
        let known = || self.users.borrow().get(&token).cloned();
        let Some((user, until)) = known() else {
            // A client's first requests come together, and one lookup serves them all.
            let _alone = timeout(LOOKUP_TIMEOUT, call.client.lookup.lock()).await;
            return match known() {
                Some((user, _)) => user,
                None => self.look_up(token, call, None).await,
            };
        };
        if Instant::now() >= until {
            // A lookup is a create request, which an admission webhook can delay. So an expired entry is refreshed in
            // the background, and no request waits for it.
            self.users
                .borrow_mut()
                .insert(token, (user.clone(), Instant::now() + FAILURE_TTL + LOOKUP_TIMEOUT));
            let (cache, call, stale) = (self.clone(), call.duplicate(), user.clone());
            tokio::task::spawn_local(async move { cache.look_up(token, &call, Some(stale)).await });
        }
        user
    }

    async fn look_up(&self, token: TokenHash, call: &Call, stale: Option<Rc<UserInfo>>) -> Rc<UserInfo> {
        let (user, keep) = match (
            timeout(LOOKUP_TIMEOUT, self.review(call, LOOKUP_TIMEOUT / 3)).await.ok().and_then(Result::ok),
            stale,
        ) {
            (Some(user), _) => (Rc::new(user), TTL),
            (None, Some(user)) if !user.name.is_empty() => (user, TTL / 10),
            (None, _) => (Rc::default(), FAILURE_TTL),
        };
        self.users.borrow_mut().insert(token, (user.clone(), Instant::now() + keep));
        user
    }

    /// Asks each backend in turn, since one may be unable to verify a token that the others can.
    pub async fn review(&self, call: &Call, attempt_timeout: Duration) -> Result<UserInfo, LookupFailure> {
        let mut failure = LookupFailure::Unanswered;
        let mut request = call.head.internal_get(review::PATH, "application/json").ok_or(failure)?;
        *request.method_mut() = Method::POST;
        let headers = request.headers_mut();
        // Rules apply to the real caller, not to the user that the caller impersonates.
        remove_impersonation_headers(headers);
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let mut asked = Vec::new();
        loop {
            let mut in_flight = self
                .router
                .route(
                    call,
                    PickConstraints { excluded: &asked, ..PickConstraints::default() },
                    Instant::now(),
                )
                .ok_or(failure)?;
            in_flight.stop_counting();
            let backend: &Backend = &in_flight.handle.backend;
            asked.push(backend.id);
            let mut body = Upload::of(review::BODY);
            let attempt = self.sender.send(&in_flight.handle, call, request.clone(), &mut body);
            let Ok(Ok(mut answer)) = timeout(attempt_timeout, attempt).await else { continue };
            if let Some(user) = answer.body.read_limited().await.and_then(|body| review::user_info(&body)) {
                return Ok(UserInfo { name: user.username.into(), groups: user.groups });
            }
            if answer.head.status == StatusCode::UNAUTHORIZED {
                failure = LookupFailure::Rejected;
                if !self.tokens.borrow_mut().may_retry_elsewhere(backend.id, Instant::now()) {
                    return Err(failure);
                }
            }
        }
    }
}

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
const TTL: Duration = Duration::from_secs(300);
const FAILURE_TTL: Duration = Duration::from_secs(2);
