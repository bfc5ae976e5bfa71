//! Repeats each backend's front-proxy check, and records the result.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::auth::{Failed, Pass, vet};
use crate::cluster::backend::Backend;
use crate::cluster::backend_state::{Member, NoPass};
use crate::cluster::condition::Condition;
use crate::cluster::publisher::Board;

pub async fn keep_vetting(board: Rc<Board>, backend: Arc<Backend>) {
    let mut complaint = None;
    while let Some(member) = board.member(&backend) {
        if member.condition.may_hide_a_restart() && !member.usable {
            // A change of condition rings this.
            let _ = tokio::time::timeout(Duration::from_secs(1), backend.vet_now.notified()).await;
            continue;
        }
        let settled = renew(&board, &member, &mut complaint).await;
        let is_new = member.condition == Condition::Unknown || member.since.elapsed() < YOUNG;
        let pause = match (settled, is_new) {
            (true, _) => Duration::from_secs(10),
            (false, true) => Duration::from_millis(250),
            (false, false) => Duration::from_secs(1),
        };
        sleep(SHORTEST_GAP).await;
        tokio::select! {
            () = sleep(pause) => {}
            () = backend.vet_now.notified() => {}
        }
    }
}

/// Returns whether there is nothing left to wait for.
async fn renew(board: &Board, member: &Member, last_complaint: &mut Option<String>) -> bool {
    let (backend, (config, pki)) = (&member.backend, board.settings());
    let mut outcome = vet(backend, &config, &pki, member.pass.as_deref().ok()).await;
    let complaint = outcome.as_ref().err().map(|failed| failed.reason().to_owned());
    if let (Err(Failed::Rejected(_)), Ok(earlier)) = (&outcome, &member.pass)
        && earlier.pki.backend_fingerprint != pki.backend_fingerprint
    {
        // A bad rotation need not be an outage while the certificate before it still works.
        outcome = vet(backend, &config, &earlier.pki, Some(earlier)).await;
    }
    let settled = outcome.as_ref().is_ok_and(|pass| pass.is_complete);
    let open = board.amend(backend, |current| {
        // The answer may have come from a process that has since been replaced.
        if current.restarts == member.restarts {
            record(&mut current.pass, outcome);
        }
        current.pass.is_ok()
    });
    board.publish();
    backend.vetted.send_replace(open == Some(true));

    // A backend that has gone out in the meantime has been reported already.
    if complaint != *last_complaint && board.member(backend).is_some_and(|member| member.usable) {
        let backend = &*backend.name;
        match (complaint.as_deref(), open) {
            (None, _) => tracing::info!(backend, "backend accepts the front-proxy certificate"),
            (Some(reason), Some(true)) => {
                tracing::warn!(backend, reason, "front-proxy check failed; the last good one stands")
            }
            (Some(reason), _) => {
                tracing::error!(backend, reason, "backend cannot serve users with certificates")
            }
        }
        *last_complaint = complaint;
    }
    settled
}

fn record(pass: &mut Result<Arc<Pass>, NoPass>, outcome: Result<Pass, Failed>) {
    let unchanged = |a: &Pass, b: &Pass| {
        (&a.dialect, a.release, &a.pki.backend_fingerprint)
            == (&b.dialect, b.release, &b.pki.backend_fingerprint)
    };
    *pass = match (outcome, &*pass) {
        (Ok(new), Ok(old)) if unchanged(&new, old) => return,
        (Err(Failed::Unanswered(_)), _) | (Err(Failed::Inconclusive(_)), Ok(_)) => return,
        (Ok(new), _) => Ok(Arc::new(new)),
        (Err(Failed::Rejected(why) | Failed::Inconclusive(why)), _) => Err(NoPass::Refused(why.into())),
    };
}

/// For this long after a change of condition, a check that is not settled is repeated sooner.
const YOUNG: Duration = Duration::from_secs(10);
/// Bounds the checks that a stream of 401s from a pod can cause.
const SHORTEST_GAP: Duration = Duration::from_millis(100);
