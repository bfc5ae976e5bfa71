//! Sends each case to a real apiserver twice, directly and through the gateway. The status, headers, body and
//! audit entry have to be the same, except for the differences that `docs/differences.md` lists.

mod cases;
mod shared_lists;

use lab::client::{Dial, Protocol, Raw, Reply};
use lab::control_plane::{ControlPlane, TOKEN};
use lab::gateway::Launch;
use lab::node::Node;
use serde_json::{Value, json};

use crate::modes::{IMPERSONATOR, impersonating};
use crate::rig::{gateway_for, remove_real_caller};

/// One request to compare. `SIDE` in its target or body is replaced by a word that differs between the direct
/// run and the gateway run, so that each run can create its own object.
#[derive(Clone)]
pub struct Case {
    method: &'static str,
    target: String,
    headers: Vec<(&'static str, String)>,
    body: Option<(&'static str, Vec<u8>)>,
    /// The status that a 1.34 apiserver returns directly. Checking it keeps a case from passing because both
    /// runs fail in the same way.
    status: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    Http2,
    Http1,
    /// The request has `Connection: Upgrade`, but its path does not accept an upgrade.
    Upgrade,
}

#[tokio::test]
async fn the_gateway_cannot_be_told_from_an_apiserver() {
    compare_all(async |plane| gateway_for(plane), |_| {}).await;
}

#[tokio::test]
async fn in_impersonate_mode_only_the_listed_differences_are_added() {
    compare_all(impersonating, undo_impersonation).await;
}

/// Rewrites audit entries and bodies from `impersonate` mode as they would be direct, by the rules in
/// `docs/managed-clusters.md`.
fn undo_impersonation(seen: &mut Value) {
    for entry in
        seen.as_array_mut().into_iter().flatten().filter(|entry| entry["user"]["username"] == IMPERSONATOR)
    {
        match entry["impersonatedUser"]["extra"]["evenkeel/caller"][0].clone() {
            Value::Null => entry["user"] = entry.as_object_mut().unwrap().remove("impersonatedUser").unwrap(),
            caller => entry["user"] = json!({"username": caller}),
        }
    }
    remove_real_caller(seen);
}

/// `undo` removes the differences that are expected from what has been seen through the gateway.
async fn compare_all(launch: impl AsyncFn(&ControlPlane) -> Launch, undo: fn(&mut Value)) {
    let mut plane = ControlPlane::prepare(1, &[]).await;
    let is_current = plane.servers[0].part == "kubernetes";
    if is_current {
        plane.servers[0].flags.push("--feature-gates=CBORServingAndStorage=true".into());
    }
    let node = Node::start(&mut plane).await;
    let cases = cases::all(&plane.direct(), &node).await;
    let gateway = launch(&plane).await.args(&["--goaway-chance", "0"]).start().await;
    let admin = plane.pki.admin();

    let (mut differences, mut audited) = (Vec::new(), Vec::new());
    for (run, (way, by_token)) in [Way::Http2, Way::Http1, Way::Upgrade]
        .into_iter()
        .flat_map(|way| [(way, false), (way, true)])
        .enumerate()
    {
        for (row, case) in cases.iter().enumerate() {
            let mut seen = Vec::new();
            for (side, dial) in [("zzd", plane.servers[0].dial()), ("zzg", gateway.dial())] {
                let (side, has_own_token) =
                    (format!("{side}{run}"), case.headers.iter().any(|(name, _)| *name == "authorization"));
                let dial = match (has_own_token, by_token) {
                    (true, _) => dial,
                    (false, true) => dial.token(TOKEN),
                    (false, false) => dial.credential(admin.clone()),
                };
                let reply = case.send(dial, way, &side, row).await;
                seen.push(observe(&reply, &side));
            }
            undo(&mut seen[1]);
            let name = format!("{way:?}, token {by_token}: {} {:.90}", case.method, case.target);
            if is_current && way != Way::Upgrade && seen[0]["status"] != case.status {
                differences.push(format!(
                    "{name}: the row expects {}, and direct gives {:.300}",
                    case.status,
                    seen[0].to_string()
                ));
            }
            differences
                .extend(difference(&seen[0], &seen[1], "").map(|difference| format!("{name}: {difference}")));
            audited.push((name, run, row));
        }
    }

    let last = format!("zzg5-{}", cases.len() - 1);
    lab::until("all is audited", async || {
        plane.servers[0].audit().iter().any(|entry| entry["auditID"] == last)
    })
    .await;
    let audit = plane.servers[0].audit();
    for (name, run, row) in audited {
        let [mut direct, mut through] = ["zzd", "zzg"].map(|side| {
            let (side, id) = (format!("{side}{run}"), format!("{side}{run}-{row}"));
            let entries = audit
                .iter()
                .filter(|entry| entry["auditID"] == id)
                .map(|entry| without_added_bookmarks(entry, &cases[row]))
                .collect();
            normalize(Value::Array(entries), &side)
        });
        undo(&mut through);
        // Of a caller that impersonates, `impersonate` mode keeps only the name.
        for (direct, through) in direct.as_array_mut().unwrap().iter_mut().zip(through.as_array().unwrap()) {
            if through["user"].get("groups").is_none() && through.get("impersonatedUser").is_some() {
                direct["user"] = json!({"username": direct["user"]["username"]});
            }
        }
        differences
            .extend(difference(&direct, &through, "audit").map(|difference| format!("{name}: {difference}")));
    }
    assert!(differences.is_empty(), "{} differences:\n{}", differences.len(), differences.join("\n"));
}

/// The gateway asks for bookmarks on a watch's behalf, which `docs/differences.md` lists.
fn without_added_bookmarks(entry: &Value, case: &Case) -> Value {
    let mut entry = entry.clone();
    if entry["verb"] == "watch" && !case.target.contains("allowWatchBookmarks") {
        let uri = entry["requestURI"].as_str().unwrap();
        entry["requestURI"] = uri.strip_suffix("&allowWatchBookmarks=true").unwrap_or(uri).into();
    }
    entry
}

impl Case {
    async fn send(&self, dial: Dial, way: Way, side: &str, row: usize) -> Reply {
        let (target, id) = (self.target.replace("SIDE", side), format!("{side}-{row}"));
        let body = self.body.as_ref().map(|(kind, body)| match str::from_utf8(body) {
            Ok(text) => (*kind, text.replace("SIDE", side).into_bytes()),
            Err(_) => (*kind, body.clone()),
        });
        let client =
            dial.clone().protocol(if way == Way::Http2 { Protocol::Http2 } else { Protocol::Http1 }).client();
        // The Host header ends up in redirects and in what a pod sees, so both sides get the same.
        let mut call = client
            .call(self.method, &target)
            .header("host", "localhost")
            .header("audit-id", id)
            .headers(&self.headers);
        if way == Way::Upgrade {
            call = call.header("connection", "Upgrade").header("upgrade", "lab/1");
        }
        if let Some((kind, body)) = body {
            call = call.body(kind, body);
        }
        call.reply().await
    }
}

fn observe(reply: &Reply, side: &str) -> Value {
    // These headers depend on the connection or on the time, so they are not compared.
    const OWN: [&str; 4] = ["date", "connection", "transfer-encoding", "content-length"];
    let headers = reply.headers.iter().filter(|(name, _)| !OWN.contains(&name.as_str()));
    let mut headers: Vec<_> =
        headers.map(|(name, value)| (name.as_str(), String::from_utf8_lossy(value.as_bytes()))).collect();
    // The order of header lines matters only among lines with the same name.
    headers.sort_by_key(|(name, _)| *name);
    let mut bytes = reply.body.to_vec();
    if reply.header("content-type") == Some("application/cbor") {
        // The keys of a CBOR body come in a different order each time, so the bytes are sorted.
        bytes.sort_unstable();
    }
    let values: Result<Vec<Value>, _> =
        serde_json::Deserializer::from_slice(&reply.body).into_iter().collect();
    let body = values.map_or_else(|_| bytes.escape_ascii().to_string().into(), Value::Array);
    normalize(json!({"status": reply.status, "headers": headers, "body": body}), side)
}

/// Removes the parts that differ between any two calls.
fn normalize(value: Value, side: &str) -> Value {
    const VOLATILE_FIELDS: [&str; 9] = [
        "resourceVersion",
        "creationTimestamp",
        "time",
        "continue",
        "requestReceivedTimestamp",
        "stageTimestamp",
        "sourceIPs",
        "cells",
        "serverAddressByClientCIDRs",
    ];
    match value {
        Value::String(text) => text.replace(side, "SIDE").into(),
        Value::Array(items) => items.into_iter().map(|item| normalize(item, side)).collect(),
        Value::Object(members) => {
            let is_user = members.contains_key("username");
            let lasts = |key: &str| {
                !VOLATILE_FIELDS.contains(&key) && !key.contains("latency") && (key != "uid" || is_user)
            };
            let kept = members
                .into_iter()
                .filter(|(key, _)| lasts(key))
                .map(|(key, value)| (key, normalize(value, side)));
            // Annotations that held only latencies are now empty, and count as absent.
            Value::Object(kept.filter(|(key, value)| key != "annotations" || *value != json!({})).collect())
        }
        other => other,
    }
}

/// Describes the first difference between the two values.
fn difference(direct: &Value, through: &Value, path: &str) -> Option<String> {
    let inner = match (direct, through) {
        _ if direct == through => return None,
        (Value::Object(a), Value::Object(b)) => a
            .keys()
            .chain(b.keys())
            .find_map(|key| difference(&direct[key], &through[key], &format!("{path}.{key}"))),
        (Value::Array(a), Value::Array(b)) if a.len() == b.len() => {
            a.iter().zip(b).find_map(|(a, b)| difference(a, b, path))
        }
        _ => None,
    };
    inner.or_else(|| {
        Some(format!(
            "{path}\n    direct  {:.500}\n    through {:.500}",
            direct.to_string(),
            through.to_string()
        ))
    })
}

/// An HTTP library would refuse or escape some of these characters, so the requests are written as raw bytes.
#[tokio::test]
async fn every_printable_character_reaches_the_apiserver_as_it_was_sent_or_is_listed_as_a_difference() {
    let plane = ControlPlane::start_with(1, &[]).await;
    let gateway = gateway_for(&plane).start().await;
    let mut altered = [String::new(), String::new()];
    for character in ('!'..='~').chain(['é']) {
        for (part, target) in
            [format!("/a{character}b"), format!("/version?a={character}b")].iter().enumerate()
        {
            let id = format!("{part}-{}", character as u32);
            let mut seen = Vec::new();
            for (side, dial) in [("d", plane.servers[0].dial()), ("g", gateway.dial())] {
                let mut raw = Raw::connect(&dial.token(TOKEN)).await;
                raw.write(format!("GET {target} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {TOKEN}\r\nAudit-Id: {side}{id}\r\n\r\n")).await;
                let status = raw.response().await.map(|reply| reply.status);
                let uri = async || {
                    let entry = plane.servers[0]
                        .audit()
                        .into_iter()
                        .rfind(|entry| entry["auditID"] == format!("{side}{id}"))?;
                    Some(entry["requestURI"].clone())
                };
                let ran = matches!(status, Some(200 | 404));
                seen.push(if ran {
                    Some((status, lab::until_some("it is audited", uri).await))
                } else {
                    None
                });
            }
            altered[part].extend((seen[0] != seen[1]).then_some(character));
        }
    }
    assert_eq!(altered, ["#<>`", "\"#<>"]);
}
