# For `promtool test rules`. Each alert is seen to be silent, and then to fire.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="evenkeel",instance="a"}', values: 1x10 0x20}
    alert_rule_test:
      - {alertname: EvenkeelDown, eval_time: 11m, exp_alerts: []}
      - alertname: EvenkeelDown
        eval_time: 14m
        exp_alerts:
          - exp_labels: {instance: a, job: evenkeel, severity: critical}
            exp_annotations:
              summary: Gateway a cannot be scraped.
  - interval: 1m
    input_series:
      - {series: 'evenkeel_backend_ready{instance="a",backend="x"}', values: 1x10 0x20}
      - {series: 'evenkeel_backend_drained{instance="a",backend="x"}', values: 0x30}
      - {series: 'evenkeel_backend_ready{instance="a",backend="y"}', values: 1x30}
      - {series: 'evenkeel_backend_drained{instance="a",backend="y"}', values: 1x30}
    alert_rule_test:
      - {alertname: EvenkeelNoBackend, eval_time: 10m, exp_alerts: []}
      - alertname: EvenkeelNoBackend
        eval_time: 13m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: Gateway a has no ready apiserver.
  - interval: 1m
    input_series:
      - {series: 'evenkeel_backend_ready{instance="a",backend="x"}', values: 1 0 0 1x7 0x20}
      - {series: 'evenkeel_backend_ready{instance="a",backend="y"}', values: 0x30}
      - {series: 'evenkeel_backend_drained{instance="a",backend="y"}', values: 1x30}
    alert_rule_test:
      - {alertname: EvenkeelBackendDown, eval_time: 8m, exp_alerts: []}
      - alertname: EvenkeelBackendDown
        eval_time: 17m
        exp_alerts:
          - exp_labels: {instance: a, backend: x, severity: warning}
            exp_annotations:
              summary: Apiserver x has been out for longer than a restart takes.
  - interval: 1m
    input_series:
      - {series: 'evenkeel_backend_fault{instance="a",backend="x",reason="cold_cache"}', values: 0 1 0x28}
      - {series: 'evenkeel_backend_fault{instance="a",backend="x",reason="stalled_cache"}', values: 0x10 1x20}
    alert_rule_test:
      - {alertname: EvenkeelBackendFaulty, eval_time: 1m, exp_alerts: []}
      - alertname: EvenkeelBackendFaulty
        eval_time: 14m
        exp_alerts:
          - exp_labels: {instance: a, backend: x, reason: stalled_cache, severity: warning}
            exp_annotations:
              summary: Apiserver x passes /readyz but has the fault stalled_cache. Run evenkeel status.
  - interval: 1m
    input_series:
      - {series: 'evenkeel_backend_ejections_total{instance="a",backend="x"}', values: 0 1x9 2+1x20}
    alert_rule_test:
      - {alertname: EvenkeelBackendFlapping, eval_time: 9m, exp_alerts: []}
      - alertname: EvenkeelBackendFlapping
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, backend: x, severity: warning}
            exp_annotations:
              summary: Apiserver x keeps going out.
  - interval: 1m
    input_series:
      - {series: 'evenkeel_backend_drained{instance="a",backend="x"}', values: 1x130}
    alert_rule_test:
      - {alertname: EvenkeelBackendLeftDrained, eval_time: 100m, exp_alerts: []}
      - alertname: EvenkeelBackendLeftDrained
        eval_time: 125m
        exp_alerts:
          - exp_labels: {instance: a, backend: x, severity: warning}
            exp_annotations:
              summary: Apiserver x is still drained. Run evenkeel undrain.
  - interval: 1m
    input_series:
      - {series: 'evenkeel_backend_front_proxy_ready{instance="a",backend="x"}', values: 0x30}
      - {series: 'evenkeel_backend_ready{instance="a",backend="x"}', values: 0x10 1x20}
    alert_rule_test:
      - {alertname: EvenkeelFrontProxyRejected, eval_time: 10m, exp_alerts: []}
      - alertname: EvenkeelFrontProxyRejected
        eval_time: 14m
        exp_alerts:
          - exp_labels: {instance: a, backend: x, severity: critical}
            exp_annotations:
              summary: Apiserver x does not accept the front proxy. Run evenkeel doctor.
  - interval: 1m
    input_series:
      - {series: 'evenkeel_backend_token_disagreements_total{instance="a",backend="x"}', values: 0x10 3x20}
    alert_rule_test:
      - {alertname: EvenkeelTokenDisagreement, eval_time: 10m, exp_alerts: []}
      - alertname: EvenkeelTokenDisagreement
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, backend: x, severity: warning}
            exp_annotations:
              summary: Apiserver x rejects tokens that others accept. Run evenkeel doctor.
  - interval: 1m
    input_series:
      - {series: 'evenkeel_requests_total{instance="a"}', values: 0+1000x30}
      - {series: 'evenkeel_refusals_total{instance="a",reason="rule"}', values: 0+500x30}
      - {series: 'evenkeel_refusals_total{instance="a",reason="lost"}', values: 0+1x10 60+50x20}
    alert_rule_test:
      - {alertname: EvenkeelFailingRequests, eval_time: 10m, exp_alerts: []}
      - alertname: EvenkeelFailingRequests
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: Gateway a fails more than 1 % of requests itself.
  - interval: 1m
    input_series:
      - {series: 'evenkeel_limit_hits_total{instance="a",limit="connections"}', values: 0x10 7x20}
    alert_rule_test:
      - {alertname: EvenkeelAtALimit, eval_time: 10m, exp_alerts: []}
      - alertname: EvenkeelAtALimit
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, limit: connections, severity: warning}
            exp_annotations:
              summary: Gateway a turns connections away. Raise limits.connections or the limit on open files.
  - interval: 1m
    input_series:
      - {series: 'evenkeel_certificate_expiry_timestamp_seconds{instance="a",certificate="serving"}', values: 2592600x30}
    alert_rule_test:
      - {alertname: EvenkeelCertificateExpiresSoon, eval_time: 9m, exp_alerts: []}
      - alertname: EvenkeelCertificateExpiresSoon
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: a, certificate: serving, severity: warning}
            exp_annotations:
              summary: The serving certificate of gateway a expires within 30 days.
  - interval: 1m
    input_series:
      - {series: 'evenkeel_certificate_expiry_timestamp_seconds{instance="a",certificate="serving"}', values: 259800x30}
    alert_rule_test:
      - {alertname: EvenkeelCertificateExpiresNow, eval_time: 9m, exp_alerts: []}
      - alertname: EvenkeelCertificateExpiresNow
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: a, certificate: serving, severity: critical}
            exp_annotations:
              summary: The serving certificate of gateway a expires within 3 days.
  - interval: 1m
    input_series:
      - {series: 'evenkeel_reloads_total{instance="a",result="failed"}', values: 0x10 1x20}
    alert_rule_test:
      - {alertname: EvenkeelReloadFailed, eval_time: 10m, exp_alerts: []}
      - alertname: EvenkeelReloadFailed
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, result: failed, severity: warning}
            exp_annotations:
              summary: Gateway a was given a bad config or key file, and might not start again. Run evenkeel check.
  - interval: 1m
    input_series:
      - {series: 'evenkeel_client_certificate_expiry_timestamp_seconds{instance="a"}', values: 605400x30}
    alert_rule_test:
      - {alertname: EvenkeelClientCertificateExpiresSoon, eval_time: 14m, exp_alerts: []}
      - alertname: EvenkeelClientCertificateExpiresSoon
        eval_time: 17m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: A client of gateway a has a certificate that expires within 7 days. Run evenkeel status.
  - interval: 1m
    input_series:
      - {series: 'evenkeel_client_certificate_expiry_timestamp_seconds{instance="a"}', values: 87000x30}
    alert_rule_test:
      - {alertname: EvenkeelClientCertificateExpiresNow, eval_time: 14m, exp_alerts: []}
      - alertname: EvenkeelClientCertificateExpiresNow
        eval_time: 17m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: A client of gateway a has a certificate that expires within a day. Run evenkeel status.
  - interval: 1m
    input_series:
      - {series: 'evenkeel_endpoints_displaced{instance="a"}', values: 0 1 1 0x7 1x20}
    alert_rule_test:
      - {alertname: EvenkeelEndpointsDisplaced, eval_time: 14m, exp_alerts: []}
      - alertname: EvenkeelEndpointsDisplaced
        eval_time: 17m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: An apiserver has taken the kubernetes Service from gateway a. Run evenkeel doctor.
  - interval: 1m
    input_series:
      - {series: 'evenkeel_guard_engaged{instance="a"}', values: 0 1 0x7 1x20}
    alert_rule_test:
      - {alertname: EvenkeelOverloaded, eval_time: 2m, exp_alerts: []}
      - alertname: EvenkeelOverloaded
        eval_time: 13m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Lists through gateway a overload the apiservers. Run evenkeel top.
  - interval: 1m
    input_series:
      - {series: 'evenkeel_backend_ready{instance="a",cluster="blue",backend="x"}', values: 1x10 0x20}
      - {series: 'evenkeel_backend_drained{instance="a",cluster="blue",backend="x"}', values: 0x30}
      - {series: 'evenkeel_backend_ready{instance="a",cluster="green",backend="x"}', values: 1x30}
      - {series: 'evenkeel_backend_drained{instance="a",cluster="green",backend="x"}', values: 0x30}
      - {series: 'evenkeel_cluster_broken{instance="a",cluster="blue"}', values: 0 1 1 0x7 1x20}
      - {series: 'evenkeel_cluster_broken{instance="a",cluster="green"}', values: 0x30}
      - {series: 'evenkeel_limit_hits_total{instance="a",cluster="blue",limit="cluster_connections"}', values: 0x10 1x20}
    alert_rule_test:
      - {alertname: EvenkeelNoBackend, eval_time: 10m, exp_alerts: []}
      - alertname: EvenkeelNoBackend
        eval_time: 13m
        exp_alerts:
          - exp_labels: {instance: a, cluster: blue, severity: critical}
            exp_annotations:
              summary: "[blue] Gateway a has no ready apiserver."
      - {alertname: EvenkeelClusterBroken, eval_time: 14m, exp_alerts: []}
      - alertname: EvenkeelClusterBroken
        eval_time: 17m
        exp_alerts:
          - exp_labels: {instance: a, cluster: blue, severity: warning}
            exp_annotations:
              summary: "[blue] Gateway a cannot take up this cluster's files. Run evenkeel status."
      - {alertname: EvenkeelClusterAtItsShare, eval_time: 10m, exp_alerts: []}
      - alertname: EvenkeelClusterAtItsShare
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, cluster: blue, limit: cluster_connections, severity: warning}
            exp_annotations:
              summary: "[blue] Gateway a turns this cluster's connections away. Raise its limits.connections."
