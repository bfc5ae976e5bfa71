//! Puts a request through the rules. A gateway that has none never comes here.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, HeaderValue, Method, StatusCode, header};
use tokio::time::{Instant, timeout};

use super::serve::{Call, Proxy};
use crate::auth::{Caller, TokenHash};
use crate::cluster::Backend;
use crate::downstream::Refusal;
use crate::io::Upload;
use crate::kube::{items, review};
use crate::limits::RecentMap;
use crate::policy::{Permit, Policy, RequestAttributes, Rule, UserInfo};
use crate::routing::PickConstraints;
use crate::text::{MAX_FIELD_LENGTH, clip};

/// What the rules have granted a request.
#[derive(Default)]
pub struct Grant {
    /// Present if it names backends.
    pub route: Option<Arc<Rule>>,
    _permits: Vec<Permit>,
}

/// Whose each token is, by an apiserver's word. This is for rules only: the token still travels with
/// every request, and the apiserver still decides who is calling.
pub type TokenUserCache = RecentMap<TokenHash, (Rc<UserInfo>, Instant), 16_384>;

impl Proxy {
    pub async fn apply_rules(self: &Rc<Self>, policy: &Policy, call: &Call) -> Result<Grant, Refusal> {
        let agent =
            call.head.headers.get(header::USER_AGENT).map(|agent| String::from_utf8_lossy(agent.as_bytes()));
        let user_agent = agent.as_deref().unwrap_or("");
        let attributes = RequestAttributes {
            call: &call.info,
            uri: &call.head.uri,
            user_agent,
            source: call.client.address.ip(),
        };
        let user = match &call.caller {
            Caller::Certificate(user) => {
                Rc::new(UserInfo::authenticated(user.name().into(), user.groups().collect()))
            }
            Caller::Anonymous => Rc::new(UserInfo::anonymous()),
            Caller::Token(token) if policy.needs_user(&attributes) => self.owner_of(*token, call).await,
            Caller::Token(_) => Rc::default(),
        };
        let mut grant = Grant::default();
        for rule in policy.matches(&attributes, &user) {
            let config = &rule.config;
            let verdict = match &rule.limiter {
                _ if config.deny => Err(Refusal::Denied(config.name.clone())),
                None => Ok(()),
                Some(limiter) => match limiter.admit(&user.name, !config.dry_run).await {
                    Ok(permit) => {
                        grant._permits.push(permit);
                        Ok(())
                    }
                    Err(wait) => Err(Refusal::Limited(config.name.clone(), wait)),
                },
            };
            let outcome = match (&verdict, config.dry_run) {
                (Ok(()), false) => "passed",
                (Ok(()), true) => "would_pass",
                (Err(Refusal::Denied(_)), false) => "denied",
                (Err(Refusal::Denied(_)), true) => "would_deny",
                (Err(_), false) => "limited",
                (Err(_), true) => "would_limit",
            };
            self.shared.metrics.rule_matches.with_label_values(&[&*config.name, outcome]).inc();
            if config.log {
                let (rule, user, verb, path) =
                    (&*config.name, &*user.name, call.info.verb.as_str(), call.info.path());
                let [path, agent] = [path, user_agent].map(|text| clip(text, MAX_FIELD_LENGTH));
                tracing::info!(rule, outcome, user, verb, path, client = %call.client.address, agent, "rule matched");
            }
            if !config.dry_run {
                verdict?;
                grant.route = (!config.backends.is_empty()).then_some(rule);
            }
        }
        Ok(grant)
    }

    /// If no apiserver will say, the last answer stands, or else the caller is nobody in particular.
    async fn owner_of(self: &Rc<Self>, token: TokenHash, call: &Call) -> Rc<UserInfo> {
        let known = || self.owners.borrow().get(&token).cloned();
        let Some((user, until)) = known() else {
            // A client's first requests come together, and one lookup serves them all.
            let _alone = timeout(LOOKUP, call.client.lookup.lock()).await;
            return match known() {
                Some((user, _)) => user,
                None => self.look_up_owner(token, call, None).await,
            };
        };
        if Instant::now() >= until {
            // A lookup is a create, which a webhook can hold up. So no request waits for an answer's renewal.
            self.owners.borrow_mut().insert(token, (user.clone(), Instant::now() + KEEP_FAILURE + LOOKUP));
            let (proxy, call, stale) = (self.clone(), call.duplicate(), user.clone());
            tokio::task::spawn_local(async move { proxy.look_up_owner(token, &call, Some(stale)).await });
        }
        user
    }

    async fn look_up_owner(
        &self,
        token: TokenHash,
        call: &Call,
        stale: Option<Rc<UserInfo>>,
    ) -> Rc<UserInfo> {
        let (user, keep) = match (timeout(LOOKUP, self.review(call)).await.ok().flatten(), stale) {
            (Some(user), _) => (Rc::new(user), KEEP),
            (None, Some(user)) if !user.name.is_empty() => (user, KEEP / 10),
            (None, _) => (Rc::default(), KEEP_FAILURE),
        };
        self.owners.borrow_mut().insert(token, (user.clone(), Instant::now() + keep));
        user
    }

    /// Asks each backend in turn, since one may be unable to verify a token that the others can.
    async fn review(&self, call: &Call) -> Option<UserInfo> {
        let mut request = call.head.internal_get(review::PATH, "application/json")?;
        *request.method_mut() = Method::POST;
        let headers = request.headers_mut();
        // A rule is about who is calling, not about whom they ask to be taken for.
        let borrowed: Vec<HeaderName> =
            headers.keys().filter(|name| name.as_str().starts_with("impersonate-")).cloned().collect();
        borrowed.iter().for_each(|name| drop(headers.remove(name)));
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let mut asked = Vec::new();
        loop {
            let mut load = self.route(call, PickConstraints { not: &asked, ..PickConstraints::default() })?;
            load.stop_counting();
            let backend: &Backend = &load.target.backend;
            asked.push(backend.id);
            let mut body = Upload::of(review::BODY);
            let attempt = self.attempt(&load.target, call, request.clone(), &mut body);
            let Ok(Ok(mut answer)) = timeout(LOOKUP / 3, attempt).await else { continue };
            if let Some(user) = answer.body.read_start().await.and_then(|body| review::user_info(&body)) {
                let groups = items(&user["groups"]).filter_map(|group| Some(group.as_str()?.to_owned()));
                return Some(UserInfo { name: user["username"].as_str()?.into(), groups: groups.collect() });
            }
            let mut tokens = self.tokens.borrow_mut();
            if answer.head.status == StatusCode::UNAUTHORIZED && !tokens.doubts(backend.id, Instant::now()) {
                return None;
            }
        }
    }
}

const LOOKUP: Duration = Duration::from_secs(5);
const KEEP: Duration = Duration::from_secs(300);
const KEEP_FAILURE: Duration = Duration::from_secs(2);
