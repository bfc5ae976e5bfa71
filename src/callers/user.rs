//! A caller's name and groups, and the part that it plays in the cluster.

use std::sync::Arc;

/// The caller as an apiserver has confirmed it, or as its certificate names it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UserInfo {
    /// The name is empty for a token that no apiserver has confirmed.
    pub name: Arc<str>,
    pub groups: Vec<String>,
}

/// Blocks and the guard treat these differently. A role grants no access to the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Administrator,
    ControlPlane,
    /// A kubelet or kube-proxy.
    Node,
    Other,
}

impl UserInfo {
    /// Creates a user, and adds the group that an apiserver would add.
    pub fn authenticated(name: &str, mut groups: Vec<String>) -> Self {
        groups.push(
            if name == "system:anonymous" { "system:unauthenticated" } else { "system:authenticated" }.into(),
        );
        Self { name: name.into(), groups }
    }

    pub fn anonymous() -> Self {
        Self::authenticated("system:anonymous", Vec::new())
    }

    /// A service account's groups follow from its name, which is `system:serviceaccount:NAMESPACE:NAME`.
    pub fn service_account(name: &str) -> Self {
        let namespace = name.split(':').nth(2).unwrap_or_default();
        let groups = vec!["system:serviceaccounts".into(), format!("system:serviceaccounts:{namespace}")];
        Self::authenticated(name, groups)
    }

    /// `admin_groups` are the operator's additions to `ADMIN_GROUPS`.
    pub fn role(&self, admin_groups: &[String]) -> Role {
        let is_admin =
            |group: &String| ADMIN_GROUPS.contains(&group.as_str()) || admin_groups.contains(group);
        if self.groups.iter().any(is_admin) {
            return Role::Administrator;
        }
        match (&*self.name, self.name.strip_prefix("system:serviceaccount:kube-system:")) {
            (name, _) if name.starts_with(NODE_PREFIX) => Role::Node,
            ("system:kube-proxy", _) | (_, Some("kube-proxy")) => Role::Node,
            (name, _) if COMPONENTS.contains(&name) => Role::ControlPlane,
            // Not all of kube-system counts, because the agents that overload clusters often run there.
            (_, Some(account)) if account.ends_with("-controller") || CONTROLLERS.contains(&account) => {
                Role::ControlPlane
            }
            _ => Role::Other,
        }
    }
}

pub const ADMIN_GROUPS: [&str; 2] = ["system:masters", "kubeadm:cluster-admins"];
pub const NODE_PREFIX: &str = "system:node:";

const COMPONENTS: [&str; 4] = [
    "system:apiserver",
    "system:cloud-controller-manager",
    "system:kube-controller-manager",
    "system:kube-scheduler",
];

/// The controller-managers' service accounts whose names do not end in `-controller`.
const CONTROLLERS: [&str; 11] = [
    "bootstrap-signer",
    "cloud-controller-manager",
    "generic-garbage-collector",
    "horizontal-pod-autoscaler",
    "kube-controller-manager",
    "legacy-service-account-token-cleaner",
    "persistent-volume-binder",
    "pod-garbage-collector",
    "root-ca-cert-publisher",
    "storage-version-garbage-collector",
    "token-cleaner",
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_role_follows_from_the_name_and_the_groups() {
        for (name, group, role) in [
            ("kubernetes-admin", "kubeadm:cluster-admins", Role::Administrator),
            ("system:node:a", "system:masters", Role::Administrator),
            ("alice", "oidc:sre", Role::Administrator),
            ("system:node:a", "system:nodes", Role::Node),
            ("system:serviceaccount:kube-system:kube-proxy", "", Role::Node),
            ("system:kube-scheduler", "", Role::ControlPlane),
            ("system:serviceaccount:kube-system:job-controller", "", Role::ControlPlane),
            ("system:serviceaccount:kube-system:generic-garbage-collector", "", Role::ControlPlane),
            ("system:serviceaccount:kube-system:cilium", "", Role::Other),
            ("system:serviceaccount:team:job-controller", "", Role::Other),
        ] {
            assert_eq!(
                UserInfo::authenticated(name, vec![group.into()]).role(&["oidc:sre".into()]),
                role,
                "{name}"
            );
        }
    }
}
