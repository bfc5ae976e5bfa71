//! The objects and events that the stand-in sends. Both ends can compute them, so every byte can be checked.
//!
//! A resource version is a time in milliseconds. A watch has an event at every version that fits its period
//! and its phase, so any stand-in can resume it, and its client can detect a missing or repeated event.

use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

pub const OBJECT_SIZE: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Json,
    Protobuf,
}

/// Starting here gives every version ten digits, so that all events have the same length.
const FIRST_VERSION: u64 = 1_000_000_000;
static EPOCH: LazyLock<Instant> = LazyLock::new(|| Instant::now() - Duration::from_secs(1));

pub fn now_version() -> u64 {
    FIRST_VERSION + EPOCH.elapsed().as_millis() as u64
}

pub fn time_of(version: u64) -> Instant {
    *EPOCH + Duration::from_millis(version.saturating_sub(FIRST_VERSION))
}

pub fn next_version(after: u64, period: u64, phase: u64) -> u64 {
    after + period - (after + period - phase) % period
}

/// A JSON object that has as many short strings, braces and escapes for its size as a real one.
pub static OBJECT: LazyLock<Bytes> = LazyLock::new(|| {
    let fields =
        |prefix: &str| (0..14).map(|n| format!(r#""f:{prefix}-{n}":{{}}"#)).collect::<Vec<_>>().join(",");
    let condition = |n| {
        format!(
            r#"{{"type":"Condition{n}","status":"True","lastProbeTime":null,"lastTransitionTime":"2026-01-01T00:00:00Z"}}"#
        )
    };
    let text = format!(
        r#"{{"kind":"Pod","apiVersion":"v1","metadata":{{"name":"web-7d4b9c6f5-x2x9k","generateName":"web-7d4b9c6f5-",
        "namespace":"default","uid":"6f1c2b0e-8a54-4c1e-9d57-3b1f0a7e5c21","resourceVersion":"{FIRST_VERSION}",
        "creationTimestamp":"2026-01-01T00:00:00Z","labels":{{"app":"web","pod-template-hash":"7d4b9c6f5"}},
        "annotations":{{"applied":"{{\"kind\":\"Pod\",\"spec\":{{\"priority\":0}}}}\n"}},"managedFields":[{{"manager":"kubelet",
        "operation":"Update","fieldsV1":{{"f:spec":{{{}}},"f:status":{{{}}}}}}}]}},"spec":{{"containers":[{{"name":"web",
        "image":"web:1.0","ports":[{{"containerPort":8080,"protocol":"TCP"}}],"resources":{{"requests":{{"cpu":"100m",
        "memory":"128Mi"}}}}}}],"restartPolicy":"Always","nodeName":"node"}},"status":{{"phase":"Running","conditions":[{}],
        "message":""#,
        fields("container"),
        fields("condition"),
        (0..5).map(condition).collect::<Vec<_>>().join(","),
    );
    let text: String = text.split_whitespace().collect();
    format!("{text}{}\"}}}}", "x".repeat(OBJECT_SIZE - text.len() - 3)).into()
});

/// The body of a list consists of repetitions of this block.
pub static LIST_BLOCK: LazyLock<Bytes> = LazyLock::new(|| OBJECT.repeat(128).into());

impl Encoding {
    pub fn content_type(self) -> &'static str {
        match self {
            Self::Json => "application/json",
            Self::Protobuf => "application/vnd.kubernetes.protobuf;stream=watch",
        }
    }

    pub fn event(self, version: u64) -> Vec<u8> {
        static TEMPLATES: LazyLock<[(Vec<u8>, usize); 2]> = LazyLock::new(|| {
            let json = [br#"{"type":"MODIFIED","object":"#, &OBJECT[..], b"}\n"].concat();
            [json, protobuf_event()].map(|event| {
                let at = event.windows(10).position(|digits| digits == FIRST_VERSION.to_string().as_bytes());
                (event, at.unwrap())
            })
        });
        let (mut event, at) = TEMPLATES[self as usize].clone();
        event[at..at + 10].copy_from_slice(version.to_string().as_bytes());
        event
    }
}

fn protobuf_event() -> Vec<u8> {
    let field = |number: u8, value: &[u8]| match value.len() {
        short @ ..128 => [&[number << 3 | 2, short as u8], value].concat(),
        long => [&[number << 3 | 2, long as u8 | 0x80, (long >> 7) as u8], value].concat(),
    };
    let metadata = [
        field(1, b"web-7d4b9c6f5-x2x9k"),
        field(3, b"default"),
        field(5, b"6f1c2b0e-8a54-4c1e-9d57-3b1f0a7e5c21"),
        field(6, FIRST_VERSION.to_string().as_bytes()),
    ];
    let object = [field(1, &metadata.concat()), field(2, &OBJECT[100..])].concat();
    let envelope =
        [b"k8s\0".to_vec(), field(1, &[field(1, b"v1"), field(2, b"Pod")].concat()), field(2, &object)];
    let event = [field(1, b"MODIFIED"), field(2, &field(1, &envelope.concat()))].concat();
    [&(event.len() as u32).to_be_bytes()[..], &event].concat()
}
