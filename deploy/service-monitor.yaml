# Has the Prometheus Operator scrape the gateways of deployment.yaml, as the job "evenkeel".
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: evenkeel
  namespace: evenkeel
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {app.kubernetes.io/name: evenkeel}
  endpoints:
    - {port: admin, path: /metrics, interval: 15s}
