//! What the requests of one client connection have in common.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::{Rc, Weak};

use http::uri::Authority;
use http::{HeaderMap, HeaderValue};
use rustls::pki_types::CertificateDer;
use tokio::sync::Semaphore;

use super::refusal::Refusal;
use super::registry::{ConnectionHandle, GoawayReason};
use crate::auth::{Caller, ChainError, ClientCertificate, Rejection, TokenHash};
use crate::clock::{UnixSeconds, unix_now};
use crate::config::Balance;
use crate::kube::version::Release;
use crate::limits::Quota;
use crate::proxy::SharedState;
use crate::telemetry::LastCaller;
use crate::telemetry::client_certificates::ClientCertificates;
use crate::tls::Pki;

/// It lives until the connection's last stream or tunnel has ended.
pub struct Client {
    pub address: SocketAddr,
    pub handle: ConnectionHandle,
    /// The address that the client dialled, for a request that names no host.
    local: SocketAddr,
    pub forwarded_for: Option<HeaderValue>,
    certificate: Option<RefCell<ClientCertificate>>,
    /// When the certificate's expiry was last noted. It is `None` until the certificate has named a user.
    noted_at: Cell<Option<UnixSeconds>>,
    /// While apiservers of two releases are in use, a client keeps to those of one.
    pub release: Cell<Option<Release>>,
    pub header_quota: Rc<Quota>,
    pub replay_quota: Rc<Quota>,
    pub event_quota: Rc<Quota>,
    /// Its share of the HTTP/1.1 pools, so that a loop of failed logins queues behind itself.
    pub unproven_turns: Semaphore,
    /// Taken only while very many watches are starting.
    pub watch_turns: Semaphore,
    pub watch_headers: RefCell<Vec<Weak<HeaderMap>>>,
    pub last_caller: RefCell<Option<LastCaller>>,
    /// Held while a rule looks up whose token it has.
    pub lookup: tokio::sync::Mutex<()>,
}

impl Client {
    pub fn new(
        shared: &SharedState,
        handle: ConnectionHandle,
        [address, local]: [SocketAddr; 2],
        chain: Option<&[CertificateDer<'static>]>,
    ) -> Rc<Self> {
        // On a dual-stack listener an IPv4 client has a mapped address.
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        Rc::new(Self {
            address,
            handle,
            local,
            forwarded_for: address.ip().to_string().parse().ok(),
            certificate: chain.map(|chain| RefCell::new(ClientCertificate::new(chain))),
            noted_at: Cell::new(None),
            release: Cell::new(None),
            header_quota: Quota::new(shared.header_budget.clone()),
            replay_quota: Quota::new(shared.replay_budget.clone()),
            event_quota: Quota::new(shared.event_budget.clone()),
            unproven_turns: Semaphore::new(MAX_UNPROVEN),
            watch_turns: Semaphore::new(MAX_STARTING),
            watch_headers: RefCell::default(),
            last_caller: RefCell::default(),
            lookup: tokio::sync::Mutex::default(),
        })
    }

    /// The apiserver's order: a good certificate beats a token, a token stands in for a bad certificate,
    /// and a bad certificate alone does not fall back to anonymous.
    pub fn identify(&self, headers: &HeaderMap, pki: &Pki, shared: &SharedState) -> Result<Caller, Refusal> {
        let Some(certificate) = &self.certificate else {
            return Ok(TokenHash::find(headers).map_or(Caller::Anonymous, Caller::Token));
        };
        let (mut certificate, now) = (certificate.borrow_mut(), unix_now());
        let rejection = match certificate.user(&pki.client_authorities, now) {
            Ok(user) => {
                if self.noted_at.get().is_none_or(|at| now - at >= ClientCertificates::NOTE_INTERVAL) {
                    self.noted_at.set(Some(now));
                    shared.client_certificates.note(&user.name(), certificate.valid_until(), now);
                }
                return Ok(Caller::Certificate(user));
            }
            Err(rejection) => rejection,
        };
        shared.metrics.rejected_certificates.with_label_values(&[rejection.as_str()]).inc();
        tracing::debug!(client = %self.address, reason = %rejection, "client certificate rejected");
        let token = TokenHash::find(headers);
        let had_a_user = self.noted_at.get().is_some();
        if had_a_user || (token.is_none() && rejection == Rejection::Chain(ChainError::Expired)) {
            // Only a new connection makes the client load its new certificate.
            self.handle.retire(GoawayReason::Certificate);
        }
        token.map(Caller::Token).ok_or(Refusal::Unauthorized)
    }

    /// Whether the gateway may still vouch for a caller that it identified earlier. The apiserver sees
    /// only the gateway's certificate, so it would not notice that the client's has expired.
    pub fn is_still_valid(&self, caller: &Caller, pki: &Pki) -> bool {
        let is_good = |certificate: &RefCell<ClientCertificate>| {
            certificate.borrow_mut().user(&pki.client_authorities, unix_now()).is_ok()
        };
        !matches!(caller, Caller::Certificate(_)) || self.certificate.as_ref().is_some_and(is_good)
    }

    pub fn count_request(&self, balance: &Balance) {
        self.handle.count_request();
        if fastrand::f64() < balance.goaway_chance && self.handle.is_among(balance.goaway_clients) {
            self.handle.retire(GoawayReason::Chance);
        }
    }

    pub fn default_authority(&self) -> Option<Authority> {
        self.local.to_string().parse().ok()
    }
}

const MAX_UNPROVEN: usize = 8;
const MAX_STARTING: usize = 2;
