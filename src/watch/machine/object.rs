//! Tracks whether a watch is of one object that exists.
//!
//! Such a watch needs no history. If a backend shows the object at a version that is not above the cursor, the object
//! has not changed, and the watch can go on from there. An object that does not exist proves nothing that way.

use super::input::FirstItem;
use crate::kube::version::ResourceVersion;
use crate::kube::watch::{Event, EventKind, Scope};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WatchedObject {
    /// No object's version can stand in for the history. Usually that is because the watch can match several objects.
    Uncheckable,
    /// It matches one name, and no event has shown whether that exists. If the request has no namespace, the name
    /// stands for one object only if the resource is cluster-scoped.
    Unknown {
        has_namespace: bool,
    },
    Present,
    Absent,
}

impl WatchedObject {
    pub fn new(scope: Scope) -> Self {
        match scope {
            Scope::Collection => Self::Uncheckable,
            Scope::Name => Self::Unknown { has_namespace: false },
            Scope::NamespacedName => Self::Unknown { has_namespace: true },
        }
    }

    pub fn observe(&mut self, event: &Event<'_>) {
        *self = match (*self, event.kind) {
            (Self::Uncheckable, _) | (_, EventKind::Bookmark | EventKind::Error) => return,
            (Self::Unknown { has_namespace: false }, _) if event.has_namespace() => Self::Uncheckable,
            (_, EventKind::Deleted) => Self::Absent,
            (_, EventKind::Added | EventKind::Modified) => Self::Present,
        };
    }

    pub fn may_be_present(self) -> bool {
        matches!(self, Self::Unknown { .. } | Self::Present)
    }

    /// Reads the start of a stream that was opened at `OpenFrom::CurrentObject`. Returns whether it proves that the
    /// watch has no event after `cursor` so far.
    pub fn is_unchanged(&mut self, first: &FirstItem<'_>, cursor: ResourceVersion) -> bool {
        match first {
            FirstItem::Event(event) if event.kind == EventKind::Added => {
                // What the old stream has shown may be newer than this event.
                if matches!(self, Self::Unknown { .. }) {
                    self.observe(event);
                }
                *self != Self::Uncheckable && event.version().is_some_and(|version| version <= cursor)
            }
            _ => {
                // A name with no namespace cannot be known to stand for one object, even once it appears.
                *self = if *self == (Self::Unknown { has_namespace: false }) {
                    Self::Uncheckable
                } else {
                    Self::Absent
                };
                false
            }
        }
    }
}
