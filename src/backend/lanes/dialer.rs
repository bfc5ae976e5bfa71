//! Dials for the pools of one backend, with the keys that are current.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::ClientConfig;

use crate::backend::dial::{BackendStream, dial};
use crate::backend::{Backend, DialError, Pass, Roster};
use crate::balance::allowance::Allowance;
use crate::tls::{BackendTls, Pki};

pub struct Dialer {
    pub backend: Arc<Backend>,
    plain: RefCell<Arc<Pki>>,
    /// The keys that the backend has accepted, if any.
    front_proxy: RefCell<Option<Arc<Pki>>>,
    timeout: Cell<Duration>,
    warnings: RefCell<Allowance>,
}

/// The client certificate on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Credential {
    FrontProxy,
    None,
}

pub struct Changed {
    pub front_proxy: bool,
    pub plain: bool,
}

impl Dialer {
    pub fn new(backend: Arc<Backend>, roster: &Roster) -> Self {
        Self {
            backend,
            plain: RefCell::new(roster.pki.clone()),
            front_proxy: RefCell::default(),
            timeout: Cell::new(roster.config.timeouts.dial),
            warnings: RefCell::new(Allowance::for_warnings(Instant::now())),
        }
    }

    pub fn update(&self, roster: &Roster, pass: Option<&Pass>) -> Changed {
        self.timeout.set(roster.config.timeouts.dial);
        let vetted = pass.map(|pass| pass.pki.clone());
        let (old_plain, old_vetted) =
            (self.plain.replace(roster.pki.clone()), self.front_proxy.replace(vetted.clone()));
        Changed {
            front_proxy: old_vetted.as_ref().map(|pki| &pki.backend_fingerprint)
                != vetted.as_ref().map(|pki| &pki.backend_fingerprint),
            plain: old_plain.backend_fingerprint != roster.pki.backend_fingerprint,
        }
    }

    /// Dials, then runs `handshake`, both within the timeout.
    pub async fn connect<T>(
        &self,
        credential: Credential,
        protocol: fn(&BackendTls) -> &Arc<ClientConfig>,
        handshake: impl AsyncFnOnce(BackendStream) -> Result<T, DialError>,
    ) -> Result<T, DialError> {
        let tls = match credential {
            Credential::None => protocol(&self.plain.borrow().plain).clone(),
            Credential::FrontProxy => {
                protocol(&self.front_proxy.borrow().as_ref().ok_or(DialError::Refused)?.front_proxy).clone()
            }
        };
        let connect = async { handshake(dial(&self.backend, tls).await?).await };
        let connected =
            tokio::time::timeout(self.timeout.get(), connect).await.unwrap_or(Err(DialError::TimedOut));
        connected.inspect_err(|error| self.report(error))
    }

    fn report(&self, error: &DialError) {
        self.backend.probe_now.notify_one();
        // The probe reports a refusal, which is the usual sign of a restart.
        if *error != DialError::Refused && self.warnings.borrow_mut().take(Instant::now()) {
            tracing::warn!(
                backend = &*self.backend.name,
                reason = error.to_string().as_str(),
                "cannot connect to backend"
            );
        }
    }
}
