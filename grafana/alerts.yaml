# Prometheus alert rules. They expect the gateways to be scraped as the job "evenkeel".
# An alert about a named cluster has the label "cluster", and its summary begins with that name.
groups:
  - name: evenkeel
    rules:
      - alert: EvenkeelDown
        expr: up{job="evenkeel"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Gateway {{ $labels.instance }} cannot be scraped.
      - alert: EvenkeelNoBackend
        expr: sum by (job, instance, cluster) (evenkeel_backend_ready * (1 - evenkeel_backend_drained)) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ with $labels.cluster }}[{{ . }}] {{ end }}Gateway {{ $labels.instance }} has no ready apiserver.
      - alert: EvenkeelBackendDown
        expr: evenkeel_backend_ready == 0 unless evenkeel_backend_drained == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.cluster }}[{{ . }}] {{ end }}Apiserver {{ $labels.backend }} has been out for longer than a restart takes.
      - alert: EvenkeelBackendFaulty
        expr: evenkeel_backend_fault == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.cluster }}[{{ . }}] {{ end }}Apiserver {{ $labels.backend }} passes /readyz but has the fault {{ $labels.reason }}. Run evenkeel status.
      - alert: EvenkeelBackendFlapping
        expr: increase(evenkeel_backend_ejections_total[30m]) > 4
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.cluster }}[{{ . }}] {{ end }}Apiserver {{ $labels.backend }} keeps going out.
      - alert: EvenkeelBackendLeftDrained
        expr: evenkeel_backend_drained == 1
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.cluster }}[{{ . }}] {{ end }}Apiserver {{ $labels.backend }} is still drained. Run evenkeel undrain.
      - alert: EvenkeelFrontProxyRejected
        expr: evenkeel_backend_front_proxy_ready == 0 and evenkeel_backend_ready == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ with $labels.cluster }}[{{ . }}] {{ end }}Apiserver {{ $labels.backend }} does not accept the front proxy. Run evenkeel doctor.
      - alert: EvenkeelTokenDisagreement
        expr: increase(evenkeel_backend_token_disagreements_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.cluster }}[{{ . }}] {{ end }}Apiserver {{ $labels.backend }} rejects tokens that others accept. Run evenkeel doctor.
      - alert: EvenkeelEndpointsDisplaced
        expr: evenkeel_endpoints_displaced == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ with $labels.cluster }}[{{ . }}] {{ end }}An apiserver has taken the kubernetes Service from gateway {{ $labels.instance }}. Run evenkeel doctor.
      - alert: EvenkeelOverloaded
        expr: evenkeel_guard_engaged == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.cluster }}[{{ . }}] {{ end }}Lists through gateway {{ $labels.instance }} overload the apiservers. Run evenkeel top.
      - alert: EvenkeelFailingRequests
        expr: >-
          sum by (job, instance, cluster) (rate(evenkeel_refusals_total{reason=~"unavailable|lost|too_many"}[5m]))
          > 0.01 * sum by (job, instance, cluster) (rate(evenkeel_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ with $labels.cluster }}[{{ . }}] {{ end }}Gateway {{ $labels.instance }} fails more than 1 % of requests itself.
      - alert: EvenkeelAtALimit
        expr: increase(evenkeel_limit_hits_total{limit="connections"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Gateway {{ $labels.instance }} turns connections away. Raise limits.connections or the limit on open files.
      - alert: EvenkeelClusterAtItsShare
        expr: increase(evenkeel_limit_hits_total{limit="cluster_connections"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            [{{ $labels.cluster }}] Gateway {{ $labels.instance }} turns this cluster's connections away. Raise its limits.connections.
      - alert: EvenkeelCertificateExpiresSoon
        expr: evenkeel_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.cluster }}[{{ . }}] {{ end }}The {{ $labels.certificate }} certificate of gateway {{ $labels.instance }} expires within 30 days.
      - alert: EvenkeelCertificateExpiresNow
        expr: evenkeel_certificate_expiry_timestamp_seconds - time() < 3 * 86400
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ with $labels.cluster }}[{{ . }}] {{ end }}The {{ $labels.certificate }} certificate of gateway {{ $labels.instance }} expires within 3 days.
      # These two stand in for KubeClientCertificateExpiration, which does not see the clients behind a gateway.
      - alert: EvenkeelClientCertificateExpiresSoon
        expr: evenkeel_client_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.cluster }}[{{ . }}] {{ end }}A client of gateway {{ $labels.instance }} has a certificate that expires within 7 days. Run evenkeel status.
      - alert: EvenkeelClientCertificateExpiresNow
        expr: evenkeel_client_certificate_expiry_timestamp_seconds - time() < 86400
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ with $labels.cluster }}[{{ . }}] {{ end }}A client of gateway {{ $labels.instance }} has a certificate that expires within a day. Run evenkeel status.
      - alert: EvenkeelReloadFailed
        expr: increase(evenkeel_reloads_total{result="failed"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: Gateway {{ $labels.instance }} was given a bad config or key file, and might not start again. Run evenkeel check.
      - alert: EvenkeelClusterBroken
        expr: evenkeel_cluster_broken == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            [{{ $labels.cluster }}] Gateway {{ $labels.instance }} cannot take up this cluster's files. Run evenkeel status.
