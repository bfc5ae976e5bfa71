//! The proof that a backend believes the gateway's identity headers.

use std::sync::Arc;

use super::backend::Backend;
use super::control_connection::ControlConnection;
use crate::auth::{CheckError, PassedCheck, check_front_proxy};
use crate::config::Config;
use crate::tls::Pki;

/// The front-proxy lane dials with the keys in here, so a rotated certificate carries no client's request
/// before it has passed the check too.
pub struct FrontProxyTrust {
    pub check: PassedCheck,
    pub pki: Arc<Pki>,
}

impl FrontProxyTrust {
    /// `earlier` is the last result for the same process.
    pub async fn establish(
        backend: &Backend,
        config: &Config,
        pki: &Arc<Pki>,
        earlier: Option<&Self>,
    ) -> Result<Self, CheckError> {
        let connect = async || {
            let opened =
                ControlConnection::open(backend, pki.front_proxy.http1.clone(), config.timeouts.dial);
            opened.await.map_err(|error| CheckError::Unanswered(error.to_string()))
        };
        let check = check_front_proxy(connect, &config.identity, earlier.map(|trust| &trust.check)).await?;
        Ok(Self { check, pki: pki.clone() })
    }
}
