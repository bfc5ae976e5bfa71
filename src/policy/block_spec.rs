//! A block as an operator orders it, and whom it may not touch.

use aws_lc_rs::digest;
use serde::{Deserialize, Serialize};

use super::matching::{fits, user_fits};
use crate::callers::{ADMIN_GROUPS, NODE_PREFIX, Role, UserInfo};
use crate::config::{Matcher, Pattern, value};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BlockSpec {
    #[serde(rename = "match")]
    pub matcher: Matcher,
    /// The requests a second that each user may still send to each gateway. Without it, none is served.
    #[serde(default)]
    pub rate: Option<f64>,
    /// Whether the block also applies to nodes and to the control plane.
    #[serde(default)]
    pub force: bool,
    #[serde(default)]
    pub reason: String,
}

impl BlockSpec {
    /// The id follows from the matcher, so that blocking the same callers again replaces the earlier block.
    pub fn id(&self) -> String {
        let mut flags = self.matcher.as_flags();
        flags.sort();
        let hash = digest::digest(&digest::SHA256, serde_json::json!(flags).to_string().as_bytes());
        hash.as_ref()[..5].iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// Checks the limits. A stored block has to pass this too.
    pub fn validate(&self) -> Result<(), String> {
        if self.matcher == Matcher::default() {
            Err("a block has to say whom or what it is for, as with --user".into())
        } else if serde_json::json!(self.matcher).to_string().len() > MAX_MATCHER_LENGTH {
            Err(format!("a block's conditions may take {MAX_MATCHER_LENGTH} bytes; use a pattern with *"))
        } else if self.reason.len() > MAX_REASON_LENGTH {
            Err(format!("a block's reason may take {MAX_REASON_LENGTH} bytes"))
        } else if self.rate.is_some_and(|rate| !value::RATES.contains(&rate)) {
            Err("a block's rate has to be from 0.001 to 1000000".into())
        } else {
            Ok(())
        }
    }

    /// This is what protects the cluster. `check_targets` only tells an operator ahead.
    pub fn spares(&self, role: Role) -> bool {
        match role {
            Role::Administrator => true,
            Role::ControlPlane | Role::Node => !self.force,
            Role::Other => false,
        }
    }

    /// Refuses a block that names callers whom it would spare. `seen` are the named users that have called lately.
    pub fn check_targets(&self, seen: &[UserInfo], admin_groups: &[String]) -> Result<(), String> {
        let Matcher { users, groups, user_agents, .. } = &self.matcher;
        let is_admin_group =
            |group: &&str| ADMIN_GROUPS.contains(group) || admin_groups.iter().any(|own| own == group);
        let admin = seen.iter().find(|user| user.role(admin_groups) == Role::Administrator);
        if let Some(name) = admin.map(|user| &*user.name).or(positive(groups).find(is_admin_group)) {
            return Err(format!("{name:?} administers the cluster, and so cannot be blocked"));
        }
        if [users, groups, user_agents].into_iter().all(|patterns| positive(patterns).next().is_none()) {
            return Ok(());
        }
        let named = positive(users).map(|name| (component(name), None));
        let usual = COMPONENTS.iter().map(|(name, agent)| (component(name), Some(*agent)));
        let mut matched = named.chain(usual).filter(|(user, agent)| {
            user_fits(user, &self.matcher) && agent.is_none_or(|agent| fits(user_agents, [agent]))
        });
        match matched.find(|(user, _)| self.spares(user.role(&[]))) {
            Some((user, _)) => Err(format!(
                "this would block nodes or the control plane, such as {:?}, which can take the cluster down; \
                 --force blocks them anyway",
                user.name
            )),
            None => Ok(()),
        }
    }

    pub fn named_users(&self) -> impl Iterator<Item = &str> {
        positive(&self.matcher.users)
    }
}

fn positive(patterns: &[Pattern<String>]) -> impl Iterator<Item = &str> {
    patterns.iter().filter(|pattern| !pattern.negated).map(|pattern| pattern.value.as_str())
}

/// Returns a user with the groups that Kubernetes gives one of that name.
fn component(name: &str) -> UserInfo {
    match name.starts_with("system:serviceaccount:") {
        true => UserInfo::service_account(name),
        false => UserInfo::authenticated(
            name,
            Vec::from_iter(name.starts_with(NODE_PREFIX).then(|| "system:nodes".into())),
        ),
    }
}

/// Some users that a block must not hit by accident, with their user agents.
const COMPONENTS: [(&str, &str); 5] = [
    ("system:node:a", "kubelet/v1"),
    ("system:kube-controller-manager", "kube-controller-manager/v1"),
    ("system:kube-scheduler", "kube-scheduler/v1"),
    ("system:serviceaccount:kube-system:deployment-controller", "kube-controller-manager/v1"),
    ("system:serviceaccount:kube-system:kube-proxy", "kube-proxy/v1"),
];
const MAX_MATCHER_LENGTH: usize = 4096;
const MAX_REASON_LENGTH: usize = 256;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_block_that_names_protected_callers_is_refused() {
        let seen = [UserInfo::authenticated("root", vec!["system:masters".into()])];
        for (matcher, without_force, with_force) in [
            (json!({"users": ["alice"]}), "", ""),
            (json!({"users": ["system:serviceaccount:kube-system:cilium"]}), "", ""),
            (json!({"groups": ["system:serviceaccounts:ci"]}), "", ""),
            (json!({"verbs": ["list"], "users": ["!alice"]}), "", ""),
            (json!({"users": ["*"], "userAgents": ["agent/*"]}), "", ""),
            (json!({"users": ["system:node:worker-7"]}), "--force", ""),
            (json!({"users": ["system:node:gpu-*"]}), "--force", ""),
            (json!({"users": ["system:*"]}), "--force", ""),
            (json!({"users": ["system:serviceaccount:kube-system:job-controller"]}), "--force", ""),
            (json!({"groups": ["system:nodes"]}), "--force", ""),
            (json!({"groups": ["system:authenticated"]}), "--force", ""),
            (json!({"userAgents": ["kubelet/*"]}), "--force", ""),
            (json!({"groups": ["kubeadm:cluster-admins"]}), "administers", "administers"),
            (json!({"groups": ["sre"]}), "administers", "administers"),
            (json!({"users": ["root"]}), "administers", "administers"),
        ] {
            for (force, expected) in [(false, without_force), (true, with_force)] {
                let spec: BlockSpec =
                    serde_json::from_value(json!({"match": matcher, "force": force})).unwrap();
                let seen = if spec.named_users().any(|name| name == "root") { &seen[..] } else { &[] };
                let refusal = spec.check_targets(seen, &["sre".into()]).err().unwrap_or_default();
                assert!(
                    refusal.contains(expected) && refusal.is_empty() == expected.is_empty(),
                    "{matcher}: {refusal}"
                );
            }
        }
    }
}
