//! One request of a client, with all that is needed to send it any number of times.

use std::rc::Rc;

use super::client::Client;
use super::head::Head;
use super::worker_state::Stage;
use crate::auth::Caller;
use crate::callers::Account;
use crate::cluster::Abandon;
use crate::kube::request_info::{RequestInfo, RequestKind};
use crate::limits::CountGuard;
use crate::policy::{Grant, Listed, RequestAttributes};

/// A client's request. It counts as one of that client's open requests until it is dropped.
pub struct Call {
    pub client: Rc<Client>,
    pub caller: Caller,
    pub account: Rc<Account>,
    pub info: RequestInfo,
    pub head: Head,
    /// What the rules and the guard have granted this request. Every list has one, and other requests seldom do.
    pub grant: Option<Box<Grant>>,
    /// While this is held, a gateway that is about to restart waits for the call.
    _unfinished: Option<CountGuard>,
}

impl Call {
    pub fn new(
        client: Rc<Client>,
        caller: Caller,
        account: Rc<Account>,
        info: RequestInfo,
        head: Head,
    ) -> Self {
        client.request_opened();
        let is_awaited = info.kind != RequestKind::Watch && client.worker.stage() == Stage::Serving;
        let unfinished = is_awaited.then(|| client.worker.totals.unfinished_requests.increment());
        Self { client, caller, account, info, head, grant: None, _unfinished: unfinished }
    }

    /// Copies the caller and the head, for a request that the gateway makes itself and that may outlive the client's.
    pub fn duplicate(&self) -> Self {
        Self::new(
            self.client.clone(),
            self.caller.clone(),
            self.account.clone(),
            self.info.clone(),
            self.head.duplicate(&self.client),
        )
    }

    /// Returns what rules and blocks match on.
    pub fn attributes(&self) -> RequestAttributes<'_> {
        let agent = self.head.headers.get(http::header::USER_AGENT);
        RequestAttributes {
            info: &self.info,
            uri: &self.head.uri,
            user_agent: agent.map(|agent| String::from_utf8_lossy(agent.as_bytes())).unwrap_or_default(),
            source: self.client.address.ip(),
        }
    }

    /// The apiserver has finished a list, or a watch's initial events.
    pub fn listing_done(&self, listed: Listed) {
        if let Some(grant) = &self.grant {
            grant.listing_done(listed);
        }
    }

    /// Whether running the request twice does no harm.
    pub fn is_repeatable(&self) -> bool {
        self.info.is_read() || self.info.is_log()
    }

    /// Returns the level at which this call stops waiting for a failing backend. A call that cannot be sent elsewhere
    /// loses nothing by waiting, so it is abandoned last.
    pub fn abandon_level(&self) -> Abandon {
        if self.is_repeatable() { Abandon::Repeatable } else { Abandon::Everything }
    }

    /// The rule that names the backends for this call, if there is one.
    pub fn routing_rule(&self) -> Option<&crate::config::Rule> {
        Some(&self.grant.as_ref()?.route.as_ref()?.config)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.client.request_closed();
    }
}
