# The daemons of ../base, reading Kafka. Build the image with `--build-arg EXTRAS=[kafka]`.
# Needs the Secret `spanwarden-kafka`, with `username` and `password`.
resources: [../base]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata: {name: spanwarden}
      spec:
        template:
          spec:
            containers:
              - name: spanwarden
                env:
                  - {name: SPANWARDEN_KAFKA__BROKERS, value: "kafka:9093"}
                  - {name: SPANWARDEN_KAFKA__TRACES, value: otlp_spans}
                  - {name: SPANWARDEN_KAFKA__LOGS, value: otlp_logs}
                  - {name: SPANWARDEN_KAFKA__OPTIONS__SECURITY_PROTOCOL, value: SASL_SSL}
                  - {name: SPANWARDEN_KAFKA__OPTIONS__SASL_MECHANISM, value: SCRAM-SHA-512}
                  - name: SPANWARDEN_KAFKA__OPTIONS__SASL_USERNAME
                    valueFrom:
                      secretKeyRef: {name: spanwarden-kafka, key: username}
                  - name: SPANWARDEN_KAFKA__OPTIONS__SASL_PASSWORD
                    valueFrom:
                      secretKeyRef: {name: spanwarden-kafka, key: password}
