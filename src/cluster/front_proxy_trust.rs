//! The proof that a backend trusts the gateway's identity headers.

use std::sync::Arc;

use super::backend::Backend;
use super::control_connection::ControlConnection;
use crate::auth::{CheckError, PassedCheck, check_front_proxy};
use crate::config::ClusterConfig;
use crate::tls::Pki;

/// A successful front-proxy check, and the keys that it was made with. Front-proxy connections are opened with these
/// keys, so a rotated certificate carries no client's request until it has passed the check too.
pub struct FrontProxyTrust {
    pub check: PassedCheck,
    pub pki: Arc<Pki>,
}

impl FrontProxyTrust {
    /// Runs the front-proxy check. `earlier` is the last successful result for the same apiserver process.
    pub async fn establish(
        backend: &Backend,
        config: &ClusterConfig,
        pki: &Arc<Pki>,
        earlier: Option<&Self>,
    ) -> Result<Self, CheckError> {
        let connect = async || {
            let opened = ControlConnection::open(
                backend,
                pki.front_proxy(&backend.config).http1.clone(),
                config.timeouts.dial,
            );
            opened.await.map_err(|error| CheckError::Unanswered(error.to_string()))
        };
        let method = pki.assertion_method.as_ref();
        let method = method.ok_or_else(|| CheckError::Rejected("the gateway has no credential".into()))?;
        let check =
            check_front_proxy(connect, &config.identity, method, earlier.map(|trust| &trust.check)).await?;
        Ok(Self { check, pki: pki.clone() })
    }
}
