//! Applies the configured rules to a request. A gateway without rules skips this module.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use super::token_users::TokenUserCache;
use crate::auth::Caller;
use crate::callers::UserInfo;
use crate::downstream::{Call, Refusal};
use crate::policy::{Grant, Policy};
use crate::text::{MAX_FIELD_LENGTH, clip};

/// One worker's enforcer. The state of the rules' limits is in the `Policy`, which all workers share.
pub struct RuleEnforcer {
    token_users: Rc<TokenUserCache>,
}

impl RuleEnforcer {
    pub fn new(token_users: Rc<TokenUserCache>) -> Self {
        Self { token_users }
    }

    pub async fn apply_rules(&self, policy: &Policy, call: &Call) -> Result<Grant, Refusal> {
        let attributes = call.attributes();
        let looked_up = match &call.caller {
            Caller::Token(token) if policy.needs_user(&attributes) => {
                Some(self.token_users.user_of(*token, call).await)
            }
            Caller::Token(_) => Some(Rc::default()),
            Caller::Certificate(_) | Caller::Anonymous => None,
        };
        let unknown = UserInfo::default();
        let user = looked_up.as_deref().or(call.account.principal().user()).unwrap_or(&unknown);
        let mut grant = Grant::default();
        for rule in policy.matches(&attributes, user) {
            let config = &rule.config;
            let decision = match &rule.limiter {
                _ if config.deny => Err(Refusal::Denied(config.name.clone())),
                None => Ok(()),
                Some(limiter) => match limiter.admit(&user.name, !config.dry_run).await {
                    Ok(permit) => {
                        grant.add_permit(permit, &config.matcher);
                        Ok(())
                    }
                    Err(wait) => Err(Refusal::Limited(config.name.clone(), wait)),
                },
            };
            rule.hits.fetch_add(1, Relaxed);
            if decision.is_err() {
                rule.refusals.fetch_add(1, Relaxed);
            }
            let outcome = match (&decision, config.dry_run) {
                (Ok(()), false) => "passed",
                (Ok(()), true) => "would_pass",
                (Err(Refusal::Denied(_)), false) => "denied",
                (Err(Refusal::Denied(_)), true) => "would_deny",
                (Err(_), false) => "limited",
                (Err(_), true) => "would_limit",
            };
            call.client.metrics().rule_matches.with_label_values(&[&*config.name, outcome]).inc();
            if config.log {
                let (rule, user, verb, path) =
                    (&*config.name, &*user.name, call.info.verb.as_str(), call.info.path());
                let [path, agent] = [path, &attributes.user_agent].map(|text| clip(text, MAX_FIELD_LENGTH));
                tracing::info!(cluster = call.client.metrics().cluster(), rule, outcome, user, verb, path, client = %call.client.address, agent, "rule matched");
            }
            if !config.dry_run {
                decision?;
                grant.route = (!config.backends.is_empty()).then_some(rule);
            }
        }
        Ok(grant)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::Worker;

    /// Returns what each of these anonymous requests gets, while all those before it stay open.
    async fn outcomes(rules: &str, paths: &[&str]) -> Vec<&'static str> {
        let worker = Worker::new(&format!("rules: [{rules}]"));
        let token_users =
            TokenUserCache::new(worker.router.clone(), worker.sender.clone(), worker.tokens.clone());
        let (enforcer, snapshot) = (RuleEnforcer::new(token_users), worker.view.snapshot());
        let mut results = Vec::new();
        for path in paths {
            results.push(enforcer.apply_rules(&snapshot.policy, &worker.call(Caller::Anonymous, path)).await);
        }
        let name = |result: &Result<Grant, Refusal>| match result {
            Ok(Grant { route: Some(_), .. }) => "routed",
            Ok(_) => "passed",
            Err(Refusal::Denied(_)) => "denied",
            Err(_) => "limited",
        };
        results.iter().map(name).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn the_first_matching_rule_acts_and_a_dry_run_shadows_nothing() {
        let deny = "{name: b, match: {resources: [pods]}, deny: true}";
        for (rules, expected) in [
            (deny.to_owned(), ["denied", "denied", "passed"]),
            ("{name: a, match: {}, limit: {inFlight: 1}}".to_owned(), ["passed", "limited", "limited"]),
            (
                "{name: a, match: {}, limit: {inFlight: 1}, dryRun: true}".to_owned(),
                ["passed", "passed", "passed"],
            ),
            (
                format!("{{name: a, match: {{}}, deny: true, dryRun: true}}, {deny}"),
                ["denied", "denied", "passed"],
            ),
            (format!("{{name: a, match: {{}}, backends: ['b:1']}}, {deny}"), ["routed", "routed", "routed"]),
        ] {
            assert_eq!(
                outcomes(&rules, &["/api/v1/pods", "/api/v1/pods", "/api/v1/nodes"]).await,
                expected,
                "{rules}"
            );
        }
    }
}
