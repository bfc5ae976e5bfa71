//! Finds out whose a token is, so that reports, blocks and the guard can name its user. No name grants any access.

use std::rc::Rc;
use std::time::Duration;

use http::response;
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout};

use super::token_users::TokenUserCache;
use crate::auth::{Caller, TokenHash, claimed_service_account};
use crate::callers::{Lookup, LookupFailure, UserInfo};
use crate::downstream::Call;
use crate::kube::responses::shows_authentication;
use crate::limits::Counter;
use crate::upstream::CurrentView;

/// One worker's namer.
pub struct TokenNamer {
    view: Rc<CurrentView>,
    token_users: Rc<TokenUserCache>,
    background_lookups: Counter,
}

impl TokenNamer {
    pub fn new(view: Rc<CurrentView>, token_users: Rc<TokenUserCache>) -> Rc<Self> {
        Rc::new(Self { view, token_users, background_lookups: Counter::default() })
    }

    /// Names the call's token if this response shows that an apiserver accepts it. A service account's token holds its
    /// name. Any other is looked up once, beside the request.
    pub fn note_response(self: &Rc<Self>, call: &Call, head: &response::Parts) {
        let principal = call.account.principal();
        let (&Caller::Token(token), None) = (&call.caller, principal.user()) else { return };
        if !shows_authentication(head.status, &head.headers) {
            return;
        }
        if let Some(name) = claimed_service_account(&call.head.headers) {
            principal.set_user(UserInfo::service_account(&name));
        }
        call.client.worker.shared.tokens.record_accepted(token, principal);
        if self.view.get().snapshot.config.callers.look_up_tokens
            && self.background_lookups.get() < MAX_BACKGROUND_LOOKUPS
            && let Some(lookup) = principal.begin_lookup(BACKGROUND_RETRY_PAUSE, Instant::now())
        {
            let (namer, call, counted) =
                (self.clone(), call.duplicate(), self.background_lookups.increment());
            spawn_local(async move {
                namer.look_up(token, &call, lookup).await;
                drop(counted);
            });
        }
    }

    /// Returns the call's user, and waits for a lookup if it is not known. A connection makes one such lookup at a time,
    /// and after an invalid token none for a while, so that made-up tokens cost the apiservers little.
    pub async fn confirm<'a>(&self, call: &'a Call) -> Result<&'a UserInfo, LookupFailure> {
        let (principal, client) = (call.account.principal(), &call.client);
        let mut failure = None;
        if let (&Caller::Token(token), None) = (&call.caller, principal.user()) {
            let _alone =
                timeout(LOOKUP_TIMEOUT, client.lookup.lock()).await.map_err(|_| LookupFailure::Unanswered)?;
            if client.token_rejected_at.get().is_some_and(|at| at.elapsed() < RETRY_PAUSE) {
                return principal.user().ok_or(LookupFailure::Rejected);
            }
            if let Some(lookup) = principal.begin_lookup(RETRY_PAUSE, Instant::now()) {
                Box::pin(self.look_up(token, call, lookup)).await;
            }
            failure = principal.settled().await;
            if principal.user().is_none() && failure == Some(LookupFailure::Rejected) {
                client.token_rejected_at.set(Some(Instant::now()));
            }
        }
        principal.user().ok_or(failure.unwrap_or(LookupFailure::Unanswered))
    }

    async fn look_up(&self, token: TokenHash, call: &Call, lookup: Lookup) {
        let outcome = timeout(LOOKUP_TIMEOUT, self.token_users.review(call, LOOKUP_TIMEOUT / 2)).await;
        let outcome = outcome.unwrap_or(Err(LookupFailure::Unanswered));
        if outcome.is_ok() {
            call.client.worker.shared.tokens.record_accepted(token, call.account.principal());
        }
        lookup.finish(outcome, Instant::now());
    }
}

/// A lookup may have to wait for a seat in an overloaded apiserver.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(8);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const BACKGROUND_RETRY_PAUSE: Duration = Duration::from_secs(30);
/// Past this, a token is looked up at one of its later requests.
const MAX_BACKGROUND_LOOKUPS: usize = 256;
