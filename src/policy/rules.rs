//! The configured rules, in order, with their limiters.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::limiter::Limiter;
use super::matching::{RequestAttributes, user_fits};
use crate::callers::UserInfo;
use crate::config;

/// The rules in order. It is shared by all workers.
#[derive(Default)]
pub struct Policy {
    rules: Vec<Arc<Rule>>,
}

pub struct Rule {
    pub config: config::Rule,
    pub limiter: Option<Limiter>,
    pub hits: AtomicU64,
    /// The requests that the rule has denied or limited, or in a dry run would have.
    pub refusals: AtomicU64,
}

impl Policy {
    /// A rule that has not changed keeps its limiter, so that a reload does not reset its limit.
    pub fn new(rules: &[config::Rule], before: &Self) -> Self {
        let rule = |config: &config::Rule| {
            let kept = before.rules.iter().find(|rule| rule.config == *config).cloned();
            kept.unwrap_or_else(|| {
                Arc::new(Rule {
                    config: config.clone(),
                    limiter: config.limit.clone().map(Limiter::new),
                    hits: 0.into(),
                    refusals: 0.into(),
                })
            })
        };
        Self { rules: rules.iter().map(rule).collect() }
    }

    pub fn rules(&self) -> &[Arc<Rule>] {
        &self.rules
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// Whether the outcome could depend on who is calling, which for a token has to be looked up.
    pub fn needs_user(&self, attributes: &RequestAttributes<'_>) -> bool {
        let mut depends = false;
        for rule in self.rules.iter().map(|rule| &rule.config).filter(|rule| attributes.matches(rule)) {
            let names_users = !rule.matcher.users.is_empty() || !rule.matcher.groups.is_empty();
            depends |= names_users || rule.log || rule.limit.as_ref().is_some_and(|limit| limit.per_user);
            // The user matters only if a matching rule would act on the request. On a heartbeat, for example, usually
            // none would.
            if depends && (rule.deny || rule.log || rule.limit.is_some() || !rule.backends.is_empty()) {
                return true;
            } else if !names_users && !rule.dry_run {
                break;
            }
        }
        false
    }

    /// Returns the first matching rule that is not a dry run, preceded by the matching dry runs that come before it. A
    /// dry run has no effect, so it must not shadow a later rule.
    pub fn matches(&self, attributes: &RequestAttributes<'_>, user: &UserInfo) -> Vec<Arc<Rule>> {
        let mut matched = Vec::new();
        for rule in self
            .rules
            .iter()
            .filter(|rule| attributes.matches(&rule.config) && user_fits(user, &rule.config.matcher))
        {
            matched.push(rule.clone());
            if !rule.config.dry_run {
                break;
            }
        }
        matched
    }
}
