# What the gateway's own user needs to share blocks, drains and reports with the other gateways, and
# for --balance-replicas, --publish-endpoints and --discover-endpoint-slices. To serve it needs nothing.
#
# Its objects have a namespace to themselves, because a right to write any Lease in kube-system
# would include the controller-manager's. Whoever may write ConfigMaps there can block and drain.
apiVersion: v1
kind: Namespace
metadata:
  name: evenkeel
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: evenkeel
  namespace: evenkeel
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, create, patch, delete]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch, create, patch, delete, deletecollection]
  # For a Service in this namespace that lists the apiservers.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: evenkeel
  namespace: evenkeel
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: evenkeel}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "evenkeel:gateway"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: evenkeel
  namespace: default
rules:
  # --publish-endpoints. It creates by server-side apply, so that too is held to the one name.
  - apiGroups: [""]
    resources: [endpoints]
    resourceNames: [kubernetes]
    verbs: [get, create, patch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [kubernetes]
    verbs: [get, create, patch]
  # --discover-endpoint-slices default/kubernetes
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: evenkeel
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: evenkeel}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "evenkeel:gateway"}
