//! What the requests of one client connection have in common.

use std::cell::{Cell, OnceCell, RefCell};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll};

use http::uri::Authority;
use http::{HeaderMap, HeaderValue};
use rustls::pki_types::CertificateDer;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::refusal::Refusal;
use super::registry::{ConnectionHandle, GoawayReason};
use super::slow_readers::Stall;
use super::worker_state::WorkerState;
use crate::auth::{Caller, ChainError, ClientCertificate, Rejection, TokenHash};
use crate::balance::pressure::ClientKey;
use crate::callers::{Account, Accounts};
use crate::clock::{UnixSeconds, unix_now};
use crate::config::{Balance, ClusterConfig, Mode};
use crate::io::{Broken, Sink};
use crate::kube::version::Release;
use crate::limits::Quota;
use crate::telemetry::Metrics;
use crate::telemetry::client_certificates::ClientCertificates;
use crate::tls::Pki;

/// The state of one client connection. It lives until the connection's last stream or tunnel has ended.
pub struct Client {
    pub worker: Rc<WorkerState>,
    open_requests: Cell<usize>,
    pub address: SocketAddr,
    pub handle: ConnectionHandle,
    pub connected_at: Instant,
    /// The address that the client dialled. It serves as the authority of a request that names no host.
    local: SocketAddr,
    pub forwarded_for: Option<HeaderValue>,
    certificate: Option<RefCell<ClientCertificate>>,
    /// When the certificate's expiry was last reported to `ClientCertificates`. It is `None` until the certificate has
    /// been accepted once.
    noted_at: Cell<Option<UnixSeconds>>,
    /// The Kubernetes release that this client stays with while apiservers of two releases are in use.
    pub release: Cell<Option<Release>>,
    /// Whether `--goaway-chance` has picked this connection, and the GOAWAY waits for a better moment.
    is_goaway_due: Cell<bool>,
    pub header_quota: Rc<Quota>,
    /// Limits the request bodies and the responses that are buffered so that a request can be retried.
    pub replay_quota: Rc<Quota>,
    pub event_quota: Rc<Quota>,
    /// Limits how much of the HTTP/1.1 pools this client can occupy with requests that are anonymous or whose token the
    /// backend has not accepted yet. A client that keeps failing to log in then delays only itself.
    pub unproven_permits: Semaphore,
    /// Limits how many of this client's watches start at once. It is used only while very many watches are starting on
    /// the worker.
    pub watch_start_permits: Semaphore,
    /// The header sets of this client's open watches. Watches with equal headers share one copy.
    pub watch_headers: RefCell<Vec<Weak<HeaderMap>>>,
    /// The authority of this client's first watch. Later watches nearly always have the same, and share this copy.
    pub watch_authority: OnceCell<Option<Authority>>,
    accounts: Accounts,
    /// Held while the user of a token is looked up for the rules, so that concurrent requests share one lookup.
    pub lookup: tokio::sync::Mutex<()>,
    /// When a lookup for a block or the guard last found a token of this client to be invalid.
    pub token_rejected_at: Cell<Option<Instant>>,
}

impl Client {
    pub fn new(
        worker: Rc<WorkerState>,
        handle: ConnectionHandle,
        [address, local]: [SocketAddr; 2],
        chain: Option<&[CertificateDer<'static>]>,
    ) -> Rc<Self> {
        // On a dual-stack listener an IPv4 client has a mapped address.
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        let shared = &worker.shared;
        Rc::new(Self {
            address,
            handle,
            connected_at: Instant::now(),
            local,
            forwarded_for: address.ip().to_string().parse().ok(),
            certificate: chain.map(|chain| RefCell::new(ClientCertificate::new(chain))),
            noted_at: Cell::new(None),
            release: Cell::new(None),
            is_goaway_due: Cell::new(false),
            header_quota: Quota::new(shared.budgets.header.clone()),
            replay_quota: Quota::new(shared.budgets.replay.clone()),
            event_quota: Quota::new(shared.budgets.event.clone()),
            unproven_permits: Semaphore::new(MAX_UNPROVEN),
            watch_start_permits: Semaphore::new(MAX_STARTING),
            watch_headers: RefCell::default(),
            watch_authority: OnceCell::new(),
            accounts: Accounts::new(address.ip()),
            lookup: tokio::sync::Mutex::default(),
            token_rejected_at: Cell::new(None),
            open_requests: Cell::new(0),
            worker,
        })
    }

    /// Identifies the caller as the apiserver would. A valid certificate takes precedence over a token, and a token is
    /// used if the certificate is invalid. An invalid certificate without a token does not fall back to anonymous.
    pub fn identify(&self, headers: &HeaderMap, pki: &Pki) -> Result<Caller, Refusal> {
        let shared = &self.worker.shared;
        let Some(certificate) = &self.certificate else {
            return Ok(TokenHash::find(headers).map_or(Caller::Anonymous, Caller::Token));
        };
        let Some(authorities) = &pki.client_authorities else {
            return TokenHash::find(headers).map(Caller::Token).ok_or(Refusal::TokenRequired);
        };
        let (mut certificate, now) = (certificate.borrow_mut(), unix_now());
        let rejection = match certificate.user(authorities, now) {
            Ok(user) => {
                if self.noted_at.get().is_none_or(|at| now - at >= ClientCertificates::NOTE_INTERVAL) {
                    self.noted_at.set(Some(now));
                    shared.client_certificates.record(&user.name(), certificate.valid_until(), now);
                }
                return Ok(Caller::Certificate(user));
            }
            Err(rejection) => rejection,
        };
        shared.metrics.rejected_certificates.with_label_values(&[rejection.as_str()]).inc();
        tracing::debug!(cluster = shared.metrics.cluster(), client = %self.address, reason = %rejection, "client certificate rejected");
        let token = TokenHash::find(headers);
        let had_a_user = self.noted_at.get().is_some();
        if had_a_user || (token.is_none() && rejection == Rejection::Chain(ChainError::Expired)) {
            // Only a new connection makes the client load its new certificate.
            self.handle.retire(GoawayReason::Certificate);
        }
        token.map(Caller::Token).ok_or(Refusal::Unauthorized)
    }

    /// Returns the account that a request is booked to. `caller` is `None` if the request has been rejected.
    pub fn account(&self, caller: Option<&Caller>, headers: &HeaderMap) -> Rc<Account> {
        self.accounts.find(caller, headers, &self.worker.tally, &self.worker.shared.tokens)
    }

    /// Whether the gateway may still assert the identity of a caller that it identified earlier. The apiserver sees
    /// only the gateway's certificate, so it would not notice that the client's has expired.
    pub fn is_still_valid(&self, caller: &Caller, pki: &Pki) -> bool {
        let is_good = |certificate: &RefCell<ClientCertificate>| {
            let authorities = pki.client_authorities.as_ref();
            authorities
                .is_some_and(|authorities| certificate.borrow_mut().user(authorities, unix_now()).is_ok())
        };
        !matches!(caller, Caller::Certificate(_)) || self.certificate.as_ref().is_some_and(is_good)
    }

    /// Counts a request, and implements `--goaway-chance`. `caller` is `None` if the request has been rejected.
    ///
    /// In `adaptive` mode a GOAWAY must not change the client's view. So its next connection here gets the same home.
    /// That connection may go to another gateway, so the GOAWAY also waits while the client relies on a change of policy.
    pub fn note_request(
        &self,
        caller: Option<&Caller>,
        balance: &Balance,
        writes_policy: impl FnOnce() -> bool,
        now: Instant,
    ) {
        self.handle.count_request();
        let is_adaptive = balance.mode == Mode::Adaptive;
        if !self.handle.is_identified() {
            self.handle.identify(self.key(caller));
            if is_adaptive {
                self.handle.inherit(now);
            }
        }
        if fastrand::f64() < balance.goaway_chance && self.handle.is_goaway_eligible(balance.goaway_clients) {
            self.is_goaway_due.set(true);
        }
        if !self.is_goaway_due.get() || self.handle.goaway_reason().is_some() {
            return;
        }
        if is_adaptive {
            if writes_policy() || self.handle.affinity().must_stay_home(now) {
                return;
            }
            self.handle.leave_to_successor(now);
        }
        self.handle.retire(GoawayReason::Chance);
    }

    /// A token plays no part, because a controller-manager sends many on one connection.
    fn key(&self, caller: Option<&Caller>) -> ClientKey {
        let mut hasher = DefaultHasher::new();
        self.address.ip().hash(&mut hasher);
        if let Some(Caller::Certificate(user)) = caller {
            user.name().hash(&mut hasher);
        }
        ClientKey(hasher.finish())
    }

    /// Enforces `limits.requests`. When the worker is at its limit, only connections that already have many requests
    /// open are refused.
    pub fn check_capacity(&self, config: &ClusterConfig) -> Result<(), Refusal> {
        if self.open_requests.get() >= ALWAYS_ALLOWED_REQUESTS && self.worker.is_full(config) {
            return Err(Refusal::TooMany("limits.requests"));
        }
        Ok(())
    }

    /// Returns the number of open requests, watches included.
    pub fn open_requests(&self) -> usize {
        self.open_requests.get()
    }

    pub(super) fn request_opened(&self) {
        self.open_requests.update(|count| count + 1);
        self.worker.open_requests.update(|count| count + 1);
        self.worker.totals.open_requests.update(|count| count + 1);
    }

    pub(super) fn request_closed(&self) {
        self.open_requests.update(|count| count - 1);
        self.worker.open_requests.update(|count| count - 1);
        self.worker.totals.open_requests.update(|count| count - 1);
    }

    /// Waits until `sink` has room, and records the wait in `stall`. It fails if the client has gone, or if the
    /// response has been aborted because too many responses are stalled.
    pub fn poll_room(
        &self,
        cx: &mut Context<'_>,
        sink: &mut Sink,
        stall: &mut Option<Stall>,
    ) -> Poll<Result<(), Broken>> {
        self.worker.slow_readers.poll_room(cx, sink, self.handle.id(), stall)
    }

    /// Waits until a complete response body has been written to the connection.
    pub async fn flush(&self, sink: Sink) {
        self.worker.slow_readers.flush(sink, self.handle.id()).await;
    }

    pub fn metrics(&self) -> &Metrics {
        &self.worker.shared.metrics
    }

    pub fn default_authority(&self) -> Option<Authority> {
        self.local.to_string().parse().ok()
    }
}

const MAX_UNPROVEN: usize = 8;
const MAX_STARTING: usize = 2;
/// An apiserver allows this many requests on one connection.
const ALWAYS_ALLOWED_REQUESTS: usize = 100;
