apiVersion: 1
providers:
  - name: spanwarden
    folder: spanwarden
    type: file
    options:
      path: /etc/grafana/dashboards
