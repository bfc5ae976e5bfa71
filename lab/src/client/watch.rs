//! Parses watch events strictly. JSON events are split at newlines, and protobuf events by their length prefixes.

use http::Response;
use serde_json::Value;

use super::{Body, Cut};

pub struct Watch {
    pub headers: http::HeaderMap,
    body: Body,
    buffer: Vec<u8>,
    protobuf: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Event {
    pub kind: String,
    pub name: String,
    pub version: u64,
    /// The status code of an `ERROR` event.
    pub code: u16,
    pub ends_initial_events: bool,
    /// The event's object. It is `Null` if the watch uses protobuf.
    pub object: Value,
}

impl Event {
    /// Returns the whole events at the start of a stream.
    pub fn parse_all(mut stream: &[u8], is_protobuf: bool) -> Vec<Self> {
        let next = || {
            let (event, length) = Self::parse_first(stream, is_protobuf)?;
            stream = &stream[length..];
            Some(event)
        };
        std::iter::from_fn(next).collect()
    }

    /// Returns the event with its length, or `None` if it is not whole yet.
    fn parse_first(stream: &[u8], is_protobuf: bool) -> Option<(Self, usize)> {
        let length = match is_protobuf {
            true => 4 + u32::from_be_bytes(*stream.first_chunk()?) as usize,
            false => stream.iter().position(|byte| *byte == b'\n')? + 1,
        };
        let frame = stream.get(..length)?;
        Some((if is_protobuf { from_protobuf(&frame[4..]) } else { from_json(frame) }, length))
    }
}

impl Watch {
    pub fn new(response: Response<Body>) -> Self {
        let (head, body) = response.into_parts();
        let protobuf = head.headers["content-type"].to_str().unwrap().contains("protobuf");
        Self { headers: head.headers, body, buffer: Vec::new(), protobuf }
    }

    /// Returns the next event, or `None` if the stream ends cleanly, which it must not do in the middle of an
    /// event. This method is cancel safe.
    pub async fn next(&mut self) -> Result<Option<Event>, Cut> {
        loop {
            if let Some((event, length)) = Event::parse_first(&self.buffer, self.protobuf) {
                self.buffer.drain(..length);
                return Ok(Some(event));
            }
            match self.body.chunk().await? {
                Some(chunk) => self.buffer.extend_from_slice(&chunk),
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(Cut::Reset("the stream ended in the middle of an event".into())),
            }
        }
    }

    /// Returns the next event that is not a bookmark. Panics if none arrives.
    pub async fn change(&mut self) -> Event {
        loop {
            let event = crate::promptly("an event", self.next()).await.unwrap().expect("the watch ended");
            if event.kind != "BOOKMARK" {
                return event;
            }
        }
    }

    /// Returns all the remaining events. Panics unless the stream ends cleanly.
    pub async fn rest(mut self) -> Vec<Event> {
        let mut events = Vec::new();
        while let Some(event) = crate::promptly("the end of a watch", self.next()).await.unwrap() {
            events.push(event);
        }
        events
    }
}

fn from_json(line: &[u8]) -> Event {
    let mut event: Value = serde_json::from_slice(line)
        .unwrap_or_else(|_| panic!("not one event: {:.300}", String::from_utf8_lossy(line)));
    let object = event["object"].take();
    let named = if object["kind"] == "Table" { &object["rows"][0]["object"] } else { &object };
    Event {
        kind: event["type"].as_str().unwrap().into(),
        name: named["metadata"]["name"].as_str().unwrap_or("").into(),
        version: object["metadata"]["resourceVersion"].as_str().map_or(0, |text| text.parse().unwrap_or(0)),
        code: object["code"].as_u64().unwrap_or(0) as u16,
        ends_initial_events: named["metadata"]["annotations"]["k8s.io/initial-events-end"] == "true",
        object,
    }
}

fn from_protobuf(event: &[u8]) -> Event {
    let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).unwrap();
    let kind = text(field(event, 1).1);
    let object = field(field(field(event, 2).1, 1).1.strip_prefix(b"k8s\0").unwrap(), 2).1;
    if kind == "ERROR" {
        return Event { kind, code: field(object, 6).0 as u16, ..Event::default() };
    }
    let metadata = field(object, 1).1;
    Event {
        name: text(field(metadata, 1).1),
        version: text(field(metadata, 6).1).parse().unwrap(),
        ends_initial_events: field(field(metadata, 12).1, 1).1 == b"k8s.io/initial-events-end",
        kind,
        ..Event::default()
    }
}

/// Returns the protobuf field `wanted`, as a varint and as bytes. Kubernetes uses no other wire types here.
fn field(mut message: &[u8], wanted: u64) -> (u64, &[u8]) {
    fn varint(input: &mut &[u8]) -> u64 {
        let (digits, rest) = input.split_at(input.iter().position(|byte| *byte < 0x80).unwrap() + 1);
        *input = rest;
        digits.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f))
    }
    while !message.is_empty() {
        let (tag, number) = (varint(&mut message), varint(&mut message));
        let bytes = message.split_off(..if tag & 7 == 2 { number as usize } else { 0 }).unwrap();
        if tag >> 3 == wanted {
            return (number, bytes);
        }
    }
    (0, &[])
}
