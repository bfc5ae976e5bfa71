//! Covers the moment in which a restarted apiserver trusts a header that it has not yet published.
//!
//! The list of trusted headers is written a little after the apiserver turns ready, and a new cluster
//! has none at first. Until it can be relied on, any header that clients do not usually send is tried
//! out on the gateway's own user before a client's request may carry it.

use std::time::Duration;

use http::{HeaderName, HeaderValue, Method, Request, header};

use super::Proxy;
use super::held::Held;
use crate::api::review;
use crate::backend::{Outbound, Pass, Target, Traffic};
use crate::body::Upload;
use crate::identity::User;

impl Proxy {
    pub(super) async fn drop_trusted_headers(&self, target: &Target, pass: &Pass, request: &mut Request<()>) {
        pass.dialect.strip_list().apply(request.headers_mut());
        let unusual: Vec<_> = request.headers().keys().filter(|name| !is_usual(name)).cloned().collect();
        if unusual.is_empty()
            || tokio::time::timeout(PATIENCE, are_ignored(target, pass, &unusual)).await == Ok(Some(true))
        {
            return;
        }
        target.backend.vet_again();
        for name in unusual {
            request.headers_mut().remove(name);
        }
    }
}

async fn are_ignored(target: &Target, pass: &Pass, names: &[HeaderName]) -> Option<bool> {
    const CANARY: &str = "evenkeel-canary";
    let uri = format!("https://{}{}", target.backend.name, review::PATH);
    let mut request = Request::builder().method(Method::POST).uri(uri).body(()).ok()?;
    let headers = request.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(header::USER_AGENT, HeaderValue::from_static(crate::USER_AGENT));
    headers.extend(names.iter().map(|name| (name.clone(), HeaderValue::from_static(CANARY))));
    let outbound = Outbound::FrontProxy(pass.dialect.assert(&User::gateway(), request));
    let mut answer = target.send(outbound, Traffic::Prompt, &mut Upload::of(review::BODY)).await.ok()?;
    let user = review::user_info(&Held::beginning(&mut answer.body).await?)?;
    Some(!user.to_string().contains(CANARY))
}

/// Headers that have a meaning of their own, and that no apiserver could take for an identity and work.
fn is_usual(name: &HeaderName) -> bool {
    const PREFIXES: [&str; 6] = ["accept", "content-", "if-", "impersonate-", "kubectl-", "sec-websocket-"];
    const NAMES: [&str; 9] = [
        "audit-id",
        "authorization",
        "connection",
        "origin",
        "te",
        "upgrade",
        "user-agent",
        "x-forwarded-for",
        "x-stream-protocol-version",
    ];
    NAMES.contains(&name.as_str()) || PREFIXES.iter().any(|prefix| name.as_str().starts_with(prefix))
}

const PATIENCE: Duration = Duration::from_secs(5);
