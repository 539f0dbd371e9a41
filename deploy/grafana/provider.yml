apiVersion: 1
providers:
  - name: walferry
    type: file
    options:
      path: /etc/grafana/dashboards
