//! A shared answer has the same status, headers and bytes as a direct one, and its caller has an audit entry.

use futures_util::future::join_all;
use lab::client::{Dial, Event, Protocol, Reply};
use lab::control_plane::{ControlPlane, TOKEN};
use lab::gateway::Gateway;
use lab::overload::inflate;
use serde_json::{Value, json};

use super::{difference, normalize, observe};
use crate::rig::{CONFIG_MAPS, define_service_monitors};
use crate::sharing::{self, OBJECTS, Stalled, WATCH_LIST, count};

const PROTOBUF: (&str, &str) = ("accept", "application/vnd.kubernetes.protobuf, */*");
const GZIP: (&str, &str) = ("accept-encoding", "gzip");
const METADATA_LIST: (&str, &str) =
    ("accept", "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1");
const METADATA: (&str, &str) =
    ("accept", "application/vnd.kubernetes.protobuf;as=PartialObjectMetadata;g=meta.k8s.io;v=v1");
const MONITORS: &str = "/apis/monitoring.coreos.com/v1/namespaces/default/servicemonitors";
/// An apiserver warns that this resource is deprecated.
const ENDPOINTS: &str = "/api/v1/namespaces/default/endpoints";

#[tokio::test(flavor = "multi_thread")]
async fn a_shared_answer_cannot_be_told_from_a_direct_one() {
    let (plane, gateway) = sharing::start(1, "").await;
    define_service_monitors(&plane).await;
    for (collection, kind) in [
        (MONITORS, json!({"apiVersion": "monitoring.coreos.com/v1", "kind": "ServiceMonitor"})),
        (ENDPOINTS, json!({})),
    ] {
        for index in 0..10 {
            let mut object = kind.clone();
            let text: String = std::iter::repeat_with(fastrand::alphanumeric).take(20_000).collect();
            object["metadata"] = json!({"name": format!("n-{index}"), "annotations": {"a": text}});
            plane.direct().create(collection, &object).await;
        }
    }
    let version = plane.direct().version_of(CONFIG_MAPS).await;
    let config_maps = |query: &str| format!("{CONFIG_MAPS}?{query}");
    let cases: &[(String, &[_])] = &[
        (CONFIG_MAPS.into(), &[]),
        (CONFIG_MAPS.into(), &[GZIP]),
        (CONFIG_MAPS.into(), &[PROTOBUF]),
        (CONFIG_MAPS.into(), &[PROTOBUF, GZIP]),
        (CONFIG_MAPS.into(), &[("user-agent", "curl/8.0")]),
        (config_maps("limit=500&resourceVersion=0"), &[GZIP]),
        (config_maps(&format!("resourceVersion={version}&resourceVersionMatch=NotOlderThan")), &[]),
        (config_maps(&format!("resourceVersion={version}&resourceVersionMatch=Exact")), &[]),
        (config_maps("labelSelector=%21a&resourceVersion=0"), &[]),
        (config_maps("fieldSelector=metadata.name%21%3Dn-1"), &[]),
        (config_maps("limit=100"), &[]),
        (MONITORS.into(), &[]),
        (MONITORS.into(), &[METADATA_LIST]),
        (ENDPOINTS.into(), &[]),
        (config_maps(WATCH_LIST), &[GZIP]),
        (config_maps(WATCH_LIST), &[PROTOBUF]),
        (
            config_maps(&format!(
                "{WATCH_LIST}&resourceVersion={version}&fieldSelector=metadata.name%21%3Dn-1"
            )),
            &[],
        ),
        (format!("{MONITORS}?{WATCH_LIST}"), &[]),
        (format!("{MONITORS}?{WATCH_LIST}"), &[METADATA]),
        (format!("{ENDPOINTS}?{WATCH_LIST}"), &[]),
    ];
    for (row, (target, headers)) in cases.iter().enumerate() {
        compare(&plane, &gateway, row, target, headers).await;
    }

    // Only the URI of a caller's entry differs from that of a direct request.
    let entry_of = async |id: String| {
        let is_last = |entry: &Value| entry["auditID"] == id && entry["stage"] == "ResponseComplete";
        let find = async || plane.servers[0].audit().into_iter().rfind(is_last);
        let mut entry = lab::until_some("the request is audited", find).await;
        entry["auditID"].take();
        entry["requestURI"].take();
        normalize(entry, "SIDE")
    };
    for (row, case) in cases.iter().enumerate() {
        let (direct, shared) =
            (entry_of(format!("direct-{row}-0")).await, entry_of(format!("shared-{row}-0")).await);
        assert_eq!(difference(&direct, &shared, "audit"), None, "{case:?}");
    }
}

async fn compare(
    plane: &ControlPlane,
    gateway: &Gateway,
    row: usize,
    target: &str,
    headers: &[(&str, &str)],
) {
    let user = plane.pki.user("alice", &["users"]);
    let _stalled = Stalled::start(gateway.admin_dial(), target, headers).await;
    for (way, protocol) in [Protocol::Http2, Protocol::Http1].into_iter().enumerate() {
        let read = async |side: &str, dial: Dial| {
            let dial = if way == 0 { dial.credential(user.clone()) } else { dial.token(TOKEN) };
            let client = dial.protocol(protocol).client();
            let id = format!("{side}-{row}-{way}");
            let response =
                client.call("GET", target).headers(headers).header("audit-id", &id).send().await.unwrap();
            let (head, mut body) = response.into_parts();
            let (is_protobuf, mut bytes) = (head.headers["content-type"] != "application/json", Vec::new());
            while let Some(chunk) = body.chunk().await.unwrap() {
                bytes.extend_from_slice(&chunk);
                let may_have_ended =
                    bytes[bytes.len().saturating_sub(400)..].windows(6).any(|word| word == b"k8s.io");
                if target.contains("watch")
                    && may_have_ended
                    && Event::parse_all(&bytes, is_protobuf).iter().any(|event| event.ends_initial_events)
                {
                    break;
                }
            }
            let reply =
                Reply { status: head.status.as_u16(), headers: head.headers, body: Default::default() };
            (observe(&reply, side), inflate(&bytes))
        };
        // An answer holds etcd's revision, which the apiserver's own Lease moves on now and then.
        let (direct, shared) = lab::until_some("an answer is shared while etcd stands still", async || {
            let before = read("direct", plane.servers[0].dial()).await;
            let shared_before = count(gateway, "shared").await;
            let shared = read("shared", gateway.dial()).await;
            (count(gateway, "shared").await > shared_before
                && before == read("direct", plane.servers[0].dial()).await)
                .then_some((before, shared))
        })
        .await;
        assert_eq!(direct.0["status"], 200);
        assert_eq!(difference(&direct.0, &shared.0, ""), None, "{target} {headers:?}");
        assert!(direct.1 == shared.1, "{target} {headers:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn shared_pages_fit_together_although_the_collection_changes() {
    let (plane, gateway) = sharing::start(2, "").await;
    let (direct, mut stalled) = (plane.direct(), Vec::new());
    let clients = [0; 3].map(|_| gateway.client());
    let (mut pages, mut token) = (Vec::<Value>::new(), String::new());
    while pages.is_empty() || !token.is_empty() {
        let target = format!("{CONFIG_MAPS}?limit=50&continue={token}");
        stalled.push(Stalled::start(gateway.admin_dial(), &target, &[]).await);
        let mut answers = join_all(clients.iter().map(async |client| client.get(&target).await.ok())).await;
        assert!(pages.is_empty() || answers.iter().all(|answer| *answer == answers[0]));
        token = answers[0]["metadata"]["continue"].as_str().unwrap_or_default().into();
        pages.push(answers.swap_remove(0));
        direct.call("DELETE", &format!("{CONFIG_MAPS}/n-9{}", pages.len())).reply().await.ok();
    }
    let version = pages[0]["metadata"]["resourceVersion"].as_str().unwrap();
    let whole =
        direct.get(&format!("{CONFIG_MAPS}?resourceVersion={version}&resourceVersionMatch=Exact")).await.ok();
    let items: Vec<_> = pages.iter().flat_map(|page| page["items"].as_array().unwrap().clone()).collect();
    assert!(items.len() == OBJECTS && whole["items"] == json!(items));
    assert_eq!(count(&gateway, "shared").await, 9);
}
