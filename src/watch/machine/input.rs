//! What the machine is told.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use tokio::time::Instant;

use super::cursor::Unresumable;
use crate::balance::BackendId;
use crate::kube::version::ResourceVersion;
use crate::kube::watch::{Event, Scope, Start};

/// What is known of a watch when its first response arrives.
#[derive(Clone, Copy, Debug)]
pub struct WatchSpec {
    pub backend: BackendId,
    pub start: Start,
    pub scope: Scope,
    /// Whether the resource is Events, which are not cached, and which expire together at one version.
    pub is_of_events: bool,
    pub is_built_in: bool,
    pub unresumable: Option<Unresumable>,
    pub wants_bookmarks: bool,
    /// Whether the gateway has asked for bookmarks that the client does not want.
    pub adds_bookmarks: bool,
    /// Whether the initial events come from the gateway's memory, and the backend's stream begins after them.
    pub has_shared_events: bool,
    /// Whether a backend's initial events travel on the connections for lists, which the watch should leave afterwards.
    pub starts_on_bulk_lane: bool,
    /// Whether the client has set the deadline. Otherwise the gateway has chosen one at random.
    pub has_timeout: bool,
    pub deadline: Instant,
    /// A random number, with which watches that failed together spread their retries.
    pub jitter: u8,
}

#[derive(Debug)]
pub enum Input<'a> {
    /// The stream has given a whole event, whose bytes are `frame`.
    Event {
        event: Event<'a>,
        frame: &'a Bytes,
    },
    /// The stream has given part of an event that is too large to gather.
    Fragment {
        is_last: bool,
    },
    /// The stream has given bytes that the gateway cannot read.
    Unreadable {
        is_whole_event: bool,
    },
    /// The backend has ended the stream cleanly.
    StreamEnded,
    StreamBroken,
    /// The client can take data again.
    ClientUnblocked {
        waited: Duration,
    },
    ClientLeft,
    /// An operator has blocked the caller.
    Blocked,
    /// The time that `Machine::alarm` gave has come.
    Alarm,
    ClusterChanged,
    /// The gateway is draining, and this watch's turn to end comes at that time.
    GatewayDraining(Instant),
    /// The drain is over, and the watch has to end whether or not that is clean.
    GatewayExiting,
    /// The rebalancer asks whether the watch would be better on another backend.
    Rebalance,
    /// The attempt has opened a stream. That stream is dropped unless the actions include `Switch`.
    AttemptOpened(FirstItem<'a>),
    AttemptFailed(AttemptError),
    LookupDone(Result<Finding, LookupError>),
}

/// How a new stream begins. An `ERROR` event makes the attempt fail instead.
#[derive(Debug)]
pub enum FirstItem<'a> {
    Event(Event<'a>),
    Unreadable,
    Silence,
}

#[derive(Debug)]
pub enum AttemptError {
    /// The backend gave no response, or its stream ended at once.
    NoAnswer,
    /// The backend would not give the same watch, or the gateway may no longer speak for the caller.
    Incompatible,
    /// The backend gave an error. `event` is present if that came as an `ERROR` event.
    Status { code: StatusCode, retry_after: Option<Duration>, event: Option<Bytes> },
}

/// The result of a `Lookup`.
#[derive(Clone, Copy, Debug)]
pub enum Finding {
    /// The floors are now known to the `Cluster`.
    Floors,
    NoEvents(QuietSpan),
    FailbackTurn,
}

/// The watch has no event after `from`, up to and including `to`.
#[derive(Clone, Copy, Debug)]
pub struct QuietSpan {
    pub from: ResourceVersion,
    pub to: ResourceVersion,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LookupError {
    Transient,
    /// The backend has answered 429, and asks for this much time.
    Busy(Duration),
    /// The caller is not allowed, or the backend cannot give the answer.
    Permanent,
}
