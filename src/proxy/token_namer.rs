//! Finds out whose a token is, so that reports, blocks and the guard can name its user. No name grants any access.

use std::borrow::Cow;
use std::rc::Rc;

use http::response;
use tokio::task::spawn_local;
use tokio::time::Instant;

use super::token_users::TokenUserCache;
use crate::auth::{Caller, TokenHash, claimed_service_account};
use crate::callers::UserInfo;
use crate::downstream::Call;
use crate::kube::request_info::RequestKind;
use crate::kube::responses::shows_authentication;
use crate::limits::Counter;
use crate::upstream::CurrentView;

/// One worker's namer.
pub struct TokenNamer {
    view: Rc<CurrentView>,
    token_users: Rc<TokenUserCache>,
    lookups: Counter,
}

impl TokenNamer {
    pub fn new(view: Rc<CurrentView>, token_users: Rc<TokenUserCache>) -> Rc<Self> {
        Rc::new(Self { view, token_users, lookups: Counter::default() })
    }

    /// Names the call's token if this response shows that an apiserver accepts it. A service account's token holds its
    /// name. Any other is looked up once, beside the request.
    pub fn note_response(&self, call: &Call, head: &response::Parts) {
        let principal = call.account.principal();
        let (Caller::Token(token), None) = (&call.caller, principal.user()) else { return };
        // An upgrade can carry two tokens, and its answer does not say which was accepted.
        if call.info.kind == RequestKind::Upgrade || !shows_authentication(head.status, &head.headers) {
            return;
        }
        if let Some(name) = claimed_service_account(&call.head.headers) {
            principal.set_user(UserInfo::service_account(&name));
        }
        call.client.worker.shared.tokens.record_accepted(*token, principal);
        if self.view.get().snapshot.config.callers.look_up_tokens && self.lookups.get() < MAX_LOOKUPS {
            self.start_lookup(*token, call);
        }
    }

    /// Returns the user for a decision against the caller. A service account's token is taken at its word, since a false
    /// claim gets 401 in any case. Any other may be an administrator's, so this waits for its lookup.
    pub async fn user_to_judge<'a>(&self, call: &'a Call) -> Cow<'a, UserInfo> {
        let principal = call.account.principal();
        if let (Caller::Token(token), None) = (&call.caller, principal.user()) {
            if let Some(name) = claimed_service_account(&call.head.headers) {
                return Cow::Owned(UserInfo::service_account(&name));
            }
            self.start_lookup(*token, call);
            principal.settled().await;
        }
        principal.user().map(Cow::Borrowed).unwrap_or_default()
    }

    fn start_lookup(&self, token: TokenHash, call: &Call) {
        let Some(lookup) = call.account.principal().begin_lookup(Instant::now()) else { return };
        let (token_users, call, counted) =
            (self.token_users.clone(), call.duplicate(), self.lookups.increment());
        spawn_local(async move {
            let user = Some(token_users.user_of(token, &call).await).filter(|user| !user.name.is_empty());
            if user.is_some() {
                call.client.worker.shared.tokens.record_accepted(token, call.account.principal());
            }
            lookup.finish(user.as_deref().cloned(), Instant::now());
            drop(counted);
        });
    }
}

/// Past this, a token is looked up at one of its later requests.
const MAX_LOOKUPS: usize = 256;
