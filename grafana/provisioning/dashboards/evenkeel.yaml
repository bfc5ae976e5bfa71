apiVersion: 1
providers:
  - name: evenkeel
    type: file
    options:
      # Put evenkeel.json here.
      path: /var/lib/grafana/dashboards/evenkeel
