//! The user behind a credential. A token's user becomes known only after an apiserver has accepted the token.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;

use super::user::UserInfo;
use crate::auth::TokenHash;
use crate::limits::RecentMap;
use crate::text::clip;

#[derive(Debug, Default)]
pub struct Principal {
    user: OnceLock<UserInfo>,
    /// Only a token has this. It is locked while an apiserver is asked for the user, and holds the last failure.
    lookup: Option<Arc<tokio::sync::Mutex<LastFailure>>>,
}

/// The right to ask for a token's user. While it is held, reports wait for the name.
pub struct Lookup {
    principal: Arc<Principal>,
    last_failure: OwnedMutexGuard<LastFailure>,
}

type LastFailure = Option<(Instant, LookupFailure)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LookupFailure {
    /// An apiserver has answered 401, so the token belongs to nobody.
    Rejected,
    /// The token may belong to anyone.
    Unanswered,
}

/// The principals of the tokens that an apiserver has accepted. It lets all workers name them during an outage too.
#[derive(Default)]
pub struct TokenDirectory(Mutex<RecentMap<TokenHash, Arc<Principal>, MAX_TOKENS>>);

impl Principal {
    pub fn of_user(user: UserInfo) -> Arc<Self> {
        Arc::new(Self { user: user.into(), lookup: None })
    }

    pub fn user(&self) -> Option<&UserInfo> {
        self.user.get()
    }

    /// Returns the name for reports and logs.
    pub fn name(&self) -> &str {
        match self.user() {
            None => "(token)",
            Some(user) if &*user.name == "system:anonymous" => "(anonymous)",
            Some(user) => &user.name,
        }
    }

    /// Returns `name`, within a bounded length, and with no copy where that is possible.
    pub fn shared_name(&self) -> Arc<str> {
        let name = clip(self.name(), MAX_NAME_LENGTH);
        self.user().filter(|user| &*user.name == name).map_or_else(|| name.into(), |user| user.name.clone())
    }

    pub fn set_user(&self, user: UserInfo) {
        // A token's user never changes, so a second answer can be dropped.
        let _ = self.user.set(user);
    }

    /// Returns `None` if the user is known, if a lookup is under way, or if one has failed within `pause`.
    pub fn begin_lookup(self: &Arc<Self>, pause: Duration, now: Instant) -> Option<Lookup> {
        let last_failure = self.lookup.clone().filter(|_| self.user().is_none())?.try_lock_owned().ok()?;
        last_failure
            .is_none_or(|(at, _)| now >= at + pause)
            .then(|| Lookup { principal: self.clone(), last_failure })
    }

    pub fn is_being_looked_up(&self) -> bool {
        self.user().is_none() && self.lookup.as_ref().is_some_and(|lookup| lookup.try_lock().is_err())
    }

    /// Waits until no lookup is under way, and returns how the last has failed. Whoever makes a lookup sets its deadline.
    pub async fn settled(&self) -> Option<LookupFailure> {
        self.lookup.as_ref()?.lock().await.map(|(_, failure)| failure)
    }
}

impl Lookup {
    pub fn finish(mut self, outcome: Result<UserInfo, LookupFailure>, now: Instant) {
        match outcome {
            Ok(user) => self.principal.set_user(user),
            Err(failure) => *self.last_failure = Some((now, failure)),
        }
    }
}

impl TokenDirectory {
    /// A token that is not in the directory gets a principal of its own, so that made-up tokens displace no real one.
    pub fn principal_of(&self, token: TokenHash) -> Arc<Principal> {
        let known = self.tokens().get(&token).cloned();
        known.unwrap_or_else(|| Arc::new(Principal { user: OnceLock::new(), lookup: Some(Arc::default()) }))
    }

    pub fn record_accepted(&self, token: TokenHash, principal: &Arc<Principal>) {
        let mut tokens = self.tokens();
        match tokens.get(&token).and_then(|known| known.user()) {
            Some(user) => principal.set_user(user.clone()),
            None => tokens.insert(token, principal.clone()),
        }
    }

    fn tokens(&self) -> MutexGuard<'_, RecentMap<TokenHash, Arc<Principal>, MAX_TOKENS>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

const MAX_TOKENS: usize = 32_768;
const MAX_NAME_LENGTH: usize = 253;
