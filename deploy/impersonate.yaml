# What the gateway needs for --identity impersonate. Its credential is a client certificate for the user
# evenkeel:impersonator, or a token of any user or service account that you add to the binding.
#
# Whoever has that credential can act as anyone, until the binding is deleted. To allow less, add resourceNames to the
# first three rules, or drop the third. The users evenkeel:gateway and evenkeel:reviewer have to be among them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: evenkeel:impersonator
rules:
  - apiGroups: [""]
    resources: [users]
    verbs: [impersonate]
  - apiGroups: [""]
    resources: [groups]
    verbs: [impersonate]
  # A name here stands for that service account in every namespace. A certificate with a service account's name also
  # needs the group system:authenticated.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [impersonate]
  # These are UIDs and extras. Each extra's key is a subresource, and RBAC has no wildcard for those alone.
  - apiGroups: [authentication.k8s.io]
    resources: ["*"]
    verbs: [impersonate]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: evenkeel:impersonator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "evenkeel:impersonator"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "evenkeel:impersonator"}
  # Whoever may create pods or tokens in a service account's namespace has that account's rights.
  # - {kind: ServiceAccount, namespace: kube-system, name: evenkeel-impersonator}
---
# The gateway asks, as the user evenkeel:reviewer, whether a client may use `kubectl --as`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: evenkeel:reviewer
rules:
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: evenkeel:reviewer
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "evenkeel:reviewer"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "evenkeel:reviewer"}
