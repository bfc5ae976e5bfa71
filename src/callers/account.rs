//! What a connection's requests are booked to.

use std::cell::RefCell;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use http::{HeaderMap, HeaderValue, header};

use super::principal::{Principal, TokenDirectory};
use super::tally::{Origin, Tally};
use super::user::UserInfo;
use crate::auth::{Caller, TokenHash};

/// One caller with one user agent, on one connection.
pub struct Account {
    pub(super) origin: Arc<Origin>,
    pub(super) tally: Arc<Tally>,
    credential: Credential,
    agent: Box<[u8]>,
}

/// The accounts that one connection has used lately, the latest first.
pub struct Accounts {
    recent: RefCell<Vec<Rc<Account>>>,
    source: IpAddr,
}

/// A connection has one certificate at most.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Credential {
    Certificate,
    Token(TokenHash),
    None,
    Rejected,
}

impl Account {
    pub fn principal(&self) -> &Arc<Principal> {
        &self.origin.principal
    }
}

impl Accounts {
    pub fn new(source: IpAddr) -> Self {
        Self { recent: RefCell::default(), source }
    }

    /// `caller` is `None` if the gateway has rejected the request without identifying one.
    pub fn find(
        &self,
        caller: Option<&Caller>,
        headers: &HeaderMap,
        tally: &Arc<Tally>,
        tokens: &TokenDirectory,
    ) -> Rc<Account> {
        let credential = match caller {
            Some(Caller::Certificate(_)) => Credential::Certificate,
            Some(Caller::Token(token)) => Credential::Token(*token),
            Some(Caller::Anonymous) => Credential::None,
            None => Credential::Rejected,
        };
        let agent = headers.get(header::USER_AGENT).map_or(&[][..], HeaderValue::as_bytes);
        let agent = &agent[..agent.len().min(MAX_AGENT_LENGTH)];
        let mut recent = self.recent.borrow_mut();
        if let Some(index) =
            recent.iter().position(|known| known.credential == credential && *known.agent == *agent)
        {
            recent[..=index].rotate_right(1);
            return recent[0].clone();
        }
        let principal = match (recent.iter().find(|known| known.credential == credential), caller) {
            (Some(known), _) => known.principal().clone(),
            (None, Some(Caller::Certificate(user))) => {
                Principal::of_user(UserInfo::authenticated(&user.name(), user.groups().collect()))
            }
            (None, Some(Caller::Token(token))) => tokens.principal_of(*token),
            (None, Some(Caller::Anonymous)) => Principal::of_user(UserInfo::anonymous()),
            (None, None) => Principal::of_user(UserInfo { name: "(rejected)".into(), groups: Vec::new() }),
        };
        let origin = Origin { principal, agent: String::from_utf8_lossy(agent).into(), source: self.source };
        let account = Rc::new(Account {
            origin: Arc::new(origin),
            tally: tally.clone(),
            credential,
            agent: agent.into(),
        });
        recent.truncate(MAX_ACCOUNTS - 1);
        recent.insert(0, account.clone());
        account
    }
}

const MAX_AGENT_LENGTH: usize = 160;
/// A controller-manager sends about 40 tokens on one connection.
const MAX_ACCOUNTS: usize = 64;
