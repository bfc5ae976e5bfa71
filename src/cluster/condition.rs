//! What a probe's result says about a backend.

use std::fmt;

use http::StatusCode;

use super::dial::DialError;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    /// Not probed yet.
    Unknown,
    Ready,
    /// It listens, but has not finished starting.
    Starting,
    /// It has been told to stop, and serves on for its `--shutdown-delay-duration`.
    Stopping,
    /// It answers, and these checks fail.
    NotReady(String),
    /// It answers with this status, and names no check.
    UnexpectedStatus(StatusCode),
    /// Its `/readyz` takes longer than `health.timeout`. It may be busy, frozen, or waiting for a failing check.
    Slow,
    /// Sending requests there could make a loop.
    Gateway,
    /// No new connection can be made. Those that are open may still work.
    Down(DialError),
}

impl Condition {
    pub fn from_readyz(status: StatusCode, body: &[u8]) -> Self {
        if status.is_success() {
            return Self::Ready;
        } else if status == StatusCode::LOOP_DETECTED {
            return Self::Gateway;
        }
        let body = String::from_utf8_lossy(body);
        let failed = failed_checks(&body);
        if failed.contains(&"shutdown") {
            Self::Stopping
        } else if failed.iter().any(|check| check.starts_with("poststarthook/") || *check == "informer-sync")
        {
            Self::Starting
        } else if failed.is_empty() {
            Self::UnexpectedStatus(status)
        } else {
            Self::NotReady(failed.join(", "))
        }
    }

    /// A backend that answers pings while new connections get no answer, as when a firewall's table is full,
    /// can still serve on the connections that are open.
    pub fn from_dial_error(error: DialError, answers_pings: bool) -> Self {
        match error {
            DialError::TimedOut if answers_pings => Self::NotReady("a new connection gets no answer".into()),
            error => Self::Down(error),
        }
    }

    pub fn may_hide_a_restart(&self) -> bool {
        matches!(self, Self::Starting | Self::Gateway | Self::Down(_))
    }

    /// The good probes in a row that end this condition. A fresh process is let in at once; one that
    /// has stumbled has to show that it was not luck.
    pub fn passes_needed(&self) -> u32 {
        if matches!(self, Self::NotReady(_) | Self::UnexpectedStatus(_) | Self::Slow) { 3 } else { 1 }
    }
}

/// The first few in an answer from `/readyz`, which lists each as `[-]name failed: ...`.
pub fn failed_checks(body: &str) -> Vec<&str> {
    body.lines().filter_map(|line| line.strip_prefix("[-]")?.split(' ').next()).take(8).collect()
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown => f.write_str("it has not been probed yet"),
            Self::Ready => f.write_str("it is ready"),
            Self::Starting => f.write_str("it is starting"),
            Self::Stopping => f.write_str("it is shutting down"),
            Self::NotReady(checks) => write!(f, "its /readyz fails: {checks}"),
            Self::UnexpectedStatus(status) => write!(f, "its /readyz fails: status {}", status.as_u16()),
            Self::Slow => f.write_str("its /readyz is slow to answer"),
            Self::Gateway => f.write_str("it is this gateway or another, not an apiserver"),
            Self::Down(error) => error.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backend_that_answers_pings_is_not_down_for_a_dial_that_times_out() {
        let is_down =
            |error, answers_pings| Condition::from_dial_error(error, answers_pings).may_hide_a_restart();
        assert!(!is_down(DialError::TimedOut, true));
        assert!(is_down(DialError::TimedOut, false) && is_down(DialError::Refused, true));
    }

    #[test]
    fn the_failed_checks_tell_starting_and_stopping_from_trouble() {
        for (body, expected) in [
            (
                "[+]ping ok\n[-]etcd-readiness failed: reason withheld\n",
                Condition::NotReady("etcd-readiness".into()),
            ),
            (
                "[-]informer-sync failed: x\n[-]poststarthook/rbac/bootstrap-roles failed: x\n",
                Condition::Starting,
            ),
            ("[+]poststarthook/a ok\n[-]shutdown failed: reason withheld\n", Condition::Stopping),
            ("<html>", Condition::UnexpectedStatus(StatusCode::INTERNAL_SERVER_ERROR)),
        ] {
            assert_eq!(Condition::from_readyz(StatusCode::INTERNAL_SERVER_ERROR, body.as_bytes()), expected);
        }
    }
}
