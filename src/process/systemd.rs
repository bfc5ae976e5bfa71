//! What the gateway knows about the systemd unit that runs it, and what it tells systemd.

use std::env;
use std::net::TcpListener;
use std::os::fd::BorrowedFd;

use listenfd::ListenFd;
use sd_notify::NotifyState;

/// What depends on this process's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Supervisor {
    /// Nothing that the gateway can detect.
    None,
    /// A unit with `Type=notify`, which can be told of a new main process.
    NotifyUnit,
    /// A unit of another type. It stops all its processes when this one exits.
    OtherUnit,
    /// This is a container's first process, and the container ends with it.
    Container,
}

impl Supervisor {
    /// `is_successor` says that `evenkeel upgrade` has started this process.
    pub fn detect(is_successor: bool) -> Self {
        let pid = std::process::id();
        // A service's descendants inherit these variables. SYSTEMD_EXEC_PID exists from systemd 248 on.
        let is_main_process = env::var("SYSTEMD_EXEC_PID").is_ok_and(|main| main == pid.to_string())
            || (env::var_os("INVOCATION_ID").is_some() && std::os::unix::process::parent_id() == 1);
        if pid == 1 {
            Self::Container
        } else if env::var_os(NOTIFY_SOCKET).is_some() && (is_main_process || is_successor) {
            Self::NotifyUnit
        } else if is_main_process && !is_successor {
            Self::OtherUnit
        } else {
            Self::None
        }
    }
}

/// Whether systemd has started this process as a service. A shell can be inside a service too, as under cron or sshd.
pub fn is_a_service(pid: u32) -> bool {
    let read = |file| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    read("cgroup").lines().any(|line| line.ends_with(".service"))
        && read("status").lines().any(|line| line == "PPid:\t1")
}

/// Ends `systemctl start`. `status` is what `systemctl status` shows.
pub fn notify_ready(status: &str) {
    notify(&[NotifyState::Ready, NotifyState::Status(status)]);
}

pub fn notify_main_process(pid: u32) {
    notify(&[NotifyState::MainPid(pid)]);
}

/// Leaves the listener with systemd, which passes it to the next process of a restart and closes it after a stop.
/// Clients wait in its queue meanwhile. A refusal would make each of their watches back off for seconds.
pub fn store_listener(listener: BorrowedFd<'_>) {
    let states = [NotifyState::FdStore, NotifyState::FdName(LISTENER_NAME)];
    if let Err(error) = sd_notify::notify_with_fds(&states, &[listener]) {
        tracing::warn!(%error, "cannot leave the listener with systemd");
    }
}

/// Returns the listener that the process before a restart has stored. systemd's copy is removed, so that clients are
/// refused, and do not hang, if this process fails. This changes the environment, so call it before any thread starts.
pub fn take_stored_listener() -> Option<TcpListener> {
    let listener = ListenFd::from_env().take_tcp_listener(0).ok()??;
    notify(&[NotifyState::FdStoreRemove, NotifyState::FdName(LISTENER_NAME)]);
    Some(listener)
}

fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}

pub const NOTIFY_SOCKET: &str = "NOTIFY_SOCKET";
const LISTENER_NAME: &str = "clients";
