//! The model's etcd, and the events that one watch's selector makes of its writes.

use bytes::Bytes;
use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// Objects enter and leave a label selector.
    Collection,
    /// They expire together, at one version.
    Events,
    OneObject,
    /// One name matches an object in each of two namespaces.
    NameInTwoNamespaces,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change {
    pub kind: &'static str,
    pub object: usize,
    pub version: u64,
}

pub struct History {
    pub subject: Subject,
    pub revision: u64,
    /// Every event that a direct watch from the beginning would have been sent.
    changes: Vec<Change>,
    objects: Vec<Object>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Object {
    Absent,
    Unselected,
    Selected,
}

impl History {
    pub fn new(subject: Subject, random: &mut Rng) -> Self {
        let count = match subject {
            Subject::OneObject => 1,
            Subject::NameInTwoNamespaces => 2,
            Subject::Collection | Subject::Events => 12,
        };
        let mut history =
            Self { subject, revision: 10, changes: Vec::new(), objects: vec![Object::Absent; count] };
        for _ in 0..random.usize(..30) {
            history.write(random);
        }
        history
    }

    pub fn write(&mut self, random: &mut Rng) {
        self.revision += 1;
        if self.subject == Subject::Events && random.u8(..6) == 0 {
            return (0..self.objects.len()).for_each(|object| self.set(object, Object::Absent));
        }
        let state =
            [Object::Absent, Object::Unselected, Object::Selected, Object::Selected, Object::Selected]
                [random.usize(..5)];
        self.set(random.usize(..self.objects.len()), state);
    }

    /// The events after `from`, up to and including `to`.
    pub fn between(&self, from: u64, to: u64) -> &[Change] {
        let end_of = |version| self.changes.partition_point(|change| change.version <= version);
        &self.changes[end_of(from)..end_of(to.max(from))]
    }

    /// Initial events are in the order of their objects' names, and each has its object's own version.
    pub fn initial_events(&self, at: u64) -> Vec<Change> {
        let last_change = |object| self.between(0, at).iter().rfind(|change| change.object == object);
        let existing =
            (0..self.objects.len()).filter_map(last_change).filter(|change| change.kind != "DELETED");
        existing.map(|change| Change { kind: "ADDED", ..*change }).collect()
    }

    fn set(&mut self, object: usize, state: Object) {
        let before = std::mem::replace(&mut self.objects[object], state);
        let kind = match (before == Object::Selected, state == Object::Selected) {
            (false, false) => return,
            (false, true) => "ADDED",
            (true, true) => "MODIFIED",
            (true, false) => "DELETED",
        };
        self.changes.push(Change { kind, object, version: self.revision });
    }
}

/// One item of a backend's stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item {
    Change(Change),
    Bookmark { version: u64, ends_initial_events: bool },
    Error(u16),
    End,
    Broken,
}

impl Item {
    pub fn frame(self) -> Bytes {
        let event = |kind: &str, object: String| format!(r#"{{"type":"{kind}","object":{object}}}"#).into();
        match self {
            Self::Change(Change { kind, object, version }) => event(
                kind,
                format!(
                    r#"{{"metadata":{{"resourceVersion":"{version}","uid":"{object}","namespace":"n"}}}}"#
                ),
            ),
            Self::Bookmark { version, ends_initial_events } => {
                let mark = if ends_initial_events { "k8s.io/initial-events-end" } else { "" };
                event(
                    "BOOKMARK",
                    format!(
                        r#"{{"metadata":{{"resourceVersion":"{version}","annotations":{{"{mark}":""}}}}}}"#
                    ),
                )
            }
            Self::Error(code) => event("ERROR", format!(r#"{{"code":{code}}}"#)),
            Self::End | Self::Broken => Bytes::new(),
        }
    }
}
