//! Replaces the running gateway with the binary that is on disk now.
//!
//! The old process starts the new one, with its own command line. That keeps the new one in the same systemd unit and
//! sandbox, under the same user. The new one then takes the sockets over, as with `--takeover`.

use std::net::SocketAddr;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::control::ControlClient;
use super::systemd::{self, Supervisor};
use super::takeover::{Candidate, Offer};

/// A child process that has taken the sockets over.
pub struct Successor(Child);

/// Returns the listen address of the gateway that has started this process as its successor, if one has.
pub fn started_to_replace() -> Option<SocketAddr> {
    std::env::var(PREDECESSOR).ok()?.parse().ok()
}

/// Returns when another process has the sockets. That is a `Successor` if it was started by `evenkeel upgrade`.
pub async fn until_replaced(
    offer: &Offer<'_>,
    listen: SocketAddr,
    supervisor: Supervisor,
    upgrades: &mut mpsc::Receiver<ControlClient>,
) -> Option<Successor> {
    loop {
        let client = tokio::select! {
            candidate = offer.next_candidate() => match consider(offer, candidate, supervisor).await {
                true => return None,
                false => continue,
            },
            Some(client) = upgrades.recv() => client,
        };
        match upgrade(offer, listen, supervisor).await {
            Ok(successor) => {
                let pid = successor.0.id().unwrap_or_default();
                if supervisor == Supervisor::NotifyUnit {
                    systemd::notify_main_process(pid);
                }
                client.answer(Ok(format!("Process {pid} serves now, and the old one is draining."))).await;
                return Some(successor);
            }
            Err(why) => {
                tracing::error!(reason = why.as_str(), "the upgrade has failed; this process keeps serving");
                client
                    .answer(Err(format!("{why}\nThe upgrade has failed, and the old process keeps serving.")))
                    .await;
            }
        }
    }
}

/// Returns when a process that was started with `--takeover` has the sockets.
pub async fn until_taken_over_by_hand(offer: &Offer<'_>, supervisor: Supervisor) {
    while !consider(offer, offer.next_candidate().await, supervisor).await {}
}

async fn consider(offer: &Offer<'_>, candidate: Candidate, supervisor: Supervisor) -> bool {
    let refusal = refusal(supervisor, candidate.pid().is_some_and(systemd::is_a_service));
    offer.hand_over(candidate, refusal).await
}

/// Returns why a takeover by hand is refused. systemd would start this process again, in a loop, since the port would
/// be taken. Two units that take turns are fine.
fn refusal(supervisor: Supervisor, is_candidate_a_service: bool) -> Option<&'static str> {
    match supervisor {
        Supervisor::NotifyUnit | Supervisor::OtherUnit if !is_candidate_a_service => {
            Some("it runs under systemd, which would start it again; use `evenkeel upgrade`")
        }
        _ => None,
    }
}

async fn upgrade(offer: &Offer<'_>, listen: SocketAddr, supervisor: Supervisor) -> Result<Successor, String> {
    match supervisor {
        Supervisor::Container => {
            return Err("the container would end with this process; change its image".into());
        }
        Supervisor::OtherUnit => {
            return Err(
                "its systemd unit lacks Type=notify, and would stop the new process; install the unit \
                        that `evenkeel init --print systemd` gives, and restart it"
                    .into(),
            );
        }
        Supervisor::None | Supervisor::NotifyUnit => {}
    }
    // The program is named as it was at the start, since that may be a symlink that has been changed.
    let mut arguments = std::env::args_os();
    let program = arguments.next().unwrap_or_default();
    let mut command = Command::new(&program);
    command.args(arguments).env(PREDECESSOR, listen.to_string()).stdin(Stdio::null()).stdout(Stdio::piped());
    if supervisor != Supervisor::NotifyUnit {
        command.env_remove(systemd::NOTIFY_SOCKET);
    }
    let mut child =
        command.spawn().map_err(|error| format!("cannot start {}: {error}", program.display()))?;
    tracing::info!(pid = child.id(), "started a new process");
    let mut starting = KillOnDrop { child: &mut child, is_armed: true };
    let outcome = timeout(START_TIMEOUT, until_taken_over(offer, starting.child)).await;
    starting.is_armed = !matches!(outcome, Ok(Ok(())));
    drop(starting);
    match outcome {
        Ok(Ok(())) => Ok(Successor(child)),
        Ok(Err(why)) => Err(why),
        Err(_) => Err(format!("the new process was not ready within {} s", START_TIMEOUT.as_secs())),
    }
}

/// A successor that fails writes the reason to its standard output.
async fn until_taken_over(offer: &Offer<'_>, child: &mut Child) -> Result<(), String> {
    let status = loop {
        tokio::select! {
            status = child.wait() => break status.map_err(|error| error.to_string())?,
            candidate = offer.next_candidate() => {
                let refusal = (candidate.pid() != child.id()).then_some("it is being upgraded");
                if offer.hand_over(candidate, refusal).await {
                    return Ok(());
                }
            }
        }
    };
    let mut reason = String::new();
    if let Some(stdout) = child.stdout.take() {
        // Without a readable reason, the exit status has to do.
        let _ = stdout.take(MAX_REASON).read_to_string(&mut reason).await;
    }
    Err(match reason.trim() {
        "" => format!("the new process has ended ({status}); see the gateway's log"),
        reason => reason.to_owned(),
    })
}

/// Ends a new process that has not taken over, also when a stop signal cancels the upgrade.
struct KillOnDrop<'a> {
    child: &'a mut Child,
    is_armed: bool,
}

impl Drop for KillOnDrop<'_> {
    fn drop(&mut self) {
        if self.is_armed {
            // This fails only if the process has exited.
            let _ = self.child.start_kill();
        }
    }
}

impl Successor {
    /// Returns when the successor has exited, and does not reap it. systemd learns of its main process's end only
    /// as that process's parent, which it becomes when this process exits.
    pub async fn exited(&self) {
        let Some(pid) = self.0.id().and_then(|pid| Pid::from_raw(pid.cast_signed())) else { return };
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        while matches!(waitid(WaitId::Pid(pid), options), Ok(None)) {
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// Gives up the child. Dropping it would reap it.
    pub fn leave_to_init(self) {
        std::mem::forget(self.0);
    }
}

const PREDECESSOR: &str = "EVENKEEL_PREDECESSOR";
/// A successor gives up by itself after 10 s without a backend. This limit is for one that hangs.
const START_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REASON: u64 = 64 * 1024;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_another_service_may_take_over_from_a_unit() {
        for (supervisor, is_candidate_a_service, is_refused) in [
            (Supervisor::NotifyUnit, false, true),
            (Supervisor::OtherUnit, false, true),
            (Supervisor::NotifyUnit, true, false),
            (Supervisor::OtherUnit, true, false),
            (Supervisor::Container, false, false),
            (Supervisor::None, false, false),
        ] {
            assert_eq!(refusal(supervisor, is_candidate_a_service).is_some(), is_refused, "{supervisor:?}");
        }
    }
}
