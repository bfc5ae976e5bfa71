//! In `impersonate` mode the gateway's rights must never become a client's.

use lab::client::{Client, Protocol};
use lab::control_plane::ControlPlane;
use lab::pki::{Template, replace};
use serde_json::{Value, json};

use super::{IMPERSONATOR, RBAC, impersonating, impersonating_by_token, with_impersonators_certificate};
use crate::rig::{CONFIG_MAPS, REVIEWS, ask, assert_status, named, review, whoami, without_real_caller};

const USER: &str = "impersonate-user";
const GROUP: &str = "impersonate-group";

/// Lets `helpdesk` impersonate one name of each kind.
async fn allow_helpdesk(admin: &Client) {
    let rule = |group, resource, name| json!({"apiGroups": [group], "resources": [resource], "resourceNames": [name], "verbs": ["impersonate"]});
    let rules = [
        rule("", "users", "bob"),
        rule("", "groups", "qa"),
        rule("authentication.k8s.io", "uids", "7"),
        rule("authentication.k8s.io", "userextras/example.com/Scope", "view"),
    ];
    let accounts = json!({"apiGroups": [""], "resources": ["serviceaccounts"], "verbs": ["impersonate"]});
    for (scope, kind, rules) in
        [("", "ClusterRole", json!(rules)), ("/namespaces/default", "Role", json!([accounts]))]
    {
        let (metadata, plural) =
            (json!({"name": "helpdesk"}), format!("{RBAC}{scope}/{}", kind.to_lowercase()));
        admin.create(&format!("{plural}s"), &json!({"metadata": metadata, "rules": rules})).await;
        let binding = json!({
            "metadata": metadata,
            "roleRef": {"kind": kind, "name": "helpdesk"},
            "subjects": [{"kind": "Group", "name": "helpdesk"}],
        });
        admin.create(&format!("{plural}bindings"), &binding).await;
    }
}

#[tokio::test]
async fn a_client_may_impersonate_exactly_what_it_may_direct() {
    let plane = ControlPlane::start_with(1, &[]).await;
    allow_helpdesk(&plane.direct()).await;
    let gateway = impersonating(&plane).await.start().await;
    let carol = plane.pki.user("carol", &["helpdesk"]);
    let direct = plane.servers[0].dial().credential(carol.clone()).client();
    let (bob, robot) = ((USER, "bob"), (USER, "system:serviceaccount:default:robot"));
    lab::until("the bindings are in force", async || {
        whoami(&direct, &[bob]).await.0 == 201 && whoami(&direct, &[robot]).await.0 == 201
    })
    .await;

    let scope = "impersonate-extra-example.com%2f%53cope";
    for (headers, status) in [
        (&[bob][..], 201),
        (&[bob, (GROUP, "qa"), ("impersonate-uid", "7"), (scope, "view")], 201),
        (&[robot], 201),
        (&[robot, (GROUP, "qa")], 201),
        (&[(USER, "")], 201),
        (&[(USER, "admin")], 403),
        (&[(USER, "carol")], 403),
        (&[(USER, IMPERSONATOR)], 403),
        (&[bob, (GROUP, "system:masters")], 403),
        (&[bob, (GROUP, "qa"), (GROUP, "system:masters")], 403),
        (&[bob, (GROUP, "qa,system:masters")], 403),
        (&[bob, ("impersonate-uid", "0")], 403),
        (&[bob, (scope, "view"), (scope, "edit")], 403),
        (&[bob, ("impersonate-extra-example.com%2fscope", "view")], 403),
        (&[(USER, "system:serviceaccount:kube-system:default")], 403),
        // These are not valid names of service accounts, so they are users.
        (&[(USER, "system:serviceaccount:default:Robot")], 403),
        (&[(USER, "system:serviceaccount:default:a:b")], 403),
        (&[(USER, "system:serviceaccount:default:")], 403),
    ] {
        let expected = whoami(&direct, headers).await;
        assert_eq!(expected.0, status, "{headers:?}: {expected:?}");
        for protocol in [Protocol::Http2, Protocol::Http1] {
            let through = gateway.dial().credential(carol.clone()).protocol(protocol).client();
            assert_eq!(without_real_caller(whoami(&through, headers).await), expected, "{headers:?}");
        }
    }

    let through = gateway.dial().credential(carol).protocol(Protocol::Http1).client();
    for (id, odd) in [
        (GROUP, "system:masters"),
        ("impersonate-role", "admin"),
        ("impersonate-extra-evenkeel%2fcaller", "admin"),
    ] {
        let with_bob = if id == GROUP { &[][..] } else { &[bob] };
        let call =
            through.call("POST", REVIEWS).header("audit-id", "refused").headers(with_bob).header(id, odd);
        assert_status(&call.json(&review()).reply().await, 400, "BadRequest", false);
    }
    let (watch, exec) = (format!("{CONFIG_MAPS}?watch=1"), "/api/v1/namespaces/default/pods/a/exec");
    for call in [through.call("GET", &watch), through.call("GET", exec).header("connection", "Upgrade")] {
        let reply = call.headers(&[bob, (GROUP, "system:masters"), ("audit-id", "refused")]).reply().await;
        assert_status(&reply, 403, "Forbidden", false);
    }

    through.call("GET", "/version").headers(&[bob, ("audit-id", "allowed")]).reply().await.ok();
    let find = |id| plane.servers[0].audit().into_iter().find(|entry| entry["auditID"] == id);
    let entry = lab::until_some("it is audited", async || find("allowed")).await;
    assert_eq!([&entry["user"]["username"], &entry["impersonatedUser"]["username"]], [IMPERSONATOR, "bob"]);
    assert_eq!(entry["impersonatedUser"]["extra"], json!({"evenkeel/caller": ["carol"]}));
    assert_eq!(find("refused"), None);

    plane.direct().call("DELETE", &format!("{RBAC}/clusterrolebindings/helpdesk")).reply().await.ok();
    lab::until("the right is gone", async || whoami(&direct, &[bob]).await.0 == 403).await;
    assert_eq!(whoami(&through, &[bob]).await.0, 403, "no verdict is kept");

    plane
        .direct()
        .call("DELETE", &format!("{RBAC}/clusterrolebindings/evenkeel:reviewer"))
        .reply()
        .await
        .ok();
    let unreviewed = async || {
        let reply = through.call("POST", REVIEWS).headers(&[robot]).json(&review()).reply().await;
        (reply.status != 201).then_some(reply)
    };
    assert_status(
        &lab::until_some("the gateway may not review", unreviewed).await,
        503,
        "ServiceUnavailable",
        true,
    );
    assert_eq!(whoami(&through, &[]).await.1["username"], "carol");
}

#[tokio::test]
async fn a_role_that_is_missing_gives_503_and_one_that_is_narrowed_still_serves() {
    let plane = ControlPlane::start_with(1, &[]).await;
    let gateway = with_impersonators_certificate(&plane).listening().await;
    gateway.process.logs("apply deploy/impersonate.yaml").await;
    let alice = gateway.dial().credential(plane.pki.user("alice", &["dev"])).client();
    assert_status(&alice.post(REVIEWS, &review()).await, 503, "ServiceUnavailable", true);

    impersonating(&plane).await;
    gateway.until_usable(1).await;
    let status = async || ask(&plane.sandbox, &gateway, &["status", "--local"]).await.ok();
    assert!(!status().await.contains("not compared"));
    let names = |names: Value| json!({"op": "add", "path": "/rules/1/resourceNames", "value": names});
    let admin = plane.direct();
    let narrow = admin.call("PATCH", &format!("{RBAC}/clusterroles/{IMPERSONATOR}"));
    narrow.body("application/json-patch+json", json!([names(json!(["dev"]))]).to_string()).reply().await.ok();
    lab::until("status says what is left out", async || {
        status().await.contains("The backends are not compared, so gray failures")
    })
    .await;
    assert_eq!(whoami(&alice, &[]).await.1["groups"], json!(["dev", "system:authenticated"]));
    assert_eq!(gateway.client().get("/api/v1/secrets").await.status, 403);
    assert_eq!(gateway.page("/readyz").await.0, 200);
}

#[tokio::test]
async fn a_watch_under_another_name_moves_only_while_its_caller_has_the_right() {
    let mut plane = ControlPlane::start_with(2, &[]).await;
    allow_helpdesk(&plane.direct()).await;
    plane.allow_everything("qa").await;
    let gateway = impersonating(&plane).await.start().await;
    let (carol, as_bob) = (plane.pki.user("carol", &["helpdesk"]), [(USER, "bob"), (GROUP, "qa")]);
    let client = gateway.dial().credential(carol.clone()).client();
    let version = plane.direct().version_of(CONFIG_MAPS).await;
    let call = client.call("GET", &format!("{CONFIG_MAPS}?watch=1&resourceVersion={version}"));
    let mut watch = call.headers(&as_bob).watch().await;
    let first = usize::from(gateway.watches(&plane.addresses()).await[1] == 1.0);
    let other = plane.servers[1 - first].client();
    plane.servers[first].kill();
    other.create(CONFIG_MAPS, &named("allowed")).await;
    assert_eq!(watch.change().await.name, "allowed");

    other.call("DELETE", &format!("{RBAC}/clusterrolebindings/helpdesk")).reply().await.ok();
    plane.servers[first].start().await;
    gateway.until_usable(2).await;
    plane.servers[1 - first].kill();
    plane.servers[first].client().create(CONFIG_MAPS, &named("forbidden")).await;
    while let Ok(Some(event)) = lab::promptly("the watch to end", watch.next()).await {
        assert_ne!(event.name, "forbidden");
    }
}

#[tokio::test]
async fn a_credential_that_expires_in_use_gives_503_and_never_401() {
    let plane = ControlPlane::start_with(1, &[]).await;
    let launch = impersonating(&plane).await;
    let brief = Template { valid: -100..5, ..Template::user(IMPERSONATOR, &[]) };
    plane.pki.ca.issue(&brief).save(&launch.pki.dir, "impersonator");
    let gateway = launch.start().await;
    let client = gateway.client();
    let failed = async || Some(client.get("/version").await).filter(|reply| reply.status != 200);
    assert_status(&lab::until_some("it expires", failed).await, 503, "ServiceUnavailable", true);
}

#[tokio::test]
async fn the_gateways_token_is_reloaded_and_never_logged() {
    let plane = ControlPlane::start_with(1, &[]).await;
    impersonating(&plane).await;
    let (launch, file) = impersonating_by_token(&plane).await;
    let gateway = launch.args(&["--log-level", "debug", "--access-log"]).start().await;
    let (admin, client) = (plane.direct(), gateway.client());
    let mut watch = client.call("GET", &format!("{CONFIG_MAPS}?watch=1")).watch().await;

    let account = "/api/v1/namespaces/default/serviceaccounts/impersonator";
    let secret = admin.create("/api/v1/namespaces/default/secrets", &named("bound")).await;
    let bound = json!({"spec": {"boundObjectRef": {"kind": "Secret", "name": "bound", "uid": secret["metadata"]["uid"]}}});
    let issued = admin.create(&format!("{account}/token"), &bound).await;
    let token = issued["status"]["token"].as_str().unwrap();
    let credential_of = async |id: String| {
        client.call("GET", "/version").header("audit-id", &id).reply().await.ok();
        let find = async || plane.servers[0].audit().into_iter().find(|entry| entry["auditID"] == id);
        lab::until_some("it is audited", find).await["user"]["extra"].take()
    };
    let (first, mut round) = (credential_of("first".into()).await, 0);
    replace(&file, token);
    lab::until("the new token is in use", async || {
        round += 1;
        credential_of(format!("round-{round}")).await != first
    })
    .await;

    client.create(CONFIG_MAPS, &named("later")).await;
    assert_eq!(watch.change().await.name, "later");
    let everything =
        [gateway.process.log(), gateway.page("/status").await.1, gateway.metrics().await.0].concat();
    assert!(!everything.contains(token.rsplit('.').next().unwrap()) && !everything.contains("eyJ"));
}
