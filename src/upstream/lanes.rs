//! One worker's connections to one backend. They are divided into separate pools, called lanes, so that one kind of
//! traffic cannot hurt another.

use std::rc::Rc;
use std::sync::Arc;

use http::Request;
use tokio::time::Instant;

use super::dialer::{Credential, Dialer};
use super::exchange::RequestSlot;
use super::failure::Failure;
use super::http1::{self, Http1Pool};
use super::http2::Http2Pool;
use super::probed_slot::ProbedSlot;
use super::tuning::Tuning;
use crate::auth::{AssertedRequest, HeaderProber};
use crate::cluster::{Backend, BackendState, ClusterSnapshot, DialError};

/// A request, and the only kind of connection that it may travel on.
pub enum Outbound {
    FrontProxy(AssertedRequest),
    /// The request has a token that this backend has accepted recently.
    Proven(Request<()>),
    /// The request is anonymous, or its token may be invalid. The apiserver retires an HTTP/2 connection after either
    /// kind, so these requests use HTTP/1.1.
    Unproven(Request<()>),
    /// Like `Unproven`, but the client has not sent the whole body yet.
    UnprovenAndSlow(Request<()>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// Small, urgent requests, such as Lease renewals.
    Short,
    /// Lists and other large answers.
    Bulk,
    /// Watches and logs, which stay open and are mostly silent.
    Streaming,
    /// Upgrade requests, which may take over their connection.
    Upgrade,
}

pub struct Lanes {
    dialer: Rc<Dialer>,
    /// This array and `proven` each hold the pools for `Short`, `Bulk` and `Streaming` traffic, in that order.
    front_proxy: [Rc<Http2Pool>; 3],
    proven: [Rc<Http2Pool>; 3],
    unproven: Rc<Http1Pool>,
    header_prober: HeaderProber,
}

impl Lanes {
    pub fn new(backend: Arc<Backend>, snapshot: &ClusterSnapshot) -> Self {
        let dialer = Rc::new(Dialer::new(backend, snapshot));
        let pools = |credential| {
            [Tuning::SHORT, Tuning::BULK, Tuning::STREAMING]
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

    /// Retires the connections whose keys are out of date. If the backend is out of use and does not keep its watches,
    /// all its connections are retired, because an apiserver waits for them to close before it exits. An idle cluster keeps none either.
    /// Open streams continue.
    pub fn update(&self, snapshot: &ClusterSnapshot, state: Option<&BackendState>) {
        let changed = self.dialer.update(snapshot, state.and_then(|state| state.trust.as_deref().ok()));
        if snapshot.is_idle || !state.is_some_and(BackendState::keeps_its_watches) {
            return self.retire_all();
        }
        if changed.front_proxy {
            self.front_proxy.iter().for_each(|pool| pool.retire_all());
        }
        if changed.without_certificate {
            self.proven.iter().for_each(|pool| pool.retire_all());
            self.unproven.close_idle();
        }
    }

    pub fn retire_all(&self) {
        self.front_proxy.iter().chain(&self.proven).for_each(|pool| pool.retire_all());
        self.unproven.close_idle();
    }

    /// Reserves a slot for a request. No part of the request has been sent when this returns or is cancelled.
    pub async fn request_slot(
        &self,
        outbound: Outbound,
        traffic: Traffic,
    ) -> Result<(RequestSlot, Request<()>), Failure> {
        // The rare futures are boxed so that the usual request does not pay for their size.
        let (credential, request) = match outbound {
            Outbound::FrontProxy(asserted) if asserted.withheld().next().is_some() => {
                return Box::pin(self.slot_with_unusual_headers(asserted, traffic)).await;
            }
            Outbound::FrontProxy(asserted) => (Credential::FrontProxy, asserted.into_request()),
            Outbound::Proven(request) => (Credential::None, request),
            Outbound::Unproven(request) => {
                return Ok((Box::pin(self.unproven_slot(traffic, false)).await?, request));
            }
            Outbound::UnprovenAndSlow(request) => {
                return Ok((Box::pin(self.unproven_slot(traffic, true)).await?, request));
            }
        };
        Ok((self.shared_slot(credential, traffic).await?, request))
    }

    async fn slot_with_unusual_headers(
        &self,
        asserted: AssertedRequest,
        traffic: Traffic,
    ) -> Result<(RequestSlot, Request<()>), Failure> {
        let slot = self.shared_slot(Credential::FrontProxy, traffic).await?;
        let (probed, backend) = (slot.probed_headers(), &*self.dialer.backend);
        let released =
            self.header_prober.restore_headers(ProbedSlot { slot, backend }, &probed, asserted).await;
        backend.metrics.dropped_headers.inc_by(released.dropped_headers as u64);
        let slot = match released.connection {
            Some(probed_slot) => probed_slot.slot,
            None => self.shared_slot(Credential::FrontProxy, traffic).await?,
        };
        Ok((slot, released.request))
    }

    async fn shared_slot(&self, credential: Credential, traffic: Traffic) -> Result<RequestSlot, DialError> {
        let [short, bulk, streaming] = match credential {
            Credential::FrontProxy => &self.front_proxy,
            Credential::None => &self.proven,
        };
        let pool = match traffic {
            Traffic::Short => short,
            Traffic::Bulk => bulk,
            Traffic::Streaming => streaming,
            Traffic::Upgrade => {
                return Box::pin(http1::single_use(&self.dialer, credential)).await.map(RequestSlot::Http1);
            }
        };
        pool.slot().await.map(RequestSlot::Http2)
    }

    async fn unproven_slot(&self, traffic: Traffic, slow: bool) -> Result<RequestSlot, DialError> {
        match traffic {
            Traffic::Upgrade => self.unproven.single_use(slow).await.map(RequestSlot::Http1),
            _ => self.unproven.checkout(slow).await.map(RequestSlot::Http1),
        }
    }
}
