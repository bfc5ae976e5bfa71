//! Counts each answered request towards its caller, for the list of top callers.

use std::borrow::Cow;
use std::cell::RefCell;

use http::{HeaderMap, HeaderValue, header, response};

use super::callers::{Account, Callers};
use crate::auth::{Caller, TokenHash, claimed_service_account};
use crate::kube::request_info::RequestKind;
use crate::kube::responses::shows_authentication;

/// The caller of a connection's last request, cached because it rarely changes.
#[derive(Default)]
pub struct LastCaller(RefCell<Option<CachedCaller>>);

struct CachedCaller {
    proof: Proof,
    agent: Box<[u8]>,
    account: Account,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Proof {
    Certificate,
    AcceptedToken(TokenHash),
    OtherToken,
    None,
}

impl LastCaller {
    /// Counts a request. `answer` is given only if it came from an apiserver, because the gateway's own responses do
    /// not show whether a token is valid.
    pub fn count(
        &self,
        callers: &Callers,
        caller: &Caller,
        kind: RequestKind,
        headers: &HeaderMap,
        answer: Option<&response::Parts>,
    ) {
        let is_authenticated = |head: &response::Parts| shows_authentication(head.status, &head.headers);
        let proof = match *caller {
            Caller::Certificate(_) => Proof::Certificate,
            // An upgrade can carry two tokens, and its answer does not say which was accepted.
            Caller::Token(token) if kind != RequestKind::Upgrade && answer.is_some_and(is_authenticated) => {
                Proof::AcceptedToken(token)
            }
            Caller::Token(_) => Proof::OtherToken,
            Caller::Anonymous => Proof::None,
        };
        let agent = headers.get(header::USER_AGENT).map_or(&[][..], HeaderValue::as_bytes);
        let agent = &agent[..agent.len().min(MAX_AGENT_LENGTH)];
        let mut last = self.0.borrow_mut();
        last.take_if(|last| (last.proof, &*last.agent) != (proof, agent));
        let last = last.get_or_insert_with(|| {
            let user = match proof {
                Proof::AcceptedToken(_) => claimed_service_account(headers).map(Cow::from),
                _ => None,
            };
            let user = user.unwrap_or_else(|| caller.describe());
            let account = callers.account(&user, &String::from_utf8_lossy(agent));
            CachedCaller { proof, agent: agent.into(), account }
        });
        last.account.count_request();
    }
}

const MAX_AGENT_LENGTH: usize = 256;
