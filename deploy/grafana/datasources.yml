apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      timeInterval: 5s
      exemplarTraceIdDestinations:
        # `$$` keeps provisioning from reading an environment variable.
        - name: trace_id
          url: $SPANWARDEN_EXTERNAL_URL/traces/$${__value.raw}
