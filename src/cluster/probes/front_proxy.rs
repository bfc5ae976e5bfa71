//! Repeats each backend's front-proxy check, and records the result.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::readiness::LONE_BACKEND_RETRIES;
use crate::auth::CheckError;
use crate::cluster::backend::Backend;
use crate::cluster::backend_state::{BackendState, NoTrust};
use crate::cluster::condition::Condition;
use crate::cluster::front_proxy_trust::FrontProxyTrust;
use crate::cluster::publisher::SnapshotPublisher;
use crate::config::IdentityMode;

pub async fn keep_checking_front_proxy(publisher: Rc<SnapshotPublisher>, backend: Arc<Backend>) {
    let mut error = None;
    while let Some(state) = publisher.state_of(&backend) {
        if state.condition.may_have_restarted() && !state.usable {
            // The readiness probe sends this notification when the condition changes.
            let _ =
                tokio::time::timeout(Duration::from_secs(1), backend.check_front_proxy_now.notified()).await;
            continue;
        }
        let settled = Box::pin(renew(&publisher, &state, &mut error)).await;
        let is_new = state.condition == Condition::Unknown || state.since.elapsed() < FAST_RETRY_PERIOD;
        let pause = match (settled, is_new) {
            (true, _) => Duration::from_secs(10),
            (false, true) => Duration::from_millis(250),
            (false, false) => Duration::from_secs(1),
        };
        let pause = match publisher.draft.borrow().is_idle {
            true if settled => IDLE_INTERVAL.mul_f64(0.5 + fastrand::f64()),
            true if !is_new => publisher.draft.borrow().pace(pause),
            _ => pause,
        };
        sleep(MIN_GAP).await;
        tokio::select! {
            () = sleep(pause) => {}
            () = backend.check_front_proxy_now.notified() => {}
        }
    }
}

/// Runs one check and records its result. Returns true if the check passed and is complete, so that it need not be
/// repeated soon.
async fn renew(publisher: &SnapshotPublisher, state: &BackendState, last_error: &mut Option<String>) -> bool {
    let (backend, (config, pki)) = (&state.backend, publisher.settings());
    let mut outcome = FrontProxyTrust::establish(backend, &config, &pki, state.trust.as_deref().ok()).await;
    // Behind a lone backend's address, the check may have met one apiserver of several that has yet to load RBAC.
    let is_lone = publisher.draft.borrow().backends.len() == 1;
    let is_doubtful = is_lone && state.trust.is_ok() && config.pki.mode() == IdentityMode::Impersonate;
    for _ in 0..LONE_BACKEND_RETRIES {
        if is_doubtful && matches!(outcome, Err(CheckError::Rejected(_))) {
            outcome = FrontProxyTrust::establish(backend, &config, &pki, state.trust.as_deref().ok()).await;
        }
    }
    let error = outcome.as_ref().err().map(|failed| failed.reason().to_owned());
    if let (Err(CheckError::Rejected(_)), Ok(earlier)) = (&outcome, &state.trust)
        && earlier.pki.backend_fingerprint != pki.backend_fingerprint
    {
        // The backend rejects the new certificate. That need not cause an outage while the previous one still works.
        outcome = FrontProxyTrust::establish(backend, &config, &earlier.pki, Some(earlier)).await;
    }
    let settled = outcome.as_ref().is_ok_and(|trust| trust.check.is_complete);
    let is_trusted = publisher.update_backend(backend, |current| {
        // The answer may have come from a process that has since been replaced.
        if current.restarts == state.restarts {
            record(&mut current.trust, outcome);
        }
        current.trust.is_ok()
    });
    publisher.publish();
    backend.front_proxy_trusted.send_replace(is_trusted == Some(true));

    // If the backend has become unusable in the meantime, that has been logged already.
    if error != *last_error && publisher.state_of(backend).is_some_and(|state| state.usable) {
        let (cluster, backend) = (backend.cluster(), &*backend.name);
        match (error.as_deref(), is_trusted) {
            (None, _) => tracing::info!(cluster, backend, "backend accepts the gateway's credential"),
            (Some(reason), Some(true)) => {
                tracing::warn!(
                    cluster,
                    backend,
                    reason,
                    "the check of the gateway's credential failed; the last successful result stays in use"
                )
            }
            (Some(reason), _) => {
                tracing::error!(cluster, backend, reason, "backend cannot serve users with certificates")
            }
        }
        *last_error = error;
    }
    settled
}

fn record(trust: &mut Result<Arc<FrontProxyTrust>, NoTrust>, outcome: Result<FrontProxyTrust, CheckError>) {
    let unchanged = |a: &FrontProxyTrust, b: &FrontProxyTrust| {
        (&a.check.identity_headers, a.check.release, a.check.may_act_as_admin, &a.pki.backend_fingerprint)
            == (
                &b.check.identity_headers,
                b.check.release,
                b.check.may_act_as_admin,
                &b.pki.backend_fingerprint,
            )
    };
    *trust = match (outcome, &*trust) {
        (Ok(new), Ok(old)) if unchanged(&new, old) => return,
        (Err(CheckError::Unanswered(_)), _) | (Err(CheckError::Inconclusive(_)), Ok(_)) => return,
        (Ok(new), _) => Ok(Arc::new(new)),
        (Err(CheckError::Rejected(why) | CheckError::Inconclusive(why)), _) => {
            Err(NoTrust::Refused(why.into()))
        }
    };
}

/// The mean time between an idle cluster's checks, each of which costs a handshake. A restart or a client causes one at once.
const IDLE_INTERVAL: Duration = Duration::from_mins(5);
/// For this long after a change of condition, a failed or incomplete check is repeated sooner.
const FAST_RETRY_PERIOD: Duration = Duration::from_secs(10);
/// The minimum time between checks. It limits the checks that a stream of 401s from a pod can trigger.
const MIN_GAP: Duration = Duration::from_millis(100);
