//! One worker's connections to one backend, kept apart so that one kind of traffic cannot hurt another.

use std::rc::Rc;
use std::sync::Arc;

use http::Request;
use tokio::time::Instant;

use super::dialer::{Credential, Dialer};
use super::exchange::Link;
use super::failure::Failure;
use super::http1::{self, Http1Pool};
use super::http2::Http2Pool;
use super::tuning::Tuning;
use crate::auth::{Asserted, HeaderProber};
use crate::cluster::{Backend, DialError, Member, Roster};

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

pub struct Lanes {
    dialer: Rc<Dialer>,
    /// Each is prompt, bulk and lasting.
    front_proxy: [Rc<Http2Pool>; 3],
    proven: [Rc<Http2Pool>; 3],
    unproven: Rc<Http1Pool>,
    header_prober: HeaderProber,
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
            header_prober: HeaderProber::new(Instant::now()),
            dialer,
        }
    }

    /// Retires connections whose keys are out of date, and all of a backend that is not usable: its
    /// process waits for them before it exits. Their open streams go on.
    pub fn update(&self, roster: &Roster, member: Option<&Member>) {
        let changed = self.dialer.update(roster, member.and_then(|member| member.pass.as_deref().ok()));
        let unusable = !member.is_some_and(Member::keeps_its_watches);
        if unusable || changed.front_proxy {
            self.front_proxy.iter().for_each(|pool| pool.retire_all());
        }
        if unusable || changed.plain {
            self.proven.iter().for_each(|pool| pool.retire_all());
            self.unproven.close_idle();
        }
    }

    /// Finds room for a request. None of it has been sent when this returns, or if it is cancelled.
    pub async fn link(&self, outbound: Outbound, traffic: Traffic) -> Result<(Link, Request<()>), Failure> {
        // The rare futures are boxed so that the usual request does not pay for their size.
        let (credential, request) = match outbound {
            Outbound::FrontProxy(asserted) if asserted.withheld().next().is_some() => {
                return Box::pin(self.link_with_unusual_headers(asserted, traffic)).await;
            }
            Outbound::FrontProxy(asserted) => (Credential::FrontProxy, asserted.into_request()),
            Outbound::Proven(request) => (Credential::None, request),
            Outbound::Unproven(request) => {
                return Ok((Box::pin(self.unproven_link(traffic, false)).await?, request));
            }
            Outbound::UnprovenAndSlow(request) => {
                return Ok((Box::pin(self.unproven_link(traffic, true)).await?, request));
            }
        };
        Ok((self.shared_link(credential, traffic).await?, request))
    }

    async fn link_with_unusual_headers(
        &self,
        asserted: Asserted,
        traffic: Traffic,
    ) -> Result<(Link, Request<()>), Failure> {
        let link = self.shared_link(Credential::FrontProxy, traffic).await?;
        match self.header_prober.release(&self.dialer.backend, link, asserted).await {
            (Some(link), request) => Ok((link, request)),
            (None, request) => Ok((self.shared_link(Credential::FrontProxy, traffic).await?, request)),
        }
    }

    async fn shared_link(&self, credential: Credential, traffic: Traffic) -> Result<Link, DialError> {
        let [prompt, bulk, lasting] = match credential {
            Credential::FrontProxy => &self.front_proxy,
            Credential::None => &self.proven,
        };
        let pool = match traffic {
            Traffic::Prompt => prompt,
            Traffic::Bulk => bulk,
            Traffic::Lasting => lasting,
            Traffic::Upgrade => {
                return Box::pin(http1::single_use(&self.dialer, credential)).await.map(Link::Http1);
            }
        };
        pool.slot().await.map(Link::Http2)
    }

    async fn unproven_link(&self, traffic: Traffic, slow: bool) -> Result<Link, DialError> {
        match traffic {
            Traffic::Upgrade => self.unproven.single_use(slow).await.map(Link::Http1),
            _ => self.unproven.lease(slow).await.map(Link::Http1),
        }
    }
}
