//! Reads the few fields of a watch event that the gateway needs, and writes the two events it sends.

use bytes::Bytes;
use http::{HeaderMap, header};

use crate::kube::status::Status;
use crate::kube::version::ResourceVersion;
use crate::kube::{json, protobuf};

/// The stream encodings that the gateway can take apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Json,
    Protobuf,
}

/// A view of one whole event.
#[derive(Clone, Copy, Debug)]
pub struct Event<'a> {
    pub kind: EventKind,
    encoding: Encoding,
    object: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

/// The `apiVersion` and `kind` of a watch's objects, which a bookmark event has to carry too.
#[derive(Clone, Debug)]
pub struct ObjectType {
    /// Both values in one string, such as `Deployment/apps/v1`, to save memory: every watch keeps one.
    kind_and_api_version: Box<str>,
}

impl Encoding {
    /// Returns the encoding of a response's events. If the response is compressed with gzip, this is their
    /// encoding after decompression.
    pub fn of(response: &HeaderMap) -> Option<Self> {
        if response.get(header::CONTENT_ENCODING).is_some_and(|coding| coding != "gzip") {
            return None;
        }
        match response.get(header::CONTENT_TYPE)?.to_str().ok()?.split(';').next()?.trim() {
            "application/json" => Some(Self::Json),
            "application/vnd.kubernetes.protobuf" => Some(Self::Protobuf),
            _ => None,
        }
    }

    pub fn error_event(self, status: &Status) -> Bytes {
        match self {
            Self::Json => self.event("ERROR", status.to_json(None).as_bytes()),
            Self::Protobuf => self.event("ERROR", &status.to_protobuf()),
        }
    }

    pub fn bookmark_event(self, of: &ObjectType, version: ResourceVersion) -> Bytes {
        let (kind, api_version) = of.kind_and_api_version.split_once('/').unwrap_or_default();
        let object = match self {
            Self::Json => format!(
                r#"{{"kind":"{kind}","apiVersion":"{api_version}","metadata":{{"resourceVersion":"{version}"}}}}"#
            )
            .into_bytes(),
            Self::Protobuf => {
                let metadata = protobuf::bytes(1, &protobuf::bytes(6, version.to_string().as_bytes()));
                protobuf::wrap(api_version.as_bytes(), kind.as_bytes(), &metadata)
            }
        };
        self.event("BOOKMARK", &object)
    }

    fn event(self, kind: &str, object: &[u8]) -> Bytes {
        match self {
            Self::Json => {
                [br#"{"type":""#, kind.as_bytes(), br#"","object":"#, object, b"}\n"].concat().into()
            }
            Self::Protobuf => {
                let event =
                    [protobuf::bytes(1, kind.as_bytes()), protobuf::bytes(2, &protobuf::bytes(1, object))];
                let event = event.concat();
                [&(event.len() as u32).to_be_bytes()[..], &event].concat().into()
            }
        }
    }
}

impl<'a> Event<'a> {
    /// Parses one event. `frame` holds it as it was received, with its length prefix or its trailing newline.
    pub fn parse(encoding: Encoding, frame: &'a [u8]) -> Option<Self> {
        let (kind, object) = match encoding {
            Encoding::Json => (json::string_at(frame, &["type"])?, json::find(frame, &["object"])?),
            Encoding::Protobuf => {
                let event = frame.get(4..)?;
                (protobuf::bytes_at(event, &[1])?, protobuf::bytes_at(event, &[2, 1])?)
            }
        };
        let kind = match kind {
            b"ADDED" => EventKind::Added,
            b"MODIFIED" => EventKind::Modified,
            b"DELETED" => EventKind::Deleted,
            b"BOOKMARK" => EventKind::Bookmark,
            b"ERROR" => EventKind::Error,
            _ => return None,
        };
        Some(Self { kind, encoding, object })
    }

    /// Returns the object's `resourceVersion`. A Table carries its row's version in its own metadata, so it
    /// needs no special case.
    pub fn version(&self) -> Option<ResourceVersion> {
        ResourceVersion::parse(self.metadata("resourceVersion", 6)?)
    }

    pub fn has_namespace(&self) -> bool {
        self.metadata("namespace", 3).is_some_and(|namespace| !namespace.is_empty())
    }

    pub fn uid(&self) -> Option<&'a [u8]> {
        let of_row = || json::string_at(self.object, &["rows", json::FIRST, "object", "metadata", "uid"]);
        self.metadata("uid", 5).or_else(of_row).filter(|uid| !uid.is_empty())
    }

    /// Whether this is the bookmark that ends a watch-list's initial events. A bookmark holds nothing that a
    /// user wrote, so it is safe to search its bytes for the annotation, in either encoding.
    pub fn ends_initial_events(&self) -> bool {
        self.kind == EventKind::Bookmark
            && memchr::memmem::find(self.object, b"k8s.io/initial-events-end").is_some()
    }

    /// Returns the `Status` of an `ERROR` event.
    pub fn status(&self) -> Option<Status> {
        (self.kind == EventKind::Error).then(|| Status::parse(self.object)).flatten()
    }

    pub fn object_type(&self) -> Option<ObjectType> {
        let (api_version, kind) = match self.encoding {
            Encoding::Json => {
                (json::string_at(self.object, &["apiVersion"])?, json::string_at(self.object, &["kind"])?)
            }
            Encoding::Protobuf => protobuf::type_of(self.object)?,
        };
        let text =
            String::from_utf8([kind, b"/", api_version].concat()).ok().filter(|_| !kind.contains(&b'/'))?;
        Some(ObjectType { kind_and_api_version: text.into() })
    }

    fn metadata(&self, name: &str, number: u64) -> Option<&'a [u8]> {
        match self.encoding {
            Encoding::Json => json::string_at(self.object, &["metadata", name]),
            Encoding::Protobuf => protobuf::bytes_at(protobuf::unwrap(self.object)?, &[1, number]),
        }
    }
}

#[cfg(test)]
mod tests {
    use http::StatusCode;

    use super::*;

    #[test]
    fn the_gateways_own_events_read_back() {
        let deployments = ObjectType { kind_and_api_version: "Deployment/apps/v1".into() };
        let gone = Status::new(StatusCode::GONE, "too old");
        for encoding in [Encoding::Json, Encoding::Protobuf] {
            let bookmark = encoding.bookmark_event(&deployments, ResourceVersion(42));
            let event = Event::parse(encoding, &bookmark).unwrap();
            assert_eq!((event.kind, event.version()), (EventKind::Bookmark, Some(ResourceVersion(42))));
            assert_eq!(event.object_type().unwrap().kind_and_api_version, deployments.kind_and_api_version);
            assert_eq!(
                Event::parse(encoding, &encoding.error_event(&gone)).unwrap().status().as_ref(),
                Some(&gone)
            );
        }
    }

    #[test]
    fn an_object_cannot_pose_as_the_end_of_the_initial_events() {
        let frame =
            br#"{"type":"ADDED","object":{"metadata":{"annotations":{"k8s.io/initial-events-end":"true"}}}}"#;
        assert!(!Event::parse(Encoding::Json, frame).unwrap().ends_initial_events());
    }
}
