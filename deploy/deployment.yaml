# Gateways that run inside the cluster, for clients that can wait for the cluster to be up: people, CI, operators.
# Kubelets and the control plane must not depend on them. docs/deploying.md has the steps.
apiVersion: v1
kind: ConfigMap
metadata:
  name: evenkeel
  namespace: evenkeel
data:
  evenkeel.yaml: |
    apiVersion: evenkeel/v1
    listen: 0.0.0.0:8443
    admin:
      listen: 0.0.0.0:9643
    pki:
      dir: /etc/evenkeel/pki
    # Only the way in. The apiservers' own addresses come from the Service's EndpointSlices.
    backends:
      - https://kubernetes.default.svc:443
    discovery:
      endpointSlices: default/kubernetes
    replicas:
      balance: true
    timeouts:
      # Time for the Service to drop a pod that is stopping.
      drainDelay: 5s
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: evenkeel
  namespace: evenkeel
spec:
  replicas: 3
  selector:
    matchLabels: {app.kubernetes.io/name: evenkeel}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      # A sidecar could make the network's calls to the admin listener look like the pod's own.
      labels: {app.kubernetes.io/name: evenkeel, sidecar.istio.io/inject: "false"}
      annotations: {linkerd.io/inject: disabled}
    spec:
      # Whoever controls the node has the key, and the key can act as any user.
      nodeSelector: {node-role.kubernetes.io/control-plane: ""}
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: evenkeel}
      priorityClassName: system-cluster-critical
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: evenkeel
          image: localhost/evenkeel:0.1.0
          args: [run, --config, /etc/evenkeel/config/evenkeel.yaml]
          ports:
            - {name: https, containerPort: 8443}
            - {name: admin, containerPort: 9643}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          livenessProbe:
            httpGet: {port: admin, path: /livez}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {port: admin, path: /readyz}
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/evenkeel/config, readOnly: true}
            - {name: pki, mountPath: /etc/evenkeel/pki, readOnly: true}
      volumes:
        - {name: config, configMap: {name: evenkeel}}
        - {name: pki, secret: {secretName: evenkeel-pki, defaultMode: 0440}}
---
apiVersion: v1
kind: Service
metadata:
  name: evenkeel
  namespace: evenkeel
spec:
  selector: {app.kubernetes.io/name: evenkeel}
  ports:
    - {name: https, port: 443, targetPort: https}
---
# Apart, so that making the Service above a LoadBalancer does not publish the metrics.
apiVersion: v1
kind: Service
metadata:
  name: evenkeel-metrics
  namespace: evenkeel
  labels: {app.kubernetes.io/name: evenkeel}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: evenkeel}
  ports:
    - {name: admin, port: 9643, targetPort: admin}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: evenkeel
  namespace: evenkeel
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: evenkeel}
