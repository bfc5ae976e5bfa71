//! One request of a client, with all that is needed to send it any number of times.

use std::rc::Rc;

use super::client::Client;
use super::head::Head;
use crate::auth::Caller;
use crate::cluster::Abandon;
use crate::kube::request_info::RequestInfo;
use crate::policy::Grant;

/// It counts as an open request of its client for as long as it lives.
pub struct Call {
    pub client: Rc<Client>,
    pub caller: Caller,
    pub info: RequestInfo,
    pub head: Head,
    /// It is `None` on a gateway that has no rules.
    pub grant: Option<Box<Grant>>,
}

impl Call {
    pub fn new(client: Rc<Client>, caller: Caller, info: RequestInfo, head: Head) -> Self {
        client.request_opened();
        Self { client, caller, info, head, grant: None }
    }

    /// Copies the caller and the head, for a call of the gateway's own that may outlive the request.
    pub fn duplicate(&self) -> Self {
        Self::new(
            self.client.clone(),
            self.caller.clone(),
            self.info.clone(),
            self.head.duplicate(&self.client),
        )
    }

    /// Whether running it twice does no harm.
    pub fn is_repeatable(&self) -> bool {
        self.info.is_read() || self.info.is_log()
    }

    /// A call that cannot be sent elsewhere loses nothing by waiting for its backend, so it is given up last.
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
