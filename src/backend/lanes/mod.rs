//! One worker's connections to one backend, kept apart so that one kind of traffic cannot hurt another.

mod dialer;
mod exchange;
mod http1;
mod http2;
mod tuning;

use std::rc::Rc;
use std::sync::Arc;

use http::Request;

use self::dialer::{Credential, Dialer};
use self::exchange::Link;
pub use self::exchange::{Answer, Download, Failure};
use self::http1::Http1Pool;
use self::http2::Http2Pool;
use self::tuning::Tuning;
use super::{Backend, Member, Roster};
use crate::identity::Asserted;

/// A request, and the only kind of connection that it may travel on.
pub enum Outbound {
    FrontProxy(Asserted),
    /// It carries a token that this backend has accepted lately.
    Proven(Request<()>),
    /// It is anonymous, or its token may be bad. The apiserver retires an HTTP/2 connection after either.
    Unproven(Request<()>),
    /// The same, from a client that has yet to send all of the body.
    UnprovenAndSlow(Request<()>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// Small and urgent, such as a Lease renewal.
    Prompt,
    /// Lists and other large answers.
    Bulk,
    /// Watches and logs, which stay open and are mostly silent.
    Lasting,
    /// It may take over its connection.
    Upgrade,
}

pub(super) struct Lanes {
    dialer: Rc<Dialer>,
    /// Each is prompt, bulk and lasting.
    front_proxy: [Rc<Http2Pool>; 3],
    proven: [Rc<Http2Pool>; 3],
    unproven: Rc<Http1Pool>,
}

impl Lanes {
    pub fn new(backend: Arc<Backend>, roster: &Roster) -> Self {
        let dialer = Rc::new(Dialer::new(backend, roster));
        let pools = |credential| {
            [Tuning::PROMPT, Tuning::BULK, Tuning::LASTING]
                .map(|tuning| Http2Pool::new(dialer.clone(), credential, tuning))
        };
        Self {
            front_proxy: pools(Credential::FrontProxy),
            proven: pools(Credential::None),
            unproven: Http1Pool::new(dialer.clone()),
            dialer,
        }
    }

    /// Retires connections whose keys are out of date, and all of a backend that is not usable: its
    /// process waits for them before it exits. Their open streams go on.
    pub fn update(&self, roster: &Roster, member: Option<&Member>) {
        let changed = self.dialer.update(roster, member.and_then(|member| member.pass.as_deref().ok()));
        let unusable = !member.is_some_and(|member| member.usable);
        if unusable || changed.front_proxy {
            self.front_proxy.iter().for_each(|pool| pool.retire_all());
        }
        if unusable || changed.plain {
            self.proven.iter().for_each(|pool| pool.retire_all());
            self.unproven.close_idle();
        }
    }

    /// Finds room for a request. Nothing has been sent when this returns, or if it is cancelled.
    pub async fn link(&self, outbound: Outbound, traffic: Traffic) -> Result<(Link, Request<()>), Failure> {
        let slow = matches!(outbound, Outbound::UnprovenAndSlow(_));
        let (pools, request) = match outbound {
            Outbound::FrontProxy(asserted) => {
                (Some((&self.front_proxy, Credential::FrontProxy)), asserted.into_request())
            }
            Outbound::Proven(request) => (Some((&self.proven, Credential::None)), request),
            Outbound::Unproven(request) | Outbound::UnprovenAndSlow(request) => (None, request),
        };
        // The HTTP/1.1 futures are boxed so that the usual request does not pay for their size.
        let link = match (pools, traffic) {
            (Some((_, credential)), Traffic::Upgrade) => {
                Box::pin(http1::single_use(&self.dialer, credential)).await.map(Link::Http1)
            }
            (None, Traffic::Upgrade) => Box::pin(self.unproven.single_use(slow)).await.map(Link::Http1),
            (Some(([pool, _, _], _)), Traffic::Prompt)
            | (Some(([_, pool, _], _)), Traffic::Bulk)
            | (Some(([_, _, pool], _)), Traffic::Lasting) => pool.slot().await.map(Link::Http2),
            (None, _) => Box::pin(self.unproven.lease(slow)).await.map(Link::Http1),
        };
        Ok((link.map_err(|error| Failure::Unreachable(Box::new(error)))?, request))
    }
}
