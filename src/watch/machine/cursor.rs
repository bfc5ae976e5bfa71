//! Knows, from the events that have gone by, where a watch could be picked up.

use std::collections::HashSet;

use crate::kube::version::ResourceVersion;
use crate::kube::watch::{Event, EventKind, Start};

#[derive(Debug)]
pub struct Cursor {
    position: Position,
    /// Why the watch can never be resumed.
    unresumable: Option<Unresumable>,
    stream: StreamStart,
    /// It is present on a watch of Events.
    batch: Option<Box<Batch>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Position {
    /// The watch begins with initial events, and none has arrived yet.
    BeforeInitialEvents {
        has_end_bookmark: bool,
    },
    /// Initial events carry their objects' versions, in no order, so none of them is a cursor.
    InInitialEvents {
        has_end_bookmark: bool,
    },
    /// The position is unknown until the next event.
    Unknown,
    At(ResourceVersion),
}

/// How the current backend stream relates to what the client has been sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamStart {
    /// It answers the client's own request.
    Original,
    /// It was asked for the events after this version, and must send no earlier one.
    After(ResourceVersion),
    /// It may repeat events up to this version, which the stream before it has delivered.
    Repeating(ResourceVersion),
}

/// Events expire together and are then deleted at one version, so a stream can break in the middle of
/// a version.
#[derive(Debug, Default)]
struct Batch {
    /// The UIDs deleted at the cursor so far.
    deleted: HashSet<Box<[u8]>>,
    /// Whether one of those deletions could not be told from the others.
    is_untracked: bool,
    /// Whether the deletions came from an earlier stream, and the current one has not reached them.
    awaits_replay: bool,
}

/// What to do with an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    Forward,
    /// The client has it already.
    Drop,
    /// The server has ignored the version that it was asked for, and the watch has to end.
    Rewound,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resume {
    /// Nothing has been forwarded, so the first request can be made again.
    Afresh,
    After(ResourceVersion),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unresumable {
    InInitialEvents,
    /// The position is unknown, or the versions are not numbers in order.
    NoCursor,
    /// The stream is in a format that the gateway does not read, such as CBOR.
    Unparsed,
    /// Its server may count versions in any way, or not at all.
    Aggregated,
    /// An `ERROR` has been forwarded, which is the end for the client.
    Errored,
}

impl Cursor {
    pub fn new(start: Start, of_events: bool) -> Self {
        let position = match start {
            Start::After(version) => Position::At(version),
            Start::InitialEvents => Position::BeforeInitialEvents { has_end_bookmark: false },
            Start::WatchList => Position::BeforeInitialEvents { has_end_bookmark: true },
            Start::Live | Start::Opaque => Position::Unknown,
        };
        let unresumable = (start == Start::Opaque).then_some(Unresumable::NoCursor);
        Self { position, unresumable, stream: StreamStart::Original, batch: of_events.then(Box::default) }
    }

    /// Call it for each event in order, before the event is forwarded or hidden.
    pub fn advance(&mut self, event: &Event<'_>) -> Disposition {
        if event.kind == EventKind::Error {
            self.unresumable = Some(Unresumable::Errored);
            return Disposition::Forward;
        }
        let version = event.version();
        if let Position::BeforeInitialEvents { has_end_bookmark }
        | Position::InInitialEvents { has_end_bookmark } = self.position
        {
            let is_over =
                if has_end_bookmark { event.ends_initial_events() } else { event.kind != EventKind::Added };
            self.position =
                if is_over { Position::Unknown } else { Position::InInitialEvents { has_end_bookmark } };
            if !is_over {
                return Disposition::Forward;
            }
        }
        match (version, event.kind) {
            (None, EventKind::Bookmark) => Disposition::Forward,
            (None, _) => {
                self.mark_unresumable(Unresumable::NoCursor);
                Disposition::Forward
            }
            (Some(version), EventKind::Bookmark) if self.version().is_some_and(|cursor| version < cursor) => {
                Disposition::Drop
            }
            (Some(version), EventKind::Bookmark) => {
                self.adopt(version);
                if let StreamStart::Repeating(through) = self.stream {
                    self.stream = StreamStart::After(through);
                }
                Disposition::Forward
            }
            (Some(version), _) => self.advance_past_change(event, version),
        }
    }

    /// Takes note of an event that went by without being read.
    pub fn skip(&mut self) {
        self.position = match self.position {
            Position::BeforeInitialEvents { has_end_bookmark }
            | Position::InInitialEvents { has_end_bookmark } => {
                Position::InInitialEvents { has_end_bookmark }
            }
            Position::Unknown | Position::At(_) => Position::Unknown,
        };
        if let Some(batch) = &mut self.batch {
            batch.is_untracked = true;
        }
    }

    /// Moves up to a version before which every event has been forwarded. A cursor never goes down.
    pub fn adopt(&mut self, version: ResourceVersion) {
        if self.version().is_none_or(|cursor| cursor < version) {
            self.position = Position::At(version);
            if let Some(batch) = &mut self.batch {
                **batch = Batch::default();
            }
        }
    }

    pub fn mark_unresumable(&mut self, why: Unresumable) {
        self.unresumable.get_or_insert(why);
    }

    pub fn resume(&self) -> Result<Resume, Unresumable> {
        self.unresumable.map_or(Ok(()), Err)?;
        match (self.position, self.batch.as_deref()) {
            (Position::BeforeInitialEvents { .. }, _) => Ok(Resume::Afresh),
            (Position::InInitialEvents { .. }, _) => Err(Unresumable::InInitialEvents),
            (Position::Unknown, _) | (_, Some(Batch { is_untracked: true, .. })) => {
                Err(Unresumable::NoCursor)
            }
            (Position::At(ResourceVersion(cursor)), Some(batch)) if !batch.deleted.is_empty() => match cursor
            {
                // ResourceVersion 0 would ask for initial events.
                1 => Err(Unresumable::NoCursor),
                _ => Ok(Resume::After(ResourceVersion(cursor - 1))),
            },
            (Position::At(cursor), _) => Ok(Resume::After(cursor)),
        }
    }

    pub fn switch_stream(&mut self, start: StreamStart) {
        self.stream = start;
        if let Some(batch) = &mut self.batch {
            batch.awaits_replay = !batch.deleted.is_empty();
        }
    }

    /// Whether the current stream has yet to reach a batch that the client may have only part of.
    pub fn awaits_batch_replay(&self) -> bool {
        self.batch.as_ref().is_some_and(|batch| batch.awaits_replay)
    }

    /// Whether the current stream was opened from an older version than a new one would be, and has not caught up.
    pub fn is_ahead_of_stream(&self) -> bool {
        matches!(self.stream, StreamStart::Repeating(_))
    }

    /// Whether the next event may be one that the client has already.
    pub fn expects_repeats(&self) -> bool {
        match self.stream {
            StreamStart::Original => false,
            // It has started just before a batch that the client has part of.
            StreamStart::After(start) => {
                self.clean_end_may_lose_events() && self.resume_version() == Some(start)
            }
            StreamStart::Repeating(_) => true,
        }
    }

    pub fn awaits_end_of_initial_events(&self) -> bool {
        matches!(self.position, Position::BeforeInitialEvents { .. } | Position::InInitialEvents { .. })
    }

    /// The version after which a new stream would start.
    pub fn resume_version(&self) -> Option<ResourceVersion> {
        if let Ok(Resume::After(version)) = self.resume() { Some(version) } else { None }
    }

    /// Whether a client that watched again from the last version it saw might miss something: the rest
    /// of initial events whose end is not marked, or of a batch.
    pub fn clean_end_may_lose_events(&self) -> bool {
        let in_batch =
            self.batch.as_ref().is_some_and(|batch| batch.is_untracked || !batch.deleted.is_empty());
        (self.position == Position::InInitialEvents { has_end_bookmark: false } || in_batch)
            && self.unresumable != Some(Unresumable::Errored)
    }

    /// The version that a bookmark of the gateway's own may carry.
    pub fn bookmark(&self) -> Option<ResourceVersion> {
        self.version().filter(|_| self.unresumable.is_none())
    }

    fn version(&self) -> Option<ResourceVersion> {
        if let Position::At(version) = self.position { Some(version) } else { None }
    }

    fn advance_past_change(&mut self, event: &Event<'_>, version: ResourceVersion) -> Disposition {
        match self.stream {
            StreamStart::After(start) if version <= start => return Disposition::Rewound,
            StreamStart::Repeating(through) if version <= through => return Disposition::Drop,
            StreamStart::Repeating(through) => self.stream = StreamStart::After(through),
            StreamStart::After(_) | StreamStart::Original => {}
        }
        if self.version().is_some_and(|cursor| version < cursor) {
            self.mark_unresumable(Unresumable::NoCursor);
        }
        let follows_unread_event =
            self.position == Position::Unknown && self.batch.as_ref().is_some_and(|batch| batch.is_untracked);
        self.adopt(version);
        if let Some(batch) = self.batch.as_mut().filter(|_| event.kind == EventKind::Deleted) {
            batch.awaits_replay = false;
            // The event that went by unread may have been deleted at this version too.
            batch.is_untracked |= follows_unread_event;
            match event.uid() {
                Some(uid) if batch.deleted.contains(uid) => return Disposition::Drop,
                Some(uid) if batch.deleted.len() < MAX_BATCH => drop(batch.deleted.insert(uid.into())),
                _ => batch.is_untracked = true,
            }
        }
        Disposition::Forward
    }
}

impl Unresumable {
    /// The metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::InInitialEvents => "in_snapshot",
            Self::NoCursor => "no_cursor",
            Self::Unparsed => "unparsed",
            Self::Aggregated => "aggregated",
            Self::Errored => "error",
        }
    }
}

/// An etcd lease holds 1,000 objects unless the apiserver is told otherwise.
const MAX_BATCH: usize = 4096;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kube::watch::Encoding;

    /// Each event is `TYPE version [uid]`. The type `END` is the bookmark that closes a watch-list.
    fn feed(cursor: &mut Cursor, events: &[&str]) -> Vec<Disposition> {
        let advance = |event: &&str| {
            let words: Vec<_> = event.split(' ').chain([""]).collect();
            let (kind, mark) =
                if words[0] == "END" { ("BOOKMARK", "k8s.io/initial-events-end") } else { (words[0], "") };
            let metadata = format!(
                r#"{{"resourceVersion":"{}","uid":"{}","annotations":{{"{mark}":""}}}}"#,
                words[1], words[2]
            );
            let frame = format!(r#"{{"type":"{kind}","object":{{"metadata":{metadata}}}}}"#);
            cursor.advance(&Event::parse(Encoding::Json, frame.as_bytes()).unwrap())
        };
        events.iter().map(advance).collect()
    }

    #[test]
    fn a_cursor_is_valid_exactly_when_history_can_be_picked_up_from_it() {
        let after = |version| Ok(Resume::After(ResourceVersion(version)));
        let five = Start::After(ResourceVersion(5));
        for (start, events, expected) in [
            (five, &[][..], after(5)),
            (five, &["ADDED 7", "BOOKMARK 9", "BOOKMARK 8"], after(9)),
            (five, &["ADDED 3"], Err(Unresumable::NoCursor)),
            (five, &["ADDED x", "ADDED 7"], Err(Unresumable::NoCursor)),
            (five, &["ADDED 7", "ERROR 0"], Err(Unresumable::Errored)),
            (Start::InitialEvents, &[], Ok(Resume::Afresh)),
            (Start::InitialEvents, &["ADDED 9", "ADDED 3"], Err(Unresumable::InInitialEvents)),
            (Start::InitialEvents, &["ADDED 9", "ADDED 3", "MODIFIED 11", "ADDED 12"], after(12)),
            (Start::InitialEvents, &["ADDED 9", "BOOKMARK 10"], after(10)),
            (Start::WatchList, &["ADDED 9", "BOOKMARK 10"], Err(Unresumable::InInitialEvents)),
            (Start::WatchList, &["ADDED 9", "END 10"], after(10)),
            (Start::Live, &[], Err(Unresumable::NoCursor)),
            (Start::Live, &["ADDED 9"], after(9)),
            (Start::Opaque, &["ADDED 9"], Err(Unresumable::NoCursor)),
        ] {
            let mut cursor = Cursor::new(start, false);
            feed(&mut cursor, events);
            assert_eq!(cursor.resume(), expected, "{start:?} {events:?}");
        }
    }

    #[test]
    fn a_batch_of_expired_events_is_finished_without_repeats() {
        let mut cursor = Cursor::new(Start::After(ResourceVersion(5)), true);
        feed(&mut cursor, &["DELETED 9 a", "DELETED 9 b"]);
        let resume = cursor.resume().unwrap();
        assert_eq!(resume, Resume::After(ResourceVersion(8)));
        cursor.switch_stream(StreamStart::After(ResourceVersion(8)));
        feed(&mut cursor, &["BOOKMARK 7"]);
        assert!(cursor.awaits_batch_replay());
        let mut dispositions = feed(&mut cursor, &["DELETED 9 a"]);
        assert!(!cursor.awaits_batch_replay());
        dispositions.extend(feed(&mut cursor, &["DELETED 9 b", "DELETED 9 c", "ADDED 10 a"]));
        assert_eq!(
            dispositions,
            [Disposition::Drop, Disposition::Drop, Disposition::Forward, Disposition::Forward]
        );
        assert_eq!(cursor.resume(), Ok(Resume::After(ResourceVersion(10))));
    }

    #[test]
    fn a_batch_that_may_have_begun_with_an_unread_event_cannot_be_resumed() {
        for start in [Start::After(ResourceVersion(5)), Start::InitialEvents] {
            let mut cursor = Cursor::new(start, true);
            cursor.skip();
            feed(&mut cursor, &["DELETED 9 b"]);
            assert_eq!(cursor.resume(), Err(Unresumable::NoCursor), "{start:?}");
            feed(&mut cursor, &["ADDED 10 a"]);
            assert_eq!(cursor.resume(), Ok(Resume::After(ResourceVersion(10))), "{start:?}");
        }
    }

    #[test]
    fn what_two_streams_both_deliver_is_forwarded_once() {
        let mut cursor = Cursor::new(Start::After(ResourceVersion(5)), false);
        feed(&mut cursor, &["ADDED 6", "ADDED 8"]);
        cursor.switch_stream(StreamStart::Repeating(ResourceVersion(8)));
        let dispositions = feed(&mut cursor, &["ADDED 6", "BOOKMARK 7", "ADDED 8", "ADDED 9", "ADDED 8"]);
        assert_eq!(
            dispositions,
            [
                Disposition::Drop,
                Disposition::Drop,
                Disposition::Drop,
                Disposition::Forward,
                Disposition::Rewound
            ]
        );
    }

    #[test]
    fn a_resumed_stream_that_starts_too_early_is_not_forwarded() {
        let mut cursor = Cursor::new(Start::After(ResourceVersion(5)), false);
        cursor.switch_stream(StreamStart::After(ResourceVersion(5)));
        assert_eq!(
            feed(&mut cursor, &["BOOKMARK 5", "ADDED 5"]),
            [Disposition::Forward, Disposition::Rewound]
        );
    }
}
