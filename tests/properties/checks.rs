//! The properties that each parser must have for any input at all. The fuzz targets and the property tests
//! share these checks. The first property of each parser is that it does not panic.

use evenkeel::auth::Subject;
use evenkeel::config::Sources;
use evenkeel::kube::query::Query;
use evenkeel::kube::request_info::{RequestInfo, RequestKind};
use evenkeel::kube::version::ResourceVersion;
use evenkeel::kube::watch::{Boundary, Encoding, Event, Framer, Start, WatchRequest};
use http::{HeaderMap, Method, Uri};
use x509_parser::prelude::{FromDer, X509Name};

/// Checks that events do not depend on how the stream is split, and that their versions match what serde_json finds.
pub fn watch_framing(input: &[u8]) {
    let [step, stream @ ..] = input else { return };
    for encoding in [Encoding::Json, Encoding::Protobuf] {
        let frames = split(encoding, stream, stream.len().max(1));
        assert_eq!(frames, split(encoding, stream, usize::from(*step) + 1));
        for frame in frames.iter().chain([&stream]) {
            let Some(event) = Event::parse(encoding, frame) else { continue };
            let _ = (event.uid(), event.status(), event.ends_initial_events());
            if let (Some(object_type), Some(version)) = (event.object_type(), event.version()) {
                let bookmark = encoding.bookmark_event(&object_type, version);
                assert_eq!(
                    Event::parse(encoding, &bookmark).and_then(|bookmark| bookmark.version()),
                    Some(version)
                );
            }
            // Once serde_json has written it out again, the event has no repeated keys, and no escapes in the
            // keys that matter.
            let Ok(value) = serde_json::from_slice::<serde_json::Value>(frame) else { continue };
            let expected = value["object"]["metadata"]["resourceVersion"]
                .as_str()
                .and_then(|text| ResourceVersion::parse(text.as_bytes()));
            if let Some(event) = Event::parse(Encoding::Json, value.to_string().as_bytes()) {
                assert_eq!(event.version(), expected);
            }
        }
    }
}

fn split(encoding: Encoding, stream: &[u8], step: usize) -> Vec<&[u8]> {
    let (mut framer, mut frames, mut start, mut at) = (Framer::new(encoding), Vec::new(), 0, 0);
    while at < stream.len() {
        let chunk = &stream[at..stream.len().min((at / step + 1) * step)];
        match framer.advance(chunk) {
            Boundary::Partial => at += chunk.len(),
            Boundary::Filler(length) => (start, at) = (at + length, at + length),
            Boundary::Event(length) => {
                let frame = &stream[start..at + length];
                frames.push(if encoding == Encoding::Json { frame.trim_ascii_end() } else { frame });
                (start, at) = (at + length, at + length);
            }
            Boundary::Malformed => break,
        }
    }
    frames
}

/// Checks that, for any watch target, the resumed request is the same watch from exactly the cursor, and that
/// the list that warms a cache is a list of the same resource.
pub fn request_class(input: &[u8]) {
    let Ok(uri) = http::uri::PathAndQuery::try_from(input).map(Uri::from) else { return };
    let (headers, classify) =
        (HeaderMap::new(), |uri: &Uri| RequestInfo::classify(&Method::GET, uri, &HeaderMap::new()));
    assert!(!RequestInfo::classify(&Method::POST, &uri, &headers).is_read());
    let call = classify(&uri);
    if call.kind != RequestKind::Watch {
        return;
    }
    let target = WatchRequest::parse(&uri, &headers).resume_target(
        &uri,
        ResourceVersion(7),
        std::time::Duration::from_secs(9),
    );
    let Ok(resumed) = target.parse::<Uri>() else { return };
    let request = WatchRequest::parse(&resumed, &headers);
    assert_eq!(
        (request.start, request.timeout().map(|timeout| timeout.as_secs())),
        (Start::After(ResourceVersion(7)), request.timeout().map(|_| 10))
    );
    assert_eq!(
        (classify(&resumed).kind, classify(&resumed).resource()),
        (RequestKind::Watch, call.resource())
    );
    assert_eq!(Query::of(&resumed).first("labelSelector"), Query::of(&uri).first("labelSelector"));

    let resource = call.resource().unwrap();
    let is_plausible = |part: &str| !matches!(part, "" | "watch" | "proxy" | "namespaces");
    if let (Ok(list), true) =
        (WatchRequest::list_target(&uri, &resource).parse::<Uri>(), is_plausible(resource.plural))
    {
        assert_ne!(classify(&list).kind, RequestKind::Watch);
    }
}

/// Checks that no subject gives an empty name, or text that a header would not carry unchanged.
pub fn certificate_subject(input: &[u8]) {
    let Some(subject) = X509Name::from_der(input).ok().and_then(|(_, name)| Subject::parse(&name).ok())
    else {
        return;
    };
    assert!(!subject.name.is_empty());
    for value in [&subject.name].into_iter().chain(&subject.groups).chain(&subject.uid) {
        let text = str::from_utf8(value.as_bytes()).unwrap();
        assert!(text.trim_ascii() == text && !text.contains(|c: char| c.is_ascii_control()));
    }
}

/// Checks that a config file either is usable or has problems, each of which is one printable line with a remedy.
pub fn config(input: &[u8]) {
    match (Sources { file: Some("evenkeel.yaml".into()), flags: Vec::new() }).parse(input) {
        Ok(config) => {
            assert!(
                config.process.workers > 0 && config.process.has_named_clusters == config.unnamed().is_none()
            );
            for cluster in &config.clusters {
                assert!(!cluster.backends.is_empty() || cluster.discovery.is_some());
                assert!(!cluster.health.interval.is_zero());
                assert_eq!(cluster.name.is_none(), cluster.selection.selectors().is_empty());
            }
        }
        Err(invalid) => {
            assert!(!invalid.problems.is_empty());
            for problem in invalid.problems.iter() {
                assert!(!problem.remedy.is_empty() && !problem.to_string().contains(char::is_control));
            }
        }
    }
}
