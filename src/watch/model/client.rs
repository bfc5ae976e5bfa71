//! The model's client, which compares all that it is sent with a direct watch.

use super::history::{Change, History, Item};
use crate::kube::watch::Start;

/// The error describes a broken invariant.
pub type Check = Result<(), String>;

#[derive(Debug)]
pub struct Client {
    pub start: Start,
    pub wants_bookmarks: bool,
    /// The version from which the live events count. With initial events, it is known once they have begun.
    base: Option<u64>,
    initial_events: Vec<Change>,
    received: usize,
    /// The version of the last live event or bookmark, from which the client would watch again.
    last_version: u64,
    has_seen_end_of_initial_events: bool,
    /// Whether it has been sent the beginning of an event, and not the rest.
    pub is_mid_event: bool,
}

pub fn require(holds: bool, violation: &str) -> Check {
    if holds { Ok(()) } else { Err(violation.into()) }
}

impl Client {
    pub fn new(start: Start, wants_bookmarks: bool) -> Self {
        let base = if let Start::After(version) = start { Some(version.0) } else { None };
        Self {
            start,
            wants_bookmarks,
            base,
            initial_events: Vec::new(),
            received: 0,
            last_version: base.unwrap_or(0),
            has_seen_end_of_initial_events: false,
            is_mid_event: false,
        }
    }

    /// The gateway has read from a stream that began with initial events at this version. Only the first one counts.
    pub fn begin_initial_events(&mut self, at: u64, history: &History) {
        if self.base.is_none() {
            self.base = Some(at);
            self.initial_events = history.initial_events(at);
        }
    }

    /// What a direct watch has delivered by now, and this one has not.
    pub fn missing(&self, history: &History) -> Vec<Change> {
        let live = self.base.map_or(&[][..], |base| history.between(base, history.revision));
        self.initial_events.iter().chain(live).skip(self.received).copied().collect()
    }

    pub fn receive(&mut self, item: Item, history: &History) -> Check {
        require(!self.is_mid_event, "an event was sent after half of another")?;
        let next = self.missing(history).first().copied();
        match item {
            Item::Change(change) => {
                require(next == Some(change), "an event was lost, repeated or reordered")?;
                if self.received >= self.initial_events.len() {
                    self.last_version = change.version;
                }
                self.received += 1;
            }
            Item::Bookmark { version, ends_initial_events } => {
                require(self.wants_bookmarks, "a bookmark came that the client had not asked for")?;
                require(next.is_none_or(|next| next.version > version), "a bookmark ran ahead of an event")?;
                require(version >= self.last_version, "a bookmark went back in time")?;
                let awaits_mark = !matches!(self.start, Start::After(_)) && self.last_version == 0;
                require(
                    !ends_initial_events || awaits_mark,
                    "the client saw the end of initial events that it had not asked for",
                )?;
                self.has_seen_end_of_initial_events |= ends_initial_events;
                self.last_version = version;
            }
            Item::Error(_) | Item::End | Item::Broken => {}
        }
        Ok(())
    }

    /// After a clean end, a reflector starts an unfinished watch-list again. Any other client goes on from the last
    /// version that it has seen.
    pub fn check_clean_end(&self, history: &History) -> Check {
        if self.received == 0 && self.last_version == 0
            || self.start == Start::WatchList && !self.has_seen_end_of_initial_events
        {
            return Ok(());
        }
        require(
            self.received >= self.initial_events.len(),
            "a clean end hid the rest of the initial events",
        )?;
        let hides_an_event = self.missing(history).iter().any(|change| change.version <= self.last_version);
        require(!hides_an_event, "a clean end hid an event")
    }
}
