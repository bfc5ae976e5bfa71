//! Decides whether and when a request goes on: first the blocks, then the rules, and for a list the guard.

use std::borrow::Cow;
use std::rc::Rc;
use std::sync::Arc;

use tokio::time::Instant;

use super::rule_enforcer::RuleEnforcer;
use super::token_namer::TokenNamer;
use super::token_users::TokenUserCache;
use crate::auth::claimed_service_account;
use crate::callers::{LookupFailure, Role, UserInfo};
use crate::clock::date;
use crate::downstream::{Call, Refusal};
use crate::guard::{self, Ticket};
use crate::kube::api_resource::ResourceKey;
use crate::kube::query::Query;
use crate::policy::{Block, Blocks, Grant};
use crate::text::printable;
use crate::upstream::CurrentView;

/// One worker's admission.
pub struct Admission {
    view: Rc<CurrentView>,
    rule_enforcer: RuleEnforcer,
    namer: Rc<TokenNamer>,
}

#[derive(Default)]
pub struct GuardPass {
    /// An administrator needs none.
    pub permit: Option<guard::Permit>,
    /// Whether the guard has made the list wait, or would have if it were on.
    pub was_held: bool,
}

impl Admission {
    pub fn new(view: Rc<CurrentView>, token_users: Rc<TokenUserCache>, namer: Rc<TokenNamer>) -> Self {
        Self { view, rule_enforcer: RuleEnforcer::new(token_users), namer }
    }

    /// Applies the blocks and the rules.
    pub async fn admit(&self, call: &Call) -> Result<Grant, Refusal> {
        let snapshot = self.view.snapshot();
        self.apply_blocks(call).await?;
        let grant = match snapshot.policy.is_empty() {
            true => Grant::default(),
            false => self.rule_enforcer.apply_rules(&snapshot.policy, call).await?,
        };
        self.apply_changes_since(&snapshot.blocks, call).await?;
        Ok(grant)
    }

    /// Waits until the guard lets a list go.
    pub async fn pass_guard(&self, call: &Call) -> Result<GuardPass, Refusal> {
        let blocks = self.blocks();
        let pass = self.wait_for_guard(call).await?;
        self.apply_changes_since(&blocks, call).await?;
        Ok(pass)
    }

    pub fn blocks(&self) -> Arc<Blocks> {
        self.view.snapshot().blocks.clone()
    }

    /// Call it after a wait. A block that has come meanwhile applies to the request too, and the gateway must not go on to
    /// assert a certificate that is no longer valid.
    pub async fn apply_changes_since(&self, blocks: &Blocks, call: &Call) -> Result<(), Refusal> {
        let snapshot = self.view.snapshot();
        if !call.client.is_still_valid(&call.caller, &snapshot.pki) {
            return Err(Refusal::Unauthorized);
        }
        if snapshot.blocks.is_same(blocks) { Ok(()) } else { self.apply_blocks(call).await }
    }

    async fn apply_blocks(&self, call: &Call) -> Result<(), Refusal> {
        let (snapshot, attributes) = (self.view.snapshot(), call.attributes());
        if !snapshot.blocks.may_apply(&attributes) {
            return Ok(());
        }
        // A service account's token is taken at its word, since a false claim gets 401 in any case.
        let is_confirmed = call.account.principal().user().is_some();
        let claim = (!is_confirmed).then(|| claimed_service_account(&call.head.headers)).flatten();
        let user = match claim {
            Some(name) => Cow::Owned(UserInfo::service_account(&name)),
            None => match self.namer.confirm(call).await {
                Ok(user) => Cow::Borrowed(user),
                Err(LookupFailure::Rejected) => Cow::default(),
                // The token may be an administrator's.
                Err(LookupFailure::Unanswered) => return Ok(()),
            },
        };
        // False claims must not use up the rate of the user that they name.
        if !is_confirmed && snapshot.blocks.has_rate_for(&attributes, &user) {
            let _ = self.namer.confirm(call).await;
        }
        let allowance = if call.account.principal().user().is_some() { &*user.name } else { "" };
        let role = user.role(&snapshot.config.callers.admin_groups);
        let admitted = snapshot.blocks.admit(&attributes, &user, role, allowance).await;
        admitted.map_err(|(block, wait)| Refusal::Blocked(explain(block), wait))
    }

    /// Only a confirmed user has a place of its own in the guard's queue, so that a made-up token can neither get
    /// another user held nor jump the queue.
    async fn wait_for_guard(&self, call: &Call) -> Result<GuardPass, Refusal> {
        let (guard, principal) = (&call.client.worker.shared.guard, call.account.principal());
        let may_be_admin = principal.user().is_none()
            && guard.holds(principal.name())
            && self.namer.confirm(call).await == Err(LookupFailure::Unanswered)
            && claimed_service_account(&call.head.headers).is_none();
        let role =
            principal.user().map(|user| user.role(&self.view.get().snapshot.config.callers.admin_groups));
        if may_be_admin || role == Some(Role::Administrator) {
            return Ok(GuardPass::default());
        }
        let ticket = Ticket {
            user: principal.shared_name(),
            role: role.unwrap_or(Role::Other),
            resource: ResourceKey::of(&call.info.resource().unwrap_or_default()),
            is_later_page: Query::of(&call.head.uri).first("continue").is_some_and(|token| !token.is_empty()),
        };
        let (permit, was_held) = match guard.admit(&ticket, Instant::now()) {
            guard::Admission::Now { permit, would_be_held } => (permit, would_be_held),
            guard::Admission::Later(wait) => (wait.for_turn().await.ok_or(Refusal::Overloaded)?, true),
            guard::Admission::Refused => return Err(Refusal::Overloaded),
        };
        if was_held {
            call.client.metrics().guard.held.inc();
        }
        Ok(GuardPass { permit: Some(permit), was_held })
    }
}

fn explain(block: &Block) -> String {
    let action =
        block.spec.rate.map_or("blocked".into(), |rate| format!("limited to {rate} requests a second"));
    let reason = Some(&block.spec.reason).filter(|reason| !reason.is_empty());
    let reason = reason.map(|reason| format!(": {}", printable(reason))).unwrap_or_default();
    format!("{action} by an operator until {} (block {}){reason}", date(block.until), block.id)
}
