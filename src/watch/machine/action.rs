//! What the machine asks for.

use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;

use super::cursor::Unresumable;
use crate::balance::BackendId;
use crate::kube::version::ResourceVersion;

/// They are carried out in order. An ordinary event gives one, and allocates nothing.
pub type Actions = SmallVec<[Action; 2]>;

#[derive(Debug)]
pub enum Action {
    /// Send the input's bytes to the client. Without this action they are dropped.
    Forward,
    /// The initial events are over.
    InitialEventsDone,
    CloseStream,
    /// Open a second stream. This cancels any attempt or lookup that is under way.
    Open(Attempt),
    /// Go on with the stream that the attempt has opened, and close the old one.
    Switch(MoveReason),
    /// Start a lookup after `delay`. This cancels any lookup that is under way.
    StartLookup {
        lookup: Lookup,
        cursor: ResourceVersion,
        delay: Duration,
    },
    /// Cancel the attempt or the lookup. A watch has one of the two at most.
    CancelTask,
    /// This is the last action. The stream and any attempt or lookup are dropped before the client is told.
    End(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attempt {
    pub backend: BackendId,
    pub from: OpenFrom,
    /// After an outage of all backends, etcd may have been restored to before the cursor. A watch from the future
    /// would be accepted and stay silent, so the backend's current version has to be checked first.
    pub checks_for_restore: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenFrom {
    /// Where the client asked to start.
    Start {
        adds_bookmarks: bool,
    },
    After(ResourceVersion),
    /// At `resourceVersion=0`, so that the first event shows the one watched object as it is now.
    CurrentObject,
}

/// Work beside the stream, of which a watch has one at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// Learn the oldest version that each other backend can serve.
    Floors,
    /// Find out from the watch's own backend that no event lies between the cursor and `floor`. A speculative refresh
    /// is needed only if the one watched object turns out to be absent.
    Refresh { floor: ResourceVersion, is_speculative: bool },
    /// Wait for a turn to move back to this backend.
    FailbackTurn(BackendId),
}

/// A move is planned if the old stream stays open until the new one works. A planned move is optional if the watch
/// could also stay where it is: `Rebalance`, `Failback` and `LaneChange`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MoveReason {
    /// The stream broke.
    Broken,
    /// The backend ended the stream early.
    Ended,
    /// The stream was closed before another was open. Its backend refuses connections, is silent or fails `/readyz`,
    /// or five evacuations have failed.
    ForcedOff,
    /// The move began while the stream was still open. Its backend has been drained by an operator or removed, is in
    /// its shutdown delay, or has a fault that affects the watch.
    Evacuated,
    /// The backend lacks the history that the watch asks for.
    Expired,
    /// The rebalancer has found a backend with fewer watches, or in `source` mode the client's own.
    Rebalance,
    /// The watch goes back to its origin: the backend that it started on, or that the rebalancer gave it.
    Failback,
    /// A watch-list leaves the connections for lists, and stays on its backend.
    LaneChange,
}

#[derive(Debug)]
pub struct Ending {
    pub reason: EndReason,
    pub finish: Finish,
}

/// What the client sees at the end.
#[derive(Debug)]
pub enum Finish {
    /// The client has gone.
    Nothing,
    /// The stream ends cleanly. `is_early` means that a direct watch would have gone on.
    Clean { bookmark: Option<ResourceVersion>, is_early: bool },
    /// The stream ends with a 410, which makes the client list again. Without an event, the gateway writes one.
    Gone(Option<Bytes>),
    /// The client has to list again, and cannot be sent an event that says so.
    Reset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndReason {
    Client,
    Timeout,
    /// An aggregated server, or one that serves a custom resource, has ended the watch.
    Backend,
    /// The gateway is stopping.
    GatewayDrain,
    Blocked,
    /// The backend has ended the watch because the client had fallen behind.
    SlowClient,
    /// No backend has the history after the cursor.
    Expired,
    /// The caller is no longer allowed, the resource is gone, or no backend can give the same watch.
    Refused,
    /// No backend has answered within `watches.resumeWindow`.
    NoBackend,
    /// Too many streams in a row have failed as soon as they were opened.
    Unstable,
    /// A backend has ignored the version that it was asked to resume from.
    Rewound,
    Unresumable(Unresumable),
}

impl MoveReason {
    /// The metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Broken => "broken",
            Self::Ended => "ended",
            Self::ForcedOff => "unready",
            Self::Evacuated => "drained",
            Self::Expired => "expired",
            Self::Rebalance => "rebalance",
            Self::Failback => "failback",
            Self::LaneChange => "lane_change",
        }
    }
}

impl EndReason {
    /// The metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Client => "client",
            Self::Timeout => "timeout",
            Self::Backend => "backend",
            Self::GatewayDrain => "drain",
            Self::Blocked => "blocked",
            Self::SlowClient => "slow_client",
            Self::Expired => "expired",
            Self::Refused => "refused",
            Self::NoBackend => "no_backend",
            Self::Unstable => "unstable",
            Self::Rewound => "rewound",
            Self::Unresumable(why) => why.as_str(),
        }
    }
}
