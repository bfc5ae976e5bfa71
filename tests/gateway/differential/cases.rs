//! The table of requests that are compared. A new case is one more row.

use lab::client::Client;
use lab::node::{AGGREGATED, Node, POD};
use serde_json::{Value, json};

use super::Case;
use crate::rig::{self, REVIEWS, named};

const MAPS: &str = "/api/v1/namespaces/default/configmaps";
const FIXED: &str = "/api/v1/namespaces/fixed/configmaps";
const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

pub async fn all(admin: &Client, node: &Node) -> Vec<Case> {
    let labels = json!({"pod-security.kubernetes.io/warn": "restricted"});
    admin.create("/api/v1/namespaces", &json!({"metadata": {"name": "fixed", "labels": labels}})).await;
    for name in ["a", "b", "c"] {
        admin
            .create(FIXED, &json!({"metadata": {"name": name}, "data": {"filler": name.repeat(100_000)}}))
            .await;
    }
    admin.create("/api/v1/namespaces/fixed/secrets", &named("small")).await;
    let page = admin.get(&format!("{FIXED}?limit=2")).await.ok();
    let (next, version) = (
        page["metadata"]["continue"].as_str().unwrap(),
        page["metadata"]["resourceVersion"].as_str().unwrap(),
    );
    let exact = format!("{FIXED}?resourceVersion={version}&resourceVersionMatch=Exact");
    let small = "/api/v1/namespaces/fixed/secrets/small";
    let as_protobuf = admin.call("GET", small).header("accept", PROTOBUF).reply().await.body.to_vec();
    let [pod, service] = node.proxy_paths();
    let own = &format!("{MAPS}/SIDE");
    let sized = |bytes: usize| json!({"metadata": {"name": "SIDE"}, "data": {"a": "x".repeat(bytes)}});
    let workload = json!({"metadata": {"name": "SIDE"}, "template": {"spec": {"containers": [{"name": "a", "image": "a"}]}}});
    let groups = (0..1000).fold(post(REVIEWS, 201, &rig::review()), |case, n| {
        case.with("impersonate-group", &format!("group-{n}"))
    });

    vec![
        // These rows cover every verb and patch type.
        post(MAPS, 201, &named("SIDE")),
        post(MAPS, 409, &named("SIDE")),
        post(MAPS, 422, &named("Not A Name")),
        get(own, 200),
        call("HEAD", own, 405),
        call("HEAD", "/healthz", 200),
        call("OPTIONS", own, 405),
        call("PURGE", own, 405),
        call("PUT", own, 200).body("application/json", sized(1).to_string()),
        call("PATCH", own, 200)
            .body("application/json-patch+json", r#"[{"op":"add","path":"/data/b","value":"1"}]"#),
        call("PATCH", own, 200).body("application/merge-patch+json", r#"{"data":{"c":"1"}}"#),
        call("PATCH", own, 200).body("application/strategic-merge-patch+json", r#"{"data":{"c":null}}"#),
        call("PATCH", &format!("{own}?fieldManager=lab"), 200)
            .body("application/apply-patch+yaml", "{apiVersion: v1, kind: ConfigMap, data: {d: e}}"),
        call("PATCH", own, 415).body("text/plain", "a"),
        call("DELETE", own, 200).body("application/json", r#"{"propagationPolicy":"Background"}"#),
        call("DELETE", own, 404),
        call("DELETE", &format!("{MAPS}?labelSelector=none"), 200),
        // These rows cover lists, watches and encodings.
        get(&format!("{FIXED}?limit=2"), 200),
        get(&format!("{FIXED}?limit=2&continue={next}"), 200),
        get(&format!("{FIXED}?continue=nonsense"), 400),
        get(&exact, 200).with("accept-encoding", "gzip"),
        get(&exact, 200).with("accept", PROTOBUF),
        get(FIXED, 200).with("accept", "application/json;as=Table;v=v1;g=meta.k8s.io"),
        get(small, 200).with("accept", "application/cbor"),
        get(small, 200).with("accept", "application/yaml"),
        get(small, 406).with("accept", "image/png"),
        call("PUT", &format!("{small}?dryRun=All"), 200).body(PROTOBUF, as_protobuf),
        get("/api/v1/namespaces/fixed/secrets?watch=1&timeoutSeconds=1", 200),
        get("/api/v1/namespaces/fixed/secrets?watch=1&sendInitialEvents=true", 422),
        // These rows cover discovery and OpenAPI.
        get("/version", 200),
        get("/api", 200),
        get("/api/v1", 200),
        get("/apis/apps/v1", 200),
        get("/api", 200)
            .with("accept", "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"),
        get("/openapi/v3/apis/batch/v1", 200).with("accept-encoding", "gzip"),
        get("/openapi/v3/apis/batch/v1?hash=stale", 301),
        get("/openapi/v3/apis/batch/v1", 304).with("if-none-match", "*"),
        get("/openapi/v2", 200).with("accept", "application/com.github.proto-openapi.spec.v2@v1.0+protobuf"),
        get("/readyz?verbose", 200),
        // These rows cause warnings: one from admission, and several from validation.
        post("/api/v1/namespaces/fixed/podtemplates?dryRun=All", 201, &workload),
        post(&format!("{MAPS}?dryRun=All"), 201, &json!({"metadata": {"name": "SIDE"}, "one": 1, "two": 2})),
        // These rows reach the servers that the apiserver proxies to.
        get(AGGREGATED, 200),
        get(&format!("{AGGREGATED}/things/a?x=%2f"), 200).with("x-custom", "1").with("x-custom", "2"),
        post(&format!("{AGGREGATED}/things?code=404"), 404, &named("SIDE")),
        post(&format!("{AGGREGATED}/things?code=401"), 401, &named("a")),
        get(&format!("{pod}/a%2Fb//c/?d=%2f+e;f"), 200).with("cookie", "a=1"),
        get(&format!("{service}/a?code=302"), 302),
        get(&format!("{service}/a?code=401"), 401),
        get(&service, 301),
        call("PUT", &format!("{pod}/upload"), 200).body("application/octet-stream", vec![7; 5_000_000]),
        get(&format!("{POD}/log?container=none"), 400),
        call("POST", &format!("{POD}/exec?command=true&stdout=true&container=none"), 400),
        // These rows have unusual request targets.
        get("/api/v1/namespaces%2Ffixed/secrets/small", 200),
        get("/api/v1/namespaces/fixed//secrets", 404),
        get("//api/v1/namespaces/fixed/secrets", 404),
        get("/api/v1/namespaces/fixed/secrets/", 200),
        get("/api/v1/namespaces/fixed/../fixed/secrets", 404),
        get("/api/v1/namespaces/fixed/secrets/%E2%98%83%00", 404),
        get("/api/v1/namespaces/fixed/secrets?labelSelector=a+in+(b,c)&&%zz=;&", 200),
        get("/version?", 200),
        get("/debug/pprof", 302),
        get("/apis/none.example/v1/things", 404),
        // These rows have large headers, targets and bodies.
        get("/api", 401).with("authorization", &format!("Bearer {}", "t".repeat(64_000))),
        groups.with("impersonate-user", "many"),
        get(&format!("/version?a={}", "q".repeat(60_000)), 200),
        post(&format!("{MAPS}?dryRun=All"), 201, &sized(1_000_000)),
        post(MAPS, 422, &sized(1_200_000)),
        post(MAPS, 413, &sized(4_000_000)),
        // These rows change the caller's identity.
        post(REVIEWS, 201, &rig::review()).with("impersonate-user", "é, è").with("impersonate-uid", "7"),
        get("/api", 403).with("authorization", ""),
    ]
}

fn call(method: &'static str, target: &str, status: u16) -> Case {
    Case { method, target: target.into(), headers: Vec::new(), body: None, status }
}

fn get(target: &str, status: u16) -> Case {
    call("GET", target, status)
}

fn post(target: &str, status: u16, object: &Value) -> Case {
    call("POST", target, status).body("application/json", object.to_string())
}

impl Case {
    fn with(mut self, name: &'static str, value: &str) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    fn body(self, content_type: &'static str, body: impl Into<Vec<u8>>) -> Self {
        Self { body: Some((content_type, body.into())), ..self }
    }
}
