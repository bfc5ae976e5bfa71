//! Counts each answered request towards its caller, for the list of top callers.

use std::borrow::Cow;

use http::{HeaderValue, header, response};

use super::callers::Account;
use crate::auth::{Caller, TokenHash, claimed_service_account};
use crate::kube::request_info::RequestKind;
use crate::kube::responses::shows_authentication;
use crate::proxy::{Call, Proxy};

/// Whose the last request on a connection was. The next is nearly always the same's.
pub struct LastCaller {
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

impl Proxy {
    /// `answer` is an apiserver's. The gateway's own answers say nothing about a token.
    pub fn attribute(&self, call: &Call, answer: Option<&response::Parts>) {
        let is_authenticated = |head: &response::Parts| shows_authentication(head.status, &head.headers);
        let proof = match call.caller {
            Caller::Certificate(_) => Proof::Certificate,
            // An upgrade can carry two tokens, and its answer does not say which was accepted.
            Caller::Token(token)
                if call.info.kind != RequestKind::Upgrade && answer.is_some_and(is_authenticated) =>
            {
                Proof::AcceptedToken(token)
            }
            Caller::Token(_) => Proof::OtherToken,
            Caller::Anonymous => Proof::None,
        };
        let agent = call.head.headers.get(header::USER_AGENT).map_or(&[][..], HeaderValue::as_bytes);
        let agent = &agent[..agent.len().min(MAX_AGENT_LENGTH)];
        let mut last = call.client.last_caller.borrow_mut();
        last.take_if(|last| (last.proof, &*last.agent) != (proof, agent));
        let last = last.get_or_insert_with(|| {
            let user = match proof {
                Proof::AcceptedToken(_) => claimed_service_account(&call.head.headers).map(Cow::from),
                _ => None,
            };
            let user = user.unwrap_or_else(|| call.caller.describe());
            let account = self.shared.callers.account(&user, &String::from_utf8_lossy(agent));
            LastCaller { proof, agent: agent.into(), account }
        });
        last.account.count_request();
    }
}

const MAX_AGENT_LENGTH: usize = 256;
