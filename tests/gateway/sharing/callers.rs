//! While a herd is running, each caller gets exactly what it gets direct, and has an audit entry of its own.

use std::time::Duration;

use futures_util::future::join_all;
use lab::client::{Client, Dial, Reply, Watch};
use lab::control_plane::{ControlPlane, TOKEN};
use lab::gateway::Gateway;
use lab::overload::Loop;
use lab::pki::Credential;
use serde_json::{Value, json};

use super::{Stalled, WATCH_LIST, count, initial_events, start};
use crate::rig::{named, service_account_token};

/// The Node authoriser allows this list to the node `a` and to no other.
const PODS: &str = "/api/v1/pods?fieldSelector=spec.nodeName%3Da";
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
const BOOTSTRAP_TOKEN: &str = "abcdef.0123456789abcdef";
const POD_COUNT: usize = 10;

#[derive(Clone, Default)]
struct Caller {
    /// It is the empty string if no user is authenticated.
    name: String,
    credential: Option<Credential>,
    token: Option<String>,
}

/// All that a client can see of an answer.
#[derive(Debug, PartialEq)]
struct Seen {
    status: u16,
    headers: Vec<(String, String)>,
    /// The pods' names, or the error.
    content: Value,
}

#[tokio::test(flavor = "multi_thread")]
async fn no_caller_gets_more_or_less_than_it_gets_direct() {
    let (plane, gateway) = start(1, "").await;
    let (admin, watch_list) = (plane.direct(), format!("{PODS}&{WATCH_LIST}"));
    let service_account = service_account_token(&admin, "default").await;
    create_pods_and_rights(&admin).await;
    let user = |name: &str, groups: &[&str]| Caller {
        name: name.into(),
        credential: Some(plane.pki.user(name, groups)),
        token: None,
    };
    let token =
        |name: &str, token: &str| Caller { name: name.into(), credential: None, token: Some(token.into()) };
    let (revoked, expiring) = (user("revoked", &[]), token("system:bootstrap:abcdef", BOOTSTRAP_TOKEN));
    for caller in [&revoked, &expiring] {
        until_status(&plane, caller, 200).await;
    }

    let mut callers = vec![
        (user("alice", &["users"]), 200),
        (token("token-user", TOKEN), 200),
        (user("system:node:a", &["system:nodes"]), 200),
        (user("system:node:b", &["system:nodes"]), 403),
        (user("no-right", &[]), 403),
        (user("one-name", &[]), 403),
        (user("one-namespace", &[]), 403),
        (token("system:serviceaccount:default:default", &service_account), 403),
        (token("", "made-up"), 401),
        (Caller { name: "system:anonymous".into(), ..Caller::default() }, 403),
        (revoked.clone(), 200),
        (expiring.clone(), 200),
    ];
    compare(&plane, &gateway, &callers, [PODS, &watch_list], "before").await;

    admin.call("DELETE", &format!("{RBAC}/clusterrolebindings/revoked")).reply().await.ok();
    let expiry = json!({"stringData": {"expiration": "2020-01-01T00:00:00Z"}}).to_string();
    let secret = admin.call("PATCH", "/api/v1/namespaces/kube-system/secrets/bootstrap-token-abcdef");
    secret.body("application/merge-patch+json", expiry).reply().await.ok();
    until_status(&plane, &revoked, 403).await;
    callers.truncate(3);
    callers.push((revoked, 403));
    compare(&plane, &gateway, &callers, [PODS, &watch_list], "revoked").await;
    until_status(&plane, &expiring, 401).await;
    callers.push((Caller { name: String::new(), ..expiring }, 401));
    compare(&plane, &gateway, &callers, [PODS, &watch_list], "expired").await;

    // The right to list is not the right to watch, nor the other way round.
    let [lister, watcher] = [user("list", &[]), user("watch", &[])];
    compare(&plane, &gateway, &[(lister.clone(), 200), (watcher.clone(), 403)], [PODS], "list").await;
    compare(&plane, &gateway, &[(lister, 403), (watcher, 200)], [&watch_list], "watch").await;
    // With none of these, each caller that has passed its check has got shared bytes.
    for outcome in ["small", "over_budget", "mismatch"] {
        assert_eq!(count(&gateway, outcome).await, 0, "{outcome}");
    }
    assert!(count(&gateway, "check_failed").await > 0);
}

/// Starts a herd, and sends all the callers' requests at once.
async fn compare<const N: usize>(
    plane: &ControlPlane,
    gateway: &Gateway,
    callers: &[(Caller, u16)],
    targets: [&str; N],
    round: &str,
) {
    let is_idle = async || gateway.metric("backend_open_requests", &[]).await == 0.0;
    lab::until("the last herd has gone", is_idle).await;
    let _stalled = join_all(targets.map(|target| Stalled::start(gateway.admin_dial(), target, &[]))).await;
    let _herd = Loop::start(vec![gateway.admin_dial(); 4], PODS, Duration::from_millis(50));
    let requests = callers.iter().flat_map(|caller| targets.map(|target| (caller, target)));
    let compare_one = async |(row, ((caller, status), target)): (usize, (&(Caller, u16), &str))| {
        let (direct_id, id) = (format!("direct-{round}-{row}"), format!("gateway-{round}-{row}"));
        let (through, direct) = tokio::join!(
            caller.see(gateway.dial(), target, &id),
            caller.see(plane.servers[0].dial(), target, &direct_id)
        );
        assert_eq!((direct.status, &through), (*status, &direct), "{} {target}", caller.name);
        (id, caller.name.clone(), *status)
    };
    let expected = join_all(requests.enumerate().map(compare_one)).await;
    let is_check = |entry: &Value| {
        let uri = entry["requestURI"].as_str().unwrap();
        uri.contains("limit=1") || uri.contains("resourceVersion=")
    };
    let is_audited = |audit: &[Value], (id, _, status): &(String, String, u16)| {
        audit.iter().any(|entry| entry["auditID"] == *id && (*status != 200 || is_check(entry)))
    };
    let audit =
        lab::until_some("all are audited, and those that are allowed have been checked", async || {
            Some(plane.servers[0].audit())
                .filter(|audit| expected.iter().all(|request| is_audited(audit, request)))
        })
        .await;
    for (id, name, status) in expected {
        for entry in audit.iter().filter(|entry| entry["auditID"] == id) {
            let user = entry["user"]["username"].as_str().unwrap_or_default();
            assert_eq!((user, &entry["responseStatus"]["code"]), (&*name, &json!(status)), "{entry}");
        }
    }
}

async fn until_status(plane: &ControlPlane, caller: &Caller, status: u16) {
    let has_status = async || caller.see(plane.servers[0].dial(), PODS, "wait").await.status == status;
    lab::until(&format!("{} gets {status}", caller.name), has_status).await;
}

impl Caller {
    /// The Priority and Fairness headers differ between these callers, so one that reached another would show.
    async fn see(&self, dial: Dial, target: &str, id: &str) -> Seen {
        let client = Dial { credential: self.credential.clone(), token: self.token.clone(), ..dial }.client();
        let response = client.call("GET", target).header("audit-id", id).send().await.unwrap();
        let (status, mut headers) = (response.status().as_u16(), response.headers().clone());
        assert_eq!(headers.remove("audit-id").unwrap(), id);
        headers.remove("date");
        let content = if status == 200 && target.contains("watch") {
            initial_events(&mut Watch::new(response)).await.into_iter().map(|event| event.name).collect()
        } else {
            let body = Reply::read(response).await.unwrap().json();
            let names =
                |items: &Vec<Value>| items.iter().map(|pod| pod["metadata"]["name"].clone()).collect();
            body["items"].as_array().map_or(body.clone(), names)
        };
        assert!(status != 200 || content.as_array().unwrap().len() == POD_COUNT);
        let text = |(name, value): (&http::HeaderName, &http::HeaderValue)| {
            (name.to_string(), value.to_str().unwrap().into())
        };
        let mut headers: Vec<_> = headers.iter().map(text).collect();
        headers.sort();
        Seen { status, headers, content }
    }
}

async fn create_pods_and_rights(admin: &Client) {
    for index in 0..POD_COUNT {
        let pod = json!({
            "metadata": {"name": format!("n-{index}"), "annotations": {"a": "a".repeat(10_000)}},
            "spec": {"nodeName": "a", "containers": [{"name": "a", "image": "a"}]},
        });
        admin.create("/api/v1/namespaces/default/pods", &pod).await;
    }
    let mut secret = named("bootstrap-token-abcdef");
    secret["type"] = "bootstrap.kubernetes.io/token".into();
    secret["stringData"] = json!({"token-id": "abcdef", "token-secret": "0123456789abcdef", "usage-bootstrap-authentication": "true"});
    admin.create("/api/v1/namespaces/kube-system/secrets", &secret).await;
    for (user, bindings, verbs, names) in [
        ("one-name", "clusterrolebindings", &["list", "watch"][..], &["n-0"][..]),
        ("one-namespace", "namespaces/default/rolebindings", &["list", "watch"], &[]),
        ("list", "clusterrolebindings", &["list"], &[]),
        ("watch", "clusterrolebindings", &["watch"], &[]),
        ("system:bootstrap:abcdef", "clusterrolebindings", &["list", "watch"], &[]),
        ("revoked", "clusterrolebindings", &["list", "watch"], &[]),
    ] {
        let rule = json!({"apiGroups": [""], "resources": ["pods"], "verbs": verbs, "resourceNames": names});
        admin
            .create(&format!("{RBAC}/clusterroles"), &json!({"metadata": {"name": user}, "rules": [rule]}))
            .await;
        let binding = json!({
            "metadata": {"name": user},
            "roleRef": {"kind": "ClusterRole", "name": user},
            "subjects": [{"kind": "User", "name": user}],
        });
        admin.create(&format!("{RBAC}/{bindings}"), &binding).await;
    }
}
