//! Opens connections for the pools of one backend, using the current keys.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use tokio::time::{Instant, sleep};

use crate::cluster::{
    Backend, BackendStream, ClusterSnapshot, DialError, FrontProxyTrust, MIN_PONGS_TO_BLAME, open_tls,
};
use crate::limits::TokenBucket;
use crate::tls::{BackendTls, Pki};

pub struct Dialer {
    pub backend: Arc<Backend>,
    without_certificate: RefCell<Arc<Pki>>,
    /// The keys that have passed this backend's front-proxy check, if any.
    front_proxy: RefCell<Option<Arc<Pki>>>,
    timeout: Cell<Duration>,
    ping_timeout: Cell<Duration>,
    warnings: RefCell<TokenBucket>,
}

/// The client certificate on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Credential {
    FrontProxy,
    None,
}

pub struct ChangedKeys {
    pub front_proxy: bool,
    pub without_certificate: bool,
}

impl Dialer {
    pub fn new(backend: Arc<Backend>, snapshot: &ClusterSnapshot) -> Self {
        Self {
            backend,
            without_certificate: RefCell::new(snapshot.pki.clone()),
            front_proxy: RefCell::default(),
            timeout: Cell::new(snapshot.config.timeouts.dial),
            ping_timeout: Cell::new(snapshot.config.health.timeout),
            warnings: RefCell::new(TokenBucket::for_warnings(Instant::now())),
        }
    }

    pub fn update(&self, snapshot: &ClusterSnapshot, trust: Option<&FrontProxyTrust>) -> ChangedKeys {
        self.timeout.set(snapshot.config.timeouts.dial);
        self.ping_timeout.set(snapshot.config.health.timeout);
        let trusted_keys = trust.map(|trust| trust.pki.clone());
        let (old_keys, old_trusted_keys) = (
            self.without_certificate.replace(snapshot.pki.clone()),
            self.front_proxy.replace(trusted_keys.clone()),
        );
        ChangedKeys {
            front_proxy: old_trusted_keys.as_ref().map(|pki| &pki.backend_fingerprint)
                != trusted_keys.as_ref().map(|pki| &pki.backend_fingerprint),
            without_certificate: old_keys.backend_fingerprint != snapshot.pki.backend_fingerprint,
        }
    }

    /// Dials, then runs `handshake`.
    pub async fn connect<T>(
        &self,
        credential: Credential,
        protocol: fn(&BackendTls) -> &Arc<ClientConfig>,
        handshake: impl AsyncFnOnce(BackendStream) -> Result<T, DialError>,
    ) -> Result<T, DialError> {
        let tls = match credential {
            Credential::None => protocol(&self.without_certificate.borrow().without_certificate).clone(),
            Credential::FrontProxy => protocol(
                self.front_proxy
                    .borrow()
                    .as_ref()
                    .ok_or(DialError::NotTrusted)?
                    .front_proxy(&self.backend.config),
            )
            .clone(),
        };
        let connected = tokio::select! {
            biased;
            connected = async { handshake(open_tls(&self.backend, tls, self.timeout.get()).await?).await } => connected,
            () = self.until_stalled() => Err(DialError::HandshakeStalled),
        };
        connected.inspect_err(|error| self.report(error))
    }

    /// Returns how long a connection may leave a ping unanswered while the backend answers on another connection.
    pub fn ping_timeout(&self) -> Duration {
        self.ping_timeout.get()
    }

    /// Returns when a handshake should be given up. The dial timeout applies only if the backend has answered pings on
    /// another connection in the meantime. If the backend itself is slow, a new attempt would only restart the wait, so
    /// the limit is then `MAX_HANDSHAKE`.
    async fn until_stalled(&self) {
        let (heartbeat, started) = (&self.backend.heartbeat, Instant::now());
        let pongs_before = heartbeat.pongs();
        sleep(self.timeout.get()).await;
        while heartbeat.pongs() - pongs_before < MIN_PONGS_TO_BLAME && started.elapsed() < MAX_HANDSHAKE {
            sleep(Duration::from_millis(250)).await;
        }
    }

    fn report(&self, error: &DialError) {
        self.backend.probe_now.notify_one();
        // A refused connection is the usual sign of a restart, and the readiness probe already logs it.
        if *error != DialError::Refused && self.warnings.borrow_mut().take(Instant::now()) {
            tracing::warn!(
                cluster = self.backend.cluster(),
                backend = &*self.backend.name,
                reason = error.to_string().as_str(),
                "cannot connect to backend"
            );
        }
    }
}

/// This matches the apiserver's own request timeout.
const MAX_HANDSHAKE: Duration = Duration::from_secs(60);
